"""Reading and writing files on a disk or in an object store, which has no append, no rename and no empty folders.

fsspec is imported late, since `--help` and a mistake in the config should not wait for it.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rloom import installation
from rloom.errors import RunError, UserError, first_line, without_secrets

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)
Value = TypeVar("Value")

# The variables that hold the stores' credentials and addresses, which workers need too.
STORE_ENVIRONMENT = ("AWS_", "FSSPEC_", "GOOGLE_", "GCSFS_", "AZURE_")

CHUNK_BYTES = 2**24
PARTIAL = r"(\.[0-9a-f]+)?\.partial"  # the pattern of what `write_atomic` adds to the name of an unfinished file
RETRY_SECONDS = 120.0  # seconds for which a write that the run needs is tried again
_CHAT_TEMPLATES = "additional_chat_templates"  # the folder's name in transformers


_transferred = 0


class StoreError(RunError):
    """An object store kept failing through all retries. What it held before is unharmed."""


@dataclass(frozen=True)
class FileEntry:
    """A written file's name, size in bytes and checksum."""

    name: str
    size: int
    checksum: str  # SHA-256, in hexadecimal


def bytes_transferred() -> int:
    """The bytes of checkpoints that this process has moved. The system does not count those sent through a socket."""
    return _transferred


def _count_transferred(size: int) -> None:
    global _transferred
    _transferred += size


def is_s3(path: Path | UPath) -> bool:
    return not isinstance(path, Path) and path.protocol in ("s3", "s3a")


def refuse_secrets(url: str) -> None:
    """Raise a `UserError` if the URL of `output_dir` holds a password or a query."""
    if re.search(r"://[^/@]*:.*@|\?", url):
        raise UserError(
            "`output_dir` holds a password or a query, which would be saved. "
            "Put the store's credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def location(name: str) -> UPath:
    """The path of a folder or a URL. A local one is a `pathlib.Path` too."""
    from upath import UPath

    if "://" not in name:
        return UPath(name, protocol="")
    refuse_secrets(name)
    # fsspec would take these for patterns or chains.
    if not re.fullmatch(r"[\w+]+://[^/*\[\]#][^*\[\]#]*", name) or "::" in name or name.startswith("http"):
        raise UserError(f"`output_dir` is {name}, which is no URL such as s3://bucket/prefix, free of * [ ] # and ::.")
    try:
        # Other processes write here too, so a cached listing would be wrong. The option travels with the path.
        return UPath(name.rstrip("/"), use_listings_cache=False)
    except ValueError:
        raise UserError(f"`output_dir` is {name}, but fsspec knows no such store. Try s3://bucket/prefix.") from None


def impatient_client(path: UPath) -> Any:
    """A file system client that gives up within seconds, where S3's default one retries for minutes."""
    if not is_s3(path):
        return path.fs
    import fsspec

    limits = {"connect_timeout": 3, "read_timeout": 5, "retries": {"total_max_attempts": 1}}
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client = fsspec.filesystem("s3", **{**path.storage_options, "config_kwargs": configured | limits})
    client.retries = 1
    return client


def check_reachable(path: UPath) -> None:
    """Raise a `UserError` unless the store of `output_dir` answers and has the bucket."""
    try:
        client = impatient_client(path)
    except ImportError as error:
        if is_s3(path):
            raise installation.missing("s3", f"`output_dir` {path}", "Every node needs it.") from None
        raise UserError(f"`output_dir` {path} needs a package that is not installed. {first_line(error)}") from None
    except Exception as error:
        raise unusable(path, error) from None
    try:
        if is_s3(path):  # `ls` cannot tell a missing bucket from an empty prefix
            bucket, prefix, _ = client.split_path(path.path)
            client.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix and f"{prefix}/", MaxKeys=1)
        elif path.drive:
            client.ls(path.drive)
    except FileNotFoundError:
        raise UserError(f"`output_dir` is {path}, but there is no bucket {path.drive}. Create it first.") from None
    except Exception as error:
        client.clear_instance_cache()  # or a second try would not see credentials that were corrected
        raise unusable(path, error) from None


