"""Loading a config from YAML files, mappings and overrides; changing it; and writing it out again."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rloom.config.aliases import ALIASES, aliases_of
from rloom.config.files import LARGEST_CONFIG, find_config, parse_yaml
from rloom.config.schema import CommandConfig, JobConfig
from rloom.config.secrets import check_nothing_left_out, may_be_secret, redacted, secrets_in, storable
from rloom.config.section import options
from rloom.errors import UserError, suggest, without_secrets
from rloom.text_files import open_text

log = logging.getLogger(__name__)

ConfigSource = CommandConfig | Mapping[str, Any] | str | os.PathLike[str]
Config = TypeVar("Config", bound=CommandConfig)
Changes = dict[str, Any]

_SHOWN_CHARACTERS = 200
_CLOSE = 0.8  # the likeness from which a key is suggested: a slip of one letter in five


def load_config(schema: type[Config], *sources: ConfigSource) -> Config:
    """Merge the sources, later ones over earlier ones, and validate the result."""
    nested: dict[str, Any] = {}
    for key, value in aliases_of(schema).compute(merged_settings(schema, *sources)).items():
        role, dot, name = key.partition(".")
        (nested.setdefault(role, {}) if dot else nested)[name or key] = value
    check_nothing_left_out(nested)
    try:
        return schema.model_validate(nested)
    except ValidationError as error:
        # A union reports once per member; the first says enough.
        problems = {_key(schema, detail): _explain(schema, detail) for detail in reversed(error.errors())}
        problems |= _service_problems(error.errors())
        raise UserError("\n".join(reversed(problems.values()))) from None


def merged_settings(schema: type[CommandConfig], *sources: ConfigSource) -> dict[str, Any]:
    """Merge the sources into one mapping by dotted key. Only the keys are checked."""
    merged: dict[str, Any] = {}
    dotted = [_dotted(schema, _as_mapping(source)) for source in sources]
    check_keys(schema, (key for settings in dotted for key in settings))
    for settings in dotted:
        merged |= aliases_of(schema).rename(settings)
    return merged


def takes(schema: type[CommandConfig], key: str) -> bool:
    """Whether the schema accepts this key, as an option or as an alias."""
    return key in options(schema) or key in aliases_of(schema).keys


def check_keys(schema: type[CommandConfig], keys: Iterable[str]) -> None:
    """Raise a `UserError` that names each of these keys that the schema does not accept."""
    if unknown := [_describe_unknown(schema, key) for key in dict.fromkeys(keys) if not takes(schema, key)]:
        raise UserError("\n".join(unknown))


def _describe_unknown(schema: type[CommandConfig], key: str) -> str:
    if key == "hub_token":
        return "`hub_token` would be saved with the run. Put the token in HF_TOKEN, or run `hf auth login`."
    if key in ("vars", "defaults", "stages"):
        return f"`{key}` is a key of `rloom pipeline`, not of `rloom {schema.command}`."
    role_keys = sorted(name for name in options(schema) if name.endswith(f".{key.rpartition('.')[2]}"))
    role_keys.sort(key=lambda name: name.startswith("eval_"))  # a held-out reward is the least likely to be meant
    known = [*options(schema), *aliases_of(schema).keys]
    hint = suggest(key, role_keys[:1], cutoff=0) or suggest(key, known, cutoff=_CLOSE)
    if owners := [other.command for other in ALIASES if key in options(other) or key in roles_of(other)]:
        return f"`{key}` is a key of `rloom {owners[0]}`, not of `rloom {schema.command}`.{hint}"
    return f"Unknown key `{key}`.{hint}"


def dump_config(config: CommandConfig) -> str:
    """The config as YAML, without its secrets."""
    return yaml.safe_dump(storable(as_written(config.model_dump())), sort_keys=False, allow_unicode=True)


def log_secrets(config: CommandConfig) -> None:
    """Name the arguments that are taken for secrets, so that none is mistaken for one unnoticed."""
    if keys := dict.fromkeys(f"`{key}`" for key, _ in secrets_in(as_written(config.model_dump()))):
        log.info("The secret in %s is not stored, and a new one is no change of the run.", " and ".join(keys))


def as_written(value: Any) -> Any:
    """Convert a value to what a config file would hold: paths as text, and functions as the names that import them."""
    if isinstance(value, Mapping):
        return {key: as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__qualname__)}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def roles_of(schema: type[CommandConfig]) -> set[str]:
    """The names of the schema's nested sections, such as `policy` and `judge`."""
    return {key.partition(".")[0] for key in options(schema) if "." in key}


