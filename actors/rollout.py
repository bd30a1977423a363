"""How the coordinator gets rollouts: from the policy's own ranks, or from dedicated samplers that may run ahead."""

from __future__ import annotations

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from actors.sampler import RolloutActor
from actors.trainer import TrainerActor
from cluster.channels import connect_channel
from cluster.failures import RecoverableError
from cluster.group import Pending, WorkerGroup, gather, shared
from cluster.worker import Transport
from rloom.config.rloo import RlooConfig
from rloom.data.detokenization import sampled_completion
from rloom.errors import RunError
from rloom.records import Completion, Group, Prompt, SamplingSeed, join_shards, shard_prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rloom.roles")

PromptsOf = Callable[[int], Sequence[Prompt]]  # by step
WithRecovery = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Rollout:
    """Sampled groups, held both by the coordinator and in Ray's object store."""

    groups: list[Group]
    shards: list[Any]  # references to the same groups, as the samplers left them in Ray's object store

    @classmethod
    def of(cls, groups: list[Group]) -> Rollout:
        """Make a rollout of groups that the coordinator built."""
        return cls(groups, [shared(groups)])

    def only(self, kept: Iterable[bool]) -> Rollout:
        """Return the rollout of the groups that are kept."""
        return Rollout.of(list(compress(self.groups, kept)))

    @classmethod
    def sampled(cls, sampling: Pending[list[Group]]) -> Rollout:
        """Wait for the samplers' calls, and make a rollout of their groups."""
        return cls(join_shards(sampling.get()), sampling.refs)


@dataclass
class RolloutRequest:
    """A rollout that has been requested. After a failure, new samplers resume it from its finished parts."""

    prompts: Sequence[Prompt]
    samples: int
    seed: SamplingSeed
    version: int  # of the weights that must sample it
    parts: int = 1
    done: list[Rollout] = field(default_factory=list)
    # Each part, after the call that it depends on.
    queued: deque[tuple[Pending[None], Pending[list[Group]]]] = field(default_factory=deque)

    @property
    def is_done(self) -> bool:
        return sum(len(part.groups) for part in self.done) == len(self.prompts)

    def left(self) -> list[tuple[int, Prompt]]:
        """Return the prompts that have no group yet, each with its position."""
        done = {group.position for part in self.done for group in part.groups}
        return [entry for entry in enumerate(self.prompts) if entry[0] not in done]


