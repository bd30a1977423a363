"""Typed access to a row's cells, by rloom's names for the columns."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rloom.data.literals import NumberReader, parse_literal
from rloom.data.messages import KNOWN_KEYS, LOSS_KEYS, REASONING_KEYS, normal_messages, normal_tools, spells_messages
from rloom.data.rows import BadRow, Row, excerpt, is_false, plain_name
from rloom.records import Content, Message, TokenIds

PROMPT_COLUMNS = ("prompt", "query", "instruction", "question", "conversations", "messages", "input")
VERL_GOLD = "reward_model.ground_truth"

# Other dialects' names for a column. Each counts beside the column in the middle, or where a row has nothing to read.
_OTHER_NAMES = (
    ("contents", None, "messages"),
    ("conversation", None, "messages"),
    ("systeminstruction", "contents", "system"),
    ("system_instruction", "contents", "system"),
    ("functions", "messages", "tools"),
    ("input.messages", "preferred_output", "prompt"),
    ("input.tools", "preferred_output", "tools"),
    ("preferred_output", "non_preferred_output", "chosen"),
    ("non_preferred_output", "preferred_output", "rejected"),
)
_READABLE = {*PROMPT_COLUMNS, "text", "chosen"}


def map_column_names(data_names: Iterable[str], columns: Mapping[str, str]) -> dict[str, str]:
    """Map rloom's name for each column to the data's.

    A column that `columns` takes goes by its new name only. A name that it maps to nothing is not read.
    """
    data_names = list(data_names)
    names = {plain_name(name): name for name in data_names} | {
        name: name for name in data_names if name == plain_name(name)
    }
    matched = {
        rloom_name: name if name in data_names else names.get(plain_name(name)) for rloom_name, name in columns.items()
    }
    mapped = {plain_name(rloom_name): name for rloom_name, name in matched.items() if name is not None}
    ignored = {plain_name(rloom_name) for rloom_name, name in columns.items() if not name}
    found = {key: name for key, name in names.items() if name not in mapped.values() and key not in ignored} | mapped
    for other, beside, rloom_name in _OTHER_NAMES:
        applies = beside in names if beside else _READABLE.isdisjoint(found)
        if other in found and applies and rloom_name not in found and rloom_name not in ignored:
            found[rloom_name] = found.pop(other)
    return found


def nested_values(values: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Return the values that dotted names such as `reward_model.ground_truth` or `answers.text.0` lead to."""
    found = {}
    for path in paths:
        if "." not in path or path in values:
            continue
        value: Any = values
        for key in path.split("."):
            value = parse_literal(value)
            if isinstance(value, dict):
                members = {plain_name(name): item for name, item in value.items()} | value
            else:
                members = {str(place): item for place, item in enumerate(value)} if isinstance(value, list) else {}
            if (key := key if key in members else plain_name(key)) not in members:
                break
            value = members[key]
        else:
            found[path] = value
    return found


