"""The actors that only sample. They import little, since they may live in vLLM's environment."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import ray

from cluster.worker import TorchWorker
from rloom.records import Group, PerSample, Prompt, by_group, deal, join_shards
from rloom.sampling.stream import Stream
from rloom.sampling.vllm_setup import VllmSetup

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup
    from rloom.sampling.dedicated import DedicatedSampler, Manifest
    from rloom.sampling.vllm_engine import VllmSampler


class RolloutActor(TorchWorker):
    caches_pinned_memory = True  # vLLM pins a copy of its weights at each sleep
    _sampler: DedicatedSampler

    def load(self, setup: Setup | VllmSetup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        if isinstance(setup, VllmSetup):
            self._sampler = _start_vllm(self, setup)
            self._speaks = self.ranks.rank % setup.arguments["tensor_parallel_size"] == 0
        else:
            from rloom.rloo.samplers import NativeSampler

            self._sampler, self._speaks = NativeSampler(setup, self.ranks), True
        return self._sampler.slow_route

    def follow(self, policy: Manifest) -> None:
        self._sampler.follow(policy)
        self._size = policy.size

    def receive_weights(self, version: int) -> int:
        with self.taking_turn():
            self._sampler.load_weights(partial(self.channel.receive, size=self._size))
        self._sampler.version = version
        return self.channel.checksum

    def start(self, share: list[tuple[int, Prompt]], samples: int, stream: Stream) -> None:
        self._sampler.start(share, samples, stream)

    def sample(self, count: int, is_last: bool) -> list[Group]:
        """The workers of one engine all get its groups, and the first hands them on."""
        groups = self._sampler.take(count)
        if is_last:
            with self.taking_turn():
                self._sampler.finish()
        return groups if self._speaks else []


class VllmGeneratorActor(TorchWorker):
    """A worker's share of a vLLM engine for `rloom sample` and `rloom evaluate`. It loads one policy in its life.

    The workers of one engine all get its results, and the first hands them on.
    """

    def load(self, setup: VllmSetup) -> None:
        self._sampler, width = _start_vllm(self, setup), setup.arguments["tensor_parallel_size"]
        self._engine, self._engines = self.ranks.rank // width, self.ranks.size // width
        self._speaks = self.ranks.rank % width == 0

    def sample(self, prompts: list[Prompt], samples: int, stream: Stream) -> list[Group]:
        """The groups of this engine's share. A prompt's seeds follow from its row, and so from no batch."""
        share = deal([(prompt.row, prompt) for prompt in prompts], self._engines)[self._engine]
        with self.taking_turn():
            groups = list(self._sampler.finishing(share, samples, stream))
        return groups if self._speaks else []

    def logprobs(self, *shards: list[Group]) -> PerSample:
        """This engine's share of the completions' log-probs, and 0 for the others."""
        groups, share = join_shards(shards), slice(self._engine, None, self._engines)
        pairs = [(group.prompt.token_ids, completion.token_ids) for group in groups for completion in group.completions]
        values = np.zeros(len(pairs))
        with self.taking_turn():
            values[share] = self._sampler.logprobs(pairs[share])
        return by_group(groups, values if self._speaks else 0.0, 0.0)


def _start_vllm(worker: TorchWorker, setup: VllmSetup) -> VllmSampler:
    from rloom.sampling.vllm_engine import VllmSampler

    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
    return VllmSampler(setup, worker.ranks.device)
