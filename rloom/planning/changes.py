"""Changes to a config, by dotted key."""

from collections.abc import Mapping
from typing import Any

from rloom.config.schema import JobConfig

Changes = dict[str, Any]


def changed(config: JobConfig, changes: Mapping[str, Any]) -> JobConfig:
    update: dict[str, Any] = {}
    for key, value in changes.items():
        role, dot, name = key.partition(".")
        update[role] = update.get(role, getattr(config, role)).model_copy(update={name: value}) if dot else value
    return config.model_copy(update=update)


def as_flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{key} {'null' if value is None else str(value).lower()}" for key, value in changes.items())
