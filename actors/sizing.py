"""Resolving the batch sizes that a config leaves unset, once the workers have their devices."""

from collections.abc import Mapping
from typing import TypeVar

from cluster.group import WorkerGroup
from rloom.config.generating import GeneratingConfig
from rloom.config.schema import JobConfig

Config = TypeVar("Config", bound=JobConfig)


def with_sizes(config: Config, groups: Mapping[str, WorkerGroup], longest: int | None) -> Config:
    """`groups` are the roles that host models, and `longest` is the data's longest sequence in tokens."""
    sizes: dict[str, object] = {"max_tokens_per_microbatch": config.token_budget}
    if isinstance(config, GeneratingConfig):
        sizes["rollout"] = config.rollout.model_copy(update={"max_batch_size": config.rollout.batch_size})
    return config.model_copy(update=sizes)
