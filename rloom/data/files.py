"""Rows from JSON, JSONL, CSV and TSV files.

The `datasets` readers for these formats guess types, and so change text: the prompt "2020-01-01" becomes a date,
"NA" a missing value and "007" the number 7. The standard library's parsers do not, and they can name a bad line.
"""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rloom.data.decoding import open_text
from rloom.errors import UserError

_LINES_BEFORE_HEADER = 20
_LARGEST_CELL = 2**30


@dataclass(frozen=True, slots=True)
class Row:
    origin: str  # file and line, for error messages
    values: dict[str, Any]


def plain_name(column: str) -> str:
    """A column's name without the case and spaces that vary between spreadsheets."""
    return "_".join(column.lower().split())


def json_rows(path: Path) -> Iterator[Row]:
    """One object to a line, or one document that lists the objects, whatever the file's ending."""
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        first = list(itertools.islice(lines, 2))
        if (first and first[0][1].lstrip().startswith("[")) or (first and first[0][1].strip() == "{"):
            file.seek(0)
            yield from _document_rows(_parse(file.read(), path, 1), path)
            return
        for number, line in itertools.chain(first, lines):
            # Files joined with `cat` have a BOM wherever one of them began.
            yield _object_row(_parse(line.lstrip("\ufeff").rstrip(), path, number), f"{path}, line {number}")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: cannot read this JSON: {error}.") from None


def _document_rows(document: Any, path: Path) -> Iterator[Row]:
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield _object_row(item, f"{path}, item {number}")


def _object_row(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise UserError(f'{origin}: a row must be an object such as {{"prompt": "..."}}, not a {type(value).__name__}.')
    return Row(origin, value)


def table_rows(path: Path, expected: Collection[str]) -> Iterator[Row]:
    """Rows of text cells, below the first line that names one of the `expected` columns."""
    csv.field_size_limit(_LARGEST_CELL)
    with open_text(path) as file:
        top = list(itertools.islice(file, _LINES_BEFORE_HEADER))
        if not "".join(top).strip():
            return
        skipped, delimiter = _find_header(top, expected, path)
        # A space after the delimiter is text, unless the header shows that the file is typed that way.
        spaced = 0 < top[skipped].count(delimiter) == top[skipped].count(f"{delimiter} ")
        lines = itertools.chain(top[skipped:], file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header = [name.strip() for name in next(reader)]
        named = [name for name in header if name]
        if len(set(named)) < len(named):
            raise UserError(f"{path}, line {skipped + 1}: two columns have the same name. Rename one.")
        while True:
            origin = f"{path}, line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise UserError(f"{origin}: not valid CSV: {error}. Check the quotes in this row.") from None
            if cells is None:
                return
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{origin}: {len(cells)} cells under {len(header)} columns. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            if missing := [name for name in header[len(cells) :] if name]:
                raise UserError(f"{origin}: the row ends before the column `{missing[0]}`. Complete or remove it.")
            yield Row(origin, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def _find_header(lines: list[str], expected: Collection[str], path: Path) -> tuple[int, str]:
    """The header's index among `lines`, and the delimiter that it uses."""
    wanted = {plain_name(name) for name in expected}
    delimiters = "\t,;|" if re.search(r"\.tsv(\.gz)?$", path.name, re.IGNORECASE) else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if wanted & {plain_name(cell) for cell in cells}:
                return index, delimiter
    raise UserError(
        f"{path} has no header that names {' or '.join(f'`{name}`' for name in expected)}. It starts with "
        f"{lines[0].strip()[:80]!r}. Add a header, or name the column: `columns: {{prompt: NAME}}`."
    )
