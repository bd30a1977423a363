"""A run's `checkpoints/`. A checkpoint exists from the moment that its manifest does."""

import json
import logging
import re
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path
from typing import Any

from upath import UPath

from rloom.checkpoints import storage
from rloom.checkpoints.manifest import (
    EXTRA_PREFIX,
    LISTED_FILE,
    MANIFEST,
    Checkpoint,
    Damaged,
    check_size,
    faults_in,
    read_manifest,
    write_manifest,
)
from rloom.checkpoints.storage import FileEntry
from rloom.errors import RunError

log = logging.getLogger(__name__)

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class Checkpoints:
    """One process at a time may change them: `begin`, then the files, then `commit` or `abandon`."""

    def __init__(self, run_folder: UPath) -> None:
        self._root = run_folder / "checkpoints"
        self._begun: set[int] = set()
        self._committed: int | None = None
        self._reported: set[str] = set()

    def complete(self) -> list[Checkpoint]:
        """Newest first. Only their manifests are checked; `faults_in` checks their files."""
        found = []
        with storage.explained("list", self._root):
            for step in filter(self._has_manifest, self._steps()):
                try:
                    found.append(read_manifest(self._folder(step), step))
                except Damaged as fault:
                    if str(fault) not in self._reported:
                        log.warning("Passing over the checkpoint of step %d: %s", step, fault)
                    self._reported.add(str(fault))
        return found

    def begin(self, step: int) -> UPath:
        """A folder for this step's files."""
        folder = self._folder(step)
        with storage.explained("prepare", folder):
            if self._has_manifest(step):
                if self._is_sound(step):
                    raise RunError(f"{folder} is a sound checkpoint already, and is not overwritten.")
                self.set_aside(step)
            self._clear(folder)
            storage.make_folder(folder)
        self._begun.add(step)
        return folder

    def write_file(self, step: int, name: str, content: bytes) -> FileEntry:
        """`Checkpoint.read` takes the same name."""
        if step not in self._begun or not LISTED_FILE.fullmatch(EXTRA_PREFIX + name):
            raise ValueError(f"Step {step} has not been begun, or {name!r} is not a plain file name.")
        path = self._folder(step) / (EXTRA_PREFIX + name)
        with storage.explained("write", path):
            return storage.write(path, [content])

    def commit(self, step: int, files: Iterable[FileEntry], state: dict[str, Any]) -> Checkpoint:
        folder = self._folder(step)
        checkpoint = Checkpoint(folder, step, tuple(files), json.loads(json.dumps(state)))
        if step not in self._begun or not all(LISTED_FILE.fullmatch(entry.name) for entry in checkpoint.files):
            raise ValueError(f"Step {step} has not been begun, or a file is not one of a checkpoint.")
        try:
            for entry in checkpoint.files:
                check_size(folder, entry)
        except Damaged as fault:
            raise RunError(f"{fault} Every node must see the same `output_dir`.") from None
        with storage.explained("write", folder / MANIFEST):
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
        with storage.explained("set aside", folder):
            taken = storage.names_in(self._root)
            target = self._root / next(name for n in count(1) if (name := f"{folder.name}.damaged-{n}") not in taken)
            if storage.is_local(folder):
                Path(folder.path).rename(target.path)
                storage.sync_folder(self._root)
            else:
                for name in filter(_is_ours, storage.names_in(folder)):
                    folder.fs.cp_file((folder / name).path, (target / name).path)
                self._clear(folder)
        log.warning("The damaged checkpoint of step %d is now %s. Delete it when you like.", step, target)
        return target

    def prune(self, keep_last: int | None, also_keep: Collection[int] = ()) -> None:
        """Keep the newest `keep_last`, or all, and the steps in `also_keep`. Clear unfinished saves of earlier jobs."""
        if keep_last is not None and keep_last < 1:
            raise ValueError("At least one checkpoint must be kept.")
        # One that is ahead of the run was passed over, and must not push out the one that was just written.
        steps = [own.step for own in self.complete() if self._committed is None or own.step <= self._committed]
        old = [step for step in steps[keep_last or len(steps) :] if step not in also_keep]
        with storage.explained("prune", self._root):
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
        except Damaged:
            return False

    def _clear(self, folder: UPath) -> None:
        if storage.is_link(folder):  # a user made it, and it may lead into another run
            return
        names = storage.names_in(folder)
        if MANIFEST in names:  # first, so that no manifest outlives a file that it lists
            storage.remove(folder / MANIFEST)
            storage.sync_folder(folder)
        for name in names:
            if name != MANIFEST and _is_ours(name):
                storage.remove(folder / name)
        storage.remove_if_empty(folder)


def _is_ours(name: str) -> bool:
    return name in (MANIFEST, MANIFEST + storage.PARTIAL) or LISTED_FILE.fullmatch(name) is not None
