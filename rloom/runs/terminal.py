"""Terminal output: a live bar on a terminal, and plain lines anywhere else.

Control characters in users' text are escaped, so that it can drive neither.
"""

import logging
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from rloom.runs.reports import Callback, Report

# Control characters, bidirectional overrides, and the halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

console = Console(markup=False, emoji=False, highlight=False)


def escape_controls(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    """Escape control characters, and what the terminal cannot encode, which would otherwise end the run."""
    return escape_controls(text).encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(text: str, style: str | None = None) -> None:
    """Print a line, with its control characters escaped."""
    console.print(printable(text), style=style, soft_wrap=True)


def show_messages() -> None:
    """Print rloom's log, unless the program around it has set up logging of its own."""
    logger = logging.getLogger("rloom")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False  # some libraries give the root logger a handler when they are imported


@contextmanager
def quietly(name: str, level: int) -> Iterator[None]:
    """Suppress the named logger's messages below `level`, within the block."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def show_samples(samples: Sequence[Mapping[str, str]]) -> None:
    """Print samples, as a table on a terminal. Each sample maps the same headings to its cells."""
    if not console.is_terminal:
        for sample in samples:
            say("\n".join(f"  {heading}: {cell!r}" for heading, cell in sample.items()) + "\n")
    elif samples:
        table = Table(*samples[0], show_lines=True)
        for sample in samples:
            table.add_row(*(Text(printable(cell)) for cell in sample.values()))
        console.print(table)


def show_table(rows: Sequence[Mapping[str, str]], title: str = "") -> None:
    """Print a table. Each row maps the same headings to its cells. In a log, no cell is wrapped."""
    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    (console if console.is_terminal else Console(file=console.file, width=400)).print(table)


class ProgressBar:
    """A progress bar on a terminal, which prints a line for each update anywhere else."""

    def __init__(self, total: int, description: str) -> None:
        line = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(bar_width=12), line, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task(printable(description), total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.stop()

    def show(self, completed: int, line: str, seconds_left: float) -> None:
        line = f"{line}  {timedelta(seconds=math.ceil(seconds_left))} left"
        self._bar.update(self._task, completed=completed, description=printable(line))
        if not console.is_terminal:
            say(line)


class ProgressDisplay(ProgressBar, Callback):
    """The callback that shows a training run's progress and its evaluations."""

    def __init__(self, steps: int, samples: int, logging_steps: float = 1, shows_completions: bool = False) -> None:
        super().__init__(steps, f"step 0/{steps}")
        self._steps, self._samples, self._shows_completions = steps, samples, shows_completions
        self._every = math.ceil(logging_steps * steps if logging_steps < 1 else logging_steps)
        self._recent_times: deque[float] = deque(maxlen=20)

    def on_step(self, report: Report) -> None:
        metrics = report.metrics
        self._recent_times.append(metrics["step_time"])
        left = (self._steps - report.step) * sum(self._recent_times) / len(self._recent_times)
        line = f"step {report.step}/{self._steps}  {report.headline()}  {metrics['tokens_per_second']:.0f} tokens/s"
        is_due = report.step % self._every == 0 or report.step == self._steps
        if is_due or console.is_terminal:
            self.show(report.step, line, left)
        if is_due and self._shows_completions:
            show_samples(report.samples(self._samples))

    def on_evaluation(self, report: Report) -> None:
        say(f"evaluation at step {report.step}: {report.headline('eval_')}", "bold")
        if rows := report.table():
            show_table(rows)
        show_samples(report.samples(self._samples))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        say(("Warning: " if warns else "") + record.getMessage(), "yellow" if warns else None)
