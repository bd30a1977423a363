"""The actor of a dedicated sampler, and the coordinator's two ways of getting a step's rollout."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from actors.scoring import Rollout
from cluster.group import Pending, WorkerGroup
from cluster.worker import TorchWorker
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Group, Prompt, deal, join_shards
from rloom.sampling.stream import Stream

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup

log = logging.getLogger("rloom.roles")

PromptsOf = Callable[[int], Sequence[Prompt]]  # by step


class RolloutActor(TorchWorker):
    def load(self, setup: Setup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.rloo.samplers import DedicatedSampler

        self._sampler = DedicatedSampler(setup, self.ranks)
        return self._sampler.slow_route

    def trained_sizes(self) -> list[tuple[str, int]]:
        return [(name, parameter.numel()) for name, parameter in self._sampler.trained.items()]

    def receive_weights(self, version: int) -> None:
        parameters = list(self._sampler.trained.values())
        self.channel.receive(parameters, sum(parameter.numel() for parameter in parameters), parameters[0].dtype)
        self._sampler.version = version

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
        sizes = (self._policy.call("trained_sizes") + self._samplers.call("trained_sizes")).get()
        if other := next((own for own in sizes if own != sizes[0]), None):
            odd = sorted(set(other) ^ set(sizes[0]))[:3] or "their order"
            raise RunError(f"The samplers and the policy differ in their trained parameters: {odd}.")
        members = [self._policy.infos[0], *self._samplers.infos]
        # NCCL allows one rank to a GPU.
        on_gpus = len({(info.node, info.device) for info in members if info.device.startswith("cuda")}) == len(members)
        log.info("Weights reach the samplers through %s.", "NCCL" if on_gpus else "host memory")
        [place] = self._policy.call_each("open_rendezvous", lambda rank: (), ranks=1).get()
        sender = self._policy.call_each("open_channel", lambda rank: (place, 0, len(members), on_gpus), ranks=1)
        (sender + self._samplers.call_each("open_channel", lambda rank: (place, rank + 1, len(members), on_gpus))).get()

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
        (transfer + started).get()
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
