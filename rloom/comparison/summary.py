"""The figures of `rloom evaluate`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rloom.comparison import statistics
from rloom.comparison.statistics import Estimate, Values
from rloom.comparison.systems import Answer, Systems

Row = Mapping[str, Answer]

# Rounding moves a score with its batch, and must not decide between two answers.
_TIE = 1e-6


def summarise(
    systems: Systems, rows: Sequence[Row], verdicts: Sequence[Sequence[Any]] | None, rewarded: bool
) -> dict[str, Any]:
    """`verdicts` are the language model's: for each row and each of `systems.pairs`, the outcome and if it flipped."""
    comparisons: list[dict[str, Any]] = []
    for number, pair in enumerate(systems.pairs):
        comparisons += _compare(pair, rows, rewarded, None if verdicts is None else [own[number] for own in verdicts])
    return {
        "baseline": systems.baseline,
        "systems": {name: _describe([row[name] for row in rows if name in row], rewarded) for name in systems.names},
        "comparisons": comparisons,
        # They complete the report's matrix. Scores give them for nothing, where a language model would be asked again.
        "other_comparisons": [own for pair in systems.other_pairs for own in _compare(pair, rows, rewarded, None)],
    }


def _compare(
    pair: tuple[str, str], rows: Sequence[Row], rewarded: bool, verdicts: Sequence[Any] | None
) -> Iterator[dict[str, Any]]:
    """Once for each kind of judge. `verdicts` has one for each row."""
    name, rival = pair
    both = [at for at, row in enumerate(rows) if name in row and rival in row]
    ours, theirs = ([rows[at][system] for at in both] for system in pair)
    gaps = np.array([len(a.text) - len(b.text) for a, b in zip(ours, theirs, strict=True)], dtype=float)
    sides = {"system": name, "against": rival}
    if rewarded:
        yield sides | {"judged_by": "reward"} | _by_reward(ours, theirs, gaps)
    if verdicts is not None:
        outcomes, flipped = np.array([verdicts[at] for at in both], dtype=float).reshape(-1, 2).T
        yield sides | {"judged_by": "judge"} | _rates(outcomes, gaps) | {"order_flips": int(flipped.sum())}


def _describe(answers: Sequence[Answer], rewarded: bool) -> dict[str, Any]:
    figures: dict[str, Any] = {"answers": len(answers)}
    if rewarded:
        scores = _known([answer.score for answer in answers])
        figures |= statistics.mean(scores).named("reward") | {"unscored": len(answers) - len(scores)}
        figures["rewards"] = {name: _mean([a.rewards[name] for a in answers]) for name in answers[0].rewards}
    measured = [a for a in answers if a.logprob is not None and a.baseline_logprob is not None]
    log_ratios = np.array([(a.logprob or 0) - (a.baseline_logprob or 0) for a in measured])
    kl = statistics.continuous_mean(log_ratios)
    return figures | {
        "mean_tokens": _mean([None if a.token_ids is None else len(a.token_ids) for a in answers]),
        "mean_characters": _mean([len(answer.text) for answer in answers]),
        "ended": _mean([answer.ended for answer in answers]),
        "kl": log_ratios.sum() / sum(len(a.token_ids or ()) for a in measured) if measured else math.nan,
        **kl.named("kl_per_sequence"),
        "distinct_2": statistics.distinct_2(answer.text for answer in answers),
    }


def _by_reward(ours: Sequence[Answer], theirs: Sequence[Answer], gaps: Values) -> dict[str, Any]:
    first, second = (np.array([answer.score for answer in own], dtype=float) for own in (ours, theirs))
    # The same text ties, unless only one of them ended.
    same = [a.text == b.text and (a.ended is False) == (b.ended is False) for a, b in zip(ours, theirs, strict=True)]
    known = ~np.isnan(first + second)
    first = np.where(np.array(same, bool) | np.isclose(first, second, rtol=_TIE, atol=0), second, first)
    outcomes = np.where(known, (np.sign(first - second) + 1) / 2, np.nan)
    return _rates(outcomes, gaps, statistics.mean_difference(first[known], second[known]))


def _rates(outcomes: Values, gaps: Values, difference: Estimate | None = None) -> dict[str, Any]:
    known = ~np.isnan(outcomes)
    outcomes, gaps = outcomes[known], gaps[known]
    figures: dict[str, Any] = {"prompts": len(outcomes), "undecided": int((~known).sum())}
    for name, outcome in (("win", 1), ("tie", 0.5), ("loss", 0)):
        figures |= statistics.share(outcomes == outcome).named(name)
    rate = statistics.win_rate(outcomes)
    figures |= rate.named("win_rate")
    figures |= statistics.length_controlled_win_rate(outcomes, gaps).named("length_controlled_win_rate")
    figures |= {} if difference is None else difference.named("reward_difference")
    verdict = "within noise" if not rate.excludes(0.5) else "better" if rate.value > 0.5 else "worse"
    return figures | {"verdict": verdict if len(outcomes) else "unknown"}


def _known(values: Sequence[float | None]) -> Values:
    array = np.array(values, dtype=float)
    return array[~np.isnan(array)]


def _mean(values: Sequence[float | None]) -> float:
    return float(known.mean()) if len(known := _known(values)) else math.nan
