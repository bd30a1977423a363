"""A pipeline's file, with its overrides, as a list of stages and their settings."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rloom.config.aliases import aliases_of
from rloom.config.files import find_config
from rloom.config.loading import as_written, merged_settings, read_yaml, roles_of, takes
from rloom.config.schema import CommandConfig
from rloom.config.secrets import secrets_in, storable
from rloom.config.section import options
from rloom.errors import RunError, UserError, suggest

PipelineSource = Mapping[str, Any] | str | os.PathLike[str]
Schemas = Mapping[str, type[CommandConfig]]  # by command

NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_PLACEHOLDER = re.compile(rf"(\$?)\$\{{({NAME})\}}")
_KEYS = ("output_dir", "vars", "defaults", "stages")


@dataclass(frozen=True)
class Stage:
    """One job of a pipeline: its name, its command's config class and its unresolved settings."""

    name: str
    schema: type[CommandConfig]
    settings: dict[str, Any]  # by dotted key, and with `${name}` still in them


@dataclass(frozen=True)
class Pipeline:
    """A loaded pipeline: its folder, its variables and its stages in order."""

    output_dir: str
    variables: dict[str, Any]
    stages: list[Stage]

    def dump(self) -> str:
        """Return the pipeline as YAML, without its secrets. A variable that holds one is left without a value."""
        stages = {stage.name: {"command": stage.schema.command} | stage.settings for stage in self.stages}
        variables = self.variables | dict.fromkeys(self._secret_variables())
        # Each stage by itself, since one may be called `request` or `kwargs`.
        stages = {name: storable(as_written(settings)) for name, settings in stages.items()}
        whole = {"output_dir": self.output_dir, "vars": as_written(variables), "stages": stages}
        return yaml.safe_dump(whole, sort_keys=False, allow_unicode=True)

    def _secret_variables(self) -> list[str]:
        """List the variables that hold a secret, by their own looks or by the arguments that they go into."""

        def secrets(variables: Mapping[str, Any]) -> list[tuple[str, str]]:
            def value_of(placeholder: re.Match[str]) -> Any:
                return placeholder[0] if placeholder[1] else variables.get(placeholder[2], placeholder[0])

            return secrets_in([filled(stage.settings, value_of) for stage in self.stages])

        all_secrets = secrets(self.variables)
        return [
            name
            for name, value in self.variables.items()
            if secrets_in({"kwargs": {name: value}}) or secrets(self.variables | {name: None}) != all_secrets
        ]


def filled(value: Any, value_of: Callable[[re.Match[str]], Any]) -> Any:
    """Return a setting with each `${name}` replaced. A match's groups are its escaping `$`, if any, and the name."""
    if isinstance(value, Mapping):
        return {key: filled(item, value_of) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, value_of) for item in value]
    if not isinstance(value, str):
        return value
    whole = _PLACEHOLDER.fullmatch(value)
    return value_of(whole) if whole else _PLACEHOLDER.sub(lambda placeholder: str(value_of(placeholder)), value)


@contextmanager
def in_stage(name: str) -> Iterator[None]:
    """Put the stage's name before the message of a `UserError` or `RunError` that is raised inside."""
    try:
        yield
    except (UserError, RunError) as error:
        raise type(error)(f"Stage `{name}`: {error}") from None


