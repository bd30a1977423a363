"""What rewards return, and how they become one score for each completion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rloom.config.scoring import RewardSettings
from rloom.records import Group, PerSample, SampleMask, in_step_order

TRUNCATED = "reward_model/truncated"


@dataclass(frozen=True)
class ModelScores:
    values: PerSample
    truncated: int  # inputs that were cut to the reward model's limit


@dataclass(frozen=True)
class FunctionScores:
    values: list[PerSample]  # one array for each function that was called
    columns: dict[str, list[Any]]  # from `log_extra`: one value for each completion
    metrics: dict[str, list[float]]  # from `log_metric`


@dataclass(frozen=True)
class Scores:
    total: PerSample  # NaN where no reward had an opinion
    by_reward: dict[str, PerSample]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


def join_scores(parts: Sequence[Sequence[Group]], scores: Sequence[Scores]) -> Scores:
    """Of a step that was scored in parts."""
    by_reward = {name: in_step_order(parts, [own.by_reward[name] for own in scores]) for name in scores[0].by_reward}
    places = np.arange(sum(own.total.size for own in scores)).reshape(-1, scores[0].total.shape[1])
    order, columns = in_step_order(parts, [places]).flatten(), {}
    for name in dict.fromkeys(name for own in scores for name in own.columns):
        cells = [cell for own in scores for cell in own.columns.get(name, [None] * own.total.size)]
        columns[name] = [cells[place] for place in order]
    metrics = {}
    for name in dict.fromkeys(name for own in scores for name in own.metrics):
        figures, sizes = zip(
            *((own.metrics[name], len(own.total)) for own in scores if name in own.metrics), strict=True
        )
        metrics[name] = sum(figures) if name == TRUNCATED else float(np.average(figures, weights=sizes))
    return Scores(in_step_order(parts, [own.total for own in scores]), by_reward, columns, metrics)


def mix(rewards: list[PerSample], ended: SampleMask, config: RewardSettings) -> PerSample:
    """The weighted sum without the missing rewards, clamped, minus the penalty for not ending."""
    stacked = np.stack(rewards, axis=-1)
    total = np.nansum(stacked * np.array(config.reward_weights or 1.0), axis=-1)
    total[np.isnan(stacked).all(axis=-1)] = np.nan
    if config.reward_clip_range is not None:
        total = total.clip(*config.reward_clip_range)
    return total - (getattr(config, "missing_eos_penalty", None) or 0.0) * ~ended  # only jobs that sample have it
