"""The files that a run appends to, in a local folder, and going back in them."""

import errno
import json
import logging
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from rloom.errors import UserError
from rloom.runs.cutting import set_aside
from rloom.runs.json_text import to_json

log = logging.getLogger(__name__)

PROGRESS = "progress"
EVALUATIONS = ("eval_completions.jsonl", "eval_scores.jsonl")
# By name, since a pattern would also take a user's `eval_prompts.jsonl`.
_REWOUND = ("metrics.jsonl", "completions.jsonl", "warnings.jsonl", *EVALUATIONS)


@dataclass(frozen=True)
class _Position:
    size: int = 0
    crc32: int = 0
    step: int | None = None  # of the last line, to find the place again in a file that was edited


class Logs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._turn = threading.RLock()  # a store's copy is uploaded from another thread
        self._marked: dict[str, _Position] = {}
        self._written: set[str] = set()
        self._cuts_elsewhere: set[str] = set()

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> int:
        with self._turn:
            if name not in self._written and (self.folder / name).exists():
                with self._writing(name), (self.folder / name).open("r+b") as file:
                    if _ends_in_mid_line(file):
                        self._cut(file, _end_of_step(file, None))
            self._written.add(name)
            try:
                with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as text:
                    return sum(bool(text.write(to_json(row) + "\n")) for row in rows)
            except OSError as error:
                self._written.discard(name)  # it may end in the middle of a line
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise  # perhaps from the user's function that makes the rows
                raise unwritable(self.folder / name, error) from None

    def mark(self) -> dict[str, Any]:
        with self._turn:
            names = [name for name in _REWOUND if (self.folder / name).exists()]
            self._marked = {name: _advanced(self.folder / name, self._marked.get(name, _Position())) for name in names}
            return {name: asdict(position) for name, position in self._marked.items()}

    def rewind(self, mark: Mapping[str, Any]) -> None:
        with self._turn:
            self._marked = {}
            for name in _REWOUND:
                with self._writing(name):
                    self._rewind(self.folder / name, _Position(**mark.get(name, {})))

    def sync(self) -> None:
        with self._turn:
            names = {*self._written, *_REWOUND}
        for name in names:
            with self._writing(name), suppress(FileNotFoundError):
                _fsync(self.folder / name)
        with suppress(OSError):  # not every file system syncs a folder
            _fsync(self.folder)

    def _rewind(self, path: Path, position: _Position) -> None:
        if not path.exists():
            if position.size:
                log.warning("%s was removed, so it will lack the steps so far.", path.name)
            return
        with path.open("r+b") as file:
            end = position.size
            if _checksum(file, end) == position.crc32:
                self._marked[path.name] = position
            else:
                log.warning("%s was changed or cut short since the checkpoint, so it may lack steps.", path.name)
                end = _end_of_step(file, position.step)
            if file.seek(0, os.SEEK_END) > end:
                self._cut(file, end)
        if not end:
            path.unlink()

    def _cut(self, file: IO[bytes], end: int) -> None:
        kept = set_aside(file, end, self.folder / PROGRESS, self._cuts_elsewhere)
        log.info("The end of %s is set aside as %s/%s.", Path(file.name).name, PROGRESS, kept.name)

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(self.folder / name, error) from None


def unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror}. Mend that, and run again to go on.")


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _advanced(path: Path, start: _Position) -> _Position:
    """The end of the file. Only what follows `start` is read."""
    with path.open("rb") as file:
        if file.seek(0, os.SEEK_END) < start.size:
            start = _Position()
        file.seek(start.size)
        crc32, line = start.crc32, b""
        for line in file:
            crc32 = zlib.crc32(line, crc32)
        return _Position(file.tell(), crc32, _step_of(line) if line else start.step)


def _checksum(file: IO[bytes], size: int) -> int | None:
    crc32 = 0
    while size:
        if not (block := file.read(min(size, 2**20))):
            return None
        crc32, size = zlib.crc32(block, crc32), size - len(block)
    return crc32


def _ends_in_mid_line(file: IO[bytes]) -> bool:
    if not (size := file.seek(0, os.SEEK_END)):
        return False
    file.seek(size - 1)
    return file.read(1) != b"\n"


def _end_of_step(file: IO[bytes], step: int | None) -> int:
    """Where the whole lines end, or the first line of a later step starts."""
    end = file.seek(0)
    for line in file:
        if not line.endswith(b"\n") or (step is not None and (_step_of(line) or 0) > step):
            break
        end += len(line)
    return end


def _step_of(line: bytes) -> int | None:
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        return int(json.loads(line)["step"])
    return None
