"""What the actor of any trained model does, besides learning: saving, restoring and exporting."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from cluster import notices
from cluster.worker import TorchWorker
from rloom.checkpoints.manifest import Checkpoint, faults_in
from rloom.checkpoints.writer import start_writing
from rloom.errors import RunError, first_line
from rloom.runs.stores import staged

if TYPE_CHECKING:
    from upath import UPath

    from rloom.checkpoints.storage import FileEntry
    from rloom.training.engine import TrainingEngine


class Trainee(Protocol):
    engine: TrainingEngine

    def export(self, folder: Path) -> None: ...


class TrainedActor(TorchWorker):
    trainee: Trainee  # set by `load`

    def start_saving(self, folder: UPath, step: int, key: str) -> None:
        """Returns once the state has been copied. The files, or what went wrong, are later posted under `key`."""
        from rloom.checkpoints.state import snapshot

        engine = self.trainee.engine
        if engine.updates != step * engine.updates_per_step:
            raise RunError(f"Its weights are no longer those of step {step}, so they are not saved as such.")
        self._writing = start_writing(snapshot(engine), folder, self.ranks.rank, partial(self._post, key))

    def wait_until_saved(self) -> None:
        self._writing.join()

    def _post(self, key: str, outcome: list[FileEntry] | Exception) -> None:
        if isinstance(outcome, Exception):
            notices.post(key, {"error": f"The worker {self.describe()} could not save. {first_line(outcome)}"})
        else:
            notices.post(key, {"files": [asdict(entry) for entry in outcome]})

    def faults_in(self, checkpoint: Checkpoint) -> list[str]:
        return faults_in(checkpoint, self.ranks.rank, self.ranks.size)

    def restore(self, checkpoint: Checkpoint) -> None:
        from rloom.checkpoints.state import restore

        engine = self.trainee.engine
        with self.taking_turn():
            restore(engine, checkpoint)
        engine.updates = checkpoint.step * engine.updates_per_step  # which may have been another number

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        from rloom.checkpoints.state import restore_weights

        with self.taking_turn():
            restore_weights(self.trainee.engine, checkpoint)

    def export(self, destination: UPath) -> None:
        with staged(destination) as folder:
            self.trainee.export(folder)
