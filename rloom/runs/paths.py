"""Making the local paths in a config absolute."""

from typing import Any, TypeVar

from rloom.config.section import Section
from rloom.data.sources import absolute_source
from rloom.models.spec import absolute_if_local

Settings = TypeVar("Settings", bound=Section)


def with_absolute_paths(config: Settings) -> Settings:
    """Return the config with its local paths made absolute.

    Workers need not share the coordinator's working directory, and neither need a later run of `config.yaml`.
    """
    paths: dict[str, Any] = {}
    for key, value in config:
        if key.endswith("_path") and value:
            paths[key] = absolute_if_local(value)
        elif key in ("dataset_name", "eval_dataset_name") and value is not None:
            paths[key] = _absolute_sources(value)
        elif isinstance(value, Section):
            paths[key] = with_absolute_paths(value)
        elif key == "policies":
            paths[key] = [with_absolute_paths(policy) for policy in value]
    return config.model_copy(update=paths)


def _absolute_sources(names: str | list[str] | dict[str, str]) -> str | list[str] | dict[str, str]:
    if isinstance(names, dict):
        return {label: absolute_source(name) for label, name in names.items()}
    return absolute_source(names) if isinstance(names, str) else list(map(absolute_source, names))
