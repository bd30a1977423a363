"""Renaming within a run's folder. A store can only copy and delete, so a note lets the next job finish a move."""

from __future__ import annotations

import itertools
import json
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rloom.errors import UserError
from rloom.runs.logs import PROGRESS
from rloom.runs.stores import patiently, read_if_there, write_whole

if TYPE_CHECKING:
    from upath import UPath

_NOTE = f"{PROGRESS}/move.json"
# No library loads a model without one of these, so they come last and go first.
_MODEL_CONFIGS = ("config.json", "adapter_config.json")


def move(folder: Path | UPath, source: str, stem: str, suffix: str = "") -> None:
    """Give `source`, if it exists, the name `stem + suffix`, or a numbered one if that is taken."""
    if not patiently(folder, (folder / source).exists):
        return
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    target = next(name for name in names if not patiently(folder, (folder / name).exists))
    if isinstance(folder, Path):
        (folder / source).rename(folder / target)
        return
    patiently(folder, partial(write_whole, folder / _NOTE, json.dumps([source, target]).encode()))
    finish_move(folder)


def finish_move(folder: Path | UPath) -> None:
    if not isinstance(folder, Path):
        patiently(folder, partial(_finish_move, folder))


def remove(path: Path | UPath) -> None:
    if not isinstance(path, Path):
        patiently(path, lambda: [path.fs.rm_file(key) for key in _keys(path)])
    elif path.exists():
        shutil.rmtree(path)


def _finish_move(folder: UPath) -> None:
    if (note := read_if_there(folder / _NOTE)) is None:
        return
    try:
        source, target = (folder / name for name in json.loads(note))
        if not source.parent == target.parent == (folder / "final").parent:
            raise ValueError
    except (ValueError, TypeError):
        raise UserError(f"{folder / _NOTE} is damaged. Remove it, and check that `final` is whole.") from None
    keys = _keys(source)
    for key in reversed(keys):
        folder.fs.cp_file(key, target.path + key.removeprefix(source.path))
    for key in keys:
        folder.fs.rm_file(key)
    folder.fs.rm_file((folder / _NOTE).path)


def _keys(path: UPath) -> list[str]:
    return sorted(path.fs.find(path.path), key=lambda key: key.rpartition("/")[2] not in _MODEL_CONFIGS)
