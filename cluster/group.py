"""The actors of one role, called together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from cluster.worker import WorkerInfo
from rloom.errors import RunError, UserError


class CallTimeout(Exception):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # of the calls that had not returned


@dataclass(frozen=True)
class Pending:
    """Calls in flight. Their `refs` can be passed to other actors without the values coming here."""

    refs: list[ray.ObjectRef]
    workers: Sequence[object]  # for error messages

    def __add__(self, other: "Pending") -> "Pending":
        return Pending(self.refs + other.refs, [*self.workers, *other.workers])

    def get(self, timeout: float | None = None) -> list[Any]:
        """The results, in order. The first failure is raised at once, as the other ranks may now wait for ever."""
        results, waiting = {}, list(self.refs)
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=timeout)
            if not ready:
                raise CallTimeout([self.refs.index(ref) for ref in waiting])
            try:
                results[ready[0]] = ray.get(ready[0])
            except RayError as error:
                raise _explained(error, self.workers[self.refs.index(ready[0])]) from None
        return [results[ref] for ref in self.refs]


def _explained(error: RayError, worker: object) -> Exception:
    if not isinstance(error, RayTaskError):
        return RunError(f"The worker {worker} died, perhaps for lack of memory: {error}")
    if isinstance(error.cause, UserError):
        return UserError(str(error.cause))
    detail = error.cause if isinstance(error.cause, RunError) else f"\n{error.traceback_str}"
    return RunError(f"The worker {worker} failed. {detail}")


class WorkerGroup:
    def __init__(self, role: str, actors: list[ActorHandle]) -> None:
        self.actors = actors
        self.infos: Sequence[WorkerInfo] = []
        self._names: Sequence[object] = [f"{role} rank {rank}" for rank in range(len(actors))]

    def __len__(self) -> int:
        return len(self.actors)

    def identify(self) -> None:
        self._names = self.infos = self.call("describe").get()

    def call(self, method: str, *arguments: Any) -> Pending:
        """The same call on every rank. Ray hands a rank the value behind an argument that is a reference."""
        return self.call_each(method, lambda rank: arguments)

    def call_rank(self, rank: int, method: str, *arguments: Any) -> Pending:
        return Pending([getattr(self.actors[rank], method).remote(*arguments)], [self._names[rank]])

    def call_each(self, method: str, arguments: Callable[[int], Sequence[Any]], ranks: int | None = None) -> Pending:
        """A call with its own arguments on each of the first `ranks` ranks."""
        refs = [getattr(actor, method).remote(*arguments(rank)) for rank, actor in enumerate(self.actors[:ranks])]
        return Pending(refs, self._names[:ranks])
