"""A run's `checkpoints/` folder, and the manifest that makes a checkpoint complete."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from upath import UPath

from rloom import storage
from rloom.errors import RunError, UserError
from rloom.storage import FileEntry

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_FILE = re.compile(r"shard-[0-9]+-[0-9]+\.safetensors")
# The prefix tells rloom's files from a user's, also in a folder that has no manifest.
EXTRA_PREFIX = "rloom-"
LISTED_FILE = re.compile(rf"{SHARD_FILE.pattern}|{EXTRA_PREFIX}[A-Za-z0-9_.-]+")

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class CorruptCheckpoint(RunError):
    """The error that a checkpoint's files do not hold what was written to them."""


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint, as its manifest describes it."""

    folder: UPath
    step: int
    files: tuple[FileEntry, ...]
    state: dict[str, Any]

    def read(self, name: str) -> bytes:
        """Return what `CheckpointFolder.write_file` stored under this name."""
        path = self.folder / (EXTRA_PREFIX + name)
        entry = next((entry for entry in self.files if entry.name == EXTRA_PREFIX + name), None)
        if entry is None:
            raise CorruptCheckpoint(f"{path} is not in the manifest.")
        content = _unless_lost(path, storage.read)
        if hashlib.sha256(content).hexdigest() != entry.checksum:
            raise CorruptCheckpoint(f"{path} does not match its checksum.")
        return content


class CheckpointFolder:
    """A run's `checkpoints/` folder. A checkpoint exists from the moment that its manifest does.

    One process at a time may change it: `begin`, then the files, then `commit` or `abandon`.
    """

    def __init__(self, run_folder: UPath) -> None:
        self._root = run_folder / "checkpoints"
        self._begun: set[int] = set()
        self._committed: int | None = None
        self._reported: set[str] = set()

    def complete(self) -> list[Checkpoint]:
        """List the complete checkpoints, newest first. Only manifests are checked; `faults_in` checks the files."""
        checkpoints = []
        with storage.explaining_errors("list", self._root):
            for step in filter(self._has_manifest, self._steps()):
                try:
                    checkpoints.append(read_manifest(self._folder(step), step))
                except CorruptCheckpoint as fault:
                    if str(fault) not in self._reported:
                        log.warning("Skipping the checkpoint of step %d: %s", step, fault)
                    self._reported.add(str(fault))
        return checkpoints

    def begin(self, step: int) -> UPath:
        """Start a save, and return the folder for this step's files."""
        folder = self._folder(step)
        with storage.explaining_errors("prepare", folder):
            if self._has_manifest(step):
                if self._is_sound(step):
                    raise RunError(f"{folder} is a sound checkpoint already, and is not overwritten.")
                self.set_aside(step)
            self._clear(folder)
            storage.make_folder(folder)
        self._begun.add(step)
        return folder

    def write_file(self, step: int, name: str, content: bytes) -> FileEntry:
        """Store an extra file in a checkpoint that was begun. `Checkpoint.read` takes the same name."""
        if step not in self._begun or not LISTED_FILE.fullmatch(EXTRA_PREFIX + name):
            raise ValueError(f"Step {step} has not been begun, or {name!r} is not a plain file name.")
        path = self._folder(step) / (EXTRA_PREFIX + name)
        with storage.explaining_errors("write", path):
            return storage.write(path, [content])

    def commit(self, step: int, files: Iterable[FileEntry], state: dict[str, Any]) -> Checkpoint:
        """Complete a checkpoint: check the sizes of its files, and write its manifest."""
        folder = self._folder(step)
        checkpoint = Checkpoint(folder, step, tuple(files), json.loads(json.dumps(state)))
        if step not in self._begun or not all(LISTED_FILE.fullmatch(entry.name) for entry in checkpoint.files):
            raise ValueError(f"Step {step} has not been begun, or a file is not one of a checkpoint.")
        try:
            for entry in checkpoint.files:
                check_size(folder, entry)
        except CorruptCheckpoint as fault:
            raise RunError(f"{fault} Every node must see the same `output_dir`.") from None
        with storage.explaining_errors("write", folder / MANIFEST):
            write_manifest(checkpoint)
        self._begun.remove(step)
        self._committed = step
        return checkpoint

    def abandon(self, step: int) -> None:
        """Clear a save that failed. This does not raise, lest it hide why the save failed."""
        self._begun.discard(step)
        try:
            if not self._has_manifest(step):
                self._clear(self._folder(step))
        except OSError as error:
            log.warning("Cannot clear the unfinished checkpoint %s: %s", self._folder(step), error)

    def set_aside(self, step: int) -> UPath:
        """Move a damaged checkpoint to where it is neither resumed, counted nor pruned."""
        folder = self._folder(step)
        with storage.explaining_errors("set aside", folder):
            taken = storage.names_in(self._root)
            target = self._root / next(name for n in count(1) if (name := f"{folder.name}.damaged-{n}") not in taken)
            if storage.is_local(folder):
                Path(folder.path).rename(target.path)
                storage.sync_folder(self._root)
            else:
                for name in filter(_is_checkpoint_file, storage.names_in(folder)):
                    folder.fs.cp_file((folder / name).path, (target / name).path)
                self._clear(folder)
        log.warning("The damaged checkpoint of step %d is now %s. Delete it when you like.", step, target)
        return target

    def prune(self, keep_last: int | None, also_keep: Collection[int] = ()) -> None:
        """Keep the newest `keep_last`, or all, and the steps in `also_keep`. Clear unfinished saves of earlier jobs."""
        if keep_last is not None and keep_last < 1:
            raise ValueError("At least one checkpoint must be kept.")
        # A checkpoint that is ahead of the run was passed over, and must not push out the one just written.
        steps = [saved.step for saved in self.complete() if self._committed is None or saved.step <= self._committed]
        old = [step for step in steps[keep_last or len(steps) :] if step not in also_keep]
        with storage.explaining_errors("prune", self._root):
            unfinished = [step for step in self._steps() if step not in self._begun and not self._has_manifest(step)]
            for step in (*old, *unfinished):
                self._clear(self._folder(step))

    def _folder(self, step: int) -> UPath:
        return self._root / f"step-{step}"

    def _steps(self) -> list[int]:
        matches = map(_STEP.fullmatch, storage.names_in(self._root))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _has_manifest(self, step: int) -> bool:
        return MANIFEST in storage.names_in(self._folder(step))

    def _is_sound(self, step: int) -> bool:
        try:
            return not faults_in(read_manifest(self._folder(step), step))
        except CorruptCheckpoint:
            return False

    def _clear(self, folder: UPath) -> None:
        if storage.is_link(folder):  # a user made it, and it may lead into another run
            return
        names = storage.names_in(folder)
        if MANIFEST in names:  # first, so that no manifest outlives a file that it lists
            storage.remove(folder / MANIFEST)
            storage.sync_folder(folder)
        for name in names:
            if name != MANIFEST and _is_checkpoint_file(name):
                storage.remove(folder / name)
        storage.remove_if_empty(folder)


