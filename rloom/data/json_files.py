"""Rows from JSON and JSONL files, one at a time.

The `datasets` readers for text formats guess types, and so change text: the prompt "2020-01-01" becomes a date,
"NA" a missing value and "007" the number 7. The standard library's parsers do not, and they can name a bad line.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rloom.data.decoding import open_text
from rloom.data.rows import DEEPEST_ROW, LARGEST_ROW, BadRow, Row, nests_too_deeply, too_deep, too_large
from rloom.errors import UserError

_CHUNK = 2**16
# Files joined with `cat` have a BOM wherever one of them began.
_SPACE = re.compile("[\\s\ufeff]*")
_SPANS_LINES = re.compile("[\\s\ufeff]*(\\[|\\{[ \t]*[\r\n])")


def json_rows(path: Path) -> Iterator[Row | BadRow]:
    """One object to a line, or a document that lists the objects, whatever the file's ending."""
    with open_text(path) as file:
        is_document = _SPANS_LINES.match(file.read(_CHUNK))
    with open_text(path) as file:
        yield from _Document(file, path).rows() if is_document else _line_rows(file, path)


def read_json(path: Path) -> dict[str, Any]:
    """A file of settings that holds one object."""
    row = next(json_rows(path), BadRow(str(path), "the file is empty."))
    if isinstance(row, BadRow):
        raise row
    return row.values


def _line_rows(file: IO[str], path: Path) -> Iterator[Row | BadRow]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        origin = f"{path}, line {number}"
        if len(line) > LARGEST_ROW:
            yield too_large(origin)
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(LARGEST_ROW)
        elif line := line.lstrip("\ufeff").strip():
            try:
                row = _as_row(json.loads(line), line.count("[") + line.count("{"), origin)
            except (RecursionError, ValueError) as error:
                row = _unreadable(error, origin)
            yield row


class _Document:
    """Objects in a list, or one after another. Past broken JSON there is no telling where the next one starts."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row | BadRow]:
        while self._peek():
            if not self._take("["):
                yield self._row()
                continue
            while not self._take("]"):
                yield self._row()
                if not self._take(",") and self._peek() != "]":
                    raise UserError(f"{self._path}, line {self._line}: not valid JSON: a `,` or the `]` is missing.")

    def _row(self) -> Row | BadRow:
        self._peek()
        origin, decoder = f"{self._path}, line {self._line}", json.JSONDecoder()
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at <= LARGEST_ROW and self._read_on():
                    continue
                if len(self._text) - self._at > LARGEST_ROW and _is_cut_short(error):
                    raise UserError(str(too_large(origin))) from None
                line = self._line + self._text.count("\n", self._at, error.pos)
                raise UserError(f"{self._path}, line {line}: not valid JSON: {error.msg}.") from None
            except (RecursionError, ValueError) as error:
                raise UserError(str(_unreadable(error, origin))) from None
            text = self._text[self._at : end]
            self._advance(end)
            return too_large(origin) if len(text) > LARGEST_ROW else _as_row(value, sum(map(text.count, "[{")), origin)

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        """At least doubles what is at hand, so that retrying a long row stays linear."""
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _CHUNK


def _unreadable(error: Exception, origin: str) -> BadRow:
    if isinstance(error, json.JSONDecodeError):
        return BadRow(origin, f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno}).")
    return too_deep(origin) if isinstance(error, RecursionError) else BadRow(origin, f"cannot read this JSON: {error}.")


def _as_row(value: Any, brackets: int, origin: str) -> Row | BadRow:
    if not isinstance(value, dict):
        return BadRow(origin, f'a row must be an object such as {{"prompt": "..."}}, not a {type(value).__name__}.')
    return too_deep(origin) if brackets > DEEPEST_ROW and nests_too_deeply(value) else Row(origin, value)
