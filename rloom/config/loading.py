"""From a YAML file, a mapping and overrides to a checked config, and back to YAML."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rloom.config.aliases import ALIASES
from rloom.config.options import options
from rloom.config.schema import JobConfig
from rloom.config.yaml_text import LARGEST_CONFIG, parse_yaml
from rloom.data.decoding import open_text
from rloom.errors import UserError, suggest

ConfigSource = JobConfig | Mapping[str, Any] | str | os.PathLike[str]
Config = TypeVar("Config", bound=JobConfig)

_SHOWN_CHARACTERS = 200


def load_config(schema: type[Config], *sources: ConfigSource) -> Config:
    """Merge the sources, later ones over earlier ones, and validate the result."""
    aliases = ALIASES[schema]
    merged: dict[str, Any] = {}
    for source in sources:
        merged |= aliases.rename(_dotted(schema, _as_mapping(source)))
    nested: dict[str, Any] = {}
    for key, value in aliases.compute(merged).items():
        role, dot, name = key.partition(".")
        (nested.setdefault(role, {}) if dot else nested)[name or key] = value
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        # A union reports once per member; the first says enough.
        problems = {_key(schema, detail): _explain(schema, detail) for detail in reversed(error.errors())}
        raise UserError("\n".join(reversed(problems.values()))) from None


def check_key(schema: type[JobConfig], key: str) -> None:
    known = [*options(schema), *ALIASES[schema].keys]
    if key in known:
        return
    in_a_role = [name for name in options(schema) if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = suggest(key, in_a_role[:1] or known, cutoff=0)
    if owners := [other.command for other in ALIASES if key in options(other) or key in _roles(other)]:
        raise UserError(f"`{key}` is a key of `rloom {owners[0]}`, not of `rloom {schema.command}`.{hint}")
    raise UserError(f"Unknown key `{key}`.{hint}")


def dump_config(config: JobConfig) -> str:
    return yaml.safe_dump(_as_written(config.model_dump()), sort_keys=False, allow_unicode=True)


def _as_written(value: Any) -> Any:
    """Paths as text, and functions as the names that import them."""
    if isinstance(value, Mapping):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__qualname__)}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _roles(schema: type[JobConfig]) -> set[str]:
    return {key.partition(".")[0] for key in options(schema) if "." in key}


def _as_mapping(source: ConfigSource) -> Mapping[str, Any]:
    if isinstance(source, JobConfig):
        return source.model_dump()
    return source if isinstance(source, Mapping) else _read_yaml(Path(source).expanduser())


def _dotted(schema: type[JobConfig], values: Mapping[str, Any]) -> dict[str, Any]:
    flat, roles = {}, _roles(schema)
    for key, value in values.items():
        if key not in roles:
            has_paths = isinstance(value, os.PathLike) or key in ("dataset_name", "eval_dataset_name")
            flat[str(key)] = _as_written(value) if has_paths else value
        elif isinstance(value, Mapping | None):
            flat |= _dotted(schema, {f"{key}.{name}": setting for name, setting in (value or {}).items()})
        else:
            raise UserError(f"`{key}` is {value!r}, but it takes settings of its own, such as `{key}: {{workers: 2}}`.")
    for key in flat:
        check_key(schema, key)
    return flat


def _read_yaml(path: Path) -> Mapping[str, Any]:
    with open_text(path) as file:
        values = parse_yaml(file.read(LARGEST_CONFIG + 1), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` to a line.")
    return values


def _key(schema: type[JobConfig], detail: ErrorDetails) -> str:
    location = detail["loc"]
    return ".".join(map(str, location[: 2 if location and location[0] in _roles(schema) else 1]))


def _explain(schema: type[JobConfig], detail: ErrorDetails) -> str:
    key, message = _key(schema, detail), detail["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if not key:
        return message
    if key in _roles(schema):
        return f"`{key}`: {message}"
    if detail["type"] == "missing" and len(detail["loc"]) == 1:
        return f"`{key}` is not set. {options(schema)[key].help}"
    if key == "reward_funcs":
        message = "Give `file.py:name`, `module:name`, or `{name: ..., kwargs: {...}}`."
    return f"`{key}` is {repr(detail['input'])[:_SHOWN_CHARACTERS]}: {message}"