def unusable(path: Path | UPath, error: Exception) -> UserError:
    """The error for an `output_dir` that cannot be used, with what to check."""
    if isinstance(path, Path):
        return UserError(f"Cannot write to `output_dir` {path}: {getattr(error, 'strerror', None) or error}.")
    refused = isinstance(error, PermissionError) or "credentials" in str(error).lower()
    subject, names = (
        ("credentials", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") if refused else ("address", "AWS_ENDPOINT_URL")
    )
    where = f", such as {names}" if is_s3(path) else ""
    return UserError(f"Cannot use `output_dir` {path}: {cause(error)}. Check the store's {subject}{where}.")


def cause(error: Exception) -> str:
    """An error's first line, shortened and without secrets, for quoting in a message."""
    return without_secrets(first_line(error)).rstrip(".")[:300]


def with_retries(path: Path | UPath, action: Callable[[], Value]) -> Value:
    """Run an action that is safe to repeat, and retry it while the store that holds `path` fails."""
    if isinstance(path, Path):
        return action()
    deadline, pause = time.monotonic() + RETRY_SECONDS, 0.1
    while True:
        try:
            return action()
        except (RunError, UserError):
            raise
        except Exception as error:  # each store's client has errors of its own
            if time.monotonic() + pause > deadline:
                raise StoreError(f"The store of {path} keeps failing: {cause(error)}.") from error
        time.sleep(pause)
        pause = min(2 * pause, 10.0)


def read_if_there(file: Path | UPath) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return file.read_bytes() if isinstance(file, Path) else file.fs.cat_file(file.path)
    return None


def write_atomic(file: Path | UPath, data: bytes) -> None:
    """Write a file atomically: a reader finds the old content or the new, also after a crash."""
    if not isinstance(file, Path):
        file.fs.pipe_file(file.path, data)  # an object appears whole or not at all
        return
    file.parent.mkdir(exist_ok=True)
    unfinished = file.with_name(f"{file.name}.{os.urandom(4).hex()}.partial")
    try:
        with unfinished.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(file.parent)


@contextmanager
def staged(destination: Path | UPath) -> Iterator[Path]:
    """A local folder for libraries that need one. What they write reaches `destination` unless the block fails."""
    if isinstance(destination, Path):
        yield Path(destination)
        return
    with tempfile.TemporaryDirectory(prefix="rloom-") as name:
        yield Path(name)
        # No library takes a folder for a model until it has its config.
        for file in sorted(
            filter(Path.is_file, Path(name).rglob("*")), key=lambda path: (path.name == "config.json", path)
        ):
            target = destination / file.relative_to(name).as_posix()
            with_retries(target, partial(target.fs.put_file, str(file), target.path))


@contextmanager
def fetched(source: Path | UPath) -> Iterator[Path]:
    """A local folder with the files that lie directly in `source`, and with a tokenizer's named chat templates."""
    if isinstance(source, Path):
        yield Path(source)
        return
    with tempfile.TemporaryDirectory(prefix="rloom-") as name:
        _download_files(source, Path(name))
        if _CHAT_TEMPLATES in names_in(source):
            _download_files(source / _CHAT_TEMPLATES, Path(name, _CHAT_TEMPLATES))
        yield Path(name)


def _download_files(source: UPath, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for file in with_retries(source, lambda: [entry for entry in source.iterdir() if entry.is_file()]):
        with_retries(file, partial(file.fs.get_file, file.path, str(folder / file.name)))


def can_write_beside(file: Path | UPath) -> bool:
    """Whether this process sees a file that another has just written, and may write in its folder."""
    if isinstance(file, Path):
        return file.exists() and os.access(file.parent, os.W_OK | os.X_OK)
    trial = file.with_name(f".trial-{os.urandom(4).hex()}").path
    try:
        client = impatient_client(file)
        client.info(file.path)
        client.pipe_file(trial, b"")
        client.rm_file(trial)
    except Exception as error:
        log.warning("Cannot write beside %s: %s.", file, cause(error))
        return False
    return True


@contextmanager
def explaining_errors(action: str, path: UPath) -> Iterator[None]:
    """Turn an `OSError` in the block into a `RunError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = " Free some space there, or lower `save_total_limit`." if full else ""
        raise RunError(f"Cannot {action} {path}: {error.strerror or first_line(error)}.{hint}") from error


def is_local(path: Path | UPath) -> bool:
    return isinstance(path, Path) or path.protocol in ("", "file", "local")


def is_link(path: UPath) -> bool:
    return is_local(path) and Path(path.path).is_symlink()


def names_in(folder: Path | UPath) -> list[str]:
    """The names of a folder's entries, sorted. A missing folder has none."""
    if isinstance(folder, Path):
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(entry.name for entry in folder.iterdir())
        return []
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
    _count_transferred(len(content))
    return content


def checksum_of(path: UPath, size: int) -> str:
    digest = hashlib.sha256()
    for start in range(0, size, CHUNK_BYTES):
        digest.update(read(path, start, min(start + CHUNK_BYTES, size)))
    return digest.hexdigest()


def write(path: UPath, parts: Iterable[bytes | memoryview]) -> FileEntry:
    """Write the parts to a file, and return its size and checksum.

    The folder is not made here: a late writer must not bring back one that has been abandoned.
    """
    digest, size = hashlib.sha256(), 0
    with path.fs.open(path.path, "wb") as file:
        for part in parts:
            for start in range(0, len(part), CHUNK_BYTES):  # a store's client copies what it is handed
                digest.update(chunk := memoryview(part)[start : start + CHUNK_BYTES])
                file.write(chunk)
                _count_transferred(len(chunk))
            size += len(part)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    sync_folder(path.parent)
    return FileEntry(path.name, size, digest.hexdigest())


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


def sync_folder(folder: Path | UPath) -> None:
    """Make the names in a folder survive a power cut."""
    if not is_local(folder):
        return
    descriptor = os.open(folder if isinstance(folder, Path) else folder.path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def remove_tree(folder: Path | UPath) -> None:
    if not isinstance(folder, Path):
        with_retries(folder, lambda: [folder.fs.rm_file(key) for key in keys_in(folder)])
    elif folder.exists():
        shutil.rmtree(folder)


def keys_in(folder: UPath) -> list[str]:
    """All objects under a store's folder. A model's config is first, since no library loads a model without one."""
    configs = ("config.json", "adapter_config.json")
    return sorted(folder.fs.find(folder.path), key=lambda key: key.rpartition("/")[2] not in configs)
