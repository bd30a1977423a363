"""The metrics of `rloom evaluate`, with 95% intervals. A prompt is one observation, and comparisons are paired."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from rloom.evaluation.comparison import Answer, Systems
from rloom.rewards.functions import nothing_scored

Values = NDArray[np.float64]

Row = Mapping[str, Answer]


_Z = float(special.ndtri(0.975))
_SLOPE_PENALTY = 0.25  # keeps the slope finite where length decides every outcome
_FEWEST_ON_A_SIDE, _MOST_BANDS = 3, 20
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # Chinese and Japanese have no spaces

# Rounding moves a score with its batch, and must not decide between two answers.
_TIE = 1e-6


class Estimate(NamedTuple):
    """A value and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        """Return the metrics `name`, `name_low` and `name_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def excludes(self, value: float) -> bool:
        return self.low > value or self.high < value


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def summarise(
    systems: Systems, rows: Sequence[Row], verdicts: Sequence[Sequence[Any]] | None, rewarded: bool
) -> dict[str, Any]:
    """Return the metrics of each system and of each comparison.

    `verdicts` are the LLM judge's: for each row and each of `systems.pairs`, the outcome and whether it flipped.
    """
    scores = [answer.score for row in rows for answer in row.values()]
    if rewarded and verdicts is None and not len(_known(scores)):
        raise nothing_scored(len(scores))
    comparisons: list[dict[str, Any]] = []
    for number, pair in enumerate(systems.pairs):
        comparisons += _compare(
            pair, rows, rewarded, None if verdicts is None else [verdict_row[number] for verdict_row in verdicts]
        )
    return {
        "baseline": systems.baseline,
        "systems": {name: _describe([row[name] for row in rows if name in row], rewarded) for name in systems.names},
        "comparisons": comparisons,
        # These complete the report's matrix. Rewards give them for free, where the LLM judge would be asked again.
        "other_comparisons": [
            comparison for pair in systems.other_pairs for comparison in _compare(pair, rows, rewarded, None)
        ],
    }


def share(hits: NDArray[np.bool_]) -> Estimate:
    """Estimate a proportion, with Wilson's interval."""
    if not len(hits):
        return UNKNOWN
    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Estimate(float(hits.mean()), float(interval.low), float(interval.high))


def mean(values: Values) -> Estimate:
    """Estimate a mean, with Student's interval; or Wilson's for 0s and 1s, where Student's fails near either end."""
    if _binary(values):
        return share(values == 1)
    return continuous_mean(values)


def continuous_mean(values: Values) -> Estimate:
    """Estimate a mean, with Student's interval."""
    if len(values) < 2:
        return Estimate(float(values[0]) if len(values) else math.nan, math.nan, math.nan)
    centre, half_width = float(values.mean()), float(special.stdtrit(len(values) - 1, 0.975) * stats.sem(values))
    return Estimate(centre, centre - half_width, centre + half_width)


def mean_difference(first: Values, second: Values) -> Estimate:
    """Estimate the mean of the paired differences `first - second`."""
    if _binary(first) and _binary(second):
        return Estimate(*(2 * bound - 1 for bound in win_rate((first - second + 1) / 2)))
    return continuous_mean(first - second)


def win_rate(outcomes: Values) -> Estimate:
    """Estimate the win rate from outcomes of 1, 0.5 and 0.

    The interval is Bonett and Price's: Wald's, with one more win and one more loss. That is too narrow for a handful of
    prompts, so it leaves out 50% only if the exact sign test agrees.
    """
    if not len(outcomes):
        return UNKNOWN
    padded = np.append(outcomes, [0.0, 1.0])
    half_width = _Z * padded.std() / math.sqrt(len(padded))
    low, high = max(0.0, padded.mean() - half_width), min(1.0, padded.mean() + half_width)
    wins, losses = int((outcomes == 1).sum()), int((outcomes == 0).sum())
    if 2 * special.bdtr(min(wins, losses), wins + losses, 0.5) > 0.05:
        low, high = min(low, 0.5), max(high, 0.5)
    return Estimate(float(outcomes.mean()), float(low), float(high))


