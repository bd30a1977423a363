"""A lock for places that have none: a file that its holder keeps changing.

A newcomer takes it over once it has stood still for a while by the newcomer's own clock, so no clocks are compared.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rloom.errors import RunError
from rloom.storage import impatient_client, is_s3, read_if_there, with_retries, write_atomic

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

BEAT, WATCH = 2.0, 15.0  # seconds between renewals, and without any before a holder counts as dead
_FREE = b"free"


class LeaseLost(RunError):
    """The error that another job has taken the folder over, so this one must write no more."""


class _PlainFile:
    """A lease file without conditional writes.

    Of two writers the later wins, and the other finds that out when it next reads.
    """

    conditional = False

    def __init__(self, path: Path | UPath) -> None:
        self._path = path

    def read(self) -> bytes:
        return read_if_there(self._path) or _FREE

    def write(self, content: bytes) -> bool:
        write_atomic(self._path, content)
        return True


class _S3File:
    """A lease file on S3, where a write succeeds only if nobody has written since the last read."""

    conditional = True

    def __init__(self, path: UPath) -> None:
        self._client, self._path = impatient_client(path), path.path
        self._condition: dict[str, str] = {}

    def read(self) -> bytes:
        # The tag comes first: if the content changes in between, the next write fails, as it should.
        try:
            self._condition = {"IfMatch": self._client.info(self._path)["ETag"]}
            return bytes(self._client.cat_file(self._path, start=0))
        except FileNotFoundError:
            self._condition = {"IfNoneMatch": "*"}
            return _FREE

    def write(self, content: bytes) -> bool:
        try:
            self._client.pipe_file(self._path, content, **(self._condition if self.conditional else {}))
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if isinstance(error, FileExistsError) or code in ("PreconditionFailed", "ConditionalRequestConflict"):
                return False
            if code != "NotImplemented" or not self.conditional:
                raise
            self.conditional = False
            return self.write(content)
        return True


class Lease:
    """A lock on a run's folder, held by renewing a file from a heartbeat thread."""

    def __init__(self, path: Path | UPath) -> None:
        self._path = path
        self._file = _S3File(path) if not isinstance(path, Path) and is_s3(path) else _PlainFile(path)
        self._name, self._beats = os.urandom(8).hex().encode(), 0
        self._lock, self._ended, self._lost = threading.Lock(), threading.Event(), False
        self._heartbeat = threading.Thread(target=self._beat, name="rloom-lease", daemon=True)

    def acquire(self) -> bool:
        """Take the lease and start renewing it. Return False if a live job holds it."""
        if not self._becomes_free() or not self._file.write(self._next()):
            return False
        if not self._file.conditional:
            time.sleep(BEAT)  # for the write of a rival that has read the same
            if not self._file.read().startswith(self._name):
                return False
        self._heartbeat.start()
        return True

    def release(self) -> None:
        self._ended.set()
        self._heartbeat.join()
        with suppress(Exception), self._lock:  # at worst, the next job has to wait for it to expire
            if not self._lost and self._file.read().startswith(self._name):
                self._file.write(_FREE)

    def check(self) -> None:
        """Raise if the last renewal found the lease lost. It reads nothing, so it costs nothing."""
        if self._lost:
            raise LeaseLost(f"Another run has taken over {self._path.parent}, so this one stops.")

    def confirm(self) -> None:
        """Renew the lease, with retries. Once this returns, nobody takes over for `WATCH` seconds."""
        with_retries(self._path, self.renew)

    def renew(self) -> None:
        with self._lock:
            # A write is also refused if an earlier one of our own arrived late, so only a read shows a loss.
            for _ in range(3):
                self.check()
                held = self._file.read()
                # If it is free after we held it, another job has come and gone.
                self._lost = not held.startswith(self._name)
                self.check()
                if self._file.write(self._next()):
                    return
        raise OSError(f"{self._path.name} cannot be renewed")

    def _becomes_free(self) -> bool:
        first = held = self._file.read()
        if held != _FREE:
            log.info("Waiting up to %g s to see whether the run that holds %s is alive.", WATCH, self._path.parent)
        deadline = time.monotonic() + WATCH
        while held == first != _FREE and time.monotonic() < deadline:
            time.sleep(BEAT / 4)
            held = self._file.read()
        return held in (first, _FREE)

    def _next(self) -> bytes:
        self._beats += 1
        return b"%s %d\n" % (self._name, self._beats)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT) and not self._lost:
            with suppress(Exception):  # `confirm` reports a failure that lasts
                self.renew()
