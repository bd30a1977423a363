"""Rows as files hold them, and the count of what became of them."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

from rloom.errors import UserError

log = logging.getLogger(__name__)

LARGEST_ROW = 2**24  # characters
DEEPEST_ROW = 64  # levels of lists and objects
MOST_RESPONSES = 1024  # to one prompt
_BAD_ROWS_SHOWN, _BAD_ROWS_KEPT = 3, 20

FOR_BAD_ROWS = "`skip_bad_rows: true` skips and counts such rows."
FOR_NO_ROWS = "Check that it is the right file. docs/data.md shows what its rows may look like."
FOR_LONG_PROMPTS = (
    "Shorten the prompts, or raise the limit. It is the model's context less `max_completion_length`, "
    "unless `max_prompt_length` or `max_length` is tighter."
)

# A tokenizer takes some hundred bytes for each token of a call.
_CHARACTERS_PER_TOKENIZER_CALL, _ROWS_PER_TOKENIZER_CALL = 2**18, 1024

Item = TypeVar("Item")

_FALSE = ("false", "0", "0.0", "0,0")

# What a row can lose on its way to a model, by its name in `summary.json`.
_BY_TEMPLATE = {
    "system_message": "a system message",
    "user_text": "a user's turn",
    "assistant_text": "an assistant's text",
    "reasoning": "reasoning",
    "tool_call": "a tool call",
    "tool_result": "a tool's result",
    "tools": "the schemas in `tools`",
}
OF_REWARD_MODEL = "reward_model/"
_DROPPED = {
    **{kind: f"the model is not given {part}, which its template drops" for kind, part in _BY_TEMPLATE.items()},
    **{
        OF_REWARD_MODEL + kind: f"the reward model is not given {part}, which its template or `reward_input` drops"
        for kind, part in _BY_TEMPLATE.items()
    },
    "turns_after_answer": "turns follow the assistant's last, and are left out",
    "system_column": "the `system` column is left out, since the conversation has another system message",
    "prompt_column": "the prompt's column has text that the whole responses lack, and is left out",
    "turn_weight": "a turn has a weight other than 0 or 1, which counts as 1",
}


@dataclass(frozen=True, slots=True)
class Row:
    """One row as its file holds it, and where it came from."""

    origin: str  # file and line, for error messages
    values: dict[str, Any]
    delimiter: str | None = None  # of its table, if all values are cells of text
    from_arrow: bool = False  # so a null within a value may be padding
    doubt: str | None = None  # a warning of how its file was parsed, which is given once for the file


class BadRow(UserError):
    """A fault in one row that says nothing of the others. Readers yield it in the row's place, and continue."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(origin, problem)

    def __str__(self) -> str:
        return ": ".join(self.args)


def too_large(origin: str) -> BadRow:
    return BadRow(origin, f"the row is over the limit of {LARGEST_ROW:,} characters. Shorten or remove it.")


def too_deep(origin: str) -> BadRow:
    return BadRow(origin, f"the row nests deeper than the limit of {DEEPEST_ROW} levels. Flatten or remove it.")


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW):
        members = (
            item for container in level for item in (container.values() if isinstance(container, dict) else container)
        )
        if not (level := [item for item in members if isinstance(item, dict | list)]):
            return False
    return True


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Return a column's name without the case and spaces that vary between spreadsheets."""
    return "_".join(str(column).lower().split())


def tokenizer_batches(rows: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Cut rows into batches for a tokenizer, whose memory then does not grow with the length of the texts."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += characters(row)
        if size >= _CHARACTERS_PER_TOKENIZER_CALL or len(batch) == _ROWS_PER_TOKENIZER_CALL:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def is_false(value: Any) -> bool:
    """Whether a value is false or 0, also as text."""
    return str(value).strip().lower() in _FALSE


def excerpt(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:60] + "..."


@dataclass(frozen=True)
class FileReading:
    """How one file, or one split of a data set, was read."""

    name: str
    rows: int
    layout: str
    columns: Sequence[str]  # those that the layout reads
    other_columns: Sequence[str]


@dataclass
class RowCounts:
    """The number of rows that were read, and of those that were skipped, by reason; and what else was not used.

    Each is counted where it happens, so that read = used + skipped is a check and not a definition.
    """

    skips_bad_rows: bool = False
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # the first few, each with its place and its fault
    files: list[FileReading] = field(default_factory=list)
    files_not_read: list[str] = field(default_factory=list)
    columns_not_read: Counter[str] = field(default_factory=Counter)  # the rows that fill each
    parts_dropped: Counter[str] = field(default_factory=Counter)  # the rows that lose each kind of part
    implied_columns: set[str] = field(default_factory=set)  # reward functions get them, though the data has none

    @classmethod
    def total(cls, counts: Iterable["RowCounts"]) -> "RowCounts":
        total = cls()
        for part in counts:
            total.read += part.read
            for name in ("skipped", "columns_not_read", "parts_dropped", "implied_columns"):
                getattr(total, name).update(getattr(part, name))
            for name in ("bad_rows", "files", "files_not_read"):
                getattr(total, name).extend(getattr(part, name))
        return total

    def reject(self, error: BadRow, rows: int = 1) -> None:
        """Count a bad row as skipped, or raise a `UserError` unless `skip_bad_rows` is set."""
        if not self.skips_bad_rows:
            raise UserError(f"{error}\n{FOR_BAD_ROWS}") from None
        if len(self.bad_rows) < _BAD_ROWS_SHOWN:
            log.warning("Skipped %s", error)
        if len(self.bad_rows) < _BAD_ROWS_KEPT:
            self.bad_rows.append(str(error))
        self.skipped["bad_row"] += rows

    def also_skipping(self, reason: str, rows: int) -> "RowCounts":
        """Return a copy with `rows` more rows skipped for `reason`."""
        return replace(self, skipped=self.skipped + Counter({reason: rows}))

    def row_summary(self, used: int, prefix: str = "") -> dict[str, Any]:
        assert self.read == used + self.skipped.total()
        not_used = {
            "files_not_read": self.files_not_read,
            "columns_not_read": dict(self.columns_not_read),
            "parts_dropped": dict(self.parts_dropped),
        }
        rows = {"rows_read": self.read, "rows_used": used, "rows_skipped": dict(+self.skipped)}
        return {prefix + key: value for key, value in rows.items()} | {
            prefix + key: value for key, value in not_used.items() if value
        }

    def reasons(self, but: str = "") -> str:
        """List the counts of skipped rows for a message, without the reason `but`."""
        return ", ".join(f"{count} {reason}" for reason, count in (+self.skipped).items() if reason != but)

    def written_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Leave out the implied columns. A checksum covers only what the data holds."""
        return {name: value for name, value in columns.items() if name not in self.implied_columns}

    def warn_of_dropped_parts(self) -> None:
        for kind, rows in self.parts_dropped.items():
            log.warning("In %d of %d rows, %s.", rows, self.read, _DROPPED[kind])
