"""The coordinator's side of checkpoints: when to save, what else goes into one, and which to go back to."""

from __future__ import annotations

import json
import logging
import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from actors.trainer import TrainerActor
from cluster import ray_internals
from cluster.group import CallTimeout, gather
from cluster.worker import Worker
from rloom.checkpoints.folder import Checkpoint, CheckpointFolder
from rloom.errors import RunError
from rloom.records import to_json
from rloom.runs.changes import Change, change_since, describe
from rloom.runs.fingerprint import VERSION, changed_keys, differences
from rloom.runs.resuming import note_changes, outside_checkpoint, state_of
from rloom.storage import FileEntry

if TYPE_CHECKING:
    from upath import UPath

    from actors.roles import TrainingRoles
    from rloom.runs.fingerprint import Fingerprint
    from rloom.runs.folder import RunFolder
    from rloom.runs.state import TrainState

log = logging.getLogger("rloom.checkpoints")

_RESCUE_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class _Save:
    """A checkpoint that is being written."""

    step: int
    state: dict[str, Any]
    ranks: int
    files: list[FileEntry] = field(default_factory=list)  # those that the coordinator wrote
    prefix: str = field(default_factory=lambda: f"{os.urandom(8).hex()}/")

    @property
    def keys(self) -> list[str]:
        """The keys under which the ranks post their files once those are written."""
        return [f"{self.prefix}{rank}" for rank in range(self.ranks)]


