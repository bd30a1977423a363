"""The schema as a flat list of dotted keys, for the CLI, for error messages and for the reference page."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from rloom.config.section import Section

SUBJECTS = (
    *("Model", "Data", "Prompts", "Input", "Rewards", "Judge", "Sampling", "Selection", "RLOO", "Loss", "Training"),
    *("Evaluation and output", "Run", "Checkpoints and recovery", "Roles"),
)
_LEADING = ("model_name_or_path", "model_revision", "policies")


@dataclass(frozen=True)
class Option:
    key: str
    subject: str
    field: FieldInfo

    @property
    def types(self) -> tuple[Any, ...]:
        annotation = self.field.annotation
        return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)

    def accepts(self, *kinds: type) -> bool:
        return any((get_origin(member) or member) in kinds for member in self.types)

    @property
    def optional(self) -> bool:
        return self.accepts(NoneType)

    @property
    def help(self) -> str:
        text = " ".join((self.field.description or "").split())
        if all(get_origin(member) is Literal for member in self.types):
            text += " One of " + ", ".join(f"`{choice}`" for choice in get_args(self.types[0])) + "."
        return text

    @property
    def default(self) -> str:
        """The default as a user would write it, or nothing if it is unset or empty."""
        value = self.field.default
        if self.field.is_required():
            return "required"
        if isinstance(value, list):
            return " ".join(value)
        return "" if value is None or value == {} else value if isinstance(value, str) else str(value).lower()


@cache
def options(schema: type[Section]) -> dict[str, Option]:
    """Those of one subject stand together."""
    found = sorted(_walk(schema), key=lambda option: option.key not in _LEADING)
    return {option.key: option for option in sorted(found, key=lambda option: SUBJECTS.index(option.subject))}


def _walk(schema: type[Section], prefix: str = "", subject: str | None = None) -> Iterator[Option]:
    for name, field in schema.model_fields.items():
        declaring = next(base for base in schema.__mro__ if name in vars(base).get("__annotations__", {}))
        title = subject or declaring.__doc__ or ""
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.", title)
        else:
            yield Option(prefix + name, title, field)
