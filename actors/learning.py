"""What the actor of any trained model does, besides learning: saving, restoring and exporting."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from cluster.worker import TorchWorker
from rloom.checkpoints.manifest import Checkpoint, faults_in
from rloom.checkpoints.storage import FileEntry
from rloom.checkpoints.writer import ShardWriter
from rloom.runs.stores import staged

if TYPE_CHECKING:
    from upath import UPath

    from rloom.training.engine import TrainingEngine


class Trainee(Protocol):
    engine: TrainingEngine

    def export(self, folder: Path) -> None: ...


class TrainedActor(TorchWorker):
    @property
    def trainee(self) -> Trainee:
        raise NotImplementedError

    def start_saving(self, folder: UPath) -> None:
        """Returns once the state has been copied, and writes it in the background."""
        from rloom.checkpoints.state import snapshot

        self._writer, self._files = ShardWriter(), list[FileEntry]()
        self._writer.start(snapshot(self.trainee.engine), folder, self.ranks.rank)

    def saved_files(self) -> list[FileEntry] | None:
        """None while they are being written."""
        if not self._files and self._writer.done():
            self._files = self._writer.finish()
        return self._files or None

    def faults_in(self, checkpoint: Checkpoint) -> list[str]:
        return faults_in(checkpoint, self.ranks.rank, self.ranks.size)

    def restore(self, checkpoint: Checkpoint) -> None:
        from rloom.checkpoints.state import restore

        with self.taking_turn():
            restore(self.trainee.engine, checkpoint)

    def export(self, destination: UPath) -> None:
        with staged(destination) as folder:
            self.trainee.export(folder)