def write_manifest(checkpoint: Checkpoint) -> None:
    files = [asdict(entry) for entry in checkpoint.files]
    body = {"format_version": FORMAT_VERSION, "step": checkpoint.step, "files": files, "state": checkpoint.state}
    text = json.dumps(body | {"checksum": _checksum(body)}, indent=1)
    storage.write_atomic(checkpoint.folder / MANIFEST, text.encode() + b"\n")


def read_manifest(folder: UPath, step: int) -> Checkpoint:
    """Read and validate the manifest of a step's checkpoint. The files that it lists are not checked."""
    path = folder / MANIFEST
    try:
        body = json.loads(_unless_lost(path, storage.read))
        if (version := body["format_version"]) > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {version}, and this rloom reads up to {FORMAT_VERSION}. "
                "Upgrade rloom, or choose another `output_dir`."
            )
        if body.pop("checksum") != _checksum(body):
            raise CorruptCheckpoint(f"{path} does not match its checksum.")
        if body["step"] != step:
            raise CorruptCheckpoint(f"{path} is that of step {body['step']}.")
        files = tuple(FileEntry(**entry) for entry in body["files"])
        if unexpected := [entry.name for entry in files if not LISTED_FILE.fullmatch(entry.name)]:
            raise CorruptCheckpoint(f"{path} lists {unexpected[0]!r}, which is no file of a checkpoint.")
        return Checkpoint(folder, step, files, body["state"])
    except (ValueError, KeyError, TypeError):
        raise CorruptCheckpoint(f"{path} is not a valid manifest.") from None


def faults_in(checkpoint: Checkpoint, rank: int = 0, size: int = 1) -> list[str]:
    """Verify this rank's share of the files, and return a sentence for each damaged one.

    The shares of all ranks cover the checkpoint.
    """
    faults = []
    for entry in sorted(checkpoint.files, key=lambda entry: (-entry.size, entry.name))[rank::size]:
        try:
            _check_contents(checkpoint.folder, entry)
        except CorruptCheckpoint as fault:
            faults.append(str(fault))
    return faults


def check_size(folder: UPath, entry: FileEntry) -> None:
    if (size := _unless_lost(folder / entry.name, storage.size_of)) != entry.size:
        raise CorruptCheckpoint(f"{folder / entry.name} has {size} bytes instead of {entry.size}.")


def _check_contents(folder: UPath, entry: FileEntry) -> None:
    check_size(folder, entry)
    if _unless_lost(folder / entry.name, lambda path: storage.checksum_of(path, entry.size)) != entry.checksum:
        raise CorruptCheckpoint(f"{folder / entry.name} does not match its checksum.")


def _unless_lost(path: UPath, read: Callable[[UPath], Any]) -> Any:
    """Return `read(path)`, and raise `CorruptCheckpoint` if the file is missing.

    An outage or a lack of permission is not damage: taken for it, it would send a run back past good checkpoints.
    """
    with storage.explaining_errors("read", path):
        try:
            return read(path)
        except (FileNotFoundError, IsADirectoryError):
            raise CorruptCheckpoint(f"{path} is missing.") from None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _is_checkpoint_file(name: str) -> bool:
    return bool(re.fullmatch(f"{re.escape(MANIFEST)}({storage.PARTIAL})?", name) or LISTED_FILE.fullmatch(name))
