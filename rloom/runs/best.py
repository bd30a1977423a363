"""Which evaluation was the best, and how long none has been better. The tally is part of a run's summary."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rloom.config.saving import SavingSettings
from rloom.errors import UserError, suggest

WITHOUT_GAIN = "evaluations_without_gain"
_LESS_IS_BETTER = re.compile(r"(loss|perplexity|_ece|_kl|_kl_per_sequence)$")


@dataclass(frozen=True)
class Goal:
    """The figure that says which evaluation was the best."""

    metric: str
    sign: int = 1  # -1 if less is better

    def unless_overruled(self, config: SavingSettings) -> "Goal":
        metric, sign = self.metric, self.sign
        if config.metric_for_best_model:
            metric = "eval_" + config.metric_for_best_model.removeprefix("eval_")
            sign = -1 if _LESS_IS_BETTER.search(metric) else 1
        return Goal(metric, sign if config.greater_is_better is None else 1 if config.greater_is_better else -1)

    def value_in(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise UserError(
                f"`metric_for_best_model` is {self.metric}, but an evaluation has only {', '.join(metrics)}."
                f"{suggest(self.metric, metrics)}"
            )
        return metrics[self.metric]

    def tally(self, summary: Mapping[str, Any], step: int, value: float, threshold: float) -> dict[str, Any]:
        """What changes in the summary. Any gain makes a new best, and only a large one renews the patience."""
        gain = self.sign * (value - summary.get(f"best_{self.metric}", -self.sign * math.inf))
        best = {"best_step": step, f"best_{self.metric}": value} if gain > 0 else {}
        return best | {WITHOUT_GAIN: 0 if gain > threshold else summary.get(WITHOUT_GAIN, 0) + 1}

    def start_was_better(self, summary: Mapping[str, Any]) -> bool:
        """The start has no checkpoint, so it is never `best_step`."""
        initial, best = (summary.get(f"{which}_{self.metric}", math.nan) for which in ("initial", "best"))
        return self.sign * (initial - best) > 0


def is_out_of_patience(summary: Mapping[str, Any], config: SavingSettings) -> bool:
    return summary.get(WITHOUT_GAIN, 0) >= (config.early_stopping_patience or math.inf)


def without_best(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in summary.items() if not name.startswith(("best_", WITHOUT_GAIN))}


def without_evaluations(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in without_best(summary).items() if not re.match("(initial_)?eval_", name)}
