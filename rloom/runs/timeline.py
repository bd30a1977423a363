"""Timing of a run: each step's busy times and idle shares, and the trace for Perfetto."""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rloom.errors import UserError

if TYPE_CHECKING:
    from rloom.runs.folder import RunFolder

log = logging.getLogger(__name__)
Item = TypeVar("Item")

COORDINATOR = "coordinator"
_FILE = "trace.json"
_MARK = {"writer": "rloom"}
_MOST_EVENTS = 500_000
_SHARE_OF_TIME = 0.01  # the largest share of the run's time that writing the trace may take


@dataclass(frozen=True, slots=True)
class Span:
    """An interval that one worker, or the coordinator, spent in one call or phase."""

    role: str
    rank: int
    name: str
    start: float  # seconds since the epoch
    end: float


class PhaseTimer:
    """A timer of the coordinator's phases in a step. A phase within another counts as the outer one."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._is_open = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        was_open, self._is_open = self._is_open, True
        began, start = time.time(), time.perf_counter()
        try:
            yield
        finally:
            self._is_open = was_open
        if not was_open:
            self._seconds[f"time/{name}"] += (seconds := time.perf_counter() - start)
            self._spans.append(Span(COORDINATOR, 0, name, began, began + seconds))

    def waits(self, name: str, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the same items, and time the wait for each as a phase."""
        while True:
            with self.phase(name):
                item = next(items, None)
            if item is None:
                return
            yield item

    def take_metrics(self) -> dict[str, float]:
        """Return the `time/*` metrics since this was last called."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)

    def take_spans(self) -> list[Span]:
        spans, self._spans = self._spans, []
        return spans


def workload(spans: Iterable[Span], start: float, end: float, workers: Mapping[str, int]) -> dict[str, float]:
    """Compute the `busy/*` and `idle/*` metrics between `start` and `end`.

    They are the seconds of each role's mean worker in each kind of call, and the idle shares.
    """
    busy: dict[str, dict[str, float]] = {role: defaultdict(float) for role in workers}
    covered, reached = 0.0, start
    for span in sorted(spans, key=lambda span: span.start):
        first, last = max(span.start, start), min(span.end, end)
        if first < last:
            busy[span.role][span.name] += (last - first) / workers[span.role]
            covered, reached = covered + max(0, last - max(first, reached)), max(reached, last)
    metrics = {f"busy/{role}/{name}": seconds for role, calls in busy.items() for name, seconds in calls.items()}
    totals = {role: sum(calls.values()) for role, calls in busy.items()} | {"all": covered}
    return metrics | {f"idle/{role}": max(0, 1 - seconds / (end - start)) for role, seconds in totals.items()}


class Trace:
    """A run's `trace.json`, in the Trace Event Format: a process for each role, and a thread for each rank.

    A resumed run adds to it.
    """

    def __init__(self, folder: RunFolder[Any]) -> None:
        self._folder, self._next_write = folder, 0.0
        earlier = folder.read_json(_FILE)
        if earlier is not None and earlier.get("otherData") != _MARK:
            raise UserError(f"{folder.path / _FILE} is not rloom's, and stays. Move it, or leave out `--trace`.")
        self._events: list[dict[str, Any]] = earlier["traceEvents"] if earlier else []
        self._tracks: dict[tuple[str, int], dict[str, int]] = {}
        self._last_id = max((event["tid"] for event in self._events), default=0)

    def add(self, spans: Sequence[Span]) -> None:
        if len(self._events) >= _MOST_EVENTS:
            return
        for span in spans:
            start, end = (math.floor(1e6 * moment) for moment in (span.start, span.end))
            track = self._track(span.role, span.rank)
            self._events.append({"ph": "X", "name": span.name, "ts": start, "dur": end - start, **track})
        if len(self._events) >= _MOST_EVENTS:
            log.warning("The trace ends here, since it holds %d events.", len(self._events))
        if time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        start = time.monotonic()
        self._folder.write_json(_FILE, {"otherData": _MARK, "traceEvents": self._events})
        self._next_write = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def _track(self, role: str, rank: int) -> dict[str, int]:
        if (role, rank) not in self._tracks:
            process = self._track(role, 0)["pid"] if rank else self._last_id + 1
            self._last_id += 1  # as in Linux, processes and threads draw on the same numbers
            track = self._tracks[role, rank] = {"pid": process, "tid": self._last_id}
            names = {"thread_name": f"{role} {rank}"} | ({} if rank else {"process_name": role})
            self._events += [{"ph": "M", "name": kind, "args": {"name": name}, **track} for kind, name in names.items()]
        return self._tracks[role, rank]
