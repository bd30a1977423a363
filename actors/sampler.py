"""The actor of a dedicated sampler. It imports little, since it may live in vLLM's environment."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

import ray

from cluster.worker import TorchWorker
from rloom.records import Group, Prompt
from rloom.sampling.stream import Stream
from rloom.sampling.vllm_setup import VllmSetup

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup
    from rloom.sampling.dedicated import DedicatedSampler, Manifest


class RolloutActor(TorchWorker):
    _sampler: DedicatedSampler

    def load(self, setup: Setup | VllmSetup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        if isinstance(setup, VllmSetup):
            from rloom.sampling.vllm_engine import VllmSampler

            os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
            self._sampler = VllmSampler(setup, self.ranks.device)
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
