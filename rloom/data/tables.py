"""Rows from CSV and TSV files. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Protocol

from rloom.data.decoding import open_text
from rloom.data.rows import LARGEST_ROW, BadRow, Row, too_large
from rloom.errors import UserError

_LINES_BEFORE_HEADER = 20


class Wanted(Protocol):
    """The columns that a job can read."""

    def fits(self, names: Sequence[str]) -> bool: ...

    @property
    def hint(self) -> str: ...


def table_rows(path: Path, wanted: Wanted) -> Iterator[Row | BadRow]:
    """The rows below the first line that names the `wanted` columns."""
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
        body = itertools.chain(top[skipped + 1 :], lines)
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            origin = f"{path}, line {skipped + reader.line_num + 2}"
            try:
                cells = next(reader, None)
            except csv.Error as error:  # never skipped: one stray quote can swallow any number of rows
                raise UserError(f"{origin}: not valid CSV: {error}. Check the quotes in this row.") from None
            if cells is None:
                return
            if any(cell.strip() for cell in cells) and [cell.lstrip("\ufeff").strip() for cell in cells] != header:
                if top[skipped].endswith("\r\n"):  # whatever changed the rows' line ends changed those within cells
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                yield _as_row(cells, header, delimiter, origin)


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise UserError(str(too_large(f"{path}, line {number}")))
        yield line


def _as_row(cells: list[str], header: list[str], delimiter: str, origin: str) -> Row | BadRow:
    lines = "\t".join(cells).split("\n") if delimiter == "\t" and len(header) > 1 else []
    if len(lines) > 1 and all(line.count("\t") == len(header) - 1 for line in lines):
        raise UserError(f"{origin}: a quote joins {len(lines)} lines that each look like a row. Save it with quoting.")
    if any(cell.strip() for cell in cells[len(header) :]):
        problem = f"{len(cells)} cells under {len(header)} columns. Put quotes around text that holds {delimiter!r}."
        return BadRow(origin, problem)
    if missing := [name for name in header[len(cells) :] if name]:
        return BadRow(origin, f"the row ends before the column `{missing[0]}`. Complete or remove it.")
    if sum(map(len, cells)) > LARGEST_ROW:
        return too_large(origin)
    return Row(origin, {name: cell for name, cell in zip(header, cells, strict=False) if name}, delimiter)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(lines: list[str], wanted: Wanted, path: Path) -> tuple[int, str]:
    """The header's index among `lines`, and the delimiter that it uses."""
    delimiters = "\t,;|" if re.search(r"\.tsv(\.gz)?$", path.name, re.IGNORECASE) else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if wanted.fits(_cells(line, delimiter)):
                return index, delimiter
    raise UserError(f"{path} has no header that rloom knows. It starts with {lines[0].strip()[:80]!r}. {wanted.hint}")