def with_nested_values(values: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Add to a row's values the nested ones that `columns` names, and those of OpenAI's preference files."""
    implied = ("input.messages", "input.tools") if "preferred_output" in values else ()
    return {**values, **nested_values(values, [*columns.values(), *implied])}


class Cells:
    """One row's values, by rloom's names for them and as the types that a layout needs."""

    def __init__(self, row: Row, columns: Mapping[str, str], numbers: NumberReader) -> None:
        self.origin, self._row, self._numbers, self._columns = row.origin, row, numbers, columns
        self._values = with_nested_values(row.values, columns)
        self._names = map_column_names(self._values, columns)
        self.parts_dropped: set[str] = set()  # by whoever reads the row
        self.unknown_keys: set[str] = set()  # of its messages, such as `messages.language`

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
        return self._values[self._names[name]] if name in self._names else None

    def filled(self, name: str) -> bool:
        return is_filled(self.get(name))

    def is_false(self, name: str) -> bool:
        return is_false(self.get(name))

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
        return [self._content(item, name) for item in self.items(name)]

    def structure(self, name: str) -> Any:
        """Read a list or a mapping, also where it is spelled as text. None if the cell is empty."""
        return parse_literal(self.get(name)) if self.filled(name) else None

    def number(self, name: str) -> float:
        return self._number(self.required(name), name)

    def numbers(self, name: str) -> list[float]:
        return [self._number(item, name) for item in self.items(name)]

    def items(self, name: str) -> list[Any]:
        value = parse_literal(self.required(name))
        if not isinstance(value, list | tuple | np.ndarray):
            raise self._type_error(name, value, "a list")
        return list(value)

    def integers(self, name: str) -> TokenIds:
        items = self.items(name)
        if not all(isinstance(item, int | np.integer) and 0 <= item < 2**31 for item in items):
            raise self._type_error(name, items, "a list of whole numbers from 0")
        return np.array(items, dtype=np.int32)

    def content(self, name: str) -> Content:
        """Read text or a conversation. A text is a conversation only if it spells one out."""
        return self._content(self.required(name), name)

    def conversation(self, name: str) -> list[Message]:
        return self._conversation(self.required(name), name)

    def system_message(self) -> list[Message]:
        """Read the `system` column as no message or one. Gemini's holds typed parts."""
        if not self.filled("system"):
            return []
        value = self.structure("system")
        body = value["parts"] if isinstance(value, dict) and "parts" in value else self.get("system")
        return self._conversation({"role": "system", "content": body}, "system")

    def template_variables(self, with_tools: bool = True) -> dict[str, Any]:
        """Read what the row gives the chat template beside its messages, in TRL's columns and in verl's."""
        variables = self.structure("chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise self._type_error("chat_template_kwargs", variables, "a mapping")
        if self.filled("enable_thinking"):
            variables = {"enable_thinking": not self.is_false("enable_thinking")} | variables
        written = self.get("tools") if with_tools and holds_something(self.get("tools")) else []
        try:
            tools = normal_tools(written, self._row.from_arrow)
        except ValueError as problem:
            fix = 'To do without the column, set `columns: {tools: ""}`.'
            raise self.bad(f"in `{self.label('tools')}`, {problem}. {fix}") from None
        self._check_encodable(tools)
        variables = variables | {"tools": tools or variables.get("tools")}
        return {name: value for name, value in variables.items() if value is not None}

    def label(self, name: str) -> str:
        """Return the data's own name for a column, for messages."""
        return self._names.get(name) or self._columns.get(name) or name

    def _content(self, value: Any, name: str) -> Content:
        if isinstance(value, str) and not spells_messages(value):
            return self._text(value, name)
        if not isinstance(value, str | list | dict):
            raise self._type_error(name, value, "text or a list of messages")
        return self._conversation(value, name)

    def _conversation(self, value: Any, name: str) -> list[Message]:
        value = parse_literal(value)
        if not isinstance(value, list | dict):
            raise self._type_error(name, value, "a list of messages")
        items = [parse_literal(item) for item in (value if isinstance(value, list) else [value])]
        try:
            messages = normal_messages(items, self._row.from_arrow)
        except ValueError as problem:
            raise self.bad(f"in `{self.label(name)}`, {problem}.") from None
        self._check_encodable(messages)
        for key, cell in ((key, cell) for item in items for key, cell in item.items() if holds_something(cell)):
            if key not in KNOWN_KEYS or (key in REASONING_KEYS and isinstance(cell, list | dict)):
                self.unknown_keys.add(f"{self.label(name)}.{key}")
            elif key in LOSS_KEYS and not (is_false(cell) or str(cell).lower() in ("true", "1", "1.0")):
                self.parts_dropped.add("turn_weight")
        return messages

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self._type_error(name, value, "text")
        self._check_encodable(value)
        return value

    def _check_encodable(self, value: Any) -> None:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._check_encodable(item)
        elif isinstance(value, str):
            try:
                value.encode()
            except UnicodeEncodeError:
                raise self.bad("the text holds half a surrogate pair, often a cut emoji. Remove it.") from None

    def _number(self, value: Any, name: str) -> float:
        try:
            return self._numbers.read(value, self._row.delimiter)
        except ValueError as problem:
            raise self.bad(f"`{self.label(name)}` holds {excerpt(value)}, which {problem}.") from None

    def _type_error(self, name: str, value: Any, expected: str) -> BadRow:
        return self.bad(f"`{self.label(name)}` must be {expected}, not {excerpt(value)}.")


def is_filled(value: Any) -> bool:
    """Whether a cell is neither null nor blank. pandas leaves NaN in an empty one."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def holds_something(value: Any) -> bool:
    """Whether a cell is filled with more than an empty list or mapping, or JSON's spelling of nothing."""
    if isinstance(value, list | dict):
        return bool(value)
    return is_filled(value) and not (isinstance(value, str) and value.strip() in ("[]", "{}", "null"))
