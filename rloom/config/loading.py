"""From a YAML file, a mapping and overrides to a checked config, and back to YAML."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rloom.config import aliases
from rloom.config.options import options
from rloom.config.schema import RlooConfig
from rloom.data.decoding import open_text
from rloom.errors import UserError, suggest

ConfigSource = RlooConfig | Mapping[str, Any] | str | os.PathLike[str]

OPTIONS = options(RlooConfig)
_ROLES = {key.partition(".")[0] for key in OPTIONS if "." in key}


def load_config(*sources: ConfigSource) -> RlooConfig:
    """Merge the sources, later ones over earlier ones, and validate the result."""
    merged: dict[str, Any] = {}
    for source in sources:
        merged |= aliases.rename(_dotted(_as_mapping(source)))
    nested: dict[str, Any] = {}
    for key, value in aliases.compute(merged).items():
        role, dot, name = key.partition(".")
        (nested.setdefault(role, {}) if dot else nested)[name or key] = value
    try:
        return RlooConfig.model_validate(nested)
    except ValidationError as error:
        # A union reports once per member; the first says enough.
        problems = {_key(detail): _explain(detail) for detail in reversed(error.errors())}
        raise UserError("\n".join(reversed(problems.values()))) from None


def check_key(key: str) -> None:
    if key in OPTIONS or key in aliases.KEYS:
        return
    in_a_role = [known for known in OPTIONS if known.endswith(f".{key}")]
    hint = suggest(key, in_a_role[:1] or [*OPTIONS, *aliases.KEYS], cutoff=0)
    raise UserError(f"Unknown key `{key}`.{hint}")


def dump_config(config: RlooConfig) -> str:
    values = config.model_dump()
    values["reward_funcs"] = [_import_name(func) if callable(func) else func for func in values["reward_funcs"]]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _import_name(func: Any) -> str:
    return f"{func.__module__}:{getattr(func, '__qualname__', type(func).__qualname__)}"


def _as_mapping(source: ConfigSource) -> Mapping[str, Any]:
    if isinstance(source, RlooConfig):
        return source.model_dump()
    return source if isinstance(source, Mapping) else _read_yaml(Path(source).expanduser())


def _dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if key not in _ROLES:
            flat[str(key)] = os.fspath(value) if isinstance(value, os.PathLike) else value
        elif isinstance(value, Mapping | None):
            flat |= _dotted({f"{key}.{name}": setting for name, setting in (value or {}).items()})
        else:
            raise UserError(f"`{key}` is {value!r}, but it takes settings of its own, such as `{key}: {{workers: 2}}`.")
    for key in flat:
        check_key(key)
    return flat


class _StrictLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> Mapping[str, Any]:
    with open_text(path) as file:
        try:
            values = yaml.load(file, _StrictLoader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{path}{line}: not valid YAML: {error.problem}.") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` to a line.")
    return values


def _key(detail: ErrorDetails) -> str:
    location = detail["loc"]
    return ".".join(map(str, location[: 2 if location and location[0] in _ROLES else 1]))


def _explain(detail: ErrorDetails) -> str:
    key, message = _key(detail), detail["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if not key:
        return message
    if key in _ROLES:
        return f"`{key}`: {message}"
    if detail["type"] == "missing" and len(detail["loc"]) == 1:
        return f"`{key}` is not set. {OPTIONS[key].help}"
    if key == "reward_funcs":
        message = "Give `file.py:name`, `module:name`, or `{name: ..., kwargs: {...}}`."
    return f"`{key}` is {detail['input']!r}: {message}"
