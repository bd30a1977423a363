"""How well scores rank pairs."""

import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray

from rloom.config.reward import LossSettings
from rloom.ranking.objective import ranking_loss
from rloom.ranking.pairs import Pairs, Values, calibration_error

_Z = NormalDist().inv_cdf(0.975)


def step_figures(scores: Values, pairs: Pairs, settings: LossSettings) -> dict[str, float]:
    """Under TRL's names."""
    gaps = scores[pairs.better] - scores[pairs.worse]
    return {
        "loss": float(ranking_loss(torch.tensor(scores), pairs, settings)),
        "accuracy": float(credit(gaps).mean()),
        "pairs": len(gaps),
        "ties": int((gaps == 0).sum()),
        "margin": float(gaps.mean()),
        "mean_reward": float(scores.mean()),
        "min_reward": float(scores.min()),
        "max_reward": float(scores.max()),
    }


def evaluation_figures(scores: Values, lengths: Values, pairs: Pairs, settings: LossSettings) -> dict[str, float]:
    gaps = scores[pairs.better] - scores[pairs.worse]
    low, high = accuracy_interval(credit(gaps), pairs.row)
    return step_figures(scores, pairs, settings) | {
        "accuracy_low": low,
        "accuracy_high": high,
        "ece": calibration_error(gaps),
        "length_correlation": correlation(scores, lengths),
        "longer_wins_accuracy": float(credit(lengths[pairs.better] - lengths[pairs.worse]).mean()),
    }


def credit(gaps: Values) -> Values:
    """1 for the right order and 0 for the wrong one. A tie is a coin toss, and gets half."""
    return (np.sign(gaps) + 1) / 2


def accuracy_interval(credits: Values, rows: NDArray[np.int64]) -> tuple[float, float]:
    """Wilson's 95% interval. The pairs of a list are not independent, so they count for as many as their variance says.

    That number lies between the count of rows and the count of pairs.
    """
    share, count = float(credits.mean()), len(credits)
    variance = float(np.square(np.bincount(rows, credits - share)).sum()) / count**2
    n = min(count, max(len(np.unique(rows)), share * (1 - share) / variance if variance else 0))
    centre, reach = share + _Z**2 / (2 * n), _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + _Z**2 / n)), min(1.0, (centre + reach) / (1 + _Z**2 / n))


def correlation(first: Values, second: Values) -> float:
    """Pearson's, or NaN if either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else math.nan
