"""Whether a worker's process is getting anywhere, judged without any help from the code that it runs."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rloom import traffic

# An idle Ray worker stays below these.
_CPU_SHARE = 0.08
_BYTES = 2**20


@dataclass(frozen=True)
class _Reading:
    time: float
    own_cpu: float
    childrens_cpu: float  # compilers, mostly
    transferred: int
    resident: int
    gpu_allocations: int


class Activity:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self._process = on_gpu, psutil.Process()
        self._last = self._read()

    def has_moved(self) -> bool:
        """Since the last call. A rank that waits for a GPU spins, so there only new tensors count as computing."""
        old, new = self._last, self._read()
        self._last, least_cpu = new, _CPU_SHARE * (new.time - old.time)
        computes = new.gpu_allocations != old.gpu_allocations if self._on_gpu else new.own_cpu - old.own_cpu > least_cpu
        return (
            computes
            or abs(new.childrens_cpu - old.childrens_cpu) > least_cpu
            or max(new.transferred - old.transferred, abs(new.resident - old.resident)) > _BYTES
        )

    def _read(self) -> _Reading:
        process, children, transferred, allocations = self._process, 0.0, traffic.total(), 0
        with suppress(psutil.Error):
            children = sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))
        with suppress(psutil.Error, AttributeError, ValueError):  # macOS and some sandboxes do not tell
            counters = process.io_counters()
            transferred += counters.read_chars + counters.write_chars + counters.read_bytes
        if self._on_gpu:
            allocations = sys.modules["torch"].cuda.memory_stats().get("allocation.all.allocated", 0)
        cpu, resident = time.process_time(), process.memory_info().rss
        return _Reading(time.monotonic(), cpu, children, transferred, resident, allocations)
