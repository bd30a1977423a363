"""Rows as files hold them, typed access to their cells, and the count of what became of them."""

import ast
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from rloom.errors import UserError
from rloom.records import Content, Message, TokenIds

log = logging.getLogger(__name__)

LARGEST_ROW = 2**24  # characters
DEEPEST_ROW = 64  # levels of lists and objects
MOST_RESPONSES = 1024  # to one prompt
_BAD_ROWS_SHOWN = 3

FOR_NO_ROWS = "Check that it is the right file. docs/data.md shows what its rows may look like."
FOR_LONG_PROMPTS = (
    "Shorten the prompts, or raise the limit. It is the model's context less `max_completion_length`, "
    "unless `max_prompt_length` or `max_length` is tighter."
)

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<gap>[.,' \xa0\u202f])\d{3}((?P=gap)\d{3})*(?P<fraction>[.,]\d+)?", re.ASCII
)

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_SPELLED_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|name|tool_calls)["']\s*:""")
_LONGEST_LITERAL = 2**20


@dataclass(frozen=True, slots=True)
class Row:
    """One row as its file holds it, and where it came from."""

    origin: str  # file and line, for error messages
    values: dict[str, Any]
    delimiter: str | None = None  # of its table, if all values are cells of text


class BadRow(UserError):
    """A fault in one row that says nothing of the others. Readers yield it in the row's place, and continue."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(f"{origin}: {problem}")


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


@dataclass
class RowCounts:
    """The number of rows that were read, and of those that were skipped, by reason.

    Each is counted where it happens, so that read = used + skipped is a check and not a definition.
    """

    skips_bad_rows: bool = False
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def reject(self, error: BadRow, rows: int = 1) -> None:
        """Count a bad row as skipped, or raise a `UserError` unless `skip_bad_rows` is set."""
        if not self.skips_bad_rows:
            raise UserError(f"{error}\n`skip_bad_rows: true` skips and counts such rows.") from None
        if self.skipped["bad_row"] < _BAD_ROWS_SHOWN:
            log.warning("Skipped %s", error)
        self.skipped["bad_row"] += rows

    def also_skipping(self, reason: str, rows: int) -> "RowCounts":
        """Return a copy with `rows` more rows skipped for `reason`."""
        return replace(self, skipped=self.skipped + Counter({reason: rows}))

    def row_summary(self, used: int, prefix: str = "") -> dict[str, Any]:
        assert self.read == used + self.skipped.total()
        return {
            f"{prefix}rows_read": self.read,
            f"{prefix}rows_used": used,
            f"{prefix}rows_skipped": dict(+self.skipped),
        }

    def reasons(self, but: str = "") -> str:
        """List the counts of skipped rows for a message, without the reason `but`."""
        return ", ".join(f"{count} {reason}" for reason, count in (+self.skipped).items() if reason != but)


class NumberReader:
    """A parser for one file's numbers, as people and spreadsheets write them.

    It infers from them whether the file's decimal mark is a point or a comma.
    """

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def read(self, value: Any, delimiter: str | None = None) -> float:
        """Return `value` as a finite float, or raise a ValueError that says what it is instead."""
        try:
            number = self._parse(value, delimiter) if isinstance(value, str) else _real(value)
        except OverflowError:
            number = math.inf
        if not math.isfinite(number):
            raise ValueError("is not a finite number")
        return number

    def _parse(self, text: str, delimiter: str | None) -> float:
        text = text.strip().replace("\u2212", "-")
        grouped = _GROUPED.fullmatch(text)
        if grouped and _PLAIN.fullmatch(text):
            return self._parse_ambiguous(text, grouped["gap"], delimiter)
        if grouped and not (grouped["fraction"] or "").startswith(grouped["gap"]):
            text = text.replace(grouped["gap"], "")
        if not _PLAIN.fullmatch(text):
            raise ValueError("is not a number")
        self._marks |= set(text) & set(".,")
        return float(text.replace(",", "."))

    def _parse_ambiguous(self, text: str, mark: str, delimiter: str | None) -> float:
        """Parse 1,234 or 1.234, which is a fraction only where the rest of the file writes fractions that way."""
        if (self._marks or {"," if delimiter == ";" else "."}) != {mark}:
            whole = text.replace(mark, "")
            raise ValueError(f"could be {whole} or a fraction. Write {whole} or {text}0")
        return float(text.replace(",", "."))


def _real(value: Any) -> float:
    if isinstance(value, Real) or type(value).__name__ == "Decimal":
        return float(value)
    raise ValueError("is not a number")


def map_column_names(data_names: Iterable[str], columns: Mapping[str, str]) -> dict[str, str]:
    """Map rloom's name for each column to the data's. A column that `columns` takes goes by its new name only."""
    data_names = list(data_names)
    names = {plain_name(name): name for name in data_names} | {
        name: name for name in data_names if name == plain_name(name)
    }
    matched = {
        rloom_name: name if name in data_names else names.get(plain_name(name)) for rloom_name, name in columns.items()
    }
    mapped = {plain_name(rloom_name): name for rloom_name, name in matched.items() if name is not None}
    return {rloom_name: name for rloom_name, name in names.items() if name not in mapped.values()} | mapped


class Cells:
    """One row's values, by rloom's names for them and as the types that a layout needs."""

    def __init__(self, row: Row, columns: Mapping[str, str], numbers: NumberReader) -> None:
        self.origin, self._row, self._numbers = row.origin, row, numbers
        self._columns, self._names = columns, map_column_names(row.values, columns)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def values(self) -> dict[str, Any]:
        """The row as the data has it."""
        return self._row.values

    def bad(self, problem: str) -> BadRow:
        """Return the error to raise for a `problem` in this row."""
        return BadRow(self.origin, problem)

    def has(self, name: str) -> bool:
        return name in self._names

    def get(self, name: str) -> Any:
        return self._row.values[self._names[name]] if name in self._names else None

    def filled(self, name: str) -> bool:
        """Whether the cell is there, and neither null nor blank."""
        value = self.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def is_false(self, name: str) -> bool:
        """Whether the cell holds false or 0, also as text."""
        return str(self.get(name)).strip().lower() in ("false", "0", "0.0")

    def others(self) -> dict[str, Any]:
        """Return every column but the prompt, under the data's names and under those of `columns`."""
        mapped = {
            rloom_name: self.get(plain_name(rloom_name))
            for rloom_name in self._columns
            if self.has(plain_name(rloom_name))
        }
        return {name: value for name, value in (self._row.values | mapped).items() if plain_name(name) != "prompt"}

    def required(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise self.bad(f"`{self.label(name)}` is {'null' if self.has(name) else 'missing'}.")
        return value

    def text(self, name: str) -> str:
        return self._text(self.required(name), name)

    def texts(self, name: str) -> list[str]:
        return [self._text(item, name) for item in self.items(name)]

    def contents(self, name: str) -> list[Content]:
        """Read a list whose entries are each a text, a message or a conversation."""
        return [
            [self._message(message, name) for message in (item if isinstance(item, list) else [item])]
            if isinstance(item, list | dict)
            else self._text(item, name)
            for item in self.items(name)
        ]

    def structure(self, name: str) -> Any:
        """Read a list or a mapping, also where a table spells it as text. None if the cell is empty."""
        return _from_text(self.get(name)) if self.filled(name) else None

    def number(self, name: str) -> float:
        return self._number(self.required(name), name)

    def numbers(self, name: str) -> list[float]:
        return [self._number(item, name) for item in self.items(name)]

    def items(self, name: str) -> list[Any]:
        value = _from_text(self.required(name))
        if not isinstance(value, list | tuple | np.ndarray):
            raise self._type_error(name, value, "a list")
        return list(value)

    def integers(self, name: str) -> TokenIds:
        items = self.items(name)
        if not all(isinstance(item, int | np.integer) and 0 <= item < 2**31 for item in items):
            raise self._type_error(name, items, "a list of whole numbers from 0")
        return np.array(items, dtype=np.int32)

    def content(self, name: str) -> Content:
        """Read text or a conversation. A table's cell is a conversation only if it spells one out."""
        value = self.required(name)
        if isinstance(value, str):
            if not (self._row.delimiter and _spells_messages(value)):
                return self._text(value, name)
        elif not isinstance(value, list | dict):
            raise self._type_error(name, value, "text or a list of messages")
        return self.conversation(name)

    def conversation(self, name: str) -> list[Message]:
        value = _from_text(self.required(name))
        if not isinstance(value, list | dict):
            raise self._type_error(name, value, "a list of messages")
        return [self._message(message, name) for message in (value if isinstance(value, list) else [value])]

    def _message(self, message: Any, name: str) -> Message:
        if not _is_message(message):
            raise self.bad(f"each message of `{self.label(name)}` needs `role` and `content`: {_excerpt(message)}.")
        if not isinstance(message.get("role"), str):
            speaker = message["from"].lower()
            message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise self.bad(f"a message's `content` must be text, not {_excerpt(content)}.")
        # Arrow gives each message the keys of all others, as None, and templates test for a key's presence.
        present = {key: value for key, value in message.items() if value is not None}
        return present | {"role": self._text(message["role"], name), "content": self._text(content, name)}

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self._type_error(name, value, "text")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.bad("the text holds half a surrogate pair, often a cut emoji. Remove it.") from None
        return value

    def _number(self, value: Any, name: str) -> float:
        try:
            return self._numbers.read(value, self._row.delimiter)
        except ValueError as problem:
            raise self.bad(f"`{self.label(name)}` holds {_excerpt(value)}, which {problem}.") from None

    def _type_error(self, name: str, value: Any, expected: str) -> BadRow:
        return self.bad(f"`{self.label(name)}` must be {expected}, not {_excerpt(value)}.")

    def label(self, name: str) -> str:
        """Return the data's own name for a column, for messages."""
        return self._names.get(name) or self._columns.get(name, name)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)


def _spells_messages(cell: str) -> bool:
    """Whether a table's cell spells out messages.

    One that starts like messages and cannot be parsed counts, so that it is refused and not trained on.
    """
    if not _SPELLED_MESSAGE.match(cell):
        return False
    value = _from_text(cell)
    if isinstance(value, str):
        return bool(re.search(r"""["'](role|from)["']\s*:""", cell))
    return all(map(_is_message, value if isinstance(value, list) else [value]))


def _from_text(value: Any) -> Any:
    """Parse a list or a mapping that a table holds as JSON text or, if pandas wrote it, as Python's."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _python_literal) if len(value) < _LONGEST_LITERAL else (json.loads,):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(text: str) -> Any:
    return ast.literal_eval(text.replace("}\n {", "}, {"))  # NumPy prints no commas


def _excerpt(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:60] + "..."
