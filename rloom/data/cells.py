"""One row's values, by rloom's names for them and as the types that a layout needs."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rloom.data.numbers import NumberReader
from rloom.data.rows import BadRow, Row, plain_name
from rloom.records import Content, Message, TokenIds

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_SPELLED_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|name|tool_calls)["']\s*:""")
_LONGEST_LITERAL = 2**20


def our_names(theirs: Iterable[str], columns: Mapping[str, str]) -> dict[str, str]:
    """rloom's name for each column -> the data's. A column that `columns` takes goes by its new name only."""
    theirs = list(theirs)
    names = {plain_name(name): name for name in theirs} | {name: name for name in theirs if name == plain_name(name)}
    found = {ours: name if name in theirs else names.get(plain_name(name)) for ours, name in columns.items()}
    mapped = {plain_name(ours): name for ours, name in found.items() if name is not None}
    return {ours: name for ours, name in names.items() if name not in mapped.values()} | mapped


class Cells:
    def __init__(self, row: Row, columns: Mapping[str, str], numbers: NumberReader) -> None:
        self.origin, self._row, self._numbers = row.origin, row, numbers
        self._columns, self._names = columns, our_names(row.values, columns)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def values(self) -> dict[str, Any]:
        """The row as the data has it."""
        return self._row.values

    def bad(self, problem: str) -> BadRow:
        return BadRow(self.origin, problem)

    def has(self, name: str) -> bool:
        return name in self._names

    def get(self, name: str) -> Any:
        return self._row.values[self._names[name]] if name in self._names else None

    def filled(self, name: str) -> bool:
        value = self.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def says_no(self, name: str) -> bool:
        return str(self.get(name)).strip().lower() in ("false", "0", "0.0")

    def others(self) -> dict[str, Any]:
        """Every column but the prompt, under the data's names and under those of `columns`."""
        mapped = {ours: self.get(plain_name(ours)) for ours in self._columns if self.has(plain_name(ours))}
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
        """A list whose entries are each a text, a message or a conversation."""
        return [
            [self._message(message, name) for message in (item if isinstance(item, list) else [item])]
            if isinstance(item, list | dict)
            else self._text(item, name)
            for item in self.items(name)
        ]

    def structure(self, name: str) -> Any:
        """A list or a mapping, also where a table spells it as text."""
        return _from_text(self.get(name)) if self.filled(name) else None

    def number(self, name: str) -> float:
        return self._number(self.required(name), name)

    def numbers(self, name: str) -> list[float]:
        return [self._number(item, name) for item in self.items(name)]

    def items(self, name: str) -> list[Any]:
        value = _from_text(self.required(name))
        if not isinstance(value, list | tuple | np.ndarray):
            raise self._wrong(name, value, "a list")
        return list(value)

    def integers(self, name: str) -> TokenIds:
        items = self.items(name)
        if not all(isinstance(item, int | np.integer) and 0 <= item < 2**31 for item in items):
            raise self._wrong(name, items, "a list of whole numbers from 0")
        return np.array(items, dtype=np.int32)

    def content(self, name: str) -> Content:
        """Text or a conversation. A table's cell is a conversation only if it spells one out."""
        value = self.required(name)
        if isinstance(value, str):
            if not (self._row.delimiter and _spells_messages(value)):
                return self._text(value, name)
        elif not isinstance(value, list | dict):
            raise self._wrong(name, value, "text or a list of messages")
        return self.conversation(name)

    def conversation(self, name: str) -> list[Message]:
        value = _from_text(self.required(name))
        if not isinstance(value, list | dict):
            raise self._wrong(name, value, "a list of messages")
        return [self._message(message, name) for message in (value if isinstance(value, list) else [value])]

    def _message(self, message: Any, name: str) -> Message:
        if not _is_message(message):
            raise self.bad(f"each message of `{self.label(name)}` needs `role` and `content`: {_shown(message)}.")
        if not isinstance(message.get("role"), str):
            speaker = message["from"].lower()
            message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise self.bad(f"a message's `content` must be text, not {_shown(content)}.")
        # Arrow gives each message the keys of all others, as None, and templates test for a key's presence.
        present = {key: value for key, value in message.items() if value is not None}
        return present | {"role": self._text(message["role"], name), "content": self._text(content, name)}

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self._wrong(name, value, "text")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.bad("the text holds half a surrogate pair, often a cut emoji. Remove it.") from None
        return value

    def _number(self, value: Any, name: str) -> float:
        try:
            return self._numbers.read(value, self._row.delimiter)
        except ValueError as problem:
            raise self.bad(f"`{self.label(name)}` holds {_shown(value)}, which {problem}.") from None

    def _wrong(self, name: str, value: Any, expected: str) -> BadRow:
        return self.bad(f"`{self.label(name)}` must be {expected}, not {_shown(value)}.")

    def label(self, name: str) -> str:
        return self._names.get(name) or self._columns.get(name, name)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)


def _spells_messages(cell: str) -> bool:
    """One that starts like messages and cannot be parsed counts, so that it is refused and not trained on."""
    if not _SPELLED_MESSAGE.match(cell):
        return False
    value = _from_text(cell)
    if isinstance(value, str):
        return bool(re.search(r"""["'](role|from)["']\s*:""", cell))
    return all(map(_is_message, value if isinstance(value, list) else [value]))


def _from_text(value: Any) -> Any:
    """A table holds a list as JSON text or, if pandas wrote it, as Python's."""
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


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:60] + "..."
