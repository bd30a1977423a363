"""What a run shows: a live bar on a terminal, plain lines anywhere else."""

import logging
import math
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
from rloom.text.visible import visible

console = Console(markup=False, emoji=False, highlight=False)


def harmless(text: str) -> str:
    """Also escapes what the terminal cannot encode, which would otherwise end the run."""
    return visible(text).encode(console.encoding, "backslashreplace").decode(console.encoding)


def say(text: str, style: str | None = None) -> None:
    console.print(harmless(text), style=style, soft_wrap=True)


def show_messages() -> None:
    """Print rloom's log, unless the program around it has set up logging of its own."""
    logger = logging.getLogger("rloom")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False  # some libraries give the root logger a handler when they are imported


@contextmanager
def quietly(name: str, level: int) -> Iterator[None]:
    """That logger keeps back what is below `level`."""
    logger = logging.getLogger(name)
    usual = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(usual)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        say(("Warning: " if warns else "") + record.getMessage(), "yellow" if warns else None)


def show_samples(samples: Sequence[Mapping[str, str]]) -> None:
    """Each sample maps the same headings to its cells."""
    if not console.is_terminal:
        for sample in samples:
            say("\n".join(f"  {heading}: {cell!r}" for heading, cell in sample.items()) + "\n")
    elif samples:
        table = Table(*samples[0], show_lines=True)
        for sample in samples:
            table.add_row(*(Text(harmless(cell)) for cell in sample.values()))
        console.print(table)


def show_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Each row maps the same headings to its cells. In a log, no cell is wrapped."""
    table = Table(box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(Text(harmless(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row.values()))
    (console if console.is_terminal else Console(file=console.file, width=400)).print(table)


class ProgressBar:
    def __init__(self, total: int, description: str) -> None:
        line = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(bar_width=12), line, console=console, disable=not console.is_terminal)
        self._task = self._bar.add_task(harmless(description), total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.stop()

    def show(self, completed: int, line: str, seconds_left: float) -> None:
        line = f"{line}  {timedelta(seconds=math.ceil(seconds_left))} left"
        self._bar.update(self._task, completed=completed, description=harmless(line))
        if not console.is_terminal:
            say(line)


class ProgressDisplay(ProgressBar, Callback):
    def __init__(self, steps: int, samples: int) -> None:
        super().__init__(steps, f"step 0/{steps}")
        self._steps, self._samples = steps, samples
        self._recent_times: deque[float] = deque(maxlen=20)

    def on_step(self, report: Report) -> None:
        metrics = report.metrics
        self._recent_times.append(metrics["step_time"])
        left = (self._steps - report.step) * sum(self._recent_times) / len(self._recent_times)
        line = f"step {report.step}/{self._steps}  {report.headline()}  {metrics['tokens_per_second']:.0f} tokens/s"
        self.show(report.step, line, left)

    def on_evaluation(self, report: Report) -> None:
        say(f"evaluation at step {report.step}: {report.headline('eval_')}", "bold")
        show_samples(report.samples(self._samples))
