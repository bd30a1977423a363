"""The coordinator's book-keeping: when to evaluate, how long things took, and the summary so far."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

from rloom.config.schema import TrainingConfig
from rloom.errors import RunError
from rloom.runs.best import Goal, is_out_of_patience, without_best, without_evaluations
from rloom.runs.reports import Report
from rloom.runs.timeline import COORDINATOR, Span

log = logging.getLogger(__name__)
Item = TypeVar("Item")


class Journal:
    def __init__(
        self,
        config: TrainingConfig,
        steps_per_epoch: Fraction,
        evaluates: bool,
        tokens: str,
        goal: Goal,
        evaluates_first: bool = True,
    ) -> None:
        """`tokens` names the metric that holds a step's tokens. A goal that the user names is checked at step 0."""
        assert config.max_steps is not None
        self.config, self.steps = config, config.max_steps
        self._steps_per_epoch, self._tokens = steps_per_epoch, tokens
        self._evaluates, self._evaluates_first = evaluates, evaluates_first or bool(config.metric_for_best_model)
        self.goal = goal.unless_overruled(config)
        self._phases: list[Span] = []
        self.restore({})

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"summary": self.summary}

    def restore(self, state: Mapping[str, Any], is_own: bool = True) -> None:
        """Unless the checkpoint `is_own`, the best one is in another run's folder."""
        kept = _summary_in(state)
        self.summary: dict[str, Any] = {"train_time": 0.0} | (kept if is_own else without_best(kept))
        self._since_last_step: dict[str, float] = {}
        self._skipped_in_a_row = 0
        self.start_clock()

    def forget_evaluations(self) -> None:
        self.summary = without_evaluations(self.summary)

    def show_evaluation_of(self, state: Mapping[str, Any]) -> None:
        self.summary |= {name: value for name, value in _summary_in(state).items() if name.startswith("eval_")}

    @property
    def is_out_of_patience(self) -> bool:
        return is_out_of_patience(self.summary, self.config)

    def start_clock(self) -> None:
        self._step_ended = time.perf_counter()

    def epoch(self, step: int) -> float:
        return float(step / self._steps_per_epoch)

    def tokens_after(self, step_tokens: float) -> int:
        """The run's count, with those of the step that is about to be recorded."""
        return self.summary.get("num_tokens", 0) + int(step_tokens)

    def evaluation_due(self, step: int) -> bool:
        if not self._evaluates:
            return False
        if step == 0:
            return self._evaluates_first
        return step == self.steps or self._comes_round(step, self.config.eval_steps)

    def save_due(self, step: int) -> bool:
        every = "epoch" if self.config.save_strategy == "epoch" else self.config.save_steps
        return self.summary.get("best_step") == step or self._comes_round(step, every)

    def check_skipped_steps(self) -> None:
        if self._skipped_in_a_row >= self.config.max_skipped_steps:
            raise RunError(
                f"The gradient was not finite in {self._skipped_in_a_row} steps in a row (`max_skipped_steps`). "
                "Lower `learning_rate`, or check the rewards and the data for huge values."
            )

    def _comes_round(self, step: int, every: float | str | None) -> bool:
        if isinstance(every, str):
            return int(self.epoch(step)) > int(self.epoch(step - 1))
        return step % math.ceil(every * self.steps if every < 1 else every) == 0 if every else False

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began, start = time.time(), time.perf_counter()
        yield
        name, seconds = f"time/{phase}", time.perf_counter() - start
        self._since_last_step[name] = self._since_last_step.get(name, 0.0) + seconds
        self._phases.append(Span(COORDINATOR, 0, phase, began, began + seconds))

    def take_phases(self) -> list[Span]:
        phases, self._phases = self._phases, []
        return phases

    def timing_waits(self, phase: str, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            with self.timing(phase):
                item = next(items, None)
            if item is None:
                return
            yield item

    def record_evaluation(self, report: Report) -> None:
        value = self.goal.value_in(report.metrics)
        if report.step == 0:
            self.summary |= {f"initial_{name}": value for name, value in report.metrics.items()}
        else:
            self._since_last_step |= report.metrics
            self.summary |= self.goal.tally(self.summary, report.step, value, self.config.early_stopping_threshold)

    def record_step(self, report: Report) -> Report:
        """The report, with the times and with the figures of the step's evaluation."""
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
