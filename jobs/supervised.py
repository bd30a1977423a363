"""The job of every algorithm that trains on given rows, such as `rloom sft` and `rloom reward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from jobs.commands import SupervisedCommand
from jobs.training import finished, load_settings, train
from rloom.algorithms.supervised import SupervisedAlgorithm
from rloom.config.loading import ConfigSource
from rloom.config.schema import SupervisedConfig
from rloom.data.splits import rows_for_step, steps_per_epoch
from rloom.integrations.delivery import delivering
from rloom.runs.model_card import model_card
from rloom.runs.reports import Callback, Report, Result
from rloom.runs.state import TrainState

if TYPE_CHECKING:
    from actors.roles import SupervisedRoles
    from actors.starting import Workers
    from cluster.group import WorkerGroup
    from rloom.runs.export_record import ExportRecord
    from rloom.runs.fingerprint import Fingerprint
    from rloom.runs.folder import RunFolder


class SupervisedJob:
    """A supervised algorithm on its one role. `jobs.training` loops over its steps, and saves and recovers."""

    state_class: ClassVar[type[TrainState]] = TrainState

    def __init__(self, roles: SupervisedRoles, algorithm: SupervisedAlgorithm) -> None:
        self.roles, self._algorithm, data = roles, algorithm, algorithm.data
        epoch = Fraction(steps_per_epoch(len(data.train), roles.config))
        self.state = self.state_class(
            roles.config, epoch, bool(data.held_out), "tokens", algorithm.best_metric, algorithm.evaluates_first
        )

    def train_step(self, step: int) -> Report:
        return self.train_on(self.rows_of(step), step)

    def rows_of(self, step: int) -> Sequence[Any]:
        return self._algorithm.rows(rows_for_step(len(self._algorithm.data.train), step, self.roles.config))

    def train_on(self, rows: Sequence[Any], step: int) -> Report:
        metrics = self.roles.train_step(rows)
        return Report(step, metrics | {"num_tokens": self.state.tokens_after(metrics["tokens"])})

    def evaluate(self, step: int) -> Report:
        return self._algorithm.evaluate(step, self.roles.eval_step)

    def complete_final(self, folder: Path) -> None:
        """Save the tokenizer, the algorithm's extra files and the model card beside the weights."""
        algorithm, roles = self._algorithm, self.roles
        algorithm.data.tokenizer.save_pretrained(folder)
        self.state.summary |= algorithm.save_extras(folder, roles.steps_trained, roles.eval_step)
        card = model_card(algorithm.card, roles.config, algorithm.setup.model.base, self.state.summary)
        (folder / "README.md").write_text(card, "utf-8")

    def export_record(self) -> ExportRecord:
        return self._algorithm.export_record()

    def row_summary(self) -> dict[str, Any]:
        return self._algorithm.data.row_summary()

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """Do nothing: the logs already have all that the report shows."""


def run(
    command: SupervisedCommand,
    *sources: ConfigSource,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run a supervised command. The data sets, if given, take the place of those that the config names."""
    assert issubclass(command.config, SupervisedConfig)
    settings = load_settings(command.config, *sources)

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from cluster.connection import connect

    algorithm: SupervisedAlgorithm = resolve_name(command.job)(settings, train_dataset, eval_dataset)
    setup = algorithm.setup
    with delivering(setup.config, setup.stop_ids, setup.saved_pad_id):
        if result := finished(setup.config, fingerprint_sources(algorithm)):
            return result
        with connect():
            return resolve_name(command.on_cluster)(algorithm, callbacks)


def start_and_run(algorithm: SupervisedAlgorithm, callbacks: Sequence[Callback]) -> Result:
    with start_workers(algorithm.setup.config, algorithm.setup.longest_text) as workers:
        return run_on(workers, algorithm, callbacks)


def start_workers(config: SupervisedConfig, longest: int | None = None) -> Workers:
    """Start the trained role's actors, as yet without a model. `longest` is the data's longest text, in tokens."""
    from actors.starting import start_roles
    from actors.trainer import TrainerActor

    return start_roles(config, {config.trained_role: TrainerActor}, longest=longest)


def run_on(
    workers: Mapping[str, WorkerGroup], algorithm: SupervisedAlgorithm, callbacks: Sequence[Callback] = ()
) -> Result:
    """Load the model into started workers, train, and write the results."""
    from actors.roles import SupervisedRoles

    return train(
        SupervisedJob(SupervisedRoles(algorithm, workers), algorithm), fingerprint_sources(algorithm), callbacks
    )


def fingerprint_sources(algorithm: SupervisedAlgorithm) -> Fingerprint:
    """Fingerprint the data and the models, which the config only names."""
    from rloom.runs.resuming import sources_of

    return sources_of(algorithm.data.checksum, *algorithm.models, held_out=algorithm.data.held_out_checksum)