class Checkpointer:
    """Saves a training run's checkpoints in the background, commits them, and resumes from them."""

    def __init__(
        self,
        roles: TrainingRoles,
        state: TrainState,
        folder: RunFolder[UPath],
        run_fingerprint: Fingerprint,
        eval_fingerprint: Fingerprint,
    ) -> None:
        self._roles, self._state, self._folder = roles, state, folder
        self._run_fingerprint, self._eval_fingerprint = run_fingerprint, eval_fingerprint
        self._config, self._checkpoints = roles.config, CheckpointFolder(folder.path)
        self._pending_save: _Save | None = None
        self._failure: RunError | None = None
        # A recovery leaves the clock alone, or frequent failures would put off every save.
        self._saved_at: float | None = None
        self._step, self._is_saved = 0, True
        self.safe_step = 0  # the step of the newest checkpoint
        self.changes: list[Change] = []  # those that the present weights have been through

    def restore(self) -> int:
        """Put freshly loaded models, the state and the logs back to the newest valid checkpoint. Returns its step."""
        self.commit_if_written()
        self._abandon()
        latest = self._newest_valid()
        checkpoint = latest or self._external_checkpoint()
        state = state_of(checkpoint, self._run_fingerprint, self._eval_fingerprint) if checkpoint else {}
        self._roles.restore(checkpoint, changed_keys(state.get("identity", {}), self._run_fingerprint))
        self._step = self.safe_step = self._roles.steps_trained
        self._is_saved, self._saved_at = checkpoint is latest, self._saved_at or time.monotonic()
        self._state.restore(state, same_folder=checkpoint is latest)
        if changes := differences(state.get("yardstick", self._eval_fingerprint), self._eval_fingerprint):
            if "best_step" in self._state.summary:
                log.warning("Evaluations differ from here on, so the earlier best no longer counts:%s", changes)
            self._state.forget_evaluations()
        self._folder.rewind(state["logs"] if latest else {})
        if checkpoint:
            log.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)
        self._restore_changes(state)
        return self._step

    def after_step(self, step: int) -> None:
        """Start a checkpoint of `step` if one is due. Call it once the step is in the logs."""
        self._step, self._is_saved = step, False
        self.commit_if_written()
        self._raise_failure()
        minutes = (time.monotonic() - (self._saved_at or 0)) / 60
        if self._state.save_due(step) or minutes >= (self._config.save_minutes or math.inf):
            self._start()

    def save_now(self, is_asked_for: bool = False) -> None:
        """Save the last logged step and wait for it, unless the weights have moved past that step.

        What a callback has asked for is saved whatever `save_strategy` says.
        """
        self._finish()
        if self._roles.steps_trained == self._step:
            self._start(is_asked_for)
            self._finish()

    def load_best(self) -> None:
        """Load the best evaluation's weights, and put its metrics in the summary.

        Call it at the end of training. If there is no such checkpoint, the last weights stay.
        """
        summary, best_metric = self._state.summary, self._state.best_metric
        if best_metric.start_was_better(summary):
            log.warning("By %s, the model was better before training than at any evaluation since.", best_metric.metric)
        if (best := summary.get("best_step")) == self._roles.steps_trained:
            return
        checkpoint = next((saved for saved in self._checkpoints.complete() if saved.step == best), None)
        if checkpoint is None or self._faults(checkpoint):
            cause = f"The checkpoint of step {best}, the best, is lost or damaged" if best else "No evaluation was best"
            log.warning("%s, so `final/` gets the last weights.", cause)
            return
        log.info("`final/` gets the weights of step %d, the best by %s.", checkpoint.step, best_metric.metric)
        self._roles.restore_weights(checkpoint)
        self._state.use_eval_metrics_of(checkpoint.state)

    def rescue(self) -> None:
        """Try to save before the trained role is replaced. It works if no rank is dead or left in a collective."""
        with suppress(RunError, CallTimeout):
            self._roles.trained.call(Worker.describe).get(_RESCUE_TIMEOUT_SECONDS)
            self.save_now()

    def commit_if_written(self) -> None:
        """Commit the pending checkpoint if all ranks have written their files.

        This may be called in the middle of a step, so a failure is raised only at the step's end.
        """
        if (save := self._pending_save) is None or None in (shares := ray_internals.kv_get(save.keys)):
            return
        try:
            if errors := [share["error"] for share in shares if "error" in share]:
                raise RunError(errors[0])
            self._folder.sync()
            self._folder.check_owned()
            files = [*save.files, *(FileEntry(**entry) for share in shares for entry in share["files"])]
            self._checkpoints.commit(save.step, files, save.state)
            self._pending_save, self.safe_step = None, save.step
            ray_internals.kv_delete(save.prefix)
            best = save.state["summary"].get("best_step")
            self._checkpoints.prune(self._config.save_total_limit, [best] if best else [])
        except RunError as error:
            self._failure = error
            self._abandon()

    def _restore_changes(self, state: dict[str, Any]) -> None:
        """Take the changes from a checkpoint's state, and add how this job differs from the one that saved it.

        So a change is on record once, however often the run goes back to that checkpoint.
        """
        change = change_since(state, self._step, self._config, self._run_fingerprint) if state else None
        if change and change not in self.changes:
            log.warning("%s", describe(change))
        self.changes = [*state.get("changes", []), *([change] if change else [])]
        note_changes(self._folder, self.changes)

    def _start(self, is_asked_for: bool = False) -> None:
        if self._is_saved or (self._config.save_strategy == "no" and not is_asked_for):
            return
        self._finish()
        extras, step, trained = self._roles.in_flight(), self._step, self._roles.trained
        state: dict[str, Any] = {"identity": self._run_fingerprint, "yardstick": self._eval_fingerprint, **VERSION}
        state |= {"logs": self._folder.mark(), "max_steps": self._config.max_steps, "changes": self.changes}
        state |= json.loads(to_json(self._state.state_dict()))  # a copy, since training continues while it is written
        self._folder.check_owned()
        destination = self._checkpoints.begin(step)
        save = self._pending_save = _Save(step, state, len(trained))
        try:
            save.files.extend(self._checkpoints.write_file(step, *extra) for extra in extras.items())
            gather(
                worker.call(TrainerActor.start_saving, destination, step, save.keys[worker.rank]) for worker in trained
            ).get()
        except RunError:
            self._abandon()
            raise
        self._is_saved, self._saved_at = True, time.monotonic()

    def _finish(self) -> None:
        if self._pending_save is not None:
            self._roles.trained.call(TrainerActor.wait_until_saved).get()
            self.commit_if_written()
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _abandon(self) -> None:
        if (save := self._pending_save) is not None:
            self._pending_save, self._is_saved = None, False
            ray_internals.kv_delete(save.prefix)
            self._folder.check_owned()
            self._checkpoints.abandon(save.step)

    def _newest_valid(self) -> Checkpoint | None:
        for checkpoint in self._checkpoints.complete():
            if not (faults := self._faults(checkpoint)):
                return checkpoint
            log.warning("Skipping the checkpoint of step %d: %s", checkpoint.step, faults[0])
            self._checkpoints.set_aside(checkpoint.step)
        return None

    def _external_checkpoint(self) -> Checkpoint | None:
        checkpoint = outside_checkpoint(self._config)
        if checkpoint and (faults := self._faults(checkpoint)):
            raise RunError(f"`resume_from_checkpoint` is damaged: {faults[0]}")
        return checkpoint

    def _faults(self, checkpoint: Checkpoint) -> list[str]:
        return [
            fault for share in self._roles.trained.call(TrainerActor.faults_in, checkpoint).get() for fault in share
        ]
