"""Writing rows a batch at a time, so that a killed run resumes with none lost and none repeated.

A batch counts once the writer's progress file has its line, which is written after the batch's rows have reached the
disk. The line holds the size and checksum of what the batch added to each file, and a note for each row, for the
summary.
"""

import json
import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from rloom.errors import UserError
from rloom.records import to_json
from rloom.runs.logs import set_aside, unwritable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """The output of some rows of the data, which is written whole or not at all."""

    notes: Sequence[Any]  # one for each row of the data
    lines: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # by file


class ResumableWriter:
    """A writer of JSONL files that records each whole batch in a progress file, and resumes after the last one."""

    def __init__(self, path: Path, folder: Path, names: Sequence[str]) -> None:
        """Open the files `names` of `folder`, with the progress file at `path`.

        Whatever follows their last whole batch is moved beside the progress file.
        """
        self._path, self._files = path, {name: folder / name for name in names}
        self.done = 0  # rows
        with ExitStack() as stack:
            progress_file, *files = (stack.enter_context(file.open("a+b")) for file in (path, *self._files.values()))
            ends = self._whole_batches(progress_file, dict(zip(names, files, strict=True)))
            for file, end in zip((progress_file, *files), ends, strict=True):
                if file.seek(0, os.SEEK_END) > end:
                    if file is not progress_file:
                        name, kept = Path(file.name).name, set_aside(file, end, path.parent)
                        log.info(
                            "The end of %s belongs to no whole batch, and is written again. It is kept as %s.",
                            name,
                            kept,
                        )
                    file.truncate(end)

    def add(self, batch: Batch) -> None:
        added = {name: _append(path, batch.lines.get(name, ())) for name, path in self._files.items()}
        _append(self._path, [{"files": added, "notes": batch.notes}])
        self.done += len(batch.notes)

    def notes(self) -> Iterator[Any]:
        """Yield the note of each row that was written, as JSON has it: NaN is None."""
        with self._path.open("rb") as file:
            for line in file:
                yield from json.loads(line)["notes"]

    def _whole_batches(self, progress_file: IO[bytes], files: Mapping[str, IO[bytes]]) -> list[int]:
        """Count the rows of the whole batches, and return where they end: in the progress file, then in each file."""
        ends = [file.seek(0) for file in (progress_file, *files.values())]
        while (line := progress_file.readline()).endswith(b"\n"):
            try:
                entry = json.loads(line)
                added, rows = [tuple(entry["files"][name]) for name in files], len(entry["notes"])
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{self._path} is damaged. Set another `output_dir`.") from None
            for (name, file), (size, checksum) in zip(files.items(), added, strict=True):
                if len(data := file.read(size)) < size:
                    return ends
                if zlib.crc32(data) != checksum:
                    raise UserError(
                        f"{self._files[name]} was changed after rloom wrote it, and rloom will not overwrite it. "
                        "Move it away to have it written again, or set another `output_dir`."
                    )
            ends = [file.tell() for file in (progress_file, *files.values())]
            self.done += rows
        return ends


def _append(path: Path, rows: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    """Append rows and sync them to disk. Return their size and checksum."""
    data = "".join(to_json(row) + "\n" for row in rows).encode(errors="backslashreplace")
    try:
        with path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise unwritable(path, error) from None
    return len(data), zlib.crc32(data)
