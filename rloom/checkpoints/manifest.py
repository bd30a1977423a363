"""A complete checkpoint, as its manifest describes it."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from upath import UPath

from rloom.checkpoints import storage
from rloom.checkpoints.storage import FileEntry
from rloom.errors import RunError, UserError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_FILE = re.compile(r"shard-[0-9]+-[0-9]+\.safetensors")
# The prefix tells rloom's files from a user's, also in a folder that has no manifest.
EXTRA_PREFIX = "rloom-"
LISTED_FILE = re.compile(rf"{SHARD_FILE.pattern}|{EXTRA_PREFIX}[A-Za-z0-9_.-]+")


class Damaged(RunError):
    """A checkpoint's files do not hold what was written to them."""


@dataclass(frozen=True)
class Checkpoint:
    folder: UPath
    step: int
    files: tuple[FileEntry, ...]
    state: dict[str, Any]

    def read(self, name: str) -> bytes:
        """What `Checkpoints.write_file` stored under this name."""
        path = self.folder / (EXTRA_PREFIX + name)
        entry = next((entry for entry in self.files if entry.name == EXTRA_PREFIX + name), None)
        if entry is None:
            raise Damaged(f"{path} is not in the manifest.")
        content = _unless_lost(path, storage.read)
        if hashlib.sha256(content).hexdigest() != entry.checksum:
            raise Damaged(f"{path} does not match its checksum.")
        return content


def write_manifest(checkpoint: Checkpoint) -> None:
    files = [asdict(entry) for entry in checkpoint.files]
    body = {"format_version": FORMAT_VERSION, "step": checkpoint.step, "files": files, "state": checkpoint.state}
    text = json.dumps(body | {"checksum": _checksum(body)}, indent=1)
    storage.write_atomically(checkpoint.folder / MANIFEST, text.encode() + b"\n")


def read_manifest(folder: UPath, step: int) -> Checkpoint:
    path = folder / MANIFEST
    try:
        body = json.loads(_unless_lost(path, storage.read))
        if (version := body["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {version}, and this rloom reads up to {FORMAT_VERSION}. "
                "Upgrade rloom, or choose another `output_dir`."
            )
        if body.pop("checksum") != _checksum(body):
            raise Damaged(f"{path} does not match its checksum.")
        if body["step"] != step:
            raise Damaged(f"{path} is that of step {body['step']}.")
        files = tuple(FileEntry(**entry) for entry in body["files"])
        if strange := [entry.name for entry in files if not LISTED_FILE.fullmatch(entry.name)]:
            raise Damaged(f"{path} lists {strange[0]!r}, which is no file of a checkpoint.")
        return Checkpoint(folder, step, files, body["state"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is not a valid manifest.") from None


def faults_in(checkpoint: Checkpoint, rank: int = 0, size: int = 1) -> list[str]:
    """A sentence for each damaged file in this rank's share. The shares of all ranks cover the checkpoint."""
    faults = []
    for entry in sorted(checkpoint.files, key=lambda entry: (-entry.size, entry.name))[rank::size]:
        try:
            _check_contents(checkpoint.folder, entry)
        except Damaged as fault:
            faults.append(str(fault))
    return faults


def check_size(folder: UPath, entry: FileEntry) -> None:
    if (size := _unless_lost(folder / entry.name, storage.size_of)) != entry.size:
        raise Damaged(f"{folder / entry.name} has {size} bytes instead of {entry.size}.")


def _check_contents(folder: UPath, entry: FileEntry) -> None:
    check_size(folder, entry)
    if _unless_lost(folder / entry.name, lambda path: storage.checksum_of(path, entry.size)) != entry.checksum:
        raise Damaged(f"{folder / entry.name} does not match its checksum.")


def _unless_lost(path: UPath, look: Callable[[UPath], Any]) -> Any:
    """An outage or a lack of permission is not damage: taken for it, it would send a run back past good checkpoints."""
    with storage.explained("read", path):
        try:
            return look(path)
        except (FileNotFoundError, IsADirectoryError):
            raise Damaged(f"{path} is missing.") from None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
