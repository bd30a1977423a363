"""A run's tools and environments: what they offer the policy, and which of them a row gets."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rloom.config.generation import Function, ToolSettings
from rloom.data.literals import parse_literal
from rloom.data.rows import BadRow, plain_name
from rloom.errors import UserError, first_line, suggest
from rloom.records import Example
from rloom.rewards.lookup import Sources, load_function, name_of, pin_name, sources_of, users_traceback

Schema = dict[str, Any]
Settings = TypeVar("Settings", bound=ToolSettings)

_NO_TOOLS = ("reset", "get_reward", "respond")


@dataclass(frozen=True)
class Environment:
    """An entry of `environment_factory`, and what its class offers."""

    factory: Function
    class_name: str
    schemas: dict[str, Schema]  # of its tools, by name
    has_reward: bool
    responds: bool


@dataclass(frozen=True)
class Toolbox:
    """A run's tools and environments, with the texts of their files for workers that lack them."""

    tools: dict[str, Function]
    schemas: dict[str, Schema]
    environments: dict[str | None, Environment]  # a lone one has no name
    sources: Sources
    reads_column: bool  # unless `columns` turns `tools` off

    @classmethod
    def of(cls, config: ToolSettings) -> "Toolbox":
        """Import the tools and the environments, and check them."""
        factories = _factories(config)
        sources = sources_of([*config.tools, *factories.values()])
        functions = [load_function(entry, key="tools") for entry in config.tools]
        schemas = _schemas(functions)
        environments = {name: _describe(factory, functions) for name, factory in factories.items()}
        return cls(
            dict(zip(schemas, config.tools, strict=True)),
            schemas,
            environments,
            sources,
            getattr(config, "columns", {}).get("tools") != "",
        )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(environment.schemas for environment in self.environments.values())

    @property
    def responds(self) -> bool:
        return any(environment.responds for environment in self.environments.values())

    @property
    def reward_names(self) -> list[str]:
        """The classes of the environments that have `get_reward`. Each is a reward of the run."""
        return list(dict.fromkeys(each.class_name for each in self.environments.values() if each.has_reward))

    def name_of_environment(self, columns: Mapping[str, Any]) -> str | None:
        return (
            None if None in self.environments or not self.environments else str(_cell(columns, "environment")).strip()
        )

    def environment_of(self, columns: Mapping[str, Any]) -> Environment | None:
        return self.environments.get(self.name_of_environment(columns))

    def with_tools(self, example: Example) -> Example:
        """Return a row with the schemas of its tools: those that its `tools` column names, or else all."""
        if not example.prompt and not self.environments:
            return example  # to be skipped
        example = replace(example, prompt=example.prompt or [{"role": "user", "content": ""}])  # for `reset` to fill
        if isinstance(example.prompt, str):
            raise UserError(
                f"{example.origin}: episodes need prompts that are conversations. To make each text a user's turn, "
                "set `columns: {instruction: COLUMN}`."
            )
        environment = self.environment_of(example.columns)
        if self.environments and environment is None:
            names = ", ".join(map(str, self.environments))
            raise BadRow(
                example.origin, f"`environment` is {_cell(example.columns, 'environment')!r}, not one of {names}."
            )
        offered = self.schemas | (environment.schemas if environment else {})
        chosen = _named_tools(example) if self.reads_column else None
        for name in (name for name in chosen or () if name not in offered):
            raise BadRow(
                example.origin, f"`tools` names {name!r}, which is no tool of the run.{suggest(name, offered)}"
            )
        schemas = [schema for name, schema in offered.items() if chosen is None or name in chosen]
        variables = {key: value for key, value in example.variables.items() if key != "tools"}
        return replace(example, variables=variables | ({"tools": schemas} if schemas else {}))


def with_pinned_tools(config: Settings) -> Settings:
    """Return the config with the paths of its tools and environments made absolute."""

    def pinned(entry: Any, key: str) -> Any:
        if isinstance(entry, dict):
            return {name: pinned(factory, key) for name, factory in entry.items()}
        return pin_name(entry, key) if isinstance(entry, str) else entry

    tools = [pinned(entry, "tools") for entry in config.tools]
    factory = pinned(config.environment_factory, "environment_factory")
    return config.model_copy(update={"tools": tools, "environment_factory": factory})


def cleans_up(kind: type) -> bool:
    """Whether an environment's `close` is its clean-up. One that takes arguments is a tool."""
    close = getattr(kind, "close", None)
    return inspect.isfunction(close) and len(inspect.signature(close).parameters) == 1


def _factories(config: ToolSettings) -> dict[str | None, Function]:
    given = config.environment_factory
    return {**given} if isinstance(given, dict) else {None: given} if given else {}  # type: ignore[dict-item]


def _describe(entry: Function, tools: Sequence[Callable[..., Any]]) -> Environment:
    """Find an environment's methods. Only a factory that is no class is called for that."""
    factory = load_function(entry, key="environment_factory")
    kind = factory if inspect.isclass(factory) else _class_made_by(factory)
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    if "reset" not in methods:
        raise UserError(f"The environment `{kind.__name__}` needs a method `reset(self, **row)`.")
    hidden = (*_NO_TOOLS, *["close"] * cleans_up(kind))
    own = [method for name, method in methods.items() if not name.startswith("_") and name not in hidden]
    schemas = dict(list(_schemas([*tools, *own]).items())[len(tools) :])
    return Environment(entry, kind.__name__, schemas, "get_reward" in methods, "respond" in methods)


def _class_made_by(factory: Callable[..., Any]) -> type:
    try:
        instance = factory()
    except Exception as error:
        raise UserError(f"`environment_factory` failed:\n{users_traceback(error)}") from None
    with suppress(Exception):  # it may count on a `reset`
        if cleans_up(type(instance)) and inspect.iscoroutine(closing := instance.close()):
            asyncio.run(closing)
    return type(instance)


def _schemas(functions: Sequence[Callable[..., Any]]) -> dict[str, Schema]:
    from transformers.utils import get_json_schema  # the tools' own processes import this module, and stay small

    schemas = {}
    for function in functions:
        try:
            schema = get_json_schema(function)
        except Exception as error:  # it has several classes for a docstring or a hint that it cannot read
            raise UserError(
                f"The tool `{name_of(function)}` needs a type hint for each argument, and a docstring that describes "
                f"each under `Args:`. A method that is no tool starts with `_`. {first_line(error)}"
            ) from None
        if (name := schema["function"]["name"]) in schemas:
            raise UserError(f"Two tools are called `{name}`. Rename one.")
        schemas[name] = schema
    return schemas


def _cell(columns: Mapping[str, Any], name: str) -> Any:
    return columns.get(name, next((value for key, value in columns.items() if plain_name(key) == name), None))


def _named_tools(example: Example) -> list[str] | None:
    """Return the names in a row's `tools` column, which holds names or schemas. None if it is blank."""
    if schemas := example.variables.get("tools"):
        return [str(schema.get("function", schema).get("name")) for schema in schemas]
    cell = parse_literal(_cell(example.columns, "tools"))
    if isinstance(cell, str) and cell.strip() not in ("null", "None"):
        return cell.replace(",", " ").split() or None
    return list(map(str, cell)) if isinstance(cell, list | tuple) else None
