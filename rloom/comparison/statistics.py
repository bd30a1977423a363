"""Estimates with 95% intervals. Each prompt is one observation, and comparisons are paired by prompt."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

Values = NDArray[np.float64]

_Z = float(special.ndtri(0.975))
_SLOPE_PENALTY = 0.25  # keeps the slope finite where length decides every outcome
_FEWEST_ON_A_SIDE, _MOST_BANDS = 3, 20
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # Chinese and Japanese have no spaces


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def excludes(self, value: float) -> bool:
        return self.low > value or self.high < value


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def share(hits: NDArray[np.bool_]) -> Estimate:
    """Wilson's interval."""
    if not len(hits):
        return UNKNOWN
    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Estimate(float(hits.mean()), float(interval.low), float(interval.high))


def mean(values: Values) -> Estimate:
    """Student's interval; or Wilson's for rewards of 0 and 1, where Student's fails near either end."""
    if _binary(values):
        return share(values == 1)
    return continuous_mean(values)


def mean_difference(first: Values, second: Values) -> Estimate:
    if _binary(first) and _binary(second):
        return Estimate(*(2 * bound - 1 for bound in win_rate((first - second + 1) / 2)))
    return continuous_mean(first - second)


def win_rate(outcomes: Values) -> Estimate:
    """Of outcomes 1, 0.5 and 0. The interval is Bonett and Price's: Wald's, with one more win and one more loss.

    That is too bold for a handful of prompts, so it leaves out 50% only if the exact sign test agrees.
    """
    if not len(outcomes):
        return UNKNOWN
    padded = np.append(outcomes, [0.0, 1.0])
    reach = _Z * padded.std() / math.sqrt(len(padded))
    low, high = max(0.0, padded.mean() - reach), min(1.0, padded.mean() + reach)
    wins, losses = int((outcomes == 1).sum()), int((outcomes == 0).sum())
    if 2 * special.bdtr(min(wins, losses), wins + losses, 0.5) > 0.05:
        low, high = min(low, 0.5), max(high, 0.5)
    return Estimate(float(outcomes.mean()), float(low), float(high))


def length_controlled_win_rate(outcomes: Values, length_gaps: Values) -> Estimate:
    """The win rate at equal lengths, from logit(outcome) = a + b tanh(gap / the gaps' root mean square).

    The form is that of length-controlled AlpacaEval (Dubois et al. 2024), without its term for a prompt's difficulty.
    Fitted to all prompts, it would take a liking for length of any other form for quality. So they are weighted to
    make the system longer as often as shorter, and by as much. If it is nearly always the one, there is no estimate.
    """
    balance, equal = _balancing_weights(length_gaps), length_gaps == 0
    if round(balance[~equal].sum()) < 2 * _FEWEST_ON_A_SIDE:
        return win_rate(outcomes[equal]) if 2 * equal.sum() > len(equal) else UNKNOWN
    # One more win and one more loss at equal lengths, as in `win_rate`.
    targets, shares = np.append(outcomes, [0.0, 1.0]), np.append(balance, [1.0, 1.0])
    gaps = np.append(length_gaps, [0.0, 0.0])
    design = np.stack(
        [np.ones(len(gaps)), np.tanh(gaps / np.sqrt(np.average(np.square(gaps), weights=shares)))], axis=1
    )
    penalty = np.diag([0.0, _SLOPE_PENALTY])

    def loss(weights: Values) -> tuple[float, Values]:
        logits = design @ weights
        value = shares @ (np.logaddexp(0, logits) - targets * logits) + weights @ penalty @ weights / 2
        return value, design.T @ (shares * (special.expit(logits) - targets)) + penalty @ weights

    def curvature(weights: Values) -> Values:
        chances = special.expit(design @ weights)
        return design.T * (shares * chances * (1 - chances)) @ design + penalty

    fit = optimize.minimize(loss, np.zeros(2), jac=True, hess=curvature, method="trust-exact").x
    # A sandwich variance, since ties make the outcomes vary less than coin tosses do.
    influence = shares * (targets - special.expit(design @ fit)) * (design @ np.linalg.inv(curvature(fit))[0])
    reach = _Z * math.sqrt(np.square(influence).sum() * shares.sum() / (shares.sum() - 2))
    return Estimate(*(float(special.expit(fit[0] + offset)) for offset in (0, -reach, reach)))


def _balancing_weights(gaps: Values) -> Values:
    """In each band of gap sizes, the side with more prompts is scaled down to the other's count."""
    rarer = np.abs(min(gaps[gaps > 0], gaps[gaps < 0], key=lambda side: (len(side), np.abs(side).sum())))
    if len(rarer) < _FEWEST_ON_A_SIDE:
        return np.where(gaps == 0, 1.0, 0.0)
    edges = np.quantile(rarer, np.linspace(0, 1, min(_MOST_BANDS, len(rarer) // _FEWEST_ON_A_SIDE) + 1)[1:])
    bands = np.searchsorted(edges, np.abs(gaps))
    longer, shorter = (np.bincount(bands, side, len(edges) + 1) for side in (gaps > 0, gaps < 0))
    own = np.where(gaps > 0, longer[bands], shorter[bands])
    return np.where(gaps == 0, 1.0, np.minimum(longer, shorter)[bands] / np.maximum(own, 1))


def distinct_2(texts: Iterable[str]) -> float:
    """The share of word pairs, through all texts, that repeat no earlier one. It falls as there are more words."""
    pairs = [pair for text in texts for pair in itertools.pairwise(_WORD.findall(text.lower()))]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


def _binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def continuous_mean(values: Values) -> Estimate:
    if len(values) < 2:
        return Estimate(float(values[0]) if len(values) else math.nan, math.nan, math.nan)
    centre, reach = float(values.mean()), float(special.stdtrit(len(values) - 1, 0.975) * stats.sem(values))
    return Estimate(centre, centre - reach, centre + reach)
