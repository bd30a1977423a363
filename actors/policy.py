"""The policy's actor. It imports the library late, so that the coordinator does not load DeepSpeed and PEFT."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from cluster.worker import TorchWorker
from rloom.records import Group, PerSample, Prompt, join_shards

if TYPE_CHECKING:
    from rloom.rloo.lesson import Lesson
    from rloom.rloo.setup import Setup
    from rloom.sampling.stream import Stream


class PolicyActor(TorchWorker):
    def load(self, setup: Setup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.rloo.policy import Policy

        self._policy = Policy(setup, self.ranks)
        return self._policy.model.slow_route

    def sample(self, prompts: list[Prompt], samples: int, stream: Stream) -> list[Group]:
        with self.taking_turn():
            return self._policy.sample(prompts, samples, stream)

    def logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._policy.logprobs(join_shards(shards))

    def reference_logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._policy.logprobs(join_shards(shards), as_reference=True)

    def learn(self, scores: PerSample, reference: PerSample | None, *shards: list[Group]) -> Lesson:
        with self.taking_turn():
            return self._policy.learn(join_shards(shards), scores, reference)

    def export(self, folder: Path) -> None:
        self._policy.export(folder)
