"""What the coordinator tells its callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rloom import records
from rloom.records import Group, PerSample
from rloom.rewards.scores import Scores


@dataclass(frozen=True)
class Report:
    step: int  # 0 for the evaluation before training
    metrics: dict[str, float]  # NaN where there was nothing to measure
    groups: Sequence[Group]
    scores: Scores
    advantages: PerSample | None = None  # None in an evaluation


@dataclass(frozen=True)
class Result:
    output_dir: str
    summary: dict[str, Any]


class Callback:
    """Override either method. They run in the coordinator; a step's evaluation is reported before the step."""

    def on_step(self, report: Report) -> None: ...

    def on_evaluation(self, report: Report) -> None: ...


def rollout_metrics(groups: Sequence[Group], scores: Scores) -> dict[str, float]:
    """The figures that training and evaluation share, under TRL's names."""
    lengths, ended = records.lengths(groups), records.ended(groups)
    metrics = {"reward": _mean(scores.total), "reward_std": _std(scores.total)}
    for name, values in scores.by_reward.items():
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean(values), _std(values)
        metrics[f"rewards/{name}/missing"] = int(np.isnan(values).sum())
    return (
        scores.metrics
        | metrics
        | {
            "frac_reward_zero_std": float(np.mean([not _std(group) > 1e-8 for group in scores.total])),
            "completions/unscored": int(np.isnan(scores.total).sum()),
            "completions/mean_length": float(lengths.mean()),
            "completions/min_length": int(lengths.min()),
            "completions/max_length": int(lengths.max()),
            "completions/clipped_ratio": float(1 - ended.mean()),
            "completions/mean_terminated_length": _mean(np.where(ended, lengths, np.nan)),
            "completions/tokens": int(lengths.sum()),
        }
    )


def _mean(values: PerSample) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _std(values: PerSample) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan
