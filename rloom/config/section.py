"""The base class of every group of options, and the schema as a flat list of dotted keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic.fields import FieldInfo

# What may change when a run resumes is declared by these marks on its keys. An unmarked key may not change.
INCIDENTAL = "incidental"  # it says where or how fast a job runs, and is in no fingerprint
NO_GRADIENT = "no gradient"  # it says how long a run is or how it is evaluated, so it may change too
AFFECTS_EVAL = "affects evaluations"  # if it does change, earlier evaluations no longer compare with later ones

# The headings of `--help` and docs/configuration.md, in order.
SUBJECTS = (
    *("Model", "Data", "Prompts", "Input", "Rewards", "Held-out rewards", "LLM judge", "Sampling", "Tools"),
    *(
        "Selection",
        "RL",
        "GRPO",
        "Distillation",
        "DPO",
        "Loss",
        "Training",
        "Evaluation and output",
        "Run",
        "Checkpoints and recovery",
        "Roles",
    ),
)
_LEADING = ("model_name_or_path", "model_revision", "policies")


def _steps_or_share(every: float | str | None) -> float | str | None:
    if isinstance(every, float) and every > 1 and every % 1:
        raise ValueError("Give a whole number of steps, or a share below 1.")
    return every


StepsOrShare = AfterValidator(_steps_or_share)


class Section(BaseModel):
    """The base class of every group of options. A field's docstring is its help text."""

    subject: ClassVar[str]  # the heading, one of `SUBJECTS`, of the fields that the class itself declares

    model_config = ConfigDict(
        defer_build=True,  # a command needs one schema, and must answer a mistake quickly
        extra="forbid",
        hide_input_in_errors=True,  # it may hold a secret
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )


@dataclass(frozen=True)
class Option:
    """One option of a schema: its dotted key, the subject that it is listed under, and its pydantic field."""

    key: str
    subject: str
    field: FieldInfo

    @property
    def types(self) -> tuple[Any, ...]:
        """The members of the option's union type, or else its one type."""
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
    """A schema's options by dotted key, grouped by subject. The CLI, error messages and the reference page use them."""
    leading_first = sorted(_walk(schema), key=lambda option: option.key not in _LEADING)
    return {option.key: option for option in sorted(leading_first, key=lambda option: SUBJECTS.index(option.subject))}


def _walk(schema: type[Section], prefix: str = "", subject: str | None = None) -> Iterator[Option]:
    """Yield a schema's options. Those of a nested section take the subject of the field that holds it."""
    for name, field in schema.model_fields.items():
        declaring = next(base for base in schema.__mro__ if name in vars(base).get("__annotations__", {}))
        title = subject or getattr(declaring, "subject", "")
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.", title)
        else:
            yield Option(prefix + name, title, field)
