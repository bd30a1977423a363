"""A checkpoint's files, on a disk or in an object store. A store has no rename, and fsspec remembers its listings.

Unlike `rloom.runs.stores`, this reads ranges, syncs folders too, and never makes a folder in order to write a file.
"""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from rloom import traffic
from rloom.errors import RunError, first_line

CHUNK_BYTES = 2**24
PARTIAL = ".partial"


@dataclass(frozen=True)
class FileEntry:
    name: str
    size: int
    checksum: str  # SHA-256, in hexadecimal


@contextmanager
def explained(action: str, path: UPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = " Free some space there, or lower `save_total_limit`." if full else ""
        raise RunError(f"Cannot {action} {path}: {error.strerror or first_line(error)}.{hint}") from error


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def is_link(path: UPath) -> bool:
    return is_local(path) and Path(path.path).is_symlink()


def names_in(folder: UPath) -> list[str]:
    folder.fs.invalidate_cache()
    try:
        paths = [path.rstrip("/") for path in folder.fs.ls(folder.path, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A file lists itself, and so does the empty object with which some tools mark a folder.
    return sorted(path.rpartition("/")[2] for path in paths if path != folder.path.rstrip("/"))


def size_of(path: UPath) -> int:
    path.fs.invalidate_cache()
    return path.fs.size(path.path)


def read(path: UPath, start: int | None = None, stop: int | None = None) -> bytes:
    content = path.fs.cat_file(path.path, start=start, end=stop)
    traffic.count(len(content))
    return content


def checksum_of(path: UPath, size: int) -> str:
    digest = hashlib.sha256()
    for start in range(0, size, CHUNK_BYTES):
        digest.update(read(path, start, min(start + CHUNK_BYTES, size)))
    return digest.hexdigest()


def write(path: UPath, parts: Iterable[bytes | memoryview]) -> FileEntry:
    """The folder is not made here: a late writer must not bring back one that has been abandoned."""
    digest, size = hashlib.sha256(), 0
    with path.fs.open(path.path, "wb") as file:
        for part in parts:
            for start in range(0, len(part), CHUNK_BYTES):  # a store's client copies what it is handed
                digest.update(chunk := memoryview(part)[start : start + CHUNK_BYTES])
                file.write(chunk)
                traffic.count(len(chunk))
            size += len(part)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    sync_folder(path.parent)
    return FileEntry(path.name, size, digest.hexdigest())


def write_atomically(path: UPath, content: bytes) -> None:
    if not is_local(path):
        path.fs.pipe_file(path.path, content)  # an object appears whole or not at all
        return
    partial = path.with_name(path.name + PARTIAL)
    write(partial, [content])
    Path(partial.path).replace(path.path)
    sync_folder(path.parent)


def make_folder(folder: UPath) -> None:
    if is_local(folder):  # in a store, this would try to make the bucket
        Path(folder.path).mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)
        sync_folder(folder.parent.parent)


def remove(path: UPath) -> None:
    with suppress(FileNotFoundError):
        path.fs.rm_file(path.path)


def remove_if_empty(folder: UPath) -> None:
    if is_local(folder):
        with suppress(OSError):
            Path(folder.path).rmdir()


def sync_folder(folder: UPath) -> None:
    """Make the names in a folder survive a power cut."""
    if not is_local(folder):
        return
    descriptor = os.open(folder.path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)