class AsyncRollout:
    """Rollouts from dedicated samplers, which may run ahead of training.

    Step s is sampled by the weights after step s - 1 - `max_staleness`, however fast any worker is. An actor
    takes its calls in order, so what is queued behind a transfer samples with those weights.
    """

    def __init__(
        self, config: RlooConfig, policy: WorkerGroup, samplers: WorkerGroup, with_recovery: WithRecovery
    ) -> None:
        self._config, self._policy, self._samplers, self._with_recovery = config, policy, samplers, with_recovery
        # A lost sampler's work needs its weights again. One update is short enough to wait for the rollout in
        # progress. Several are not, and there the policy keeps a copy.
        self.outlasts_updates = bool(config.max_staleness) and config.updates_per_step > 1
        self._stored: dict[str, Any] = {}  # by step: the rollouts of a checkpoint, until their step is requested
        self._tokenizer: PreTrainedTokenizerBase | None = None  # to decode those
        self._requests: dict[SamplingSeed, RolloutRequest] = {}

    def connect(self, sleeps: bool) -> None:
        """Set up the weight sync. Call it once the models are loaded, and again whenever the samplers are new."""
        policy, samplers = self._policy, self._samplers
        self._sleeps, self._sampler_version = sleeps, -1  # the version of the samplers' weights
        for request in self._requests.values():
            request.queued.clear()
        [manifest] = policy[0].call(TrainerActor.manifest).get()
        samplers.call(RolloutActor.set_manifest, manifest).get()
        transports = connect_channel(policy, samplers, host_only=self._config.rollout.weight_sync == "host")
        self._uses_nccl = Transport.NCCL in transports.by_receiver
        for reason in transports.fallbacks:
            log.warning("%s", reason)
        log.info("Weights reach the samplers through %s.", transports)

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        """Yield the step's rollout in parts, and request those of the next `max_staleness` steps.

        Call it for each step in turn, once the one before has been trained.
        """
        config = self._config
        assert config.max_steps is not None
        self._requests.pop(SamplingSeed(config.seed, step - 1), None)
        self.wait_for_all()
        for later in range(step, min(step + config.max_staleness, config.max_steps) + 1):
            if (seed := SamplingSeed(config.seed, later)) not in self._requests:
                parts = 1 if self._sleeps else config.rollout.stream_parts
                request = self._requests[seed] = RolloutRequest(
                    prompts_of(later), config.num_generations, seed, step - 1, parts
                )
                stored = self._stored.pop(str(later), ())
                request.done = [Rollout.of(from_json(part, request.prompts, self._tokenizer)) for part in stored]
        self._with_recovery(self._queue_all)
        yield from self._parts_of(self._requests[SamplingSeed(config.seed, step)])

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, version: int) -> Rollout:
        """Sample with the policy's current weights, which have taken `version` steps."""
        self.wait_for_all()
        self._requests[seed] = RolloutRequest(prompts, samples, seed, version)
        [whole] = self._parts_of(self._requests[seed])
        del self._requests[seed]
        return whole

    def wait_for_all(self) -> None:
        """Wait for all requested rollouts."""
        for request in self._requests.values():
            deque(self._parts_of(request), maxlen=0)

    def in_flight(self, step: int) -> bytes:
        """Serialise the rollouts of later steps that were sampled by weights older than those after `step`."""
        stale = {key.step: request for key, request in self._requests.items() if request.version < step < key.step}
        parts = {
            str(later_step): [as_json(part.groups) for part in self._parts_of(request)]
            for later_step, request in stale.items()
        }
        return json.dumps(self._stored | parts).encode()

    def restore(self, in_flight: bytes, load_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        """Drop all requests, and keep the rollouts that `in_flight` serialised for their steps."""
        self._stored, self._requests = json.loads(in_flight), {}
        self._tokenizer = load_tokenizer() if self._stored else None

    def _parts_of(self, request: RolloutRequest) -> Iterator[Rollout]:
        yield from list(request.done)
        while not request.is_done:
            yield self._with_recovery(lambda: self._fetch(request))

    def _fetch(self, request: RolloutRequest) -> Rollout:
        self._queue_all()
        started, part = request.queued[0]
        started.get()
        request.done.append(Rollout.sampled(part))
        request.queued.popleft()
        return request.done[-1]

    def _queue_all(self) -> None:
        for request in self._requests.values():
            if not request.queued and not request.is_done:
                self._send_weights(request.version)
                self._queue(request)

    def _send_weights(self, version: int) -> None:
        if self._sampler_version == version and not self._sleeps:
            return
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
        self._sampler_version = version

    def _queue(self, request: RolloutRequest) -> None:
        samplers, width = self._samplers, self._config.rollout.tensor_parallel_size
        shares = [share for share in shard_prompts(request.left(), len(samplers) // width) for _ in range(width)]
        started = gather(
            worker.call(RolloutActor.start, shares[worker.rank], request.samples, request.seed) for worker in samplers
        )
        parts = min(request.parts, max(map(len, shares)))
        for part in range(parts):
            counts = [len(share) * (part + 1) // parts - len(share) * part // parts for share in shares]
            sampling = gather(
                worker.call(RolloutActor.sample, counts[worker.rank], is_last=part == parts - 1) for worker in samplers
            )
            request.queued.append((Pending() if part else started, sampling))


class ColocatedRollout:
    """Rollouts that the policy's own ranks sample.

    The policy samples a whole step and then trains on it, so nothing is ever in flight between two steps. It hands the
    step on in parts as its groups end. The reference and the rewards work on each part while the policy samples the
    later ones, and on the last while it trains on the first.
    """

    def __init__(self, config: RlooConfig, policy: WorkerGroup, count_parts: Callable[[], int]) -> None:
        self._config, self._policy, self._count_parts = config, policy, count_parts

    def parts(self, step: int, prompts_of: PromptsOf) -> Iterator[Rollout]:
        """Yield the step's rollout in parts."""
        config = self._config
        return self._sample(
            prompts_of(step), config.num_generations, SamplingSeed(config.seed, step), self._count_parts()
        )

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, version: int) -> Rollout:
        [whole] = self._sample(prompts, samples, seed, 1)
        return whole

    def _sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, parts: int) -> Iterator[Rollout]:
        # All are asked for at once. An actor takes its calls in order, so no other pass comes between two of them.
        prompts = shared(prompts)
        queued = [self._policy.call(TrainerActor.sample, prompts, samples, seed, n, parts) for n in range(parts)]
        yield from map(Rollout.sampled, queued)


def as_json(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Convert groups to JSON values for a checkpoint, without their prompts."""

    def written(completion: Completion) -> dict[str, Any]:
        arrays = {"token_ids": completion.token_ids.tolist(), "logprobs": completion.sampler_logprobs.tolist()}
        return {"text": completion.text, "ended": bool(completion.ended), **arrays}

    return [
        {"position": int(group.position), "version": group.version, "completions": [*map(written, group.completions)]}
        for group in groups
    ]


def from_json(
    groups: Sequence[dict[str, Any]], prompts: Sequence[Prompt], tokenizer: PreTrainedTokenizerBase
) -> list[Group]:
    """Rebuild the groups that `as_json` converted, given their step's prompts.

    The tokens are decoded again, since the stored text has no special tokens, and may lack the template's `<think>`.
    """

    def read(prompt: Prompt, completion: dict[str, Any]) -> Completion:
        tokens, logprobs = np.array(completion["token_ids"], np.int32), np.array(completion["logprobs"], np.float32)
        return sampled_completion(tokenizer, prompt, tokens, completion["ended"], logprobs)

    def read_group(group: dict[str, Any]) -> Group:
        prompt = prompts[group["position"]]
        completions = tuple(read(prompt, completion) for completion in group["completions"])
        return Group(group["position"], prompt, completions, group["version"])

    return list(map(read_group, groups))