def load_pipeline(schemas: Schemas, source: PipelineSource, *overrides: Mapping[str, Any]) -> Pipeline:
    """Load a pipeline from a file or a mapping, and apply the overrides.

    An override's key is `output_dir`, `vars.NAME`, `STAGE.key`, or a key for every stage that has it.
    """
    values = dict(source) if isinstance(source, Mapping) else dict(read_yaml(find_config(source)))
    if unknown := [str(key) for key in values if key not in _KEYS]:
        hint = suggest(unknown[0], _KEYS) or " Settings go under `defaults`, or under a stage in `stages`."
        raise UserError(f"A pipeline has no key `{unknown[0]}`.{hint}")
    variables, defaults, written = (_mapping(values.get(key), key) for key in _KEYS[1:])
    if not written:
        raise UserError("The pipeline has no `stages`. Map each stage's name to its `command` and its settings.")
    stages = [_stage(schemas, name, settings, variables) for name, settings in written.items()]
    shared = _dotted(schemas, defaults)
    for key in shared:
        stages_with_key(stages, key)
    for index, stage in enumerate(stages):
        with in_stage(stage.name):
            stage_defaults = {key: value for key, value in shared.items() if _takes_shared(stage, key)}
            stages[index] = Stage(
                stage.name, stage.schema, merged_settings(stage.schema, stage_defaults, stage.settings)
            )
            if "output_dir" in stages[index].settings:
                raise UserError("The pipeline chooses each stage's `output_dir`. Set only its own.")

    output_dir = values.get("output_dir") or f"runs/{'pipeline' if isinstance(source, Mapping) else Path(source).stem}"
    for key, value in (entry for override in overrides for entry in override.items()):
        if key == "output_dir":
            output_dir = value
        elif key.startswith("vars."):
            if (name := key.removeprefix("vars.")) not in variables:
                raise UserError(f"The pipeline has no variable `{name}`.{suggest(name, variables, cutoff=0)}")
            variables[name] = value
        else:
            for stage, stage_key in targets(stages, key):
                stage.settings.update(merged_settings(stage.schema, {stage_key: value}))
    return Pipeline(str(output_dir), variables, stages)


def targets(stages: list[Stage], key: str) -> list[tuple[Stage, str]]:
    """Return the stages that an override's key is for, each with the key as it knows it."""
    name, _, rest = key.removeprefix("stages.").partition(".")
    named = next((stage for stage in stages if stage.name == name and rest), None)
    # A stage may have the name of a role, and `reward.workers` then still means the role.
    if named and (takes(named.schema, rest) or not any(takes(stage.schema, key) for stage in stages)):
        if rest == "output_dir":
            raise UserError("The pipeline chooses each stage's `output_dir`. Set only its own.")
        return [(named, rest)]
    return [(stage, key) for stage in stages_with_key(stages, key)]


def stages_with_key(stages: list[Stage], key: str) -> list[Stage]:
    """Return the stages that take a shared key, or raise a `UserError` if none does."""
    if matching := [stage for stage in stages if _takes_shared(stage, key)]:
        return matching
    known = [
        spelling for stage in stages for name in options(stage.schema) for spelling in (name, f"{stage.name}.{name}")
    ]
    raise UserError(f"No stage has the key `{key}`.{suggest(key, known)}")


def _takes_shared(stage: Stage, key: str) -> bool:
    """Whether a stage takes a key that is given for all stages.

    `dataset_test_split`, say, must not make a `sample` stage draw its training data from the test set.
    """
    return takes(stage.schema, key) and key not in aliases_of(stage.schema).unshared


def _stage(schemas: Schemas, name: str, written: Any, variables: Mapping[str, Any]) -> Stage:
    if not re.fullmatch(NAME, name) or name in (*_KEYS, *variables):
        raise UserError(f"A stage cannot be called `{name}`. Use letters, digits, `-` and `_`, and no variable's name.")
    settings = _mapping(written, f"stages.{name}")
    command = str(settings.pop("command", name))
    if command not in schemas:
        raise UserError(f"Stage `{name}` needs a `command`: one of {', '.join(schemas)}.{suggest(command, schemas)}")
    with in_stage(name):
        included = [str(settings.pop("config"))] if "config" in settings else []
        inherited = merged_settings(schemas[command], *included)
        inherited.pop("output_dir", None)
        return Stage(name, schemas[command], merged_settings(schemas[command], inherited, settings))


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UserError(f"`{key}` must be a mapping of names to values, not a {type(value).__name__}.")
    return {str(name): item for name, item in (value or {}).items()}


def _dotted(schemas: Schemas, defaults: Mapping[str, Any]) -> dict[str, Any]:
    roles = {role for schema in schemas.values() for role in roles_of(schema)}
    flat: dict[str, Any] = {}
    for key, value in defaults.items():
        flat |= (
            {f"{key}.{name}": setting for name, setting in _mapping(value, key).items()}
            if key in roles
            else {key: value}
        )
    return flat
