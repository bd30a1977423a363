"""The coordinator's two ways of getting rollouts."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from actors.scoring import Rollout
from cluster.checks import wait_for_collective
from cluster.group import Pending, WorkerGroup
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Prompt, deal, join_shards
from rloom.sampling.stream import Stream

log = logging.getLogger("rloom.roles")

PromptsOf = Callable[[int], Sequence[Prompt]]  # by step


class InPlace:
    """The policy's ranks sample, and the step is one part."""

    def __init__(self, config: RlooConfig, policy: WorkerGroup) -> None:
        self._config, self._policy = config, policy

    def connect(self) -> None:
        """They have the weights already."""

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        config = self._config
        yield self.sample(prompts_of(step), config.num_generations, Stream(config.seed, step), step - 1)

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream, version: int) -> Rollout:
        return Rollout.sampled(self._policy, prompts, samples, stream)


class Dedicated:
    """Step s is sampled by the weights after step s - 1 - `max_staleness`, however fast any worker is.

    An actor takes its calls in order, so what is queued behind a transfer samples with those weights.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, samplers: WorkerGroup, sleeps: bool) -> None:
        self._config, self._policy, self._samplers, self._sleeps = config, policy, samplers, sleeps
        self._queued: deque[tuple[Pending, list[Pending]]] = deque()  # for each step, its start and its parts
        self._last_queued = 0
        self._version: int | None = None  # of the samplers' weights

    def connect(self) -> None:
        """Once the models are loaded."""
        policy, samplers = self._policy, self._samplers
        samplers.call("follow", *policy.call_rank(0, "manifest").refs).get()
        members = [policy.infos[0], *samplers.infos]
        # NCCL allows one rank to a GPU, and one version of itself to a group.
        on_gpus = len({(info.node, info.device) for info in members if info.device.startswith("cuda")}) == len(members)
        on_gpus = on_gpus and len(set((policy.call_rank(0, "nccl_version") + samplers.call("nccl_version")).get())) == 1
        log.info("Weights reach the samplers through %s.", "NCCL" if on_gpus else "host memory")
        [place], size = policy.call_rank(0, "open_rendezvous").get(), len(members)
        sender = policy.call_rank(0, "open_channel", place, 0, size, on_gpus)
        wait_for_collective(sender + samplers.call_each("open_channel", lambda rank: (place, rank + 1, size, on_gpus)))

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        """Call this for each step in turn, once the one before has been learned."""
        config = self._config
        assert config.max_steps is not None
        for later in range(self._last_queued + 1, min(step + config.max_staleness, config.max_steps) + 1):
            self._send_weights(step - 1)
            stream, count = Stream(config.seed, later), 1 if self._sleeps else config.rollout.stream_parts
            self._queued.append(self._queue(prompts_of(later), config.num_generations, stream, count))
            self._last_queued = later
        started, parts = self._queued.popleft()
        started.get()
        for part in parts:
            yield Rollout(join_shards(part.get()), part.refs)

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream, version: int) -> Rollout:
        """With the policy's present weights, which have taken `version` steps."""
        self._send_weights(version)
        started, [part] = self._queue(prompts, samples, stream, 1)
        started.get()
        return Rollout(join_shards(part.get()), part.refs)

    def _send_weights(self, version: int) -> None:
        if self._version == version and not self._sleeps:
            return
        checksums = (self._policy.call("send_weights") + self._samplers.call("receive_weights", version)).get()
        for sampler, received in zip(self._samplers.infos, checksums[len(self._policy) :], strict=True):
            if received != checksums[0]:  # importance weights would hide it
                raise RunError(f"The worker {sampler} has other weights than the policy sent.")
        self._version = version

    def _queue(
        self, prompts: Sequence[Prompt], samples: int, stream: Stream, parts: int
    ) -> tuple[Pending, list[Pending]]:
        samplers, width = self._samplers, self._config.rollout.tensor_parallel_size
        dealt = [share for share in deal(list(enumerate(prompts)), len(samplers) // width) for _ in range(width)]
        started = samplers.call_each("start", lambda rank: (dealt[rank], samples, stream))
        shares = list(map(len, dealt))
        count, taken = min(parts, max(shares)), []
        for part in range(count):
            arguments = [(share * (part + 1) // count - share * part // count, part == count - 1) for share in shares]
            taken.append(samplers.call_each("take", arguments.__getitem__))
        return started, taken
