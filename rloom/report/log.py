"""Reading a run's JSONL file, which may be torn, still growing, in an object store, or many gigabytes long."""

from __future__ import annotations

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from upath import UPath

Row = dict[str, Any]
Item = TypeVar("Item")

READ_AT_MOST = 2**24  # bytes, roughly, of a file of samples
_PLACES = 50  # at which a longer one is read
_NUMBERS = (float, int)
_FIRST_BLOCK, _LARGEST_BLOCK = 2**16, 2**23


def number(value: Any) -> float:
    """NaN for null, and for whatever else is no finite number."""
    return float(value) if isinstance(value, _NUMBERS) and abs(value) < 1e150 else math.nan


def mapping(value: Any) -> Row:
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """The first and the last are among them."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


class Log:
    """The file as long as it was when this was made. One that is missing is empty."""

    def __init__(self, file: Path | UPath) -> None:
        self._file, self.size, self.changed = file, 0, 0.0
        self.damaged: set[int] = set()  # where the lines start that were passed over
        with suppress(FileNotFoundError):
            status = file.stat()
            self.size, self.changed = status.st_size, status.st_mtime

    @property
    def is_long(self) -> bool:
        return self.size > READ_AT_MOST

    def rows(self) -> list[Row]:
        return [row for _, row in self._rows_from(0)]

    def some_rows(self) -> list[Row]:
        """All of them, or of a long file some from evenly spaced places."""
        numbers = itertools.count()
        return [row for [row] in self.some_runs(lambda _: next(numbers))]

    def some_runs(self, key: Callable[[Row], Any]) -> list[list[Row]]:
        """The same, in whole runs of rows that have one key."""
        if not self.is_long:
            return [list(rows) for _, rows in itertools.groupby(self.rows(), key)]
        share, runs, reached = READ_AT_MOST // _PLACES, [], 0
        for start in np.linspace(0, self.size - share, _PLACES).astype(int).tolist():
            found = itertools.groupby(self._rows_from(max(start, reached)), lambda entry: key(entry[1]))
            if start > reached:
                next(found, None)  # it may have begun earlier
            for count, (_, entries) in enumerate(found):
                places, rows = zip(*entries, strict=True)
                reached = places[0]
                if count and reached >= start + share:
                    break
                runs.append(list(rows))
            else:
                break
        return runs

    def of_step(self, step: float) -> list[Row]:
        """Its rows, up to the limit on bytes. The file is in the order of its steps."""

        def step_at(place: int) -> float:
            return next((number(row.get("step")) for _, row in self._rows_from(place)), math.inf)

        start = bisect.bisect_left(range(self.size), step, key=step_at) if self.is_long else 0
        rows = []
        for place, row in self._rows_from(start):
            if place >= start + READ_AT_MOST or number(row.get("step")) > step:
                break
            rows += [row] * (row.get("step") == step)
        return rows

    def _rows_from(self, start: int) -> Iterator[tuple[int, Row]]:
        """Those of the lines that start there or later, each with its place."""
        place = max(0, start - 1)
        for line in self._lines(place):
            if place >= start and line.strip():
                try:
                    row = json.loads(line.decode(errors="replace").removeprefix("\ufeff"))
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict):
                    yield place, row
                elif place + len(line) < self.size or b"\r" in line:  # else it is being written, or was torn
                    self.damaged.add(place)
            place += len(line) + 1

    def _lines(self, place: int) -> Iterator[bytes]:
        rest, size = b"", _FIRST_BLOCK
        while place < self.size and (block := self._read(place, min(size, self.size - place))):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
            place, size = place + len(block), min(2 * size, _LARGEST_BLOCK)
        yield rest

    def _read(self, start: int, size: int) -> bytes:
        # By ranges, since an open object would fail once a live run has uploaded a longer one.
        if not isinstance(self._file, Path):
            return self._file.fs.cat_file(self._file.path, start=start, end=start + size)
        with self._file.open("rb") as file:
            file.seek(start)
            return file.read(size)
