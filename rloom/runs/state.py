"""The coordinator's training state: the summary so far, the best evaluation, and when to evaluate and to save."""

import logging
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from rloom.config.outputs import SavingSettings
from rloom.config.schema import TrainingConfig
from rloom.errors import RunError, UserError, suggest
from rloom.runs.reports import Report

log = logging.getLogger(__name__)

WITHOUT_GAIN = "evaluations_without_gain"
_LESS_IS_BETTER = re.compile(r"(loss|perplexity|_ece|_kl|_kl_per_sequence)$")


@dataclass(frozen=True)
class BestMetric:
    """The metric that says which evaluation was the best, and its direction."""

    metric: str
    sign: int = 1  # -1 if less is better

    def with_overrides(self, config: SavingSettings) -> "BestMetric":
        """Apply the config's `metric_for_best_model` and `greater_is_better` to this default."""
        metric, sign = self.metric, self.sign
        if config.metric_for_best_model:
            metric = "eval_" + config.metric_for_best_model.removeprefix("eval_")
            sign = -1 if _LESS_IS_BETTER.search(metric) else 1
        return BestMetric(metric, sign if config.greater_is_better is None else 1 if config.greater_is_better else -1)

    def value_in(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise UserError(
                f"`metric_for_best_model` is {self.metric}, but an evaluation has only {', '.join(metrics)}."
                f"{suggest(self.metric, metrics)}"
            )
        return metrics[self.metric]

    def updated(self, summary: Mapping[str, Any], step: int, value: float, threshold: float) -> dict[str, Any]:
        """Return the summary's changes after an evaluation.

        Any gain makes a new best, and only a gain above `threshold` renews the patience.
        """
        gain = self.sign * (value - summary.get(f"best_{self.metric}", -self.sign * math.inf))
        best = {"best_step": step, f"best_{self.metric}": value} if gain > 0 else {}
        return best | {WITHOUT_GAIN: 0 if gain > threshold else summary.get(WITHOUT_GAIN, 0) + 1}

    def start_was_better(self, summary: Mapping[str, Any]) -> bool:
        """Whether the untrained model beat every later evaluation. It has no checkpoint, so it is never `best_step`."""
        initial, best = (summary.get(f"{which}_{self.metric}", math.nan) for which in ("initial", "best"))
        return self.sign * (initial - best) > 0


def is_out_of_patience(summary: Mapping[str, Any], config: SavingSettings) -> bool:
    """Whether `early_stopping_patience` evaluations in a row have brought no gain."""
    return summary.get(WITHOUT_GAIN, 0) >= (config.early_stopping_patience or math.inf)


def without_best(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in summary.items() if not name.startswith(("best_", WITHOUT_GAIN))}


def without_evaluations(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in without_best(summary).items() if not re.match("(initial_)?eval_", name)}


class TrainState:
    """The coordinator's state of a training run, which is saved with each checkpoint."""

    def __init__(
        self,
        config: TrainingConfig,
        steps_per_epoch: Fraction,
        evaluates: bool,
        tokens: str,
        best_metric: BestMetric,
        evaluates_first: bool = True,
    ) -> None:
        """`tokens` names the metric that holds a step's tokens.

        A `metric_for_best_model` that the user names is checked at step 0.
        """
        assert config.max_steps is not None
        self.config, self.steps = config, config.max_steps
        self._steps_per_epoch, self._tokens = steps_per_epoch, tokens
        self.evaluates, self._evaluates_first = evaluates, evaluates_first or bool(config.metric_for_best_model)
        self.best_metric = best_metric.with_overrides(config)
        self.restore({})

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save with a checkpoint."""
        return {"summary": self.summary}

    def restore(self, state: Mapping[str, Any], same_folder: bool = True) -> None:
        """Load the state of a checkpoint.

        Unless it is in the `same_folder`, the best evaluation is dropped, since another run has its checkpoint.
        """
        kept = _summary_in(state)
        self.summary: dict[str, Any] = {"train_time": 0.0} | (kept if same_folder else without_best(kept))
        self._since_last_step: dict[str, float] = {}
        self._skipped_in_a_row = 0
        self.start_clock()

    def forget_evaluations(self) -> None:
        self.summary = without_evaluations(self.summary)

    def use_eval_metrics_of(self, state: Mapping[str, Any]) -> None:
        """Put the `eval_` metrics of a checkpoint's state into the summary."""
        self.summary |= {name: value for name, value in _summary_in(state).items() if name.startswith("eval_")}

    @property
    def is_out_of_patience(self) -> bool:
        return is_out_of_patience(self.summary, self.config)

    def start_clock(self) -> None:
        self._step_ended = time.perf_counter()

    def epoch(self, step: int) -> float:
        return float(step / self._steps_per_epoch)

    def tokens_after(self, step_tokens: float) -> int:
        """Return the run's token count, including the step that is about to be recorded."""
        return self.summary.get("num_tokens", 0) + int(step_tokens)

    def evaluation_due(self, step: int) -> bool:
        if not self.evaluates:
            return False
        if step == 0:
            return self._evaluates_first
        return step == self.steps or self._is_due(step, self.config.eval_steps)

    def save_due(self, step: int) -> bool:
        every = "epoch" if self.config.save_strategy == "epoch" else self.config.save_steps
        return self.summary.get("best_step") == step or self._is_due(step, every)

    def check_skipped_steps(self) -> None:
        """Raise if `max_skipped_steps` steps in a row had a gradient that was not finite."""
        if self._skipped_in_a_row >= self.config.max_skipped_steps:
            raise RunError(
                f"The gradient was not finite in {self._skipped_in_a_row} steps in a row (`max_skipped_steps`). "
                "Lower `learning_rate`, or check the rewards and the data for huge values."
            )

    def _is_due(self, step: int, every: float | str | None) -> bool:
        if isinstance(every, str):
            return int(self.epoch(step)) > int(self.epoch(step - 1))
        return step % math.ceil(every * self.steps if every < 1 else every) == 0 if every else False

    def record_evaluation(self, report: Report) -> None:
        """Record an evaluation as the initial one, or keep it for its step's report and update the best one."""
        value = self.best_metric.value_in(report.metrics)
        if report.step == 0:
            self.summary |= {f"initial_{name}": value for name, value in report.metrics.items()}
        else:
            self._since_last_step |= report.metrics
            self.summary |= self.best_metric.updated(
                self.summary, report.step, value, self.config.early_stopping_threshold
            )

    def record_step(self, report: Report) -> Report:
        """Add a step to the summary. Return its report with the times and the metrics of its evaluation."""
        now = time.perf_counter()
        step_time, self._step_ended = now - self._step_ended, now
        metrics = {"step_time": step_time, "epoch": self.epoch(report.step)} | report.metrics | self._since_last_step
        self._since_last_step = {}
        skipped = not math.isfinite(metrics["grad_norm"])
        if skipped:
            log.warning("The gradient of step %d is not finite, so that update was skipped.", report.step)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        metrics["skipped_steps"] = self.summary.get("skipped_steps", 0) + skipped
        train_time = step_time - metrics.get("time/evaluate", 0.0)
        metrics["tokens_per_second"] = metrics[self._tokens] / train_time
        self.summary |= {name: value for name, value in metrics.items() if not name.startswith("time/")}
        self.summary |= {"steps": report.step, "train_time": self.summary["train_time"] + train_time}
        return replace(report, metrics=metrics)


def _summary_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in state.get("summary", {}).items()}
