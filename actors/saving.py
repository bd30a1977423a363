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

from cluster import notices
from cluster.group import CallTimeout
from rloom.checkpoints.folder import Checkpoints
from rloom.checkpoints.manifest import Checkpoint
from rloom.checkpoints.storage import FileEntry
from rloom.errors import RunError
from rloom.runs.identity import differences
from rloom.runs.json_text import to_json
from rloom.runs.resuming import outside_checkpoint

if TYPE_CHECKING:
    from upath import UPath

    from actors.trained import TrainedRoles
    from rloom.runs.folder import RunFolder
    from rloom.runs.identity import Identity
    from rloom.runs.journal import Journal

log = logging.getLogger("rloom.checkpoints")

_SECONDS_TO_COME_TO_REST = 30


@dataclass(frozen=True)
class _Save:
    step: int
    state: dict[str, Any]
    ranks: int
    files: list[FileEntry] = field(default_factory=list)  # the coordinator's own
    prefix: str = field(default_factory=lambda: f"{os.urandom(8).hex()}/")

    @property
    def keys(self) -> list[str]:
        """Where each rank posts its files once they are written."""
        return [f"{self.prefix}{rank}" for rank in range(self.ranks)]


class Saver:
    def __init__(
        self, roles: TrainedRoles, journal: Journal, folder: RunFolder[UPath], identity: Identity, yardstick: Identity
    ) -> None:
        self._roles, self._journal, self._folder = roles, journal, folder
        self._identity, self._yardstick = identity, yardstick
        self._config, self._checkpoints = roles.config, Checkpoints(folder.path)
        self._under_way: _Save | None = None
        self._failure: RunError | None = None
        # A recovery leaves the clock alone, or frequent failures would put off every save.
        self._saved_at: float | None = None
        self._step, self._is_saved = 0, True
        self.safe_step = 0  # that of the newest checkpoint

    def restore(self) -> int:
        """Put freshly loaded models, the journal and the logs back to the newest sound checkpoint. Returns its step."""
        self.commit_if_written()
        self._abandon()
        own = self._newest_sound()
        checkpoint = own or self._outside()
        state = checkpoint.state if checkpoint else {}
        self._roles.restore(checkpoint, state.get("identity") == self._identity)
        self._step = self.safe_step = self._roles.steps_learned
        self._is_saved, self._saved_at = checkpoint is own, self._saved_at or time.monotonic()
        self._journal.restore(state, is_own=checkpoint is own)
        if changes := differences(state.get("yardstick", self._yardstick), self._yardstick):
            if "best_step" in self._journal.summary:
                log.warning("Evaluations differ from here on, so the earlier best no longer counts:%s", changes)
            self._journal.forget_evaluations()
        self._folder.rewind(state["logs"] if own else {})
        if checkpoint:
            log.info("Going on after step %d, from %s.", checkpoint.step, checkpoint.folder)
        return self._step

    def after_step(self, step: int) -> None:
        """Once it is in the logs."""
        self._step, self._is_saved = step, False
        self.commit_if_written()
        self._raise_failure()
        minutes = (time.monotonic() - (self._saved_at or 0)) / 60
        if self._journal.save_due(step) or minutes >= (self._config.save_minutes or math.inf):
            self._start()

    def save_now(self) -> None:
        """The last step that is in the logs, if the weights are still its own."""
        self._finish()
        if self._roles.steps_learned == self._step:
            self._start()
            self._finish()

    def go_back_to_best(self) -> None:
        """At the end: the best evaluation's weights, and its figures in the summary. Failing that, the last stay."""
        summary, goal = self._journal.summary, self._journal.goal
        if goal.start_was_better(summary):
            log.warning("By %s, the model was better before training than at any evaluation since.", goal.metric)
        if (best := summary.get("best_step")) == self._roles.steps_learned:
            return
        checkpoint = next((own for own in self._checkpoints.complete() if own.step == best), None)
        if checkpoint is None or self._faults(checkpoint):
            cause = f"The checkpoint of step {best}, the best, is lost or damaged" if best else "No evaluation was best"
            log.warning("%s, so `final/` gets the last weights.", cause)
            return
        log.info("`final/` gets the weights of step %d, the best by %s.", checkpoint.step, goal.metric)
        self._roles.restore_weights(checkpoint)
        self._journal.show_evaluation_of(checkpoint.state)

    def rescue(self) -> None:
        """Before the trained role is given up. It can still save if no rank is dead or left in a collective."""
        with suppress(RunError, CallTimeout):
            self._roles.trained.call("describe").get(_SECONDS_TO_COME_TO_REST)
            self.save_now()

    def commit_if_written(self) -> None:
        """This may be called in the middle of a step, so a failure waits for the step's end."""
        if (save := self._under_way) is None or None in (shares := notices.read(save.keys)):
            return
        try:
            if errors := [share["error"] for share in shares if "error" in share]:
                raise RunError(errors[0])
            self._folder.sync()
            self._folder.check_owned()
            files = [*save.files, *(FileEntry(**entry) for share in shares for entry in share["files"])]
            self._checkpoints.commit(save.step, files, save.state)
            self._under_way, self.safe_step = None, save.step
            notices.forget(save.prefix)
            best = save.state["summary"].get("best_step")
            self._checkpoints.prune(self._config.save_total_limit, [best] if best else [])
        except RunError as error:
            self._failure = error
            self._abandon()

    def _start(self) -> None:
        if self._is_saved or self._config.save_strategy == "no":
            return
        self._finish()
        extras, step, trained = self._roles.in_flight(), self._step, self._roles.trained
        state = {"identity": self._identity, "yardstick": self._yardstick, "logs": self._folder.mark()}
        state |= json.loads(to_json(self._journal.state()))  # a copy, since the run goes on before it is written
        self._folder.check_owned()
        destination = self._checkpoints.begin(step)
        save = self._under_way = _Save(step, state, len(trained))
        try:
            save.files.extend(self._checkpoints.write_file(step, *extra) for extra in extras.items())
            trained.call_each("start_saving", lambda rank: (destination, step, save.keys[rank])).get()
        except RunError:
            self._abandon()
            raise
        self._is_saved, self._saved_at = True, time.monotonic()

    def _finish(self) -> None:
        if self._under_way is not None:
            self._roles.trained.call("wait_until_saved").get()
            self.commit_if_written()
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _abandon(self) -> None:
        if (save := self._under_way) is not None:
            self._under_way, self._is_saved = None, False
            notices.forget(save.prefix)
            self._folder.check_owned()
            self._checkpoints.abandon(save.step)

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
