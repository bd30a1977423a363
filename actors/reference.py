"""The actor that hosts the reference model or a teacher, against which the KL is measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cluster.worker import TorchWorker
from rloom.engine.dispatch import Dispatcher, Microbatch
from rloom.records import TokenLogprobs

if TYPE_CHECKING:
    from rloom.algorithms.reference import ReferenceSetup


class ReferenceActor(TorchWorker):
    """One rank of the reference model."""

    def load(self, setup: ReferenceSetup) -> str | None:
        """Load the model. Returns why it is not packed, if it is not."""
        from rloom.algorithms.reference import Reference

        with self.using_device():
            self._reference = Reference(setup, self.ranks)
        return self._reference.runner.fallback_reason

    def dispatcher(self) -> Dispatcher:
        return self._reference.runner.dispatcher

    def reference_logprobs(self, microbatches: list[Microbatch]) -> TokenLogprobs:
        with self.using_device():
            return self._reference.logprobs(microbatches)
