"""The one training loop. A job says what a step and an evaluation are; this saves, resumes and recovers."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from jobs.commands import REPORTS
from rloom.config.loading import ConfigSource, load_config, log_secrets
from rloom.config.roles import Trained
from rloom.config.schema import TrainingConfig
from rloom.errors import RunError, Stopped, UserError, first_line
from rloom.integrations.requirements import check_requirements
from rloom.integrations.trackers import Trackers, tracking
from rloom.report.writing import reporting
from rloom.runs.folder import TRAINING_RECORD, RunFolder, check_free, choose_folder, claim_folder, in_folder
from rloom.runs.reports import Callback, Control, Report, Result
from rloom.runs.state import TrainState, is_out_of_patience
from rloom.runs.terminal import ProgressDisplay, say, show_messages
from rloom.storage import staged

if TYPE_CHECKING:
    from upath import UPath

    from actors.checkpointing import Checkpointer
    from actors.roles import TrainingRoles
    from rloom.runs.export_record import ExportRecord
    from rloom.runs.fingerprint import Fingerprint

log = logging.getLogger("rloom.training")


class Job(Protocol):
    """What the loop needs of a training job."""

    @property
    def roles(self) -> TrainingRoles: ...

    @property
    def state(self) -> TrainState: ...

    def train_step(self, step: int) -> Report: ...

    def evaluate(self, step: int) -> Report: ...

    def complete_final(self, folder: Path) -> None:
        """Add to the weights whatever else belongs to the trained model."""

    def export_record(self) -> ExportRecord:
        """Say what `rloom export` needs beside a checkpoint's weights."""

    def row_summary(self) -> dict[str, Any]:
        """Count the data's rows that were used and skipped, for the summary."""

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """Write what only the report needs. The run has finished by now, and a failure here does not change that."""


def load_settings(schema: type[Trained], *sources: ConfigSource) -> Trained:
    """Load a job's config, check its requirements, and choose its `output_dir`."""
    show_messages()
    settings = load_config(schema, *sources)
    check_requirements(settings)
    log_secrets(settings)
    folder = choose_folder(settings.output_dir, settings.run_name or settings.command, TRAINING_RECORD, remote=True)
    if (folder / TRAINING_RECORD).exists():  # or a second job would first wait for the first one's GPUs
        check_free(folder)
        if settings.eval_only:
            raise UserError(
                f"{folder} holds a run already. With `eval_only`, set another `output_dir`, and name the run's "
                "`final/` as the model or a checkpoint in `resume_from_checkpoint`."
            )
    return in_folder(settings, folder)


def finished(config: TrainingConfig, sources: Fingerprint) -> Result | None:
    """Return the result if the folder holds the finished run. `sources` fingerprint what the config only names."""
    from rloom.runs.resuming import finished_summary, training_fingerprints

    if (summary := finished_summary(config, *training_fingerprints(config, sources))) is None:
        return None
    key = "early_stopping_patience" if is_out_of_patience(summary, config) else "max_steps"
    say(f"The run in {config.output_dir} has finished already, and stays as it is. A larger `{key}` extends it.")
    return Result(str(config.output_dir), summary)


def train(job: Job, sources: Fingerprint, callbacks: Sequence[Callback]) -> Result:
    """Load the models into the job's workers, train from wherever the folder has got to, and write the results."""
    from actors.checkpointing import Checkpointer
    from rloom.runs.resuming import claim_run, training_fingerprints

    roles = job.roles
    with claim_folder(roles.config) as folder:
        if result := finished(roles.config, sources):
            return result
        if roles.config.eval_only and not job.state.evaluates:
            raise UserError("`eval_only` needs held-out data. Set `eval_dataset_name`.")
        say(f"Run folder: {folder.path}")
        run_fingerprint, eval_fingerprint = training_fingerprints(roles.config, sources)
        claim_run(folder, roles.config, run_fingerprint, eval_fingerprint)
        job.export_record().save(folder)
        checkpointer = Checkpointer(roles, job.state, folder, run_fingerprint, eval_fingerprint)
        with (
            reporting(folder, REPORTS),
            roles.working_in(folder, on_wait=checkpointer.commit_if_written),
            tracking(roles.config, folder) as trackers,
        ):
            result = _Loop(job, folder, checkpointer, trackers, callbacks).run()
            try:
                if not roles.config.eval_only:
                    job.add_to_report(folder)
            except (RunError, UserError) as error:
                log.warning("The run has finished, but its report will lack a part. %s", first_line(error))
    for callback in (callback for callback in callbacks if isinstance(callback, Callback)):
        callback.on_train_end(result)
    return result


