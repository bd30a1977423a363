"""Where a stage's results go. The folder is named for all that decides them, so a change never overwrites any."""

from contextlib import suppress
from pathlib import Path

from rloom.config.schema import CommandConfig
from rloom.records import fingerprint
from rloom.runs.identity import identity_of


def stage_folder(root: Path, name: str, config: CommandConfig) -> Path:
    return root / f"{name}-{fingerprint([config.command, identity_of(config)]).hex()[:12]}"


def link(root: Path, name: str, folder: Path | None) -> None:
    """Make `root/name` lead to the stage's present folder, or to none. A folder of the user's stays."""
    with suppress(OSError):  # some file systems have no links
        if (root / name).is_symlink():
            (root / name).unlink()
        if folder is not None:
            (root / name).symlink_to(folder.name, target_is_directory=True)
