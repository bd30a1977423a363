"""The policy's actor. It imports the library late, so that the coordinator does not load DeepSpeed and PEFT."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from actors.learning import TrainedActor
from rloom.records import Group, PerSample, Prompt, join_shards

if TYPE_CHECKING:
    from torch import Tensor

    from rloom.rloo.lesson import Lesson
    from rloom.rloo.setup import Setup
    from rloom.sampling.dedicated import Manifest
    from rloom.sampling.stream import Stream


class PolicyActor(TrainedActor):
    def load(self, setup: Setup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.rloo.policy import Policy

        self.trainee = self._policy = Policy(setup, self.ranks)
        return self._policy.model.slow_route

    def sample(self, prompts: list[Prompt], samples: int, stream: Stream, part: int, parts: int) -> list[Group]:
        """One of the `parts` of this rank's groups. Ask for each in turn, with no other call between them."""
        with self.taking_turn():
            if part == 0:
                self._parts = self._policy.sample_in_parts(prompts, samples, stream, parts)
            return [replace(group, version=self._version) for group in next(self._parts)]

    def logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._policy.logprobs(join_shards(shards))

    def reference_logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._policy.logprobs(join_shards(shards), as_reference=True)

    def accumulate(
        self, scores: PerSample, reference: PerSample | None, step_size: int, beta: float, *shards: list[Group]
    ) -> None:
        with self.taking_turn():
            self._policy.learner.take(join_shards(shards), scores, reference, step_size, beta)

    def update(self) -> Lesson:
        with self.taking_turn():
            return self._policy.learner.update()

    def manifest(self) -> Manifest:
        return self._policy.outgoing.manifest

    def send_weights(self, version: int, keeps: bool) -> int | None:
        """The first rank sends, and returns their checksum. All help it to gather.

        If it `keeps` a copy in host memory, it can send that version again after it has learned more.
        """
        outgoing, sends = self._policy.outgoing, self.ranks.rank == 0
        with self.taking_turn():
            if version == self._version:
                self._kept: tuple[int, list[Tensor]] = version, []
                tensors = self._keeping(outgoing.tensors()) if keeps and sends else outgoing.tensors()
            else:
                assert keeps and self._kept[0] == version
                tensors = iter(self._kept[1])
            try:
                if sends:
                    self.channel.send(tensors, outgoing.manifest.size)
            finally:  # if a sampler dies, the ranks must still leave their gathering together
                deque(tensors, maxlen=0)
        return self.channel.checksum if sends else None

    def _keeping(self, tensors: Iterator[Tensor]) -> Iterator[Tensor]:
        for tensor in tensors:
            self._kept[1].append(tensor.to("cpu", copy=True))
            yield tensor

    @property
    def _version(self) -> int:
        engine = self._policy.engine
        return engine.updates // engine.updates_per_step
