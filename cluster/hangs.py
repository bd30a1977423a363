"""Telling a hung worker from a slow one: each worker's activity and heartbeat, and the coordinator's detector."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import psutil

from cluster import ray_internals
from rloom import storage

# An idle Ray worker stays below this share of a CPU, and below this many bytes of I/O or change in memory.
_CPU_SHARE = 0.08
_BYTES = 2**20

Watched = TypeVar("Watched", bound=Hashable)

_waiting = threading.Event()


@contextmanager
def waiting_is_progress() -> Iterator[None]:
    """Have this process count as making progress, during a wait that has a time limit of its own."""
    _waiting.set()
    try:
        yield
    finally:
        _waiting.clear()


@dataclass(frozen=True)
class _Reading:
    time: float
    process_cpu: float
    children_cpu: float  # compilers, mostly
    transferred: int
    resident: int
    gpu_allocations: int


class Activity:
    """Measures whether a worker's process makes progress, without any help from the code that it runs."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self._process = on_gpu, psutil.Process()
        self._last = self._read()

    def made_progress(self) -> bool:
        """Whether the process has made progress since the last call.

        A rank that waits for a GPU spins, so on a GPU only new tensors count as computing.
        """
        old, new = self._last, self._read()
        self._last, least_cpu = new, _CPU_SHARE * (new.time - old.time)
        computes = (
            new.gpu_allocations != old.gpu_allocations
            if self._on_gpu
            else new.process_cpu - old.process_cpu > least_cpu
        )
        return (
            computes
            or _waiting.is_set()
            or abs(new.children_cpu - old.children_cpu) > least_cpu
            or max(new.transferred - old.transferred, abs(new.resident - old.resident)) > _BYTES
        )

    def _read(self) -> _Reading:
        process, children, transferred, allocations = self._process, 0.0, storage.bytes_transferred(), 0
        with suppress(psutil.Error):
            children = sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))
        with suppress(psutil.Error, AttributeError, ValueError):  # macOS and some sandboxes do not tell
            counters = process.io_counters()
            transferred += counters.read_chars + counters.write_chars + counters.read_bytes
        if self._on_gpu:
            allocations = sys.modules["torch"].cuda.memory_stats().get("allocation.all.allocated", 0)
        cpu, resident = time.process_time(), process.memory_info().rss
        return _Reading(time.monotonic(), cpu, children, transferred, resident, allocations)


class Heartbeat:
    """A worker's sign of life, sent by a background thread.

    It posts how many beats there have been, and before how many of them the worker had made progress.
    """

    def __init__(self, key: str, seconds: float, made_progress: Callable[[], bool]) -> None:
        self._key, self._seconds, self._retimed = key, seconds, threading.Event()
        threading.Thread(target=self._beat, args=(made_progress,), name="heartbeat", daemon=True).start()

    def retime(self, seconds: float) -> None:
        """Change the seconds between beats."""
        self._seconds = seconds
        self._retimed.set()

    def _beat(self, made_progress: Callable[[], bool]) -> None:
        beats = moves = 0
        while True:
            self._retimed.wait(self._seconds)
            self._retimed.clear()
            with suppress(Exception):  # a beat that is missed does no harm, and a thread that ends would
                beats, moves = beats + 1, moves + made_progress()
                ray_internals.kv_put(self._key, [beats, moves])


class HangDetector(Generic[Watched]):
    """Decides whether any of the workers that one wait depends on has hung.

    They wait for each other, so all is well while any makes progress. It neither talks to Ray nor reads a clock.
    """

    def __init__(self, workers: Iterable[Watched], limit: float) -> None:
        self.limit = limit
        self._silent = dict.fromkeys(workers, 0.0)  # seconds since each last answered
        self._stalled = dict(self._silent)  # and since it last made progress

    def record(self, seconds: float, answers: Mapping[Watched, bool]) -> None:
        """Record that `seconds` have passed, and whether each worker that answered has made progress."""
        for worker in self._silent:
            self._silent[worker] = 0.0 if worker in answers else self._silent[worker] + seconds
            self._stalled[worker] = 0.0 if answers.get(worker) else self._stalled[worker] + seconds

    def silent_for(self, seconds: float) -> tuple[Watched, str] | None:
        """The worker that has been silent longest, with the reason to report, if that is at least `seconds`."""
        quietest, silence = max(self._silent.items(), key=lambda entry: entry[1])
        return (quietest, f"has not answered for {silence:.0f} s") if silence >= seconds else None

    def verdict(self, awaited: Collection[Watched]) -> tuple[Watched, str] | None:
        """The hung worker and the reason, if any. Of several that answer, it is the awaited one that stopped first."""
        stalled = min(self._stalled.values()) >= self.limit
        if silent := self.silent_for(self.limit / 2 if stalled else self.limit):
            return silent
        if stalled:
            first = max(awaited, key=self._stalled.__getitem__)
            return first, f"has made no progress for {self._stalled[first]:.0f} s, and nor have those it works with"
        return None
