"""Worker groups: the actors of one role, called together, and watched while the coordinator waits for them.

A call names the actor's method itself, as in `group.call(Worker.describe)`, so that mypy checks its arguments.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RpcError

from cluster import ray_internals
from cluster.failures import Disconnection, Hang, classify_error
from cluster.hangs import HangDetector
from cluster.worker import Worker, WorkerInfo
from rloom.runs.timeline import Span

if TYPE_CHECKING:
    from cluster.pool import WorkerPool

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value", covariant=True)
Other = TypeVar("Other")

_POLL_SECONDS = 5.0
_DEATH_NOTICE_SECONDS = 3.0
_MISSED_BEATS = 6


class CallTimeout(Exception):
    """Some calls had not returned when their time was up."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # of the calls that had not returned


@dataclass(frozen=True, eq=False)
class WorkerHandle:
    """The coordinator's handle on one rank of a group."""

    group: WorkerGroup
    rank: int
    actor: ActorHandle
    name: str
    key: str  # of its heartbeat

    def __str__(self) -> str:
        return self.name

    def call(
        self, method: Callable[Concatenate[Any, Arguments], Other], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Pending[Other]:
        """Start the actor's method of that name. Ray hands it the value behind an argument that is a reference."""
        if (log := self.group.pool.calls) is None:
            return Pending([getattr(self.actor, method.__name__).remote(*args, **kwargs)], [self])
        return Pending([log.call(self.actor, self.group.role, self.rank, method.__name__, args, kwargs)], [self])

    def result(self, ref: ray.ObjectRef) -> Any:
        """The value of one of this worker's calls. Ray's errors are raised as rloom's."""
        try:
            return ray.get(ref)
        except RayError as error:
            raise classify_error(error, self, self.group.role) from None


@dataclass(frozen=True)
class Pending(Generic[Value]):
    """Calls in flight. Their `refs` can be passed to other actors without the values coming here."""

    refs: list[ray.ObjectRef] = field(default_factory=list)
    workers: Sequence[WorkerHandle] = ()

    def __add__(self, other: Pending[Other]) -> Pending[Value | Other]:
        return Pending(self.refs + other.refs, [*self.workers, *other.workers])

    def get(self, timeout: float | None = None) -> list[Value]:
        """Wait for the results, and return them in order.

        The first failure is raised at once, as the other ranks may then wait for ever.
        """
        results, owners = {}, dict(zip(self.refs, self.workers, strict=True))
        monitor, waiting, limit = _HangMonitor(self.workers), list(self.refs), math.inf if timeout is None else timeout
        deadline = time.monotonic() + limit
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=max(0, min(monitor.interval, deadline - time.monotonic())))
            if ready:
                try:
                    results[ready[0]], deadline = owners[ready[0]].result(ready[0]), time.monotonic() + limit
                except Disconnection:
                    monitor.raise_if_dead()
                    raise
            elif time.monotonic() >= deadline:
                monitor.raise_if_silent()
                raise CallTimeout([self.refs.index(ref) for ref in waiting])
            else:
                monitor.poll([owners[ref] for ref in waiting])
        return [results[ref] for ref in self.refs]


def shared(value: Other) -> Other:
    """An argument for several workers, stored once. It is a reference, but has the type that the workers will see."""
    return cast(Other, ray.put(value))


def gather(calls: Iterable[Pending[Other]]) -> Pending[Other]:
    """Several calls in flight as one, with their results in this order."""
    calls = list(calls)
    return Pending([ref for call in calls for ref in call.refs], [worker for call in calls for worker in call.workers])


