"""The bridge from the training loop's events to transformers' TrainerCallbacks and its TrainerState."""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from transformers import TrainerCallback, TrainerControl, TrainerState

from rloom.errors import UserError
from rloom.runs.reports import Callback, Control, Report, Result

_IN_WORKERS = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_prediction_step", "on_predict")
_HELD_BY_WORKERS = ("model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
_LATEST = ("epoch", "num_tokens", "learning_rate", "grad_norm")  # the others are means since the last log


def check_callback(callback: object) -> None:
    """Refuse a callback that is not of one of the two kinds, or that needs what only the workers have."""
    name = type(callback).__name__
    if isinstance(callback, TrainerCallback) == isinstance(callback, Callback):
        raise UserError(
            f"The callback {name} must derive from either transformers' `TrainerCallback` or rloom's `Callback`. "
            "It cannot have both, since their events share names but take other arguments."
        )
    if isinstance(callback, Callback):
        return
    for event, default in inspect.getmembers(TrainerCallback, inspect.isfunction):
        if event.startswith("on_") and (own := getattr(type(callback), event)) is not default:
            required = [key for key, p in inspect.signature(own).parameters.items() if p.default is p.empty]
            if lacking := [event] * (event in _IN_WORKERS) + [key for key in required if key in _HELD_BY_WORKERS]:
                raise UserError(
                    f"The callback {name} needs `{lacking[0]}`, and the model lives in Ray's workers, out of a "
                    "callback's reach. Use `on_step_end` or `on_log`; for the weights, `on_save` and `rloom export`; "
                    "and for samples, `log_completions`."
                )


class CallbackBridge(Callback):
    """An rloom callback that keeps a `TrainerState`, and calls TrainerCallbacks. Steps count updates, as in TRL."""

    def __init__(
        self, callbacks: Sequence[TrainerCallback], args: Any, state: TrainerState, processing_class: Any
    ) -> None:
        self._callbacks, self._args, self._state, self._processing_class = callbacks, args, state, processing_class
        self._flags, self.control = TrainerControl(), Control()
        self._unlogged: dict[str, list[float]] = defaultdict(list)
        self._is_in_epoch = False
        self.losses: list[float] = []

    def on_train_begin(self, config: Any, step: int) -> None:
        self._updates, self._steps = getattr(config, "updates_per_step", 1), config.max_steps
        self._every = math.ceil(config.logging_steps * (self._steps if config.logging_steps < 1 else 1))
        state = self._state
        state.global_step, state.max_steps, state.epoch = step * self._updates, self._steps * self._updates, 0.0
        state.logging_steps, state.num_train_epochs = self._every * self._updates, math.ceil(config.num_train_epochs)
        self.call("on_train_begin")

    def on_step_begin(self, step: int) -> None:
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.call("on_epoch_begin")
        self.call("on_step_begin")

    def on_step_end(self, report: Report) -> None:
        state, metrics = self._state, report.metrics
        state.global_step, state.epoch = report.step * self._updates, metrics["epoch"]
        for name, value in metrics.items():
            self._unlogged[name] += [value] * math.isfinite(value)
        self.losses += [metrics["loss"]] * math.isfinite(metrics["loss"])
        self.call("on_step_end")
        if self._flags.should_log or report.step % self._every == 0:
            measured = {name: values for name, values in self._unlogged.items() if values}
            self.log({name: float(v[-1] if name in _LATEST else np.mean(v)) for name, v in measured.items()})
            self._unlogged.clear()
        ended = int(metrics["epoch"]) > int(metrics["epoch"] * (report.step - 1) / report.step + 1e-9)
        if ended or report.step == self._steps or self.control.should_training_stop:
            self._is_in_epoch = False
            self.call("on_epoch_end")

    def on_evaluation(self, report: Report) -> None:
        self.log(report.metrics | {"epoch": self._state.epoch or 0.0})
        self.call("on_evaluate", metrics=dict(report.metrics))

    def on_save(self, step: int) -> None:
        self.call("on_save")

    def on_train_end(self, result: Result) -> None:
        self.call("on_train_end")

    def log(self, logs: dict[str, float]) -> None:
        self._state.log_history.append(logs | {"step": self._state.global_step})
        self._flags.should_log = False
        self.call("on_log", logs=logs)

    def call(self, event: str, **arguments: Any) -> None:
        """Give each callback the event, and pass on to the loop what they ask for."""
        arguments |= dict.fromkeys(_HELD_BY_WORKERS) | {"processing_class": self._processing_class}
        for callback in self._callbacks:
            self._flags = getattr(callback, event)(self._args, self._state, self._flags, **arguments) or self._flags
        if self._flags.should_epoch_stop:
            raise UserError("A callback sets `should_epoch_stop`, and rloom skips no rows. Set `should_training_stop`.")
        for flag in (field.name for field in fields(Control) if getattr(self._flags, field.name)):
            setattr(self.control, flag, True)
            setattr(self._flags, flag, False)
