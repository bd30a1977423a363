"""From what the user typed to a run's folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rloom.errors import UserError, suggest
from rloom.report.run import Run
from rloom.runs import stores

if TYPE_CHECKING:
    from upath import UPath


def place_of(name: str, subject: str) -> Path | UPath:
    """A local path, or one in a store that answers."""
    name = name.removeprefix("file://")
    if "://" not in name:
        return Path(name).expanduser().resolve()
    try:
        place = stores.location(name)
        stores.check_reachable(place)
    except UserError as error:
        raise UserError(str(error).replace("`output_dir`", subject)) from None
    return place


def find_run(name: str) -> Run:
    path = place_of(name, "RUN")
    if not path.exists():
        hint = suggest(path.name, stores.names_in(path.parent)) or " Name a run's `output_dir`."
        raise UserError(f"There is no folder {path}.{hint}")
    if path.is_dir() and (run := Run(path)).command:
        return run
    near = [path.parent, *(path / own for own in reversed(stores.names_in(path)[-50:]))]
    other = next((place for place in near if place.is_dir() and Run(place).command), None)
    hint = (
        f"Did you mean {other}?" if other else "Name a run's `output_dir`, which has the config.yaml that rloom wrote."
    )
    raise UserError(f"{path} is no run's folder. {hint}")
