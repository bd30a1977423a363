"""The files that a run appends to: rewinding them without losing a row, and mirroring them to an object store."""

from __future__ import annotations

import errno
import itertools
import json
import logging
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rloom.errors import UserError
from rloom.records import to_json
from rloom.runs.lease import Lease, LeaseLost
from rloom.storage import StoreError, cause, is_s3, names_in, with_retries

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

PROGRESS = "progress"
EVALUATIONS = ("eval_completions.jsonl", "eval_scores.jsonl")
# By name, since a pattern would also take a user's `eval_prompts.jsonl`.
_REWOUND = ("metrics.jsonl", "completions.jsonl", "warnings.jsonl", *EVALUATIONS)

INTERVAL = 30.0  # seconds between uploads, at least
_SHARE_OF_TIME = 0.05  # the largest share of the time that uploads in the background may take
# S3 can start a new object with a copy of an old one of such a size, so that only the new rows travel.
_EXTENDABLE = range(5 * 2**20, 5 * 2**30)
_UNKNOWN = -1


def set_aside(file: IO[bytes], start: int, folder: Path, taken: Container[str] = ()) -> Path:
    """Move what follows `start` to a new file in `folder`. It is usually rloom's, but may be the user's."""
    names = (f"{Path(file.name).name}.cut-{number}" for number in itertools.count(1))
    place = next(folder / name for name in names if name not in taken and not (folder / name).exists())
    folder.mkdir(exist_ok=True)
    with place.open("wb") as kept:
        file.seek(start)
        shutil.copyfileobj(file, kept)
        kept.flush()
        os.fsync(kept.fileno())
    file.truncate(start)
    return place


@dataclass(frozen=True)
class _Position:
    size: int = 0
    crc32: int = 0
    step: int | None = None  # of the last line, to find the place again in a file that was edited


class Logs:
    """The JSONL logs in a local folder, which can be marked at a checkpoint and rewound to that mark."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.RLock()  # a store's copy is uploaded from another thread
        self._marked: dict[str, _Position] = {}
        self._written: set[str] = set()
        self._cuts_elsewhere: set[str] = set()

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> int:
        with self._lock:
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
        with self._lock:
            names = [name for name in _REWOUND if (self.folder / name).exists()]
            self._marked = {name: _advanced(self.folder / name, self._marked.get(name, _Position())) for name in names}
            return {name: asdict(position) for name, position in self._marked.items()}

    def rewind(self, mark: Mapping[str, Any]) -> None:
        with self._lock:
            self._marked = {}
            for name in _REWOUND:
                with self._writing(name):
                    self._rewind(self.folder / name, _Position(**mark.get(name, {})))

    def sync(self) -> None:
        with self._lock:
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
    """Build the error for a file that cannot be written."""
    return UserError(f"Cannot write {path}: {error.strerror}. Fix that, and run again to resume.")


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _advanced(path: Path, start: _Position) -> _Position:
    """Return the position of the end of the file. Only what follows `start` is read."""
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
    """Return the offset where the whole lines end, or where the first line of a later step starts."""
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


@contextmanager
def mirrored_logs(store: UPath, lease: Lease) -> Iterator[Logs]:
    """Yield the logs of a run in an object store: a local copy, which a thread uploads now and then."""
    copy = Path(tempfile.mkdtemp(prefix="rloom-logs-"))
    try:
        logs = _MirroredLogs(copy, store, lease)
        with_retries(store, logs.download)
    except BaseException:
        shutil.rmtree(copy)
        raise
    ended = threading.Event()
    uploader = threading.Thread(target=logs.upload_until, args=(ended,), name="rloom-logs", daemon=True)
    uploader.start()
    try:
        yield logs
    finally:
        ended.set()
        uploader.join()
        try:
            logs.sync()
        except (StoreError, LeaseLost) as error:
            log.warning("%s The newest logs are only in %s.", error, copy)
        else:
            shutil.rmtree(copy)


class _MirroredLogs(Logs):
    def __init__(self, copy: Path, store: UPath, lease: Lease) -> None:
        super().__init__(copy)
        self._store, self._lease = store, lease
        self._uploading = threading.Lock()  # taken before `_lock`
        self._stored: dict[str, int] = {}  # how many of each file's bytes the store has
        self._emptied: set[str] = set()  # only these are ever removed there, whatever happens to the copy

    def download(self) -> None:
        self._cuts_elsewhere = set(names_in(self._store / PROGRESS))
        for name in names_in(self._store):
            if name.endswith(".jsonl"):
                self._store.fs.get_file((self._store / name).path, str(self.folder / name))
        self._stored = self._sizes()

    def rewind(self, mark: Mapping[str, Any]) -> None:
        with self._uploading:
            super().rewind(mark)

    def sync(self) -> None:
        with_retries(self._store, self._upload)

    def upload_until(self, ended: threading.Event) -> None:
        pause, failing = INTERVAL, False
        while not ended.wait(pause):
            start = time.monotonic()
            try:
                self._upload()
                pause, failing = max(INTERVAL, (time.monotonic() - start) / _SHARE_OF_TIME), False
            except LeaseLost:
                return
            except Exception as error:
                if not failing:
                    log.warning("Cannot upload the logs for now: %s. Training continues.", cause(error))
                failing = True

    def _cut(self, file: IO[bytes], end: int) -> None:
        super()._cut(file, end)
        if (name := Path(file.name).name) in self._stored:
            self._stored[name] = _UNKNOWN
            if not end:
                self._emptied.add(name)

    def _sizes(self) -> dict[str, int]:
        with self._lock:  # so that each ends with a whole line
            files = filter(Path.is_file, self.folder.rglob("*"))
            return {file.relative_to(self.folder).as_posix(): file.stat().st_size for file in files}

    def _upload(self) -> None:
        with self._uploading:
            sizes = self._sizes()
            for name in sizes:  # against cleaners of old temporary files
                os.utime(self.folder / name)
            changed = [name for name in {*sizes, *self._emptied} if sizes.get(name) != self._stored.get(name)]
            # What was cut goes first, so that the store never lacks it.
            for name in sorted(changed, key=lambda name: not name.startswith(f"{PROGRESS}/")):
                self._lease.renew()
                stored, self._stored[name] = self._stored.get(name, _UNKNOWN), _UNKNOWN
                if name in sizes:
                    self._send(name, stored, sizes[name])
                    self._stored[name] = sizes[name]
                else:
                    with suppress(FileNotFoundError):
                        self._store.fs.rm_file((self._store / name).path)
                    del self._stored[name]
                self._emptied.discard(name)

    def _send(self, name: str, stored: int, size: int) -> None:
        target = self._store / name
        with (self.folder / name).open("rb") as file:
            if is_s3(target) and stored in _EXTENDABLE and target.exists() and target.stat().st_size == stored:
                file.seek(stored)
                with target.fs.open(target.path, "ab") as stream:
                    _copy(file, stream, size - stored)
                return
            # Not as a stream, which would replace the stored file with a part of it if the copy failed.
            with tempfile.NamedTemporaryFile(prefix="rloom-") as snapshot:
                _copy(file, snapshot.file, size)
                snapshot.flush()
                target.fs.put_file(snapshot.name, target.path)


def _copy(source: IO[bytes], target: IO[bytes], size: int) -> None:
    while block := source.read(min(size, 2**20)):
        target.write(block)
        size -= len(block)
