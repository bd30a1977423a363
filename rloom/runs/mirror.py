"""The logs of a run in an object store: a local copy, which is uploaded now and then."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rloom.runs.lease import Lease, LeaseLost
from rloom.runs.logs import PROGRESS, Logs
from rloom.runs.stores import StoreError, cause, is_s3, names_in, patiently

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

INTERVAL = 30.0  # seconds between uploads, at least
_SHARE_OF_TIME = 0.05  # that uploads in the background take, at most
# S3 can start a new object with a copy of an old one of such a size, so that only the new rows travel.
_EXTENDABLE = range(5 * 2**20, 5 * 2**30)
_UNKNOWN = -1


@contextmanager
def mirrored_logs(store: UPath, lease: Lease) -> Iterator[Logs]:
    copy = Path(tempfile.mkdtemp(prefix="rloom-logs-"))
    try:
        logs = _MirroredLogs(copy, store, lease)
        patiently(store, logs.download)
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
        self._uploading = threading.Lock()  # taken before `_turn`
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
        patiently(self._store, self._upload)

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
                    log.warning("Cannot upload the logs for now: %s. Training goes on.", cause(error))
                failing = True

    def _cut(self, file: IO[bytes], end: int) -> None:
        super()._cut(file, end)
        if (name := Path(file.name).name) in self._stored:
            self._stored[name] = _UNKNOWN
            if not end:
                self._emptied.add(name)

    def _sizes(self) -> dict[str, int]:
        with self._turn:  # so that each ends with a whole line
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