def public_settings(config: CommandConfig) -> dict[str, Any]:
    """A config by dotted key, with secrets masked, as others may see it in a tracker or on a model card.

    No key of rloom's takes a secret, but the mappings that it passes on to others may hold one.
    """
    flat: dict[str, Any] = {}
    for key, value in storable(as_written(config.model_dump())).items():
        is_role = key in roles_of(type(config))
        flat |= {f"{key}.{name}": setting for name, setting in value.items()} if is_role else {key: value}
    return {key: _masked(value) for key, value in flat.items() if not key.endswith("runtime_env")}


def changed(config: JobConfig, changes: Mapping[str, Any]) -> JobConfig:
    """A copy of the config with these dotted keys changed. It is not validated again."""
    update: dict[str, Any] = {}
    for key, value in changes.items():
        role, dot, name = key.partition(".")
        update[role] = update.get(role, getattr(config, role)).model_copy(update={name: value}) if dot else value
    return config.model_copy(update=update)


def as_flags(changes: Mapping[str, Any]) -> str:
    """The command-line flags that make these changes."""
    return " ".join(f"--{key} {'null' if value is None else str(value).lower()}" for key, value in changes.items())


def read_yaml(path: Path) -> Mapping[str, Any]:
    with open_text(path) as file:
        values = parse_yaml(file.read(LARGEST_CONFIG + 1), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. Write one `key: value` to a line.")
    return values


def _as_mapping(source: ConfigSource) -> Mapping[str, Any]:
    if isinstance(source, CommandConfig):
        return source.model_dump()
    return source if isinstance(source, Mapping) else read_yaml(find_config(source))


def _dotted(schema: type[CommandConfig], values: Mapping[str, Any]) -> dict[str, Any]:
    flat, roles = {}, roles_of(schema)
    for key, value in values.items():
        if key not in roles:
            has_paths = isinstance(value, os.PathLike) or key in ("dataset_name", "eval_dataset_name", "policies")
            flat[str(key)] = as_written(value) if has_paths else value
        elif isinstance(value, Mapping | None):
            flat |= _dotted(schema, {f"{key}.{name}": setting for name, setting in (value or {}).items()})
        else:
            example = "url" if key == "judge" else "workers"
            raise UserError(f"`{key}` takes settings of its own, such as `{key}: {{{example}: ...}}`.")
    return flat


def _service_problems(details: list[ErrorDetails]) -> dict[str, str]:
    """The messages for a reward server's invalid settings.

    A reward that has a URL is meant as a service, so its faults as one are those that count.
    """
    faults = {d["loc"][3]: d["msg"] for d in details if d["loc"][2:3] == ("RewardService",) and len(d["loc"]) > 3}
    if not faults or "url" in faults:
        return {}
    owner = next(str(d["loc"][0]) for d in details if d["loc"][2:3] == ("RewardService",))
    return {owner: "\n".join(f"`{owner}`, at `{key}`: {text}." for key, text in faults.items())}


def _key(schema: type[CommandConfig], detail: ErrorDetails) -> str:
    location = detail["loc"]
    return ".".join(map(str, location[: 2 if location and location[0] in roles_of(schema) else 1]))


def _explain(schema: type[CommandConfig], detail: ErrorDetails) -> str:
    key, message = _key(schema, detail), detail["msg"].removeprefix("Value error, ")
    message += "" if message.endswith((".", "?")) else "."
    if not key:
        return message
    if key in roles_of(schema):
        return f"`{key}`: {message}"
    if detail["type"] == "missing" and len(detail["loc"]) == 1:
        return f"`{key}` is not set. {options(schema)[key].help}"
    if key.endswith("reward_funcs"):
        message = "Give `file.py:name`, `module:name`, `{name: ..., kwargs: {...}}`, a URL, or `{url: ...}`."
        return f"`{key}` has an entry that is none of the kinds in docs/rewards.md. {message}"  # it may hold a token
    if key.endswith(("kwargs", "request", "runtime_env")):  # these may hold one too
        return f"`{key}`: {message}"
    inner = f" at `{detail['loc'][-1]}`" if key == "policies" and len(detail["loc"]) > 2 else ""
    shown = without_secrets(redacted(repr(storable(detail["input"]))))
    return f"`{key}`{inner} is {shown[:_SHOWN_CHARACTERS]}: {message}"


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): "..." if may_be_secret(str(key), item) else _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    if not isinstance(value, str):  # an object that was passed from Python, whose text may show anything
        return type(value).__name__
    return without_secrets(redacted(value)).encode(errors="backslashreplace").decode()
