"""Train a policy on preferences with DPO. The maths is in `rloom.algorithms.dpo`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jobs.commands import COMMANDS
from jobs.supervised import SupervisedJob, fingerprint_sources
from jobs.training import train
from rloom.algorithms.dpo.state import DpoState
from rloom.config.loading import ConfigSource
from rloom.runs.reports import Callback, Report, Result

if TYPE_CHECKING:
    from actors.dpo import DpoRoles
    from cluster.group import WorkerGroup
    from rloom.algorithms.dpo.algorithm import Dpo


class DpoJob(SupervisedJob):
    """The supervised job, with a reference that works one step ahead of the policy."""

    roles: DpoRoles
    state_class = DpoState

    def train_step(self, step: int) -> Report:
        with self.roles.timer.phase("score"):
            rows = self.roles.with_reference(self.rows_of(step), step)
        if step < self.state.steps:
            self.roles.start_reference(self.rows_of(step + 1), step + 1)
        return self.train_on(rows, step)


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or a `DpoConfig`, and so is each override.

    The data sets, if given, take the place of those that the config names.
    """
    return COMMANDS["dpo"].run(
        config, *overrides, train_dataset=train_dataset, eval_dataset=eval_dataset, callbacks=callbacks
    )


def start_and_run(algorithm: Dpo, callbacks: Sequence[Callback]) -> Result:
    from actors.dpo import start_workers

    with start_workers(algorithm.setup) as workers:
        return run_on(workers, algorithm, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], algorithm: Dpo, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the models into started workers, train, and write the results."""
    from actors.dpo import DpoRoles

    return train(DpoJob(DpoRoles(algorithm, workers), algorithm), fingerprint_sources(algorithm), callbacks)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("dpo")
