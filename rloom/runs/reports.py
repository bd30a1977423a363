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


class Callback:
    """The base class of training callbacks. Override either method.

    They run in the coordinator. A step's evaluation is reported before the step.
    """

    def on_step(self, report: Report) -> None: ...

    def on_evaluation(self, report: Report) -> None: ...


def prompt_excerpt(prompt: Content) -> str:
    text = prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt[-1:])
    return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]


def response_excerpt(text: str, score: float) -> str:
    excerpt = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    return excerpt if math.isnan(score) else f"({score:.2f}) {excerpt}"
