"""The one training loop. A job says what a step and an evaluation are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rloom.config.loading import dump_config
from rloom.runs.folder import claim_folder
from rloom.runs.journal import Journal
from rloom.runs.reports import Callback, Report, Result
from rloom.runs.stores import staged
from rloom.runs.terminal import ProgressDisplay, say

if TYPE_CHECKING:
    from actors.models import TrainedRoles


class Job(Protocol):
    @property
    def roles(self) -> TrainedRoles: ...

    @property
    def journal(self) -> Journal: ...

    def take_step(self, step: int) -> Report: ...

    def evaluate(self, step: int) -> Report: ...

    def write_final(self, folder: Path) -> None: ...

    def accounts(self) -> dict[str, Any]:
        """What became of the data's rows."""


def train(job: Job, callbacks: Sequence[Callback]) -> Result:
    """Load the models into the job's workers, train, and write the results."""
    roles, journal = job.roles, job.journal
    with claim_folder(roles.config) as folder:
        say(f"Run folder: {folder.path}")
        folder.write_config(dump_config(roles.config))
        folder.rewind({})
        folder.write_json("workers.json", [asdict(worker) for worker in roles.workers])
        roles.load_models(Path(str(folder.path)) / "workers.json")
        try:
            with ProgressDisplay(journal.steps, roles.config.num_print_samples) as display:
                _take_steps(job, [folder, display, *callbacks])
        finally:
            if roles.steps_learned == journal.steps:  # even if the last evaluation, or a callback, then failed
                with folder.writing_final() as destination, staged(destination) as final:
                    job.write_final(final)
                say(f"The trained model is in {folder.path / 'final'}")
        summary = job.accounts() | journal.summary
        folder.write_json("summary.json", summary)
    return Result(str(folder.path), summary)


def _take_steps(job: Job, callbacks: Sequence[Callback]) -> None:
    journal = job.journal
    if journal.evaluation_due(0):
        _evaluate(job, 0, callbacks)
    journal.start_clock()
    for step in range(1, journal.steps + 1):
        report = job.take_step(step)
        if journal.evaluation_due(step):
            with journal.timing("evaluate"):
                _evaluate(job, step, callbacks)
        report = journal.record_step(report)
        for callback in callbacks:
            callback.on_step(report)


def _evaluate(job: Job, step: int, callbacks: Sequence[Callback]) -> None:
    report = job.evaluate(step)
    job.journal.record_evaluation(report)
    for callback in callbacks:
        callback.on_evaluation(report)
