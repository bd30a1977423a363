"""Train a reward model on preferences. `jobs.supervised` runs the algorithm in `rloom.algorithms.reward_model`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jobs.commands import COMMANDS
from rloom.config.loading import ConfigSource
from rloom.runs.reports import Callback, Result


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
    return COMMANDS["reward"].run(
        config, *overrides, function, train_dataset=train_dataset, eval_dataset=eval_dataset, callbacks=callbacks
    )


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("reward")
