"""A folder that may lie in an object store, which has no append, no rename and no empty folders.

fsspec is imported late, since `--help` and a mistake in the config should not wait for it.
"""

from __future__ import annotations

import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rloom.config.services import without_secrets
from rloom.errors import RunError, UserError, first_line
from rloom.installation import extras

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)
Value = TypeVar("Value")

# The variables that hold the stores' credentials and addresses, which workers need too.
STORE_ENVIRONMENT = ("AWS_", "FSSPEC_", "GOOGLE_", "GCSFS_", "AZURE_")
PATIENCE = 120.0  # seconds for which a write that the run needs is tried again


class StoreError(RunError):
    """The store went on failing. What it held before is unharmed."""


def is_s3(path: Path | UPath) -> bool:
    return not isinstance(path, Path) and path.protocol in ("s3", "s3a")


def refuse_secrets(url: str) -> None:
    if re.search(r"://[^/@]*:.*@|\?", url):
        raise UserError(
            "`output_dir` holds a password or a query, which would be saved. "
            "Put the store's credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def location(name: str) -> UPath:
    """A folder's or a URL's path. A local one is a `pathlib.Path` too."""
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
    """A file system that gives up within seconds, where S3's usual one goes on trying for minutes."""
    if not is_s3(path):
        return path.fs
    import fsspec

    limits = {"connect_timeout": 3, "read_timeout": 5, "retries": {"total_max_attempts": 1}}
    own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client = fsspec.filesystem("s3", **{**path.storage_options, "config_kwargs": own | limits})
    client.retries = 1
    return client


def check_reachable(path: UPath) -> None:
    try:
        client = impatient_client(path)
    except ImportError as error:
        if is_s3(path):
            raise extras.missing("s3", f"`output_dir` {path}", "Every node needs it.") from None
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
        client.clear_instance_cache()  # or a second try would not see credentials that were mended
        raise unusable(path, error) from None


def unusable(path: Path | UPath, error: Exception) -> UserError:
    if isinstance(path, Path):
        return UserError(f"Cannot write to `output_dir` {path}: {getattr(error, 'strerror', None) or error}.")
    refused = isinstance(error, PermissionError) or "credentials" in str(error).lower()
    subject, names = (
        ("credentials", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") if refused else ("address", "AWS_ENDPOINT_URL")
    )
    where = f", such as {names}" if is_s3(path) else ""
    return UserError(f"Cannot use `output_dir` {path}: {cause(error)}. Check the store's {subject}{where}.")


def cause(error: Exception) -> str:
    return without_secrets(first_line(error)).rstrip(".")[:300]


def patiently(path: Path | UPath, action: Callable[[], Value]) -> Value:
    """Do something that is safe to repeat, through a passing failure of the store that holds `path`."""
    if isinstance(path, Path):
        return action()
    deadline, pause = time.monotonic() + PATIENCE, 0.1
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


def names_in(folder: Path | UPath) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir()) if folder.is_dir() else []


def read_if_there(file: Path | UPath) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return file.read_bytes() if isinstance(file, Path) else file.fs.cat_file(file.path)
    return None


def write_whole(file: Path | UPath, data: bytes) -> None:
    """A reader finds the old content or the new, also after a crash."""
    if not isinstance(file, Path):
        file.fs.pipe_file(file.path, data)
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
            filter(Path.is_file, Path(name).rglob("*")), key=lambda own: (own.name == "config.json", own)
        ):
            target = destination / file.relative_to(name).as_posix()
            patiently(target, partial(target.fs.put_file, str(file), target.path))


@contextmanager
def fetched(source: Path | UPath) -> Iterator[Path]:
    """A local folder with the files that lie directly in `source`."""
    if isinstance(source, Path):
        yield Path(source)
        return
    with tempfile.TemporaryDirectory(prefix="rloom-") as name:
        for file in patiently(source, lambda: [entry for entry in source.iterdir() if entry.is_file()]):
            patiently(file, partial(file.fs.get_file, file.path, str(Path(name, file.name))))
        yield Path(name)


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