class _Loop:
    """The training loop, which goes back to the last checkpoint after a recoverable failure."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder[UPath],
        checkpointer: Checkpointer,
        trackers: Trackers,
        callbacks: Sequence[Callback],
    ) -> None:
        self._job, self._folder, self._checkpointer, self._trackers = job, folder, checkpointer, trackers
        self._callbacks = [trackers, *callbacks]
        self._stop = StopRequest()
        self._control = Control()
        self._heard: dict[str, int] = {}  # by event, the last step that the callbacks were told of
        # What callbacks have asked for. A recovery does that again, without asking them.
        self._evaluated_steps, self._saved_steps = set[int](), set[int]()
        self._last_step = (folder.read_json(TRAINING_RECORD) or {}).get("stop_step", job.state.steps)
        self._step = 0
        for callback in callbacks:
            if isinstance(getattr(callback, "control", self._control), Control):
                with suppress(AttributeError):  # one that is frozen can still listen
                    callback.control = self._control

    def run(self) -> Result:
        from cluster.failures import NodeLoss, OutOfMemory, RecoverableError

        roles = self._job.roles
        while True:
            try:
                return self._run_from_the_last_checkpoint()
            except RecoverableError as failure:
                if isinstance(failure, NodeLoss | OutOfMemory) and roles.is_trained_role_loaded:
                    self._checkpointer.rescue()
                self._checkpointer.commit_if_written()
                if self._stop.number:  # whatever stops the job may well end its workers too
                    raise self._stopped(self._stop.number) from None
                roles.mark_for_restart(failure)

    def _run_from_the_last_checkpoint(self) -> Result:
        from cluster.failures import RecoverableError

        roles, state = self._job.roles, self._job.state
        roles.load_models()
        done = self._checkpointer.restore()
        roles.recoveries.recovered(done)
        config = roles.config
        shown = config.num_print_samples, config.logging_steps, getattr(config, "log_completions", False)
        if config.eval_only:
            report = self._evaluate(done, [self._folder, ProgressDisplay(state.steps, *shown)])
            return self._write_summary(report.metrics)
        self._step = done
        self._tell("on_train_begin", 0, config, done)
        self._heard.setdefault("on_save", done)
        try:
            with ProgressDisplay(state.steps, *shown) as display, self._stop.deferred(config.save_strategy != "no"):
                self._train_steps(done, [self._folder, display])
                self._try_to_save()  # a disk without room for this may still have some for the model
                self._tell_of_saves()
        except RecoverableError:
            raise
        except Exception as error:
            if getattr(error, "role", None) != roles.trained.role:
                self._salvage()
            raise
        self._write_final()
        return self._write_summary(state.summary)

    def _write_summary(self, metrics: dict[str, Any]) -> Result:
        summary = self._job.row_summary() | metrics
        summary |= {"changes": self._checkpointer.changes} if self._checkpointer.changes else {}
        self._folder.write_json("summary.json", summary)
        return Result(str(self._folder.path), summary)

    def _train_steps(self, done: int, outputs: list[Callback]) -> None:
        job, state, timer = self._job, self._job.state, self._job.roles.timer
        if done == 0 and (0 in self._evaluated_steps or state.evaluation_due(0)):
            self._evaluate(0, outputs)
        timer.take_metrics()  # what came before belongs to no step
        state.start_clock()
        for step in range(done + 1, state.steps + 1):
            if state.is_out_of_patience:
                say(f"Stopping early after step {step - 1}, since {state.best_metric.metric} no longer improves.")
                break
            if step > self._last_step:
                say(f"Stopping early after step {step - 1}, as a callback has asked.")
                break
            self._step = step
            self._tell("on_step_begin", step, step)
            report = job.train_step(step)
            self._tell("on_step_end", step, replace(report, metrics=report.metrics | {"epoch": state.epoch(step)}))
            if step in self._evaluated_steps or state.evaluation_due(step):
                self._evaluate(step, outputs)
            report = state.record_step(replace(report, metrics=report.metrics | timer.take_metrics()))
            report = job.roles.profiler.with_workload(report, timer.take_spans())
            for output in outputs:
                output.on_step(report)
            with timer.phase("save"):
                self._checkpointer.after_step(step)
            self._tell("on_step", step, report)
            if step in self._saved_steps:
                self._checkpointer.save_now(is_asked_for=True)
            self._tell_of_saves()
            state.check_skipped_steps()
            if self._stop.number and step < state.steps:
                self._checkpointer.save_now()
                raise self._stopped(self._stop.number)

    def _evaluate(self, step: int, outputs: list[Callback]) -> Report:
        with self._job.roles.timer.phase("evaluate"):
            report = self._job.evaluate(step)
            self._job.state.record_evaluation(report)
            for output in outputs:
                output.on_evaluation(report)
            self._tell("on_evaluation", step, report)
        return report

    def _tell(self, event: str, step: int, *arguments: Any) -> None:
        """Call the trackers and the user's callbacks, unless they have had this event for this step already."""
        if step > self._heard.get(event, -1):
            self._heard[event] = step
            for callback in (callback for callback in self._callbacks if hasattr(callback, event)):
                getattr(callback, event)(*arguments)
            self._note_requests(is_past_evaluation=event in ("on_evaluation", "on_step", "on_save"))

    def _tell_of_saves(self) -> None:
        self._tell("on_save", self._checkpointer.safe_step, self._checkpointer.safe_step)

    def _note_requests(self, is_past_evaluation: bool) -> None:
        """Tie what the callbacks have just asked for to its step."""
        from rloom.runs.resuming import note_stop_step

        control = self._control
        if control.should_evaluate:
            if not self._job.state.evaluates:
                raise UserError(
                    "A callback asks for an evaluation, but the run has no held-out data, or `eval_steps` is 0."
                )
            self._evaluated_steps.add(self._step + is_past_evaluation)
        if control.should_save:
            self._saved_steps.add(self._step)
        if control.should_training_stop and max(1, self._step) < self._last_step:
            self._last_step = max(1, self._step)
            note_stop_step(self._folder, self._last_step)
        control.should_evaluate = control.should_save = control.should_training_stop = False

    def _stopped(self, signal: int) -> Stopped:
        return Stopped(f"Stopped. {self._resume_hint()}", signal)

    def _resume_hint(self) -> str:
        step = self._checkpointer.safe_step
        return f"The same command, with `--output_dir {self._folder.path}`, resumes after step {step}."

    def _try_to_save(self) -> None:
        from cluster.failures import RecoverableError

        try:
            self._checkpointer.save_now()
        except RecoverableError:
            raise
        except RunError as error:
            log.warning("The last step has no checkpoint. %s", error)

    def _salvage(self) -> None:
        """Save what can be saved when the job has failed, in a reward function, say, but its weights are sound."""
        with suppress(RunError):  # it would hide the first failure
            self._try_to_save()
        if self._checkpointer.safe_step:
            say(f"{self._resume_hint()} After an edit to a reward function, add `--resume_with_changes`.")
        if self._job.roles.steps_trained == self._job.state.steps:
            with suppress(RunError):
                self._write_final()

    def _write_final(self) -> None:
        from rloom.runs.resuming import note_final_step

        roles, state = self._job.roles, self._job.state
        stopped_early = roles.steps_trained < state.steps
        if roles.config.ends_with_best:
            self._checkpointer.load_best()
        state.summary |= {"stopped_early": stopped_early, "final_step": roles.steps_trained}
        state.summary |= self._trackers.summary()
        note_final_step(self._folder, roles.steps_trained)
        with self._folder.writing_final() as destination:
            roles.export(destination)
            with staged(destination) as folder:
                self._job.complete_final(folder)
        say(f"The trained model is in {self._folder.path / 'final'}")


class StopRequest:
    """A SIGTERM or Ctrl-C that is put off until the job can save."""

    number: int | None = None  # of the signal, once one has come

    @contextmanager
    def deferred(self, defers: bool) -> Iterator[None]:
        """Record these signals instead of stopping, if `defers`. A second Ctrl-C stops the job at once."""
        with ExitStack() as stack:
            if defers and threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.number is None:
            self.number = number
            say("Stopping once this step is saved. Press Ctrl-C now to stop without saving.", "yellow")
        elif number == signal.SIGINT:  # launchers may well send SIGTERM twice
            raise Stopped("Stopped without saving.", number)
