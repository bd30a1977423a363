"""Train a reward model on preferences."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.training import finished, settings_of, train
from rloom.config.loading import ConfigSource
from rloom.config.reward import RewardConfig
from rloom.data.order import rows_for_step, steps_per_epoch
from rloom.publishing.delivery import delivering
from rloom.runs.best import Goal
from rloom.runs.journal import Journal
from rloom.runs.model_card import CardText, model_card
from rloom.runs.reports import Callback, Report, Result

if TYPE_CHECKING:
    from actors.ranking import RankingRoles
    from cluster.group import WorkerGroup
    from rloom.ranking.setup import Data, Setup
    from rloom.runs.folder import RunFolder
    from rloom.runs.identity import Identity

CARD = CardText(
    "Reward model",
    "text-classification",
    "`reward_model.json` says how its input is formatted, and how its scores are spread.",
    ("max_steps", "batch_size", "learning_rate", "max_length", "reward_input", "center_rewards_coefficient"),
    ("eval_accuracy", "eval_accuracy_low", "eval_accuracy_high", "eval_longer_wins_accuracy", "eval_ece"),
)


class RewardTraining:
    def __init__(self, roles: RankingRoles, data: Data) -> None:
        from rloom.ranking.evaluation import Evaluator

        self.roles, self._data = roles, data
        epoch = Fraction(steps_per_epoch(len(data.train), roles.config))
        self.journal = Journal(
            roles.config, epoch, bool(data.held_out), "tokens", Goal("eval_accuracy"), roles.setup.has_head
        )
        self._evaluator = Evaluator(data, roles.config, roles.score)

    def take_step(self, step: int) -> Report:
        rows = self._data.train.rankings(rows_for_step(len(self._data.train), step, self.roles.config))
        metrics = self.roles.learn(rows)
        return Report(step, metrics | {"num_tokens": self.journal.tokens_after(metrics["tokens"])})

    def evaluate(self, step: int) -> Report:
        return self._evaluator.evaluate(step)

    def complete_final(self, folder: Path) -> None:
        roles, setup = self.roles, self.roles.setup
        self._data.tokenizer.save_pretrained(folder)
        spread = self._evaluator.spread(roles.steps_learned)
        setup.record(spread).save(folder)
        self.journal.summary |= {"score_mean": spread.mean, "score_std": spread.std}
        (folder / "README.md").write_text(
            model_card(CARD, roles.config, setup.model.base, self.journal.summary), "utf-8"
        )

    def accounts(self) -> dict[str, Any]:
        return self._data.accounts()

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """The logs have all that it shows."""


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
    compute_metrics: Callable[..., Mapping[str, float]] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or a `RewardConfig`, and so is each override.

    The data sets and `compute_metrics`, if given, take the place of those that the config names.
    """
    function = {"compute_metrics": compute_metrics} if compute_metrics else {}
    settings = settings_of(RewardConfig, config, *overrides, function)

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from actors.ranking import start_workers
    from cluster.connection import connect
    from rloom.ranking.setup import prepare

    setup, data = prepare(settings, train_dataset, eval_dataset)
    with delivering(setup.config, pad_id=setup.saved_pad_id):
        if result := finished(setup.config, _sources(setup, data)):
            return result
        with connect(), start_workers(setup.config, setup.longest_text) as workers:
            return run_on(workers, setup, data, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], setup: Setup, data: Data, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the model into started workers, train, and write the results."""
    from actors.ranking import RankingRoles

    return train(RewardTraining(RankingRoles(setup, workers), data), _sources(setup, data), callbacks)


def _sources(setup: Setup, data: Data) -> Identity:
    from rloom.runs.resuming import sources_of

    return sources_of(data.checksum, setup.model, held_out=data.held_out_checksum)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("reward")
