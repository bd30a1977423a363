"""What a run shows: a live bar on a terminal, plain lines anywhere else."""

import logging
import math
import re
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rloom.records import Content
from rloom.runs.reports import Callback, Report

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SHOWN_CHARACTERS = 300

console = Console(markup=False, emoji=False, highlight=False)


def harmless(text: str) -> str:
    """Control characters as escapes, so that a prompt or a completion cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str, style: str | None = None) -> None:
    console.print(harmless(text), style=style, soft_wrap=True)


def show_messages() -> None:
    """Print rloom's log, unless the program around it has set up logging of its own."""
    logger = logging.getLogger("rloom")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False  # some libraries give the root logger a handler when they are imported


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        say(("Warning: " if warns else "") + record.getMessage(), "yellow" if warns else None)


def show_samples(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not console.is_terminal:
        for row in rows:
            say("\n".join(f"  {heading}: {cell!r}" for heading, cell in zip(headings, row, strict=True)) + "\n")
        return
    table = Table(*headings, show_lines=True)
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    console.print(table)


def prompt_excerpt(prompt: Content) -> str:
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return text if len(text) <= _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]


def completion_excerpt(report: Report, group: int) -> str:
    """A group's first completion, after its score."""
    text = report.groups[group].completions[0].text
    cut = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    return f"({report.scores.total[group, 0]:.2f}) {cut}"


class ProgressDisplay(Callback):
    def __init__(self, steps: int, samples: int) -> None:
        self._steps, self._samples = steps, samples
        self._recent_times: deque[float] = deque(maxlen=20)
        line = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(bar_width=12), line, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task(f"step 0/{steps}", total=steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.stop()

    def on_step(self, report: Report) -> None:
        metrics = report.metrics
        self._recent_times.append(metrics["step_time"])
        left = (self._steps - report.step) * sum(self._recent_times) / len(self._recent_times)
        line = (
            f"step {report.step}/{self._steps}  {_reward_and_kl(metrics)}  "
            f"{metrics['tokens_per_second']:.0f} tokens/s  {timedelta(seconds=math.ceil(left))} left"
        )
        self._bar.update(self._task, completed=report.step, description=line)
        if not console.is_terminal:
            say(line)

    def on_evaluation(self, report: Report) -> None:
        say(f"evaluation at step {report.step}: {_reward_and_kl(report.metrics, 'eval_')}", "bold")
        shown = range(min(self._samples, len(report.groups)))
        rows = [(prompt_excerpt(report.groups[n].prompt.content), completion_excerpt(report, n)) for n in shown]
        if rows:
            show_samples(("prompt", "(reward) completion"), rows)


def _reward_and_kl(metrics: dict[str, float], prefix: str = "") -> str:
    kl = metrics.get(f"{prefix}kl")
    return f"reward {metrics[f'{prefix}reward']:.3f}" + ("" if kl is None else f"  kl {kl:z.4f}")
