"""Fine-tune a model on examples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.training import finished, settings_of, train
from rloom.config.loading import ConfigSource
from rloom.config.sft import SftConfig
from rloom.data.order import rows_for_step, steps_per_epoch
from rloom.publishing.delivery import delivering
from rloom.runs.best import Goal
from rloom.runs.journal import Journal
from rloom.runs.model_card import CardText, model_card
from rloom.runs.reports import Callback, Report, Result

if TYPE_CHECKING:
    from actors.sft import SftRoles
    from cluster.group import WorkerGroup
    from rloom.runs.folder import RunFolder
    from rloom.runs.identity import Identity
    from rloom.sft.setup import Data, Setup

CARD = CardText(
    "Fine-tuned model",
    "text-generation",
    "`loss` is that of the last step.",
    ("max_steps", "batch_size", "learning_rate", "max_length", "prompt_template"),
    ("loss", "initial_eval_loss", "eval_loss"),
)
_ROWS_PER_CALL = 1024


class FineTuning:
    def __init__(self, roles: SftRoles, data: Data) -> None:
        self.roles, self._data = roles, data
        epoch = Fraction(steps_per_epoch(len(data.train), roles.config))
        self.journal = Journal(roles.config, epoch, bool(data.held_out), "tokens", Goal("eval_loss", -1))

    def take_step(self, step: int) -> Report:
        train = self._data.train
        metrics = self.roles.learn(train.passages(rows_for_step(len(train), step, self.roles.config)))
        return Report(step, metrics | {"num_tokens": self.journal.tokens_after(metrics["tokens"])})

    def evaluate(self, step: int) -> Report:
        rows, surprise, learned = self._data.held_out, 0.0, 0
        assert rows is not None
        for start in range(0, len(rows), _ROWS_PER_CALL):
            passages = rows.passages(slice(start, start + _ROWS_PER_CALL))
            surprise += self.roles.surprise(passages)
            learned += sum(int(passage.learned.sum()) for passage in passages)
        loss = surprise / learned
        return Report(step, {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))})

    def complete_final(self, folder: Path) -> None:
        self._data.tokenizer.save_pretrained(folder)
        card = model_card(CARD, self.roles.config, self.roles.setup.model.base, self.journal.summary)
        (folder / "README.md").write_text(card, "utf-8")

    def accounts(self) -> dict[str, Any]:
        return self._data.accounts()

    def add_to_report(self, folder: RunFolder[Any]) -> None:
        """The logs have all that it shows."""


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or an `SftConfig`, and so is each override.

    The data sets, if given, take the place of those that the config names.
    """
    settings = settings_of(SftConfig, config, *overrides)

    # Torch and Ray take seconds to import, and a mistake in the config should not wait for them.
    from actors.sft import start_workers
    from cluster.connection import connect
    from rloom.sft.setup import prepare

    setup, data = prepare(settings, train_dataset, eval_dataset)
    with delivering(setup.config, setup.stop_ids):
        if result := finished(setup.config, _sources(setup, data)):
            return result
        with connect(), start_workers(setup.config, setup.longest_text) as workers:
            return run_on(workers, setup, data, callbacks)


def run_on(workers: Mapping[str, WorkerGroup], setup: Setup, data: Data, callbacks: Sequence[Callback] = ()) -> Result:
    """Load the model into started workers, train, and write the results."""
    from actors.sft import SftRoles

    return train(FineTuning(SftRoles(setup, workers), data), _sources(setup, data), callbacks)


def _sources(setup: Setup, data: Data) -> Identity:
    from rloom.runs.resuming import sources_of

    return sources_of(data.checksum, setup.model, held_out=data.held_out_checksum)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("sft")
