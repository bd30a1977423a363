"""The metrics of `rloom evaluate`, with 95% intervals. A prompt is one observation, and comparisons are paired."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from rloom.episodes.metrics import episode_metrics, summed_counts
from rloom.evaluation.comparison import Answer, Row, Systems
from rloom.intervals import UNKNOWN, Estimate, Values, Z, continuous_mean, is_binary, share
from rloom.rewards import pass_rates
from rloom.rewards.functions import Scores, nothing_scored

Samples = Sequence[Sequence[Answer]]  # one system's, by prompt

_SLOPE_PENALTY = 0.25  # keeps the slope finite where length decides every outcome
_FEWEST_ON_A_SIDE, _MOST_BANDS = 3, 20
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")  # Chinese and Japanese have no spaces

# Rounding moves a score with its batch, and must not decide between two answers.
_TIE = 1e-6


def summarise(
    systems: Systems,
    rows: Sequence[Row],
    verdicts: Sequence[Sequence[Any]] | None,
    rewarded: bool,
    pass_threshold: float = pass_rates.DEFAULT_THRESHOLD,
    sets: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the metrics of each system and of each comparison, over all rows and for each of several sets.

    `verdicts` are the LLM judge's: for each row and each of `systems.pairs`, the outcome and whether it flipped.
    `sets` names each row's set.
    """
    scores = _scores([[answer] for row in rows for answers in row.values() for answer in answers])
    if rewarded and verdicts is None and np.isnan(scores.total).all():
        raise nothing_scored(scores.total.size)

    def of_rows(numbers: Sequence[int]) -> dict[str, Any]:
        chosen, comparisons = [rows[number] for number in numbers], list[dict[str, Any]]()
        for place, pair in enumerate(systems.pairs):
            judged = None if verdicts is None else [verdicts[number][place] for number in numbers]
            comparisons += _compare(pair, chosen, rewarded, judged)
        samples = {name: [row[name] for row in chosen if name in row] for name in systems.names}
        return {
            "systems": {name: _describe(own, rewarded, pass_threshold) for name, own in samples.items() if own},
            "comparisons": comparisons,
        }

    summary = {"baseline": systems.baseline} | of_rows(range(len(rows)))
    # These complete the report's matrix. Rewards give them for free, where the LLM judge would be asked again.
    summary["other_comparisons"] = [
        comparison for pair in systems.other_pairs for comparison in _compare(pair, rows, rewarded, None)
    ]
    if len(names := dict.fromkeys(sets)) > 1:
        summary["sets"] = {name: of_rows([n for n, own in enumerate(sets) if own == name]) for name in names}
    if rewarded:
        shown = {"rewards": pass_rates.named_rewards(scores), "passes": pass_rates.verifiable(scores, pass_threshold)}
        summary["shown"] = shown
    return summary


def mean_difference(first: Values, second: Values) -> Estimate:
    """Estimate the mean of the paired differences `first - second`."""
    if is_binary(first) and is_binary(second):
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
    half_width = Z * padded.std() / math.sqrt(len(padded))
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
    half_width = Z * math.sqrt(np.square(influence).sum() * shares.sum() / (shares.sum() - 2))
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
    ours, theirs = ([rows[index][system] for index in both] for system in pair)
    sides = {"system": name, "against": rival}
    if rewarded:
        yield sides | {"judged_by": "reward"} | _by_reward(ours, theirs)
    if verdicts is not None:
        outcomes, flipped = np.array([verdicts[index] for index in both], dtype=float).reshape(-1, 2).T
        gaps = _lengths([answers[:1] for answers in ours]) - _lengths([answers[:1] for answers in theirs])
        yield sides | {"judged_by": "judge"} | _rates(outcomes, gaps) | {"order_flips": int(flipped.sum())}


def _describe(samples: Samples, rewarded: bool, pass_threshold: float) -> dict[str, Any]:
    answers = [answer for own in samples for answer in own]
    metrics: dict[str, Any] = {"answers": len(answers)}
    if rewarded:
        scores = _scores(samples)
        metrics |= pass_rates.score_metrics(scores, pass_threshold) | {"unscored": int(np.isnan(scores.total).sum())}
        metrics["rewards"] = {name: metrics[f"rewards/{name}/mean"] for name in scores.by_reward}
    metrics |= episode_metrics(summed_counts(answer.episode["counts"] for answer in answers if answer.episode))
    logprobs = np.array([[(answer.logprob, answer.baseline_logprob) for answer in own] for own in samples], float)
    log_ratios = logprobs[..., 0] - logprobs[..., 1]
    measured = list(itertools.compress(answers, ~np.isnan(log_ratios).ravel()))
    return metrics | {
        "mean_tokens": _mean([None if a.token_ids is None else len(a.token_ids) for a in answers]),
        "mean_characters": _mean([len(answer.text) for answer in answers]),
        "ended": _mean([answer.ended for answer in answers]),
        "kl": np.nansum(log_ratios) / sum(len(a.token_ids or ()) for a in measured) if measured else math.nan,
        **continuous_mean(_known([_mean(own) for own in log_ratios])).named("kl_per_sequence"),
        "distinct_2": distinct_2(own[0].text for own in samples),
    }


def _scores(samples: Samples) -> Scores:
    by_reward = {
        name: np.array([[answer.rewards[name] for answer in own] for own in samples], float)
        for name in samples[0][0].rewards
    }
    return Scores(np.array([[answer.score for answer in own] for own in samples], float), by_reward)


def _lengths(samples: Samples) -> Values:
    return np.array([_mean([len(answer.text) for answer in own]) for own in samples])


def _by_reward(ours: Samples, theirs: Samples) -> dict[str, Any]:
    """Compare two systems by each prompt's mean score."""
    first, second = (np.array([_mean([answer.score for answer in own]) for own in side]) for side in (ours, theirs))
    # The same texts tie, unless only one of them ended.
    texts = ([sorted((a.text, a.ended is False) for a in own) for own in side] for side in (ours, theirs))
    same = [a == b for a, b in zip(*texts, strict=True)]
    known = ~np.isnan(first + second)
    first = np.where(np.array(same, bool) | np.isclose(first, second, rtol=_TIE, atol=0), second, first)
    outcomes = np.where(known, (np.sign(first - second) + 1) / 2, np.nan)
    return _rates(outcomes, _lengths(ours) - _lengths(theirs), mean_difference(first[known], second[known]))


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


def _known(values: Sequence[float | None]) -> Values:
    array = np.array(values, dtype=float)
    return array[~np.isnan(array)]


def _mean(values: Sequence[float | None]) -> float:
    return float(known.mean()) if len(known := _known(values)) else math.nan
