"""The one training loop. A job says what a step and an evaluation are; this saves, resumes and recovers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from jobs.stopping import StopRequest
from rloom.config.loading import ConfigSource, load_config
from rloom.config.roles import Trained
from rloom.config.schema import TrainingConfig
from rloom.errors import RunError, Stopped, UserError, first_line
from rloom.report.writing import reporting
from rloom.runs.folder import TRAINING_RECORD, RunFolder, check_free, choose_folder, claim_folder
from rloom.runs.journal import Journal
from rloom.runs.reports import Callback, Report, Result
from rloom.runs.requirements import check_requirements
from rloom.runs.stores import staged
from rloom.runs.terminal import ProgressDisplay, say, show_messages
from rloom.tracking.trackers import Trackers, tracking

if TYPE_CHECKING:
    from upath import UPath

    from actors.saving import Saver
    from actors.trained import TrainedRoles
    from rloom.runs.identity import Identity

log = logging.getLogger("rloom.training")


class Job(Protocol):
    @property
    def roles(self) -> TrainedRoles: ...

    @property
    def journal(self) -> Journal: ...

    def take_step(self, step: int) -> Report: ...

    def evaluate(self, step: int) -> Report: ...

    def complete_final(self, folder: Path) -> None:
        """Add to the weights whatever else belongs to the trained model."""

    def accounts(self) -> dict[str, Any]:
        """What became of the data's rows."""

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """Write what only the report needs. The run has finished by now, and a failure here does not change that."""


def settings_of(schema: type[Trained], *sources: ConfigSource) -> Trained:
    show_messages()
    settings = load_config(schema, *sources)
    check_requirements(settings)
    folder = choose_folder(settings.output_dir, settings.run_name or settings.command, TRAINING_RECORD, remote=True)
    if (folder / TRAINING_RECORD).exists():  # or a second job would first wait for the first one's GPUs
        check_free(folder)
    return settings.model_copy(update={"output_dir": str(folder)})


def finished(config: TrainingConfig, sources: Identity) -> Result | None:
    """The result, if the folder has it already. `sources` stand for what the config only names."""
    from rloom.runs.resuming import finished_summary, identities

    if (summary := finished_summary(config, *identities(config, sources))) is None:
        return None
    key = "early_stopping_patience" if summary.get("stopped_early") else "max_steps"
    say(f"The run in {config.output_dir} has finished already, and stays as it is. A larger `{key}` extends it.")
    return Result(str(config.output_dir), summary)


def train(job: Job, sources: Identity, callbacks: Sequence[Callback]) -> Result:
    """Load the models into the job's workers, train from wherever the folder has got to, and write the results."""
    from actors.saving import Saver
    from rloom.runs.resuming import identities, take_over

    roles = job.roles
    with claim_folder(roles.config) as folder:
        if result := finished(roles.config, sources):
            return result
        say(f"Run folder: {folder.path}")
        identity, yardstick = identities(roles.config, sources)
        take_over(folder, roles.config, identity, yardstick)
        saver = Saver(roles, job.journal, folder, identity, yardstick)
        with (
            reporting(folder),
            roles.working_in(folder, chore=saver.commit_if_written),
            tracking(roles.config, folder) as trackers,
        ):
            result = _Loop(job, folder, saver, trackers, callbacks).run()
            try:
                job.add_to_report(folder)
            except (RunError, UserError) as error:
                log.warning("The run has finished, but its report will lack a part. %s", first_line(error))
            return result


