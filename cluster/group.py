"""The actors of one role, called together, and watched while the coordinator waits for them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RpcError

from cluster import notices
from cluster.failures import Disconnection, Hang, explained
from cluster.vigil import Vigil
from cluster.worker import WorkerInfo

if TYPE_CHECKING:
    from cluster.launch import Crew

_SECONDS_BETWEEN_LOOKS = 5.0
_SECONDS_TO_LEARN_OF_A_DEATH = 3.0
_MISSED_BEATS = 6


class CallTimeout(Exception):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # of the calls that had not returned


@dataclass(frozen=True, eq=False)
class Member:
    group: WorkerGroup
    actor: ActorHandle
    name: str
    key: str  # of its heartbeat

    def __str__(self) -> str:
        return self.name

    def result(self, ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(ref)
        except RayError as error:
            raise explained(error, self, self.group.role) from None


@dataclass(frozen=True)
class Pending:
    """Calls in flight. Their `refs` can be passed to other actors without the values coming here."""

    refs: list[ray.ObjectRef]
    workers: Sequence[Member]

    def __add__(self, other: Pending) -> Pending:
        return Pending(self.refs + other.refs, [*self.workers, *other.workers])

    def get(self, timeout: float | None = None) -> list[Any]:
        """The results, in order. The first failure is raised at once, as the other ranks may now wait for ever."""
        results, owners = {}, dict(zip(self.refs, self.workers, strict=True))
        watch, waiting, patience = _Watch(self.workers), list(self.refs), math.inf if timeout is None else timeout
        deadline = time.monotonic() + patience
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=max(0, min(watch.interval, deadline - time.monotonic())))
            if ready:
                try:
                    results[ready[0]], deadline = owners[ready[0]].result(ready[0]), time.monotonic() + patience
                except Disconnection:
                    watch.find_the_dead()
                    raise
            elif time.monotonic() >= deadline:
                watch.blame_the_silent()
                raise CallTimeout([self.refs.index(ref) for ref in waiting])
            else:
                watch.look([owners[ref] for ref in waiting])
        return [results[ref] for ref in self.refs]


class _Watch:
    """Over the whole roles of some workers, since any rank may be what the others wait for."""

    def __init__(self, workers: Sequence[Member]) -> None:
        groups = dict.fromkeys(worker.group for worker in workers)
        self._members = list(dict.fromkeys([*workers, *(member for group in groups for member in group.members)]))
        limit = min((group.hang_timeout or math.inf for group in groups), default=math.inf)
        self.interval = _interval(limit)
        self._vigil = Vigil(self._members, limit)
        self._heard: list[list[int]] = []

    def look(self, awaited: Sequence[Member]) -> None:
        """Only time spent waiting counts, and so not that in which the coordinator itself was suspended."""
        try:
            before, self._heard = self._heard, [own or [0, 0] for own in notices.read([m.key for m in self._members])]
            self._members[0].group.crew.chore()
        except RpcError:  # the head is busy, which says nothing of the workers
            return
        if before:
            changes = zip(self._members, before, self._heard, strict=True)
            self._vigil.record(self.interval, {own: new[1] != old[1] for own, old, new in changes if new != old})
        if verdict := self._vigil.verdict(awaited):
            worker, reason = verdict
            raise Hang(f"The worker {worker} {reason} (`hang_timeout`).", worker.group.role)

    def blame_the_silent(self) -> None:
        """A call has run out of time. That is not the fault of its code if its worker's heartbeat has stopped."""
        if math.isfinite(self._vigil.limit) and (verdict := self._vigil.silent_for(_MISSED_BEATS * self.interval)):
            raise Hang("The worker {} {}.".format(*verdict), verdict[0].group.role)

    def find_the_dead(self) -> None:
        """Raises that death, if there is one. A live worker may be too busy to answer, but a dead one fails at once."""
        asked: dict[ray.ObjectRef, Member] = {member.actor.describe.remote(): member for member in self._members}
        while asked and (ready := ray.wait(list(asked), timeout=_SECONDS_TO_LEARN_OF_A_DEATH)[0]):
            asked.pop(ready[0]).result(ready[0])


def _interval(limit: float) -> float:
    return min(_SECONDS_BETWEEN_LOOKS, limit / 8)


class WorkerGroup:
    """It stays the same object when its crew replaces its actors."""

    def __init__(self, role: str, crew: Crew) -> None:
        self.role, self.crew = role, crew
        self.hang_timeout, self._prefix = 0.0, f"{os.urandom(8).hex()}/"
        self.members: Sequence[Member] = []
        self.infos: Sequence[WorkerInfo] = []

    def __len__(self) -> int:
        return len(self.members)

    def take_on(self, actors: Sequence[ActorHandle], infos: Sequence[WorkerInfo] = ()) -> None:
        names: Sequence[object] = infos or [f"{self.role} rank {rank}" for rank in range(len(actors))]
        self.members = [Member(self, actor, str(names[n]), f"{self._prefix}{n}") for n, actor in enumerate(actors)]
        self.infos = infos

    def watch(self, hang_timeout: float) -> None:
        """From now on, a wait for these workers ends once they hang for so long. With 0 it never does."""
        self.hang_timeout = hang_timeout
        if hang_timeout:
            self.call_each("start_beating", lambda rank: (self.members[rank].key, _interval(hang_timeout)))

    def dismiss(self) -> None:
        for member in self.members:
            ray.kill(member.actor)
        self.take_on([])
        notices.forget(self._prefix)

    def ping(self) -> None:
        """Wait until every worker has finished its calls and answers. Raises the death of any."""
        Pending([member.actor.describe.remote() for member in self.members], self.members).get()

    def call(self, method: str, *arguments: Any) -> Pending:
        """The same call on every rank. Ray hands a rank the value behind an argument that is a reference."""
        return self.call_each(method, lambda rank: arguments)

    def call_rank(self, rank: int, method: str, *arguments: Any) -> Pending:
        return Pending([self._call(rank, method, arguments)], [self.members[rank]])

    def call_each(self, method: str, arguments: Callable[[int], Sequence[Any]], ranks: int | None = None) -> Pending:
        """A call with its own arguments on each of the first `ranks` ranks."""
        members = self.members[:ranks]
        return Pending([self._call(rank, method, arguments(rank)) for rank in range(len(members))], members)

    def _call(self, rank: int, method: str, arguments: Sequence[Any]) -> ray.ObjectRef:
        actor, log = self.members[rank].actor, self.crew.calls
        return log.call(actor, self.role, rank, method, arguments) if log else getattr(actor, method).remote(*arguments)
