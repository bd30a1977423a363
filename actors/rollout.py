"""The actor of a dedicated sampler, and the coordinator's two ways of getting a step's rollout."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from actors.scoring import Rollout
from cluster.checks import wait_for_collective
from cluster.group import Pending, WorkerGroup
from cluster.worker import TorchWorker
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Group, Prompt, deal, join_shards
from rloom.sampling.stream import Stream

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup
    from rloom.training.trained import Manifest

log = logging.getLogger("rloom.roles")

PromptsOf = Callable[[int], Sequence[Prompt]]  # by step


class RolloutActor(TorchWorker):
    def load(self, setup: Setup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.rloo.samplers import DedicatedSampler

        self._sampler = DedicatedSampler(setup, self.ranks)
        return self._sampler.slow_route

    def follow(self, policy: Manifest) -> None:
        self._sampler.follow(policy)

    def receive_weights(self, version: int) -> list[int]:
        from rloom.training.trained import by_dtype

        self._sampler.version = version
        return [self.channel.receive(own, elements, own[0].dtype) for own, elements in by_dtype(self._sampler.trained)]

    def start(self, share: list[tuple[int, Prompt]], samples: int, stream: Stream) -> None:
        self._sampler.start(share, samples, stream)

    def take(self, count: int, is_last: bool) -> list[Group]:
        groups = self._sampler.take(count)
        if is_last:
            with self.taking_turn():
                self._sampler.finish()
        return groups


class InPlace:
    """The policy's ranks sample, and the step is one part."""

    def __init__(self, config: RlooConfig, policy: WorkerGroup) -> None:
        self._config, self._policy = config, policy

    def connect(self) -> None:
        """They have the weights already."""

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        config = self._config
        yield Rollout.sampled(self._policy, prompts_of(step), config.num_generations, Stream(config.seed, step))


class Dedicated:
    """Step s is sampled by the weights after step s - 1 - `max_staleness`, however fast any worker is.

    An actor takes its calls in order, so what is queued behind a transfer samples with those weights.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, samplers: WorkerGroup) -> None:
        self._config, self._policy, self._samplers = config, policy, samplers
        self._queued: deque[tuple[Pending, list[Pending]]] = deque()  # for each step, its start and its parts
        self._last_queued = 0

    def connect(self) -> None:
        """Once the models are loaded."""
        self._samplers.call("follow", *self._policy.call_rank(0, "manifest").get()).get()
        members = [self._policy.infos[0], *self._samplers.infos]
        # NCCL allows one rank to a GPU.
        on_gpus = len({(info.node, info.device) for info in members if info.device.startswith("cuda")}) == len(members)
        log.info("Weights reach the samplers through %s.", "NCCL" if on_gpus else "host memory")
        [place], size = self._policy.call_rank(0, "open_rendezvous").get(), len(members)
        sender = self._policy.call_rank(0, "open_channel", place, 0, size, on_gpus)
        wait_for_collective(
            sender + self._samplers.call_each("open_channel", lambda rank: (place, rank + 1, size, on_gpus))
        )

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        """Call this for each step in turn, once the one before has been learned."""
        assert self._config.max_steps is not None
        ahead = range(self._last_queued + 1, min(step + self._config.max_staleness, self._config.max_steps) + 1)
        transfer = Pending([], [])
        if ahead and step > 1:
            transfer = self._policy.call("send_weights") + self._samplers.call("receive_weights", step - 1)
        self._queued.extend(self._queue(later, prompts_of(later)) for later in ahead)
        self._last_queued += len(ahead)
        started, parts = self._queued.popleft()
        checksums = (transfer + started).get()[: len(transfer.refs)]
        for sampler, received in zip(self._samplers.infos, checksums[len(self._policy) :], strict=False):
            if received != checksums[0]:  # stale samples' importance weights would hide it
                raise RunError(f"The worker {sampler} has other weights than the policy sent.")
        for part in parts:
            yield Rollout(join_shards(part.get()), part.refs)

    def _queue(self, step: int, prompts: Sequence[Prompt]) -> tuple[Pending, list[Pending]]:
        config, samplers = self._config, self._samplers
        dealt, stream = deal(list(enumerate(prompts)), len(samplers)), Stream(config.seed, step)
        started = samplers.call_each("start", lambda rank: (dealt[rank], config.num_generations, stream))
        shares = list(map(len, dealt))
        count = min(config.rollout.stream_parts, max(shares))
        parts = []
        for part in range(count):
            arguments = [(share * (part + 1) // count - share * part // count, part == count - 1) for share in shares]
            parts.append(samplers.call_each("take", arguments.__getitem__))
        return started, parts
