"""A rollout, and how the coordinator gets one from dedicated samplers."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from cluster.channels import connect_channel
from cluster.failures import Setback
from cluster.group import Pending, WorkerGroup
from cluster.worker import Transport
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Group, Prompt, deal, join_shards
from rloom.rloo.in_flight import as_json, from_json
from rloom.sampling.stream import Stream

log = logging.getLogger("rloom.roles")

PromptsOf = Callable[[int], Sequence[Prompt]]  # by step
Mended = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    shards: list[Any]  # references to the same groups, as the samplers left them in Ray's object store

    @classmethod
    def of(cls, groups: list[Group]) -> "Rollout":
        """Of groups that the coordinator made."""
        return cls(groups, [ray.put(groups)])

    @classmethod
    def sampled(cls, samplers: WorkerGroup, prompts: Sequence[Prompt], *arguments: Any) -> "Rollout":
        sampling = samplers.call("sample", ray.put(prompts), *arguments)
        return cls(join_shards(sampling.get()), sampling.refs)


@dataclass
class _Order:
    """A rollout that has been asked for. New samplers take it up where it had got to."""

    prompts: Sequence[Prompt]
    samples: int
    stream: Stream
    version: int  # of the weights that must sample it
    parts: int = 1
    done: list[Rollout] = field(default_factory=list)
    queued: deque[tuple[Pending, Pending]] = field(default_factory=deque)  # each part, after what it depends on

    @property
    def is_done(self) -> bool:
        return sum(len(part.groups) for part in self.done) == len(self.prompts)

    def left(self) -> list[tuple[int, Prompt]]:
        done = {group.position for part in self.done for group in part.groups}
        return [entry for entry in enumerate(self.prompts) if entry[0] not in done]


class Dedicated:
    """Step s is sampled by the weights after step s - 1 - `max_staleness`, however fast any worker is.

    An actor takes its calls in order, so what is queued behind a transfer samples with those weights.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, samplers: WorkerGroup, mended: Mended) -> None:
        self._config, self._policy, self._samplers, self._mended = config, policy, samplers, mended
        # A lost sampler's work needs its weights again. One update is short enough to wait for the rollout in
        # progress. Several are not, and there the policy keeps a copy.
        self.outlasts_updates = bool(config.max_staleness) and config.updates_per_step > 1
        self.restore(b"{}")

    def connect(self, sleeps: bool) -> None:
        """Once the models are loaded, and again whenever the samplers are new."""
        policy, samplers = self._policy, self._samplers
        self._sleeps, self._delivered = sleeps, -1  # the version of the samplers' weights
        for order in self._orders.values():
            order.queued.clear()
        samplers.call("follow", *policy.call_rank(0, "manifest").get()).get()
        transports = connect_channel(policy, samplers, host_only=self._config.rollout.weight_sync == "host")
        self._uses_nccl = Transport.NCCL in transports.by_receiver
        for reason in transports.fallbacks:
            log.warning("%s", reason)
        log.info("Weights reach the samplers through %s.", transports)

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        """Call this for each step in turn, once the one before has been learned."""
        config = self._config
        assert config.max_steps is not None
        self._orders.pop(Stream(config.seed, step - 1), None)
        self.settle()
        for later in range(step, min(step + config.max_staleness, config.max_steps) + 1):
            if (stream := Stream(config.seed, later)) not in self._orders:
                parts = 1 if self._sleeps else config.rollout.stream_parts
                order = self._orders[stream] = _Order(
                    prompts_of(later), config.num_generations, stream, step - 1, parts
                )
                order.done = [Rollout.of(from_json(part, order.prompts)) for part in self._stored.pop(str(later), ())]
        self._mended(self._queue_all)
        yield from self._parts_of(self._orders[Stream(config.seed, step)])

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream, version: int) -> Rollout:
        """With the policy's present weights, which have taken `version` steps."""
        self.settle()
        self._orders[stream] = _Order(prompts, samples, stream, version)
        [whole] = self._parts_of(self._orders[stream])
        del self._orders[stream]
        return whole

    def settle(self) -> None:
        """Wait for all that has been asked for."""
        for order in self._orders.values():
            deque(self._parts_of(order), maxlen=0)

    def in_flight(self, step: int) -> bytes:
        """The later steps that older weights than those after `step` have sampled."""
        stale = {key.step: order for key, order in self._orders.items() if order.version < step < key.step}
        parts = {str(at): [as_json(part.groups) for part in self._parts_of(order)] for at, order in stale.items()}
        return json.dumps(self._stored | parts).encode()

    def restore(self, in_flight: bytes) -> None:
        self._stored = json.loads(in_flight)
        self._orders: dict[Stream, _Order] = {}

    def _parts_of(self, order: _Order) -> Iterator[Rollout]:
        yield from list(order.done)
        while not order.is_done:
            yield self._mended(lambda: self._fetch(order))

    def _fetch(self, order: _Order) -> Rollout:
        self._queue_all()
        started, part = order.queued[0]
        order.done.append(Rollout(join_shards((started + part).get()[len(started.refs) :]), part.refs))
        order.queued.popleft()
        return order.done[-1]

    def _queue_all(self) -> None:
        for order in self._orders.values():
            if not order.queued and not order.is_done:
                self._send_weights(order.version)
                self._queue(order)

    def _send_weights(self, version: int) -> None:
        if self._delivered == version and not self._sleeps:
            return
        self._samplers.ping()  # a death that is first noticed in a transfer by NCCL costs the policy its workers too
        sending = self._policy.call("send_weights", version, self.outlasts_updates)
        try:
            checksums = (sending + self._samplers.call("receive_weights", version)).get()
        except Setback as setback:
            if self._uses_nccl:  # gloo would have raised in the sender, and NCCL leaves it waiting
                setback.role = self._policy.role
            raise
        for sampler, received in zip(self._samplers.infos, checksums[len(self._policy) :], strict=True):
            if received != checksums[0]:  # importance weights would hide it
                raise RunError(
                    f"The worker {sampler} has other weights than the policy sent. "
                    "If they went by NCCL or CUDA IPC, set `rollout.weight_sync: host`."
                )
        self._delivered = version

    def _queue(self, order: _Order) -> None:
        samplers, width = self._samplers, self._config.rollout.tensor_parallel_size
        dealt = [share for share in deal(order.left(), len(samplers) // width) for _ in range(width)]
        started = samplers.call_each("start", lambda rank: (dealt[rank], order.samples, order.stream))
        shares = list(map(len, dealt))
        count = min(order.parts, max(shares))
        for part in range(count):
            arguments = [(share * (part + 1) // count - share * part // count, part == count - 1) for share in shares]
            order.queued.append(
                (Pending([], []) if part else started, samplers.call_each("sample", arguments.__getitem__))
            )
