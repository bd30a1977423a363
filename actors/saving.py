"""The coordinator's side of checkpoints: when to save, what else goes into one, and which to go back to."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rloom.checkpoints.folder import Checkpoints
from rloom.checkpoints.manifest import Checkpoint
from rloom.checkpoints.storage import FileEntry
from rloom.errors import RunError
from rloom.runs.resuming import outside_checkpoint

if TYPE_CHECKING:
    from upath import UPath

    from actors.trained import TrainedRoles
    from rloom.runs.folder import RunFolder
    from rloom.runs.identity import Identity
    from rloom.runs.journal import Journal

log = logging.getLogger("rloom.checkpoints")


@dataclass(frozen=True)
class _Save:
    step: int
    state: dict[str, Any]
    files: list[FileEntry]  # the coordinator's own


class Saver:
    def __init__(self, roles: TrainedRoles, journal: Journal, folder: RunFolder[UPath], identity: Identity) -> None:
        self._roles, self._journal, self._folder, self._identity = roles, journal, folder, identity
        self._config, self._checkpoints = roles.config, Checkpoints(folder.path)
        self._under_way: _Save | None = None

    def restore(self) -> int:
        """Put freshly loaded models, the journal and the logs back to the newest sound checkpoint. Returns its step."""
        self._abandon()
        own = self._newest_sound()
        checkpoint = own or self._outside()
        state = checkpoint.state if checkpoint else {}
        self._roles.restore(checkpoint, state.get("identity") == self._identity)
        self._step, self._saved_at = self._roles.steps_learned, time.monotonic()
        self._is_saved = checkpoint is own
        self._journal.restore(state.get("summary", {}), keeps_best=checkpoint is own)
        self._folder.rewind(state["logs"] if own else {})
        if checkpoint:
            log.info("Going on after step %d, from %s.", checkpoint.step, checkpoint.folder)
        return self._step

    def after_step(self, step: int) -> None:
        """Once it is in the logs. A save is committed after the first step by whose end its files are written."""
        self._step, self._is_saved = step, False
        self._commit(waits=False)
        minutes = (time.monotonic() - self._saved_at) / 60
        if self._journal.save_due(step) or minutes >= (self._config.save_minutes or math.inf):
            self._start()

    def save_now(self) -> int | None:
        """Returns the step that is then safe, if any is."""
        if self._config.save_strategy == "no" or self._roles.steps_learned != self._step:
            return None
        self._start()
        self._commit(waits=True)
        return self._step or None

    def _start(self) -> None:
        if self._is_saved or self._config.save_strategy == "no":
            return
        self._commit(waits=True)
        extras, step = self._roles.in_flight(), self._step
        state = {"identity": self._identity, "summary": self._journal.state(), "logs": self._folder.mark()}
        self._folder.check_owned()
        destination = self._checkpoints.begin(step)
        self._under_way = _Save(step, state, [])
        self._under_way.files.extend(self._checkpoints.write_file(step, *extra) for extra in extras.items())
        self._roles.trained.call("start_saving", destination).get()
        self._is_saved, self._saved_at = True, time.monotonic()

    def _commit(self, waits: bool) -> None:
        if (save := self._under_way) is None:
            return
        try:
            pause = 0.01
            while None in (shares := self._roles.trained.call("saved_files").get()):
                if not waits:
                    return
                time.sleep(pause := min(2 * pause, 1.0))
            self._folder.sync()
            self._folder.check_owned()
            self._checkpoints.commit(save.step, [*save.files, *(own for share in shares for own in share)], save.state)
        except RunError:
            self._abandon()
            raise
        self._under_way = None
        best = save.state["summary"].get("best_step")
        self._checkpoints.prune(self._config.save_total_limit, [best] if best else [])

    def _abandon(self) -> None:
        if self._under_way is not None:
            self._folder.check_owned()
            self._checkpoints.abandon(self._under_way.step)
            self._under_way, self._is_saved = None, False

    def _newest_sound(self) -> Checkpoint | None:
        for checkpoint in self._checkpoints.complete():
            if not (faults := self._faults(checkpoint)):
                return checkpoint
            log.warning("Passing over the checkpoint of step %d: %s", checkpoint.step, faults[0])
            self._checkpoints.set_aside(checkpoint.step)
        return None

    def _outside(self) -> Checkpoint | None:
        checkpoint = outside_checkpoint(self._config)
        if checkpoint and (faults := self._faults(checkpoint)):
            raise RunError(f"`resume_from_checkpoint` is damaged: {faults[0]}")
        return checkpoint

    def _faults(self, checkpoint: Checkpoint) -> list[str]:
        return [fault for share in self._roles.trained.call("faults_in", checkpoint).get() for fault in share]
