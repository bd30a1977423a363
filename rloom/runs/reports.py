"""Callbacks, and the reports that the coordinator gives them. Each job's reports add its completions or scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rloom.records import Content

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Report:
    """The metrics of one training step or evaluation."""

    step: int  # 0 for the evaluation before training
    metrics: dict[str, float]  # NaN where there was nothing to measure

    def headline(self, prefix: str = "") -> str:
        """Format the main metrics for a line on the terminal. An evaluation's have the prefix `eval_`."""
        return f"loss {self.metrics[f'{prefix}loss']:.4f}"

    def table(self) -> list[dict[str, str]]:
        """Return the rows of a table of an evaluation's metrics, if the headline cannot hold the main ones."""
        return []

    def samples(self, count: int) -> list[dict[str, str]]:
        """Return up to `count` rows of a table for the terminal."""
        return []

    def logged_rows(self) -> dict[str, Iterator[dict[str, Any]]]:
        """Return the lines for the files of the run's folder, by file name."""
        return {}


@dataclass(frozen=True)
class Result:
    """The result of a job: its folder and its summary."""

    output_dir: str
    summary: dict[str, Any]


@dataclass
class Control:
    """What callbacks ask of the training loop, under the names of transformers' TrainerControl.

    The loop saves and stops once the present step is done. It evaluates after `on_step_end`: that of the next step,
    if it is asked later than that.
    """

    should_evaluate: bool = False
    should_save: bool = False
    should_training_stop: bool = False


class Callback:
    """The base class of training callbacks. Override any method, and set the flags of `self.control` to steer the run.

    They run in the coordinator, in the order below. They hear of each step once, even if a recovery does it again.
    """

    control: Control  # the loop sets it

    def on_train_begin(self, config: Any, step: int) -> None:
        """`config` is resolved, and `step` is that of the checkpoint which the run resumes from, or 0."""

    def on_step_begin(self, step: int) -> None: ...

    def on_step_end(self, report: Report) -> None:
        """The weights are updated. The report still lacks the step's times and its evaluation."""

    def on_evaluation(self, report: Report) -> None: ...

    def on_step(self, report: Report) -> None:
        """The step is in the logs, with all of its metrics."""

    def on_save(self, step: int) -> None:
        """The checkpoint of this step is complete. It was written in the background, perhaps over several steps."""

    def on_train_end(self, result: Result) -> None: ...


def prompt_excerpt(prompt: Content) -> str:
    text = prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt[-1:])
    return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]


def response_excerpt(text: str, score: float = math.nan) -> str:
    excerpt = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    return excerpt if math.isnan(score) else f"({score:.2f}) {excerpt}"
