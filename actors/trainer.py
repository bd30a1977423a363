"""The trainer actor, which hosts the trained model of every job.

The library is imported late, since a worker has to set its environment before it imports torch, and so that
the coordinator does not load DeepSpeed and PEFT.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

from cluster import ray_internals
from cluster.worker import TorchWorker
from rloom.checkpoints.folder import Checkpoint, faults_in
from rloom.checkpoints.shards import start_writing
from rloom.errors import RunError, first_line
from rloom.records import Group, Prompt, SamplingSeed, TokenLogprobs, TrainStepOutput
from rloom.rollout.partial import split_finished
from rloom.storage import FileEntry, staged

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from ray import ObjectRef
    from torch import Tensor
    from upath import UPath

    from rloom.algorithms.reference import Reference, ReferenceSetup
    from rloom.algorithms.rl.batch import Batch, Share
    from rloom.algorithms.rl.policy import Policy
    from rloom.algorithms.supervised import SupervisedTrainer
    from rloom.engine.dispatch import Dispatcher, Microbatch
    from rloom.engine.ranks import Ranks
    from rloom.rollout.dedicated import WeightManifest


class TrainerSetup(Protocol):
    """What a trainer actor is given to load its model from."""

    def load_trainer(self, ranks: Ranks) -> Policy | SupervisedTrainer: ...


class TrainerActor(TorchWorker):
    """One rank of the trained model: an RL policy, or the model of a supervised job."""

    _reference: Reference | None = None

    def load(self, setup: TrainerSetup) -> str | None:
        """Load the model. Returns why it is not packed, if it is not."""
        if self._reference is not None:
            self._reference.engine.close()
            self._reference = None
            gc.collect()
        self._trainer = setup.load_trainer(self.ranks)
        return self._trainer.fallback_reason

    # Supervised training

    def load_reference(self, setup: ReferenceSetup) -> Dispatcher:
        """Hold the reference until `load` is called, for its log-probs to be precomputed."""
        from rloom.algorithms.reference import Reference

        with self.using_device():
            self._reference = Reference(setup, self.ranks)
        return self._reference.runner.dispatcher

    def warnings(self) -> Sequence[str]:
        return self._supervised.warnings

    def train_step(self, rows: Sequence[Any]) -> dict[str, float]:
        return self._supervised.train_step(rows)

    def eval_step(self, rows: Sequence[Any]) -> ArrayLike:
        return self._supervised.eval_step(rows)

    # RL

    def start_sampling(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group],
        max_tokens: int | None,
        parts: int,
    ) -> None:
        """Start a rollout. Call `sample` for each of its `parts` and then `finish_sampling`, with no call between."""
        self._parts = self._policy.sample_share(share, samples, seed, parts, carried, max_tokens)
        self._unfinished: list[Group] = []

    def sample(self) -> list[Group]:
        """Return the finished groups in the next part of this rank's share."""
        with self.using_device():
            finished, unfinished = split_finished(next(self._parts), self._version)
        self._unfinished += unfinished
        return finished

    def finish_sampling(self) -> list[Group]:
        """Return the groups to carry into the next step."""
        return self._unfinished

    def dispatcher(self) -> Dispatcher:
        return self._policy.runner.dispatcher

    def logprobs(self, microbatches: list[Microbatch]) -> TokenLogprobs:
        with self.using_device():
            return self._policy.logprobs(microbatches)

    def reference_logprobs(self, microbatches: list[Microbatch]) -> TokenLogprobs:
        """Return the reference's log-probs, where the policy's workers also serve as the reference."""
        with self.using_device():
            if self._reference is not None:
                return self._reference.logprobs(microbatches)
            return self._policy.logprobs(microbatches, as_reference=True)

    def forward_backward(self, batch: Batch, share: Share) -> None:
        """Accumulate the gradient of a part of the step."""
        with self.using_device():
            self._policy.learner.forward_backward(batch, share)

    def update(self) -> TrainStepOutput | None:
        """Finish the step's training, after the last `forward_backward`. Only the first rank returns its output."""
        with self.using_device():
            output = self._policy.learner.update()
        return None if self.ranks.rank else output

    def skip_update(self) -> None:
        """Count a step that has nothing to train on. The schedule moves on, and neither weights nor optimizer do."""
        self._trainer.engine.updates += self._trainer.engine.updates_per_step

    def manifest(self) -> WeightManifest:
        """Describe the weights that `send_weights` sends."""
        return self._policy.weight_sender.manifest

    def send_weights(self, version: int, keeps: bool) -> int | None:
        """Send the weights to the samplers. All ranks gather them, and the first sends and returns their checksum.

        If it `keeps` a copy in host memory, it can send that version again after further updates.
        """
        sender, sends = self._policy.weight_sender, self.ranks.rank == 0
        with self.using_device():
            if version == self._version:
                self._host_copy: tuple[int, list[Tensor]] = version, []
                tensors = self._copying_to_host(sender.tensors()) if keeps and sends else sender.tensors()
            else:
                assert keeps and self._host_copy[0] == version
                tensors = iter(self._host_copy[1])
            try:
                if sends:
                    self.channel.send(tensors, sender.manifest.size)
            finally:  # if a sampler dies, the ranks must still finish gathering the weights together
                deque(tensors, maxlen=0)
        return self.channel.checksum if sends else None

    def store_weights(self) -> tuple[int, list[ObjectRef]] | None:
        """Put the weights into Ray's object store, which waits for no sampler. All ranks gather; the first stores.

        That one returns their checksum and their buckets.
        """
        from cluster.transfer import store_tensors

        sender = self._policy.weight_sender
        with self.using_device():
            if self.ranks.rank == 0:
                return store_tensors(sender.tensors(), sender.manifest.size, self.ranks.device)
            deque(sender.tensors(), maxlen=0)
        return None

    # Checkpoints and the final model

    def start_saving(self, folder: UPath, step: int, key: str) -> None:
        """Copy the state, and write it in the background. Its files, or what went wrong, are posted under `key`."""
        from rloom.checkpoints.state import snapshot

        engine = self._trainer.engine
        if engine.updates != step * engine.updates_per_step:
            raise RunError(f"Its weights are no longer those of step {step}, so they are not saved as such.")
        self._writing = start_writing(snapshot(engine), folder, self.ranks.rank, partial(self._post, key))

    def wait_until_saved(self) -> None:
        self._writing.join()

    def faults_in(self, checkpoint: Checkpoint) -> list[str]:
        """Verify this rank's share of a checkpoint's files. Returns a sentence for each damaged one."""
        return faults_in(checkpoint, self.ranks.rank, self.ranks.size)

    def restore(self, checkpoint: Checkpoint) -> None:
        from rloom.checkpoints.state import restore

        engine = self._trainer.engine
        with self.using_device():
            restore(engine, checkpoint)
        engine.updates = checkpoint.step * engine.updates_per_step  # the saving run's may have differed

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        from rloom.checkpoints.state import restore_weights

        with self.using_device():
            restore_weights(self._trainer.engine, checkpoint)

    def export(self, destination: UPath) -> None:
        with staged(destination) as folder:
            self._trainer.export(folder)

    def _post(self, key: str, outcome: list[FileEntry] | Exception) -> None:
        if isinstance(outcome, Exception):
            ray_internals.kv_put(key, {"error": f"The worker {self.describe()} could not save. {first_line(outcome)}"})
        else:
            ray_internals.kv_put(key, {"files": [asdict(entry) for entry in outcome]})

    def _copying_to_host(self, tensors: Iterator[Tensor]) -> Iterator[Tensor]:
        for tensor in tensors:
            self._host_copy[1].append(tensor.to("cpu", copy=True))
            yield tensor

    @property
    def _policy(self) -> Policy:
        return cast("Policy", self._trainer)

    @property
    def _supervised(self) -> SupervisedTrainer:
        return cast("SupervisedTrainer", self._trainer)

    @property
    def _version(self) -> int:
        return self._trainer.engine.updates // self._trainer.engine.updates_per_step
