"""`progress/` in a run's folder: whose run it is, and its ledgers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rloom.data.json_files import read_json
from rloom.errors import UserError
from rloom.runs.folder import PROGRESS, RunFolder
from rloom.runs.identity import Identity
from rloom.runs.json_text import to_json
from rloom.runs.ledger import Ledger

FORMAT_VERSION = 1
_RECORD = f"{PROGRESS}/run.json"
SETTLED_LATE = ("dtype", "reward.dtype")  # `auto` is decided by the workers' devices


def check_same_run(folder: Path, identity: Identity) -> None:
    """Refuse to add to the rows of another run. One that wrote none leaves nothing to keep."""
    if not any(ledger.stat().st_size for ledger in (folder / PROGRESS).glob("*.jsonl")):
        return
    record = read_json(folder / _RECORD)
    if record.get("format_version") != FORMAT_VERSION or not isinstance(record.get("identity"), dict):
        raise UserError(f"{folder / _RECORD} is damaged, or from a later rloom. Upgrade, or set another `output_dir`.")
    old, new = record["identity"], json.loads(to_json(identity))
    keys = [key for key in old | new if old.get(key) != new.get(key) and (key in new or key not in SETTLED_LATE)]
    if keys:
        changes = "".join(f"\n  {key}: {_shown(old, key)} -> {_shown(new, key)}" for key in keys)
        raise UserError(
            f"{folder} holds the rows of a run that differs from this one:{changes}\n"
            "Change that back to go on with it, or set another `output_dir`."
        )


def finished_summary(folder: Path, files: Sequence[str]) -> dict[str, Any] | None:
    whole = all((folder / name).exists() for name in ("summary.json", *files))
    return read_json(folder / "summary.json") if whole else None


def start_or_resume(folder: RunFolder, identity: Identity) -> None:
    check_same_run(folder.path, identity)
    (folder.path / PROGRESS).mkdir(exist_ok=True)
    folder.write_json(_RECORD, {"format_version": FORMAT_VERSION, "identity": identity})
    (folder.path / "summary.json").unlink(missing_ok=True)  # of rows that were removed, and are now written again


def open_ledger(folder: RunFolder, number: int, files: Sequence[str]) -> Ledger:
    return Ledger(folder.path / PROGRESS / f"pass-{number}.jsonl", folder.path, files)


def _shown(identity: Identity, key: str) -> str:
    return str(identity[key])[:300] if key in identity else "unset"
