"""The reference's actor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cluster.worker import TorchWorker
from rloom.records import Group, PerSample, join_shards

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup


class ReferenceActor(TorchWorker):
    def load(self, setup: Setup) -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.rloo.policy import Reference

        with self.taking_turn():
            self._reference = Reference(setup, self.ranks)
        return self._reference.model.slow_route

    def reference_logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._reference.logprobs(join_shards(shards))
