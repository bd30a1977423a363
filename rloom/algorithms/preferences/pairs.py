"""Preference pairs, and the accuracy and calibration of their scores. It needs no torch, so reports can use it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from rloom.records import Ranking

Values = NDArray[np.float64]

_CALIBRATION_BINS = 10
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Pairs:
    """The preference pairs of some rows: every two texts of a row whose scores differ.

    Each field has one entry per pair.
    """

    better: NDArray[np.int64]
    worse: NDArray[np.int64]
    row: NDArray[np.int64]
    margin: NDArray[np.float64]
    apo: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: Iterable[Ranking]) -> "Pairs":
        indices, margins, apo, first = [], [], [], 0
        for row in rows:
            indices.append(first + np.argwhere(np.greater.outer(row.scores, row.scores)))
            margins.append(row.margin)
            apo.append(row.apo)
            first += len(row.scores)
        owner = np.repeat(np.arange(len(indices)), [len(pairs) for pairs in indices])
        better, worse = np.concatenate(indices).T
        return cls(better, worse, owner, np.array(margins, dtype=float)[owner], np.array(apo)[owner])


def worst_gap(labels: Iterable[float], scores: Iterable[float]) -> float:
    """Return the least r_better - r_worse among a row's pairs. It is negative if one is in the wrong order."""
    entries = list(zip(labels, scores, strict=True))
    return min((high - low for better, high in entries for worse, low in entries if better > worse), default=0.0)


def credit(gaps: Values) -> Values:
    """Return 1 for a pair in the right order and 0 for one in the wrong order. A tie is a coin toss, and gets half."""
    return (np.sign(gaps) + 1) / 2


def accuracy_interval(credits: Values, rows: NDArray[np.int64]) -> tuple[float, float]:
    """Compute Wilson's 95% interval of the accuracy.

    The pairs of a list are not independent, so they count for as many as their variance says. That number lies between
    the count of rows and the count of pairs.
    """
    share, count = float(credits.mean()), len(credits)
    variance = float(np.square(np.bincount(rows, credits - share)).sum()) / count**2
    n = min(count, max(len(np.unique(rows)), share * (1 - share) / variance if variance else 0))
    centre, reach = share + _Z**2 / (2 * n), _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + _Z**2 / n)), min(1.0, (centre + reach) / (1 + _Z**2 / n))


def calibration_error(gaps: Values) -> float:
    """Compute the ECE of sigmoid(r_i - r_j) as the chance that i is better.

    It counts both orders of each pair, in equal bins.
    """
    curve = calibration_curve(gaps)
    return sum(part["count"] * abs(part["predicted"] - part["observed"]) for part in curve) / (2 * len(gaps))


def calibration_curve(gaps: Values) -> list[dict[str, float]]:
    """Return, for each bin that is not empty, the mean chance that the scores give and how often it came true."""
    chances = (1 + np.tanh(np.concatenate([gaps, -gaps]) / 2)) / 2
    outcomes = np.repeat([1.0, 0.0], len(gaps))
    bins = np.minimum((chances * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return [
        {
            "predicted": float(chances[in_bin].mean()),
            "observed": float(outcomes[in_bin].mean()),
            "count": int(in_bin.sum()),
        }
        for in_bin in (bins == number for number in np.unique(bins))
    ]
