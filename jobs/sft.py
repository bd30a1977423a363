"""Fine-tune a model on examples. The algorithm is in `rloom.algorithms.sft`, and `jobs.supervised` runs it."""

from collections.abc import Iterable, Sequence
from typing import Any

from jobs.commands import COMMANDS
from rloom.config.loading import ConfigSource
from rloom.runs.reports import Callback, Result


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
    return COMMANDS["sft"].run(
        config, *overrides, train_dataset=train_dataset, eval_dataset=eval_dataset, callbacks=callbacks
    )


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("sft")
