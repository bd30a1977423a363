"""How the coordinator gets rollouts: from the policy's own ranks, or from dedicated samplers that may run ahead."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from actors.sampler import RolloutActor
from actors.trainer import TrainerActor
from cluster.channels import connect_channel
from cluster.failures import RecoverableError
from cluster.group import Pending, WorkerGroup, gather
from cluster.worker import Transport
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError
from rloom.records import Group, Prompt, SamplingSeed, join_shards, shard_prompts
from rloom.rollout.partial import shard_carried
from rloom.rollout.stored import CarriedGroups, PromptSource, as_json, from_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rloom.roles")

WithRecovery = Callable[[Callable[[], Any]], Any]


@dataclass
class RolloutRequest:
    """A rollout that has been requested. After a failure, new samplers resume it from its finished parts."""

    prompts: Sequence[Prompt]
    samples: int
    seed: SamplingSeed
    version: int  # of the weights that must sample it
    parts: int = 1
    max_tokens: int | None = None  # of a partial rollout, which also continues what the step before left unfinished
    done: list[list[Group]] = field(default_factory=list)
    is_done: bool = False
    # The samplers' calls: those that prepare it, those of each part that is still to come, and those that end it.
    starting: Pending[None] = field(default_factory=Pending)
    queued: deque[Pending[list[Group]]] = field(default_factory=deque)
    finishing: Pending[list[Group]] = field(default_factory=Pending)


class AsyncRollout:
    """Rollouts from dedicated samplers, which may run ahead of training.

    Step s is sampled by the weights after step s - 1 - `max_staleness`, however fast any worker is. An actor
    takes its calls in order, so what is queued behind a transfer samples with those weights.

    Up to a staleness of 1, the samplers need each version at once, so the policy waits for them and sends it directly.
    Above that it leaves each version in the object store, and each sampler takes it when it gets that far.
    """

    def __init__(
        self, config: RlooConfig, policy: WorkerGroup, samplers: WorkerGroup, with_recovery: WithRecovery
    ) -> None:
        self._config, self._policy, self._samplers, self._with_recovery = config, policy, samplers, with_recovery
        self.carried = CarriedGroups()
        self._stores_weights = config.stores_weights
        # A lost sampler's work needs its weights again. One update is short enough to wait for the rollout in
        # progress. Several are not, and there the policy keeps a copy, unless the store has one.
        self.outlasts_updates = self._stores_weights or (bool(config.max_staleness) and config.updates_per_step > 1)
        self._stored_weights: dict[int, tuple[int, list[Any]]] = {}  # by version: the checksum, and the buckets' refs
        self._restored: dict[str, Any] = {}  # by step: the rollouts of a checkpoint, until their step is requested
        self._tokenizer: PreTrainedTokenizerBase | None = None  # to decode those
        self._requests: dict[SamplingSeed, RolloutRequest] = {}

    def connect(self, sleeps: bool) -> None:
        """Set up the weight sync. Call it once the models are loaded, and again whenever the samplers are new."""
        policy, samplers = self._policy, self._samplers
        self._sleeps, self._sampler_version = sleeps, -1  # the samplers' weights, after the calls that are queued
        for request in self._requests.values():
            request.queued.clear()
        [manifest] = policy[0].call(TrainerActor.manifest).get()
        samplers.call(RolloutActor.set_manifest, manifest).get()
        if self._stores_weights:
            log.info("Weights reach the samplers through Ray's object store.")
            return
        transports = connect_channel(policy, samplers, host_only=self._config.rollout.weight_sync == "host")
        self._uses_nccl = Transport.NCCL in transports.by_receiver
        for reason in transports.fallbacks:
            log.warning("%s", reason)
        log.info("Weights reach the samplers through %s.", transports)

    def parts(self, step: int, prompts: PromptSource) -> Iterator[list[Group]]:
        """Yield the groups that end in the step, in parts, and request the rollouts of the next `max_staleness` steps.

        Call it for each step in turn, once the one before has been trained.
        """
        config = self._config
        assert config.max_steps is not None
        self._requests.pop(SamplingSeed(config.seed, step - 1), None)
        self.carried.start_step(step, prompts)
        if not self._stores_weights:
            self.wait_for_all()
        for later in range(step, min(step + config.max_staleness, config.max_steps) + 1):
            if (seed := SamplingSeed(config.seed, later)) not in self._requests:
                self._requests[seed] = self._request(seed, step - 1, prompts)
        needed = {request.version for request in self._requests.values() if not request.is_done}
        self._stored_weights = {version: kept for version, kept in self._stored_weights.items() if version in needed}
        self._with_recovery(self._queue_all)
        yield from filter(None, self._parts_of(self._requests[SamplingSeed(config.seed, step)]))

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, version: int) -> list[Group]:
        """Sample whole completions with the policy's current weights, which have taken `version` steps."""
        self.wait_for_all()
        self._requests[seed] = RolloutRequest(prompts, samples, seed, version)
        [whole] = self._parts_of(self._requests[seed])
        del self._requests[seed]
        return whole

    def wait_for_all(self) -> None:
        """Wait for all requested rollouts."""
        for request in self._requests.values():
            deque(self._parts_of(request), maxlen=0)

    def in_flight(self, step: int) -> dict[str, Any]:
        """Return as JSON, by step, the later rollouts that were sampled by weights older than those after `step`."""
        stale = {key.step: request for key, request in self._requests.items() if request.version < step < key.step}
        return self._restored | {
            str(later_step): list(map(as_json, self._parts_of(request))) for later_step, request in stale.items()
        }

    def restore(self, in_flight: dict[str, Any], load_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        """Drop all requests, and keep the rollouts that were `in_flight` for their steps."""
        self._restored, self._requests, self._stored_weights = in_flight, {}, {}
        self._tokenizer = load_tokenizer() if in_flight else None

    def _request(self, seed: SamplingSeed, version: int, prompts: PromptSource) -> RolloutRequest:
        role, started = self._config.rollout, prompts.of_step(seed.step)
        parts = 1 if self._sleeps else role.stream_parts
        request = RolloutRequest(started, self._config.num_generations, seed, version, parts, role.tokens_per_step)
        if (restored := self._restored.pop(str(seed.step), None)) is not None:
            request.done = [from_json(part, started, prompts, self._tokenizer) for part in restored]
            request.is_done, request.version = True, -1  # those weights are gone
        return request

    def _parts_of(self, request: RolloutRequest) -> Iterator[list[Group]]:
        yield from list(request.done)
        while not request.is_done:
            yield self._with_recovery(lambda: self._fetch(request))

    def _fetch(self, request: RolloutRequest) -> list[Group]:
        """Wait for the next part. The last counts only once the samplers have ended the rollout, or are asleep."""
        self._queue_all()
        request.starting.get()
        part = join_shards(request.queued[0].get())
        if len(request.queued) == 1:
            unfinished, request.is_done = join_shards(request.finishing.get()), True
            if request.max_tokens:
                self.carried.after[request.seed.step] = unfinished
        request.starting = Pending()
        request.done.append(part)
        request.queued.popleft()
        return part

    def _queue_all(self) -> None:
        for request in self._requests.values():
            if not request.queued and not request.is_done:
                request.starting = self._sync_weights(request.version)
                self._queue(request)

    def _sync_weights(self, version: int) -> Pending[None]:
        """Have the samplers' next calls run with this version. Returns the calls that are not waited for."""
        loading: Pending[None] = Pending()
        if self._stores_weights and version not in self._stored_weights:
            stored = self._policy.call(TrainerActor.store_weights).get()[0]
            assert stored is not None
            self._stored_weights[version] = stored
        if self._sampler_version != version or self._sleeps:
            if self._stores_weights:
                checksum, buckets = self._stored_weights[version]
                loading = self._samplers.call(RolloutActor.load_stored_weights, version, checksum, *buckets)
            else:
                self._send_weights(version)
        self._sampler_version = version
        return loading

    def _send_weights(self, version: int) -> None:
        self._samplers.ping()  # a death that is first noticed in a transfer by NCCL costs the policy its workers too
        sending = self._policy.call(TrainerActor.send_weights, version, self.outlasts_updates)
        try:
            checksums = (sending + self._samplers.call(RolloutActor.receive_weights, version)).get()
        except RecoverableError as failure:
            if self._uses_nccl:  # gloo would have raised in the sender, and NCCL leaves it waiting
                failure.role = self._policy.role
            raise
        for sampler, received in zip(self._samplers.infos, checksums[len(self._policy) :], strict=True):
            if received != checksums[0]:  # importance weights would hide the mismatch
                raise RunError(
                    f"The worker {sampler} has other weights than the policy sent. "
                    "If they went by NCCL or CUDA IPC, set `rollout.weight_sync: host`."
                )

    def _queue(self, request: RolloutRequest) -> None:
        """Queue the calls for all that the request's finished parts do not hold."""
        samplers, width = self._samplers, self._config.rollout.tensor_parallel_size
        done = {group.position for part in request.done for group in part}
        left = [entry for entry in enumerate(request.prompts) if entry[0] not in done]
        shares, carried = shard_prompts(left, len(samplers) // width), self._carried_into(request, done)
        for worker in samplers:
            engine = worker.rank // width
            arguments = shares[engine], request.samples, request.seed, carried[engine], request.max_tokens
            request.starting += worker.call(RolloutActor.start, *arguments)
        parts = request.parts if request.max_tokens else max(1, min(request.parts, len(shares[0])))
        request.queued.extend(samplers.call(RolloutActor.sample, part, parts) for part in range(parts))
        request.finishing = samplers.call(RolloutActor.finish)

    def _carried_into(self, request: RolloutRequest, done: Collection[int]) -> Sequence[Any]:
        """Return each engine's share of the groups that the step before left unfinished, or a reference to it.

        While that step is still being sampled, each engine keeps its own groups, and so waits for no other.
        """
        width, previous = self._config.rollout.tensor_parallel_size, request.seed.step - 1
        carried = self.carried.after.get(previous) if request.max_tokens else []
        if carried is None:
            return self._requests[replace(request.seed, step=previous)].finishing.refs[::width]
        return shard_carried([group for group in carried if group.position not in done], len(self._samplers) // width)


class ColocatedRollout:
    """Rollouts that the policy's own ranks sample.

    The policy samples a whole step and then trains on it, so nothing is being sampled between two steps. It hands the
    step on in parts as its groups end. The reference and the rewards work on each part while the policy samples the
    later ones, and on the last while it trains on the first.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, count_parts: Callable[[], int]) -> None:
        self._config, self._policy, self._count_parts = config, policy, count_parts
        self.carried = CarriedGroups()

    def parts(self, step: int, prompts: PromptSource) -> Iterator[list[Group]]:
        """Yield the groups that end in the step, in parts."""
        config, seed = self._config, SamplingSeed(self._config.seed, step)
        self.carried.start_step(step, prompts)
        arguments = self.carried.after[step - 1], config.rollout.tokens_per_step, self._count_parts()
        parts = self._queue(prompts.of_step(step), config.num_generations, seed, *arguments)
        finishing = self._policy.call(TrainerActor.finish_sampling)
        yield from filter(None, parts)
        self.carried.after[step] = join_shards(finishing.get())

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, version: int) -> list[Group]:
        """Sample whole completions."""
        [whole] = self._queue(prompts, samples, seed, [], None, 1)
        return whole

    def _queue(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group],
        max_tokens: int | None,
        parts: int,
    ) -> Iterator[list[Group]]:
        # All are asked for at once. An actor takes its calls in order, so no other pass comes between two of them.
        ranks = len(self._policy)
        shares = zip(
            self._policy, shard_prompts(list(enumerate(prompts)), ranks), shard_carried(carried, ranks), strict=True
        )
        starting = gather(
            worker.call(TrainerActor.start_sampling, share, samples, seed, groups, max_tokens, parts)
            for worker, share, groups in shares
        )
        queued = [self._policy.call(TrainerActor.sample) for _ in range(parts)]
        starting.get()
        return (join_shards(sampling.get()) for sampling in queued)
