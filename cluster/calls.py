"""The times of the workers' calls. Each comes back beside its result, so learning them waits for no worker."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from rloom.runs.timeline import Span


@dataclass(frozen=True)
class _Call:
    actor: ActorHandle
    role: str
    rank: int
    method: str
    made: float


class CallLog:
    def __init__(self) -> None:
        self._open: dict[ray.ObjectRef, _Call] = {}
        self._free_since: dict[ActorHandle[Any], float] = {}

    def call(self, actor: Any, role: str, rank: int, method: str, arguments: Sequence[Any]) -> ray.ObjectRef:
        call = _Call(actor, role, rank, method, time.time())
        times, result = actor.timed.options(name=f"{role}.{method}", num_returns=2).remote(method, *arguments)
        self._open[times] = call
        return result

    def finished(self) -> list[Span]:
        """The calls that have returned since this was last asked. Those that failed are left out."""
        ready = set(ray.wait(list(self._open), num_returns=len(self._open), timeout=0)[0]) if self._open else ()
        spans, now = [], time.time()
        for ref in [ref for ref in self._open if ref in ready]:
            call = self._open.pop(ref)
            with suppress(RayError):
                start, end = ray.get(ref)
                earliest = self._earliest(call)
                skew = 0 if earliest <= start and end <= now else earliest - start  # another node's clock may be off
                spans.append(Span(call.role, call.rank, call.method, start + skew, end + skew))
                self._free_since[call.actor] = end + skew
        return spans

    def running(self) -> list[Span]:
        """An actor takes its calls in order, so it is in the first one that has not returned."""
        firsts = {call.actor: call for call in reversed(self._open.values())}
        return [Span(call.role, call.rank, call.method, self._earliest(call), time.time()) for call in firsts.values()]

    def _earliest(self, call: _Call) -> float:
        return max(call.made, self._free_since.get(call.actor, 0))
