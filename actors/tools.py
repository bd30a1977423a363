"""The actors that run episodes' tools and environments, and the samplers' handle on them.

They hold no state that a request cannot rebuild, so Ray itself restarts them and repeats their calls, on any node. No
sampler and no step is lost with one. Samplers may live in vLLM's environment, so this imports little.
"""

from __future__ import annotations

import asyncio
import logging
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster import hangs
from cluster.worker import Worker, WorkerInfo, forwarded_environment
from rloom.errors import RunError, UserError, first_line
from rloom.records import Completion, Group
from rloom.rollout.tool_client import EpisodeRequest, Item

if TYPE_CHECKING:
    from rloom.episodes.runner import EpisodeRunner
    from rloom.episodes.setup import EpisodeSetup

log = logging.getLogger("rloom.roles")

_CORES_PER_WORKER = 16
_MOST_REQUESTS = 100_000
_ANSWER_SECONDS = 60.0  # after which a worker that does not answer is taken for frozen


class ToolActor(Worker):
    """A tool worker. Users' code runs only in the processes that it starts."""

    def __init__(self, rank: int, size: int, environment: Mapping[str, str], setups: bytes) -> None:
        """It loads itself, since Ray restarts it with these arguments alone."""
        super().__init__("tools", rank, size, environment)
        self._loading: asyncio.Future[EpisodeRunner] | None = None
        self._setups = setups

    async def load(self) -> None:
        await self._runner()

    async def answer(self, request: EpisodeRequest, policy: int) -> Completion:
        return await asyncio.wrap_future((await self._runner()).submit(request, policy))

    async def close(self) -> None:
        await asyncio.to_thread((await self._runner()).close)

    async def _runner(self) -> EpisodeRunner:
        def load() -> EpisodeRunner:
            from rloom.episodes.runner import EpisodeRunner

            return EpisodeRunner(cloudpickle.loads(self._setups), cloudpickle.dumps)

        self._loading = self._loading or asyncio.ensure_future(asyncio.to_thread(load))
        return await self._loading


@dataclass(frozen=True)
class ToolWorkers:
    """The `ToolClient` of one policy. An episode's key decides its worker, so that any sampler finds its process."""

    actors: Sequence[Any]
    longest_prompt: int
    policy: int = 0

    def submit(self, request: EpisodeRequest) -> Future[Completion]:
        actor = self.actors[zlib.crc32(repr(request.key).encode()) % len(self.actors)]
        return actor.answer.remote(request, self.policy).future()

    def wait_for(self, answers: SimpleQueue[Item]) -> Item:
        """Tools have time limits of their own, so a sampler that waits for them does not hang. A tool worker may."""
        with hangs.waiting_is_progress():
            while True:
                with suppress(Empty):
                    return answers.get(timeout=_ANSWER_SECONDS)
                self.describe()

    def describe(self) -> list[WorkerInfo]:
        """Ask the workers who they are. One that does not answer is restarted."""
        asked = {actor.describe.remote(): actor for actor in self.actors}
        while silent := ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)[1]:
            log.warning("%d tool workers do not answer, and are restarted.", len(silent))
            for ref in silent:
                ray.kill(asked[ref], no_restart=False)
        with _reporting():
            return ray.get(list(asked))

    def wait_until_loaded(self) -> None:
        with _reporting():
            ray.get([actor.load.remote() for actor in self.actors])

    def with_environments(self, groups: Sequence[Group]) -> list[Group]:
        """Replay the episodes that come from a checkpoint, so that reward functions get their environments too."""

        def started(group: Group, completion: Completion) -> Future[Completion] | None:
            if (episode := completion.episode) is None or episode.environment or completion.has_failed:
                return None
            return self.submit(EpisodeRequest(episode.key, group.prompt, completion))

        replays = [[(c, started(group, c)) for c in group.completions] for group in groups]
        with _reporting():
            return [
                replace(group, completions=tuple(replay.result() if replay else c for c, replay in pairs))
                for group, pairs in zip(groups, replays, strict=True)
            ]


@contextmanager
def start_tool_workers(setups: Sequence[EpisodeSetup | None]) -> Iterator[list[ToolWorkers | None]]:
    """Start a job's tool workers if it has episodes, and provide a client for each of its policies.

    They reserve no CPU, since tools mostly wait, and the cluster's size decides only how many there are.
    """
    if not (needed := [setup for setup in setups if setup is not None]):
        yield [None] * len(setups)
        return
    config, pickled = needed[0].config, cloudpickle.dumps(needed)
    cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    places = sorted((n, node) for node, count in cores.items() for n in range(math.ceil(count / _CORES_PER_WORKER)))
    size = config.tool_workers or len(places)
    kind: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(ToolActor)
    actors = [
        kind.options(
            max_concurrency=_MOST_REQUESTS,
            name=f"tools-{rank}-{os.urandom(4).hex()}",
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[rank % len(places)][1], soft=True),
        ).remote(rank, size, forwarded_environment(), pickled)
        for rank in range(size)
    ]
    try:
        for actor in actors:
            actor.load.remote()
        yield [ToolWorkers(actors, setup.longest_prompt, policy) for policy, setup in enumerate(needed)]
    finally:
        with suppress(RayError):
            ray.get([actor.close.remote() for actor in actors], timeout=config.tool_timeout + 5)
        for actor in actors:
            ray.kill(actor)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from None
        raise RunError(
            f"A tool worker failed: {error if isinstance(error, RayTaskError) else first_line(error)}"
        ) from None
