"""Rows from JSON, JSONL, CSV and TSV files, one at a time. Every cell of a table stays text.

The `datasets` readers for text formats guess types, and so change text: the prompt "2020-01-01" becomes a date,
"NA" a missing value and "007" the number 7. The standard library's parsers do not, and they can name a bad line.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from rloom.data.rows import DEEPEST_ROW, LARGEST_ROW, BadRow, Row, nests_too_deeply, too_deep, too_large
from rloom.errors import UserError
from rloom.text_files import open_text

_CHUNK = 2**16
# Files joined with `cat` have a BOM wherever one of them began.
_SPACE = re.compile("[\\s\ufeff]*")
_SPANS_LINES = re.compile("[\\s\ufeff]*(\\[|\\{[ \t]*[\r\n])")

_LINES_BEFORE_HEADER = 20
_SUM_ROW = re.compile(r"\s*((grand |sub)?totals?|sum|average):?\s*(\0[-+\d.,\s]*)+", re.IGNORECASE)
_JOINED_LINES = (
    "quotes join lines that each look like a row into one. If they are rows, a stray quote starts one of them: double "
    "it, and put quotes around its cell."
)
_LOST_SPACES = "a cell starts with several spaces, which are dropped. If they belong to its text, quote it."
_UNNAMED_COLUMN = "a column has no name in the header, and is not read."
_ROWS_ABOVE = "the rows start here. The lines above the header are not read, though some look like rows."


class WantedColumns(Protocol):
    """The columns that a job can read."""

    def fits(self, names: Sequence[str]) -> bool: ...

    @property
    def hint(self) -> str: ...


class UnknownLayout(UserError):
    """A file whose columns are none that the job can read."""


def json_rows(path: Path, wanted: WantedColumns | None = None) -> Iterator[Row | BadRow]:
    """Yield the rows of JSONL or of a JSON document, whatever the file's ending."""
    objects = _json_objects(path)
    first = list(itertools.islice(objects, 2))
    if len(first) == 1 and isinstance(first[0], Row) and (rows := _rows_within(first[0].values, wanted)):
        yield from (_json_row(row, 0, f"{path}, row {number}") for number, row in enumerate(rows))
    else:
        yield from itertools.chain(first, objects)


def _rows_within(table: dict[str, Any], wanted: WantedColumns | None) -> list[Any]:
    """Return the rows of a file that is one object: a table as pandas writes it, or a list of rows under one key."""
    members = list(table.values())
    if members and all(isinstance(member, dict) and member for member in members):
        if all(map(str.isdecimal, table)):
            return [table[index] for index in sorted(table, key=int)]
        if all(map(str.isdecimal, members[0])) and all(member.keys() == members[0].keys() for member in members):
            return [{name: column[index] for name, column in table.items()} for index in sorted(members[0], key=int)]
    if wanted is None or wanted.fits(list(table)):
        return []
    lists = [member for member in members if isinstance(member, list)]
    if table.keys() - {"index"} == {"columns", "data"} and len(lists) == len(table):
        return [
            dict(zip(table["columns"], row, strict=False)) if isinstance(row, list) else row for row in table["data"]
        ]
    return lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]) else []


def _json_objects(path: Path) -> Iterator[Row | BadRow]:
    with open_text(path) as file:
        is_document = _SPANS_LINES.match(file.read(_CHUNK))
    with open_text(path) as file:
        yield from _Document(file, path).rows() if is_document else _line_rows(file, path)


def read_json(path: Path) -> dict[str, Any]:
    """Read a file of settings that holds one object."""
    row = next(_json_objects(path), BadRow(str(path), "the file is empty."))
    if isinstance(row, BadRow):
        raise row
    return row.values


def table_rows(path: Path, wanted: WantedColumns) -> Iterator[Row | BadRow]:
    """Yield the rows of a CSV or TSV file below the first line that names the `wanted` columns."""
    csv.field_size_limit(LARGEST_ROW)
    with open_text(path) as file:
        lines = _bounded_lines(file, path)
        top = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
        if not "".join(top).strip():
            return
        skipped, delimiter = _find_header(top, wanted, path)
        # A space after the delimiter is text, unless the header shows that the file is typed that way.
        spaced = 0 < top[skipped].count(delimiter) == top[skipped].count(f"{delimiter} ")
        header = [name.strip() for name in _cells(top[skipped], delimiter)]
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise UserError(f"{path}, line {skipped + 1}: two columns have the same name. Rename one.")
        doubt = _ROWS_ABOVE if any(_filled(line, delimiter) >= max(2, len(named)) for line in top[:skipped]) else None
        body, unparsed = itertools.tee(itertools.chain(top[skipped + 1 :], lines))
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            origin = f"{path}, line {skipped + (start := reader.line_num) + 2}"
            try:
                cells = next(reader, None)
            except csv.Error as error:  # never skipped: one stray quote can swallow any number of rows
                raise UserError(f"{origin}: not valid CSV: {error}. Check the quotes in this row.") from None
            if cells is None:
                return
            text = "".join(itertools.islice(unparsed, reader.line_num - start))
            if spaced and _drops_spaces(text, delimiter):
                doubt = doubt or _LOST_SPACES
            if any(cell.strip() for cell in cells) and [cell.lstrip("\ufeff").strip() for cell in cells] != header:
                if top[skipped].endswith("\r\n"):  # whatever changed the rows' line ends changed those within cells
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                yield _table_row(cells, header, delimiter, origin, doubt)
                doubt = None