def length_controlled_win_rate(outcomes: Values, length_gaps: Values) -> Estimate:
    """Estimate the win rate at equal lengths, from logit(outcome) = a + b tanh(gap / the gaps' root mean square).

    The form is that of length-controlled AlpacaEval (Dubois et al. 2024), without its term for a prompt's difficulty.
    Fitted to all prompts, it would take a liking for length of any other form for quality. So they are weighted to
    make the system longer as often as shorter, and by as much. If it is nearly always the longer, or nearly always the
    shorter, there is no estimate.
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
    half_width = _Z * math.sqrt(np.square(influence).sum() * shares.sum() / (shares.sum() - 2))
    return Estimate(*(float(special.expit(fit[0] + offset)) for offset in (0, -half_width, half_width)))


def distinct_2(texts: Iterable[str]) -> float:
    """Return the share of word pairs, through all texts, that repeat no earlier one. It falls with more words."""
    pairs = [pair for text in texts for pair in itertools.pairwise(_WORD.findall(text.lower()))]
    return len(set(pairs)) / len(pairs) if pairs else math.nan


def _compare(
    pair: tuple[str, str], rows: Sequence[Row], rewarded: bool, verdicts: Sequence[Any] | None
) -> Iterator[dict[str, Any]]:
    """Yield a pair's comparison by the reward, and that by the LLM judge. `verdicts` has one for each row."""
    name, rival = pair
    both = [index for index, row in enumerate(rows) if name in row and rival in row]
    answers_a, answers_b = ([rows[index][system] for index in both] for system in pair)
    gaps = np.array([len(a.text) - len(b.text) for a, b in zip(answers_a, answers_b, strict=True)], dtype=float)
    sides = {"system": name, "against": rival}
    if rewarded:
        yield sides | {"judged_by": "reward"} | _by_reward(answers_a, answers_b, gaps)
    if verdicts is not None:
        outcomes, flipped = np.array([verdicts[index] for index in both], dtype=float).reshape(-1, 2).T
        yield sides | {"judged_by": "judge"} | _rates(outcomes, gaps) | {"order_flips": int(flipped.sum())}


def _describe(answers: Sequence[Answer], rewarded: bool) -> dict[str, Any]:
    metrics: dict[str, Any] = {"answers": len(answers)}
    if rewarded:
        scores = _known([answer.score for answer in answers])
        metrics |= mean(scores).named("reward") | {"unscored": len(answers) - len(scores)}
        metrics["rewards"] = {name: _mean([a.rewards[name] for a in answers]) for name in answers[0].rewards}
    measured = [a for a in answers if a.logprob is not None and a.baseline_logprob is not None]
    log_ratios = np.array([(a.logprob or 0) - (a.baseline_logprob or 0) for a in measured])
    kl = continuous_mean(log_ratios)
    return metrics | {
        "mean_tokens": _mean([None if a.token_ids is None else len(a.token_ids) for a in answers]),
        "mean_characters": _mean([len(answer.text) for answer in answers]),
        "ended": _mean([answer.ended for answer in answers]),
        "kl": log_ratios.sum() / sum(len(a.token_ids or ()) for a in measured) if measured else math.nan,
        **kl.named("kl_per_sequence"),
        "distinct_2": distinct_2(answer.text for answer in answers),
    }


def _by_reward(answers_a: Sequence[Answer], answers_b: Sequence[Answer], gaps: Values) -> dict[str, Any]:
    first, second = (np.array([answer.score for answer in answers], dtype=float) for answers in (answers_a, answers_b))
    # The same text ties, unless only one of them ended.
    same = [
        a.text == b.text and (a.ended is False) == (b.ended is False) for a, b in zip(answers_a, answers_b, strict=True)
    ]
    known = ~np.isnan(first + second)
    first = np.where(np.array(same, bool) | np.isclose(first, second, rtol=_TIE, atol=0), second, first)
    outcomes = np.where(known, (np.sign(first - second) + 1) / 2, np.nan)
    return _rates(outcomes, gaps, mean_difference(first[known], second[known]))


def _rates(outcomes: Values, gaps: Values, difference: Estimate | None = None) -> dict[str, Any]:
    known = ~np.isnan(outcomes)
    outcomes, gaps = outcomes[known], gaps[known]
    metrics: dict[str, Any] = {"prompts": len(outcomes), "undecided": int((~known).sum())}
    for name, outcome in (("win", 1), ("tie", 0.5), ("loss", 0)):
        metrics |= share(outcomes == outcome).named(name)
    rate = win_rate(outcomes)
    metrics |= rate.named("win_rate")
    metrics |= length_controlled_win_rate(outcomes, gaps).named("length_controlled_win_rate")
    metrics |= {} if difference is None else difference.named("reward_difference")
    verdict = "within noise" if not rate.excludes(0.5) else "better" if rate.value > 0.5 else "worse"
    return metrics | {"verdict": verdict if len(outcomes) else "unknown"}


def _balancing_weights(gaps: Values) -> Values:
    """Weight the prompts so that, in each band of gap sizes, the larger side is scaled down to the other's count."""
    rarer = np.abs(min(gaps[gaps > 0], gaps[gaps < 0], key=lambda side: (len(side), np.abs(side).sum())))
    if len(rarer) < _FEWEST_ON_A_SIDE:
        return np.where(gaps == 0, 1.0, 0.0)
    edges = np.quantile(rarer, np.linspace(0, 1, min(_MOST_BANDS, len(rarer) // _FEWEST_ON_A_SIDE) + 1)[1:])
    bands = np.searchsorted(edges, np.abs(gaps))
    longer, shorter = (np.bincount(bands, side, len(edges) + 1) for side in (gaps > 0, gaps < 0))
    same_side = np.where(gaps > 0, longer[bands], shorter[bands])
    return np.where(gaps == 0, 1.0, np.minimum(longer, shorter)[bands] / np.maximum(same_side, 1))


def _binary(values: Values) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _known(values: Sequence[float | None]) -> Values:
    array = np.array(values, dtype=float)
    return array[~np.isnan(array)]


def _mean(values: Sequence[float | None]) -> float:
    return float(known.mean()) if len(known := _known(values)) else math.nan
