"""The actors that only sample. They import little, since they may live in vLLM's environment."""

from __future__ import annotations

import gc
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import ray

from cluster.worker import TorchWorker
from rloom.errors import RunError
from rloom.records import Group, PerSample, Prompt, SamplingSeed, by_group, shard_prompts
from rloom.rollout.vllm_setup import VllmSetup

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from cluster.transfer import Channel
    from rloom.algorithms.rl.setup import Setup
    from rloom.evaluation.setup import PolicySetup
    from rloom.rollout.dedicated import DedicatedSampler, WeightManifest
    from rloom.rollout.vllm_engine import VllmSampler


class RolloutActor(TorchWorker):
    """A dedicated sampler of an RL run, native or vLLM, which receives the policy's weights."""

    caches_pinned_memory = True  # vLLM pins a copy of its weights at each sleep
    _sampler: DedicatedSampler

    def load(self, setup: Setup | VllmSetup) -> str | None:
        """Load the model. Returns why it is not packed, if it is not."""
        if isinstance(setup, VllmSetup):
            self._sampler = _start_vllm(self, setup)
            self._is_engine_leader = self.ranks.rank % setup.arguments["tensor_parallel_size"] == 0
        else:
            from rloom.algorithms.rl.native_sampler import NativeSampler

            self._sampler, self._is_engine_leader = NativeSampler(setup, self.ranks), True
        return self._sampler.fallback_reason

    def set_manifest(self, policy: WeightManifest) -> None:
        """Prepare to receive the weights that the policy's manifest lists. Call it before `receive_weights`."""
        self._sampler.set_manifest(policy)
        self._size = policy.size

    def receive_weights(self, version: int) -> int:
        """Receive this version of the policy's weights. Returns their checksum."""
        return self._load_weights(self.channel, version)

    def load_stored_weights(self, version: int, checksum: int, *buckets: NDArray[np.uint8]) -> None:
        """Load a version that the policy has stored. Ray brings its buckets to this node while earlier calls run."""
        from cluster.transfer import Channel, StoreReader

        if self._load_weights(Channel({"store": StoreReader(buckets, self.ranks.device)}), version) != checksum:
            raise RunError("It has other weights than the policy stored.")

    def start(
        self,
        share: list[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: list[Group],
        max_tokens: int | None,
    ) -> None:
        """Start a rollout of this worker's share. Call `sample` for each of its parts, and then `finish`."""
        self._sampler.start(share, samples, seed, carried, max_tokens)

    def sample(self, part: int, parts: int) -> list[Group]:
        """Return the finished groups of a part. All workers of an engine get them; only the first returns them."""
        groups = self._sampler.take(part, parts)
        return groups if self._is_engine_leader else []

    def finish(self) -> list[Group]:
        """End the rollout, and return the groups to carry into the next step."""
        with self.using_device():
            groups = self._sampler.finish()
        return groups if self._is_engine_leader else []

    def _load_weights(self, channel: Channel, version: int) -> int:
        with self.using_device():
            self._sampler.load_weights(partial(channel.receive, size=self._size))
        self._sampler.version = version
        return channel.checksum


class GeneratorActor(TorchWorker):
    """One rank of a policy that is not trained, for `rloom sample` and `rloom evaluate`. It holds one at a time."""

    def load(self, setup: PolicySetup) -> str | None:
        """Load a policy in place of the one before. Returns why it is not packed, if it is not."""
        from rloom.evaluation.generator import Generator

        if hasattr(self, "_generator"):
            self._generator.engine.close()
            del self._generator
            gc.collect()
        self._generator: Generator = Generator(setup, self.ranks)
        return self._generator.runner.fallback_reason

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed) -> list[Group]:
        with self.using_device():
            return self._generator.sample(prompts, samples, seed)

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        with self.using_device():
            return self._generator.logprobs(groups)


class VllmGeneratorActor(TorchWorker):
    """A worker's share of a vLLM engine for `rloom sample` and `rloom evaluate`. It loads one policy in its life.

    The workers of one engine all get its results, and the first hands them on.
    """

    def load(self, setup: VllmSetup) -> None:
        self._sampler, width = _start_vllm(self, setup), setup.arguments["tensor_parallel_size"]
        self._engine, self._engines = self.ranks.rank // width, self.ranks.size // width
        self._is_engine_leader = self.ranks.rank % width == 0

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed) -> list[Group]:
        """Sample this engine's share of the prompts. A prompt's seeds depend on its row, and not on its batch."""
        share = shard_prompts([(prompt.row, prompt) for prompt in prompts], self._engines)[self._engine]
        with self.using_device():
            groups = list(self._sampler.generate(share, samples, seed))
        return groups if self._is_engine_leader else []

    def logprobs(self, groups: Sequence[Group]) -> PerSample:
        """Return the log-probs of this engine's share of the completions, and 0 for the others."""
        share = slice(self._engine, None, self._engines)
        pairs = [(group.prompt.token_ids, completion.token_ids) for group in groups for completion in group.completions]
        values = np.zeros(len(pairs))
        with self.using_device():
            values[share] = self._sampler.logprobs(pairs[share])
        return by_group(groups, values if self._is_engine_leader else 0.0, 0.0)


def _start_vllm(worker: TorchWorker, setup: VllmSetup) -> VllmSampler:
    from rloom.rollout.vllm_engine import VllmSampler

    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
    return VllmSampler(setup, worker.ranks.device)
