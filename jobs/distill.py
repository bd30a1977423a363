"""Distil a teacher into a student on its own samples. It is the RL job of `jobs.rloo`, with a teacher as reference."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jobs.rloo import run_rl
from rloom.config.distill import DistillConfig
from rloom.config.generation import tool_settings
from rloom.config.loading import ConfigSource
from rloom.runs.reports import Callback, Result


def run(
    config: ConfigSource,
    *overrides: ConfigSource,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
    reward_funcs: Sequence[Callable[..., Any]] = (),
    eval_reward_funcs: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
    tools: Sequence[Callable[..., Any]] = (),
    environment_factory: Any = None,
) -> Result:
    """Run the job. `config` is a YAML file's path, a mapping or a `DistillConfig`, and so is each override.

    The data sets and the functions, if given, take the place of those that the config names.
    """
    functions = {"reward_funcs": reward_funcs, "eval_reward_funcs": eval_reward_funcs}
    sources = [config, *overrides, tool_settings(tools, environment_factory)]
    return run_rl(DistillConfig, sources, functions, train_dataset, eval_dataset, callbacks)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("distill")
