"""Where a stage's results go. The folder is named for all that decides them, so a change never overwrites any."""

import itertools
import logging
from contextlib import suppress
from pathlib import Path

from rloom.config.schema import CommandConfig, JobConfig
from rloom.records import fingerprint
from rloom.runs.identity import identity_of

log = logging.getLogger(__name__)


def stage_folder(root: Path, name: str, config: CommandConfig) -> Path:
    return root / f"{name}-{fingerprint([config.command, identity_of(config)]).hex()[:12]}"


def set_aside_if_stopped(folder: Path, config: CommandConfig) -> None:
    """Every job with workers goes on from where it stopped."""
    if folder.exists() and not isinstance(config, JobConfig):
        places = (folder.with_name(f"{folder.name}.stopped-{number}") for number in itertools.count(1))
        aside = folder.rename(next(place for place in places if not place.exists()))
        log.info("This stage did not finish last time, and starts again. What it left is in %s.", aside)


def link(root: Path, name: str, folder: Path | None) -> None:
    """Make `root/name` lead to the stage's present folder, or to none. A folder of the user's stays."""
    with suppress(OSError):  # some file systems have no links
        if (root / name).is_symlink():
            (root / name).unlink()
        if folder is not None:
            (root / name).symlink_to(folder.name, target_is_directory=True)