class _Loop:
    def __init__(
        self, job: Job, folder: RunFolder[UPath], saver: Saver, trackers: Trackers, callbacks: Sequence[Callback]
    ) -> None:
        self._job, self._folder, self._saver, self._trackers = job, folder, saver, trackers
        self._callbacks = [trackers, *callbacks]
        self._stop = StopRequest()
        self._reported = -1  # the user's callbacks hear of each step once

    def run(self) -> Result:
        from cluster.failures import NodeLoss, OutOfMemory, Setback

        roles = self._job.roles
        while True:
            try:
                return self._run_from_the_last_checkpoint()
            except Setback as setback:
                if isinstance(setback, NodeLoss | OutOfMemory) and roles.is_trained_role_loaded:
                    self._saver.rescue()
                self._saver.commit_if_written()
                if self._stop.number:  # whatever stops the job may well end its workers too
                    raise self._stopped(self._stop.number) from None
                roles.start_over(setback)

    def _run_from_the_last_checkpoint(self) -> Result:
        from cluster.failures import Setback

        roles, journal = self._job.roles, self._job.journal
        roles.load_models()
        done = self._saver.restore()
        roles.recoveries.recovered(done)
        try:
            with (
                ProgressDisplay(journal.steps, roles.config.num_print_samples) as display,
                self._stop.deferred(roles.config.save_strategy != "no"),
            ):
                self._take_steps(done, [self._folder, display])
                self._try_to_save()  # a disk without room for this may still have some for the model
        except Setback:
            raise
        except Exception as error:
            if getattr(error, "role", None) != roles.trained.role:
                self._salvage()
            raise
        self._write_final()
        summary = self._job.accounts() | journal.summary
        self._folder.write_json("summary.json", summary)
        return Result(str(self._folder.path), summary)

    def _take_steps(self, done: int, outputs: list[Callback]) -> None:
        job, journal = self._job, self._job.journal
        if done == 0 and journal.evaluation_due(0):
            self._evaluate(0, outputs)
            self._reported = max(self._reported, 0)
        journal.start_clock()
        for step in range(done + 1, journal.steps + 1):
            if journal.is_out_of_patience:
                say(f"Stopping early after step {step - 1}, since {journal.goal.metric} no longer improves.")
                break
            report = job.take_step(step)
            if journal.evaluation_due(step):
                with journal.timing("evaluate"):
                    self._evaluate(step, outputs)
            report = job.roles.timing.with_workload(journal.record_step(report), journal.take_phases())
            for output in outputs:
                output.on_step(report)
            with journal.timing("save"):
                self._saver.after_step(step)
            for callback in self._callbacks if step > self._reported else ():
                callback.on_step(report)
            self._reported = max(self._reported, step)
            journal.check_skipped_steps()
            if self._stop.number and step < journal.steps:
                self._saver.save_now()
                raise self._stopped(self._stop.number)

    def _evaluate(self, step: int, outputs: list[Callback]) -> None:
        report = self._job.evaluate(step)
        self._job.journal.record_evaluation(report)
        for callback in [*outputs, *(self._callbacks if step > self._reported else ())]:
            callback.on_evaluation(report)

    def _stopped(self, signal: int) -> Stopped:
        return Stopped(f"Stopped. {self._how_to_go_on()}", signal)

    def _how_to_go_on(self) -> str:
        return f"The same command, with `--output_dir {self._folder.path}`, goes on after step {self._saver.safe_step}."

    def _try_to_save(self) -> None:
        from cluster.failures import Setback

        try:
            self._saver.save_now()
        except Setback:
            raise
        except RunError as error:
            log.warning("The last step has no checkpoint. %s", error)

    def _salvage(self) -> None:
        """The job has failed, in a reward function, say, but its weights are sound."""
        with suppress(RunError):  # it would hide the first failure
            self._try_to_save()
        if self._saver.safe_step:
            say(f"{self._how_to_go_on()} After an edit to a reward function, add `--resume_with_changes`.")
        if self._job.roles.steps_learned == self._job.journal.steps:
            with suppress(RunError):
                self._write_final()

    def _write_final(self) -> None:
        from rloom.runs.resuming import note_final_step

        roles, journal = self._job.roles, self._job.journal
        stopped_early = roles.steps_learned < journal.steps
        if roles.config.ends_with_best:
            self._saver.go_back_to_best()
        journal.summary |= {"stopped_early": stopped_early, "final_step": roles.steps_learned}
        journal.summary |= self._trackers.summary()
        note_final_step(self._folder, roles.steps_learned)
        with self._folder.writing_final() as destination:
            roles.export(destination)
            with staged(destination) as folder:
                self._job.complete_final(folder)
        say(f"The trained model is in {self._folder.path / 'final'}")