def _line_rows(file: IO[str], path: Path) -> Iterator[Row | BadRow]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        origin = f"{path}, line {number}"
        if len(line) > LARGEST_ROW:
            yield too_large(origin)
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(LARGEST_ROW)
        elif line := line.lstrip("\ufeff").strip():
            try:
                row = _json_row(json.loads(line), line.count("[") + line.count("{"), origin)
            except (RecursionError, ValueError) as error:
                row = _unreadable(error, origin)
            yield row


class _Document:
    """A streaming parser for JSON objects in a list, or one after another.

    Broken JSON stops it, since there is no telling where the next object starts.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line = "", 0, 1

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
                value, end = decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position <= LARGEST_ROW and self._read_more():
                    continue
                if len(self._text) - self._position > LARGEST_ROW and _is_cut_short(error):
                    raise UserError(str(too_large(origin))) from None
                line = self._line + self._text.count("\n", self._position, error.pos)
                raise UserError(f"{self._path}, line {line}: not valid JSON: {error.msg}.") from None
            except (RecursionError, ValueError) as error:
                raise UserError(str(_unreadable(error, origin))) from None
            text = self._text[self._position : end]
            self._advance(end)
            return (
                too_large(origin) if len(text) > LARGEST_ROW else _json_row(value, sum(map(text.count, "[{")), origin)
            )

    def _peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        matches = self._peek() == character
        self._position += matches
        return matches

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._position, to)
        self._position = to

    def _read_more(self) -> bool:
        """Read more of the file. It at least doubles the buffer, so that retrying a long row stays linear."""
        if more := self._file.read(max(_CHUNK, len(self._text) - self._position)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _CHUNK


def _unreadable(error: Exception, origin: str) -> BadRow:
    if isinstance(error, json.JSONDecodeError):
        return BadRow(origin, f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno}).")
    return too_deep(origin) if isinstance(error, RecursionError) else BadRow(origin, f"cannot read this JSON: {error}.")


def _json_row(value: Any, brackets: int, origin: str) -> Row | BadRow:
    if not isinstance(value, dict):
        return BadRow(origin, f'a row must be an object such as {{"prompt": "..."}}, not a {type(value).__name__}.')
    return too_deep(origin) if brackets > DEEPEST_ROW and nests_too_deeply(value) else Row(origin, value)


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise UserError(str(too_large(f"{path}, line {number}")))
        yield line


def _table_row(cells: list[str], header: list[str], delimiter: str, origin: str, doubt: str | None) -> Row | BadRow:
    # A stray quote at the start of a cell, and another at the end of a later one, make valid CSV of the rows between.
    lines = delimiter.join(cells).split("\n")
    if len(lines) > 1 and all(line.strip() and line.count(delimiter) == len(header) - 1 for line in lines):
        if delimiter == "\t" and len(header) > 1:  # few programs quote a TSV
            problem = f"a quote joins {len(lines)} lines that each look like a row. Save it with quoting."
            raise UserError(f"{origin}: {problem}")
        doubt = _JOINED_LINES
    if len(cells) > 1 and _SUM_ROW.fullmatch("\0".join(cells)):
        doubt = "this row looks like a spreadsheet's total, and is read like any other. Remove it."
    if any(not name and cell.strip() and not cell.strip().isdigit() for name, cell in zip(header, cells, strict=False)):
        doubt = _UNNAMED_COLUMN
    if any(cell.strip() for cell in cells[len(header) :]):
        problem = f"{len(cells)} cells under {len(header)} columns. Put quotes around text that holds {delimiter!r}."
        return BadRow(origin, problem)
    if missing := [name for name in header[len(cells) :] if name]:
        return BadRow(origin, f"the row ends before the column `{missing[0]}`. Complete or remove it.")
    if sum(map(len, cells)) > LARGEST_ROW:
        return too_large(origin)
    return Row(origin, {name: cell for name, cell in zip(header, cells, strict=False) if name}, delimiter, doubt=doubt)


def _drops_spaces(row: str, delimiter: str) -> bool:
    """Whether a cell without quotes starts with more than the one space that follows each delimiter."""
    unquoted = re.sub(r'"[^"]*"', '"', row)
    return bool(re.search(rf'{re.escape(delimiter)}  +[^\s"]', unquoted))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in _cells(line, delimiter))


def _find_header(lines: list[str], wanted: WantedColumns, path: Path) -> tuple[int, str]:
    """Return the header's index among `lines`, and the delimiter that it uses."""
    delimiters = "\t,;|" if re.search(r"\.tsv(\.gz)?$", path.name, re.IGNORECASE) else ",;\t|"
    fitting = [
        (index, delimiter)
        for index, line in enumerate(lines)
        for delimiter in delimiters
        if wanted.fits(_cells(line, delimiter))
    ]
    if not fitting:
        start = lines[0].strip()[:80]
        raise UnknownLayout(f"{path} has no header that rloom knows. It starts with {start!r}. {wanted.hint}")
    # A title such as "Prompt" fits too. It is one cell, above a header of several.
    for index, delimiter in fitting:
        below = [line for line in lines[index + 1 :] if line.strip()]
        if _filled(lines[index], delimiter) > 1 and (index == fitting[0][0] or delimiter in "".join(below[:1])):
            return index, delimiter
    return fitting[0]