class WorkerGroup:
    """The workers of one role, by rank. It stays the same object when its pool replaces the actors."""

    def __init__(self, role: str, pool: WorkerPool) -> None:
        self.role, self.pool = role, pool
        self.hang_timeout, self._prefix = 0.0, f"{os.urandom(8).hex()}/"
        self.members: Sequence[WorkerHandle] = []
        self.infos: Sequence[WorkerInfo] = []

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rank: int) -> WorkerHandle:
        return self.members[rank]

    def __iter__(self) -> Iterator[WorkerHandle]:
        return iter(self.members)

    def call(
        self, method: Callable[Concatenate[Any, Arguments], Other], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Pending[Other]:
        """Start the same call on every rank."""
        return gather(worker.call(method, *args, **kwargs) for worker in self)

    def scatter(self, method: Callable[..., Other], shares: Sequence[Any], /, *common: Any) -> Pending[Other]:
        """Start the call on every rank, with the `common` arguments and then the rank's own entry of `shares`."""
        return gather(worker.call(method, *common, share) for worker, share in zip(self, shares, strict=True))

    def attach(self, actors: Sequence[ActorHandle], infos: Sequence[WorkerInfo] = ()) -> None:
        """Make these actors the group's workers."""
        names: Sequence[object] = infos or [f"{self.role} rank {rank}" for rank in range(len(actors))]
        self.members = [
            WorkerHandle(self, rank, actor, str(names[rank]), f"{self._prefix}{rank}")
            for rank, actor in enumerate(actors)
        ]
        self.infos = infos

    def detect_hangs(self, hang_timeout: float) -> None:
        """From now on, end a wait for these workers once they hang for so long. With 0 it never ends."""
        self.hang_timeout = hang_timeout
        for worker in self if hang_timeout else ():
            worker.call(Worker.start_heartbeat, worker.key, _interval(hang_timeout))

    def kill(self) -> None:
        for worker in self:
            ray.kill(worker.actor)
        self.attach([])
        ray_internals.kv_delete(self._prefix)

    def ping(self) -> None:
        """Wait until every worker has finished its calls and answers. Raises the death of any."""
        Pending([worker.actor.describe.remote() for worker in self], self.members).get()


class _HangMonitor:
    """Watches the whole roles of some workers for hangs, since any rank may be what the others wait for."""

    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        groups = dict.fromkeys(worker.group for worker in workers)
        self._members = list(dict.fromkeys([*workers, *(member for group in groups for member in group.members)]))
        limit = min((group.hang_timeout or math.inf for group in groups), default=math.inf)
        self.interval = _interval(limit)
        self._hang_detector = HangDetector(self._members, limit)
        self._heartbeats: list[list[int]] = []

    def poll(self, awaited: Sequence[WorkerHandle]) -> None:
        """Read the heartbeats, and raise `Hang` if a worker hangs.

        Only time spent waiting counts, and so not time in which the coordinator itself was suspended.
        """
        try:
            before, self._heartbeats = (
                self._heartbeats,
                [beat or [0, 0] for beat in ray_internals.kv_get([m.key for m in self._members])],
            )
            self._members[0].group.pool.on_wait()
        except RpcError:  # the head is busy, which says nothing of the workers
            return
        if before:
            changes = zip(self._members, before, self._heartbeats, strict=True)
            self._hang_detector.record(
                self.interval, {member: new[1] != old[1] for member, old, new in changes if new != old}
            )
        if verdict := self._hang_detector.verdict(awaited):
            worker, reason = verdict
            raise Hang(f"The worker {worker} {reason} (`hang_timeout`).", worker.group.role)

    def raise_if_silent(self) -> None:
        """After a call has timed out, raise `Hang` if a heartbeat has stopped: then the call's code is not at fault."""
        if math.isfinite(self._hang_detector.limit) and (
            verdict := self._hang_detector.silent_for(_MISSED_BEATS * self.interval)
        ):
            raise Hang("The worker {} {}.".format(*verdict), verdict[0].group.role)

    def raise_if_dead(self) -> None:
        """Raise a worker's death, if any. A live worker may be too busy to answer, but a dead one fails at once."""
        asked: dict[ray.ObjectRef, WorkerHandle] = {member.actor.describe.remote(): member for member in self._members}
        while asked and (ready := ray.wait(list(asked), timeout=_DEATH_NOTICE_SECONDS)[0]):
            asked.pop(ready[0]).result(ready[0])


def _interval(limit: float) -> float:
    return min(_POLL_SECONDS, limit / 8)


@dataclass(frozen=True)
class _Call:
    actor: ActorHandle
    role: str
    rank: int
    method: str
    made: float


class CallLog:
    """The times of the workers' calls. Each comes back beside its result, so collecting them waits for no worker."""

    def __init__(self) -> None:
        self._open: dict[ray.ObjectRef, _Call] = {}
        self._free_since: dict[ActorHandle[Any], float] = {}

    def call(
        self, actor: Any, role: str, rank: int, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> ray.ObjectRef:
        """Start a timed call, and return the reference to its result."""
        call = _Call(actor, role, rank, method, time.time())
        times, result = actor.timed.options(name=f"{role}.{method}", num_returns=2).remote(method, *args, **kwargs)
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
        """The calls in progress. An actor takes its calls in order, so it is in the first that has not returned."""
        firsts = {call.actor: call for call in reversed(self._open.values())}
        return [Span(call.role, call.rank, call.method, self._earliest(call), time.time()) for call in firsts.values()]

    def _earliest(self, call: _Call) -> float:
        return max(call.made, self._free_since.get(call.actor, 0))
