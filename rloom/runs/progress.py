"""`progress/` in a run's folder: whose run it is, and its ledgers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rloom.data.json_files import read_json
from rloom.errors import UserError
from rloom.runs.folder import RUN_RECORD, RunFolder
from rloom.runs.identity import Identity, differences
from rloom.runs.json_text import to_json
from rloom.runs.ledger import Ledger
from rloom.runs.logs import PROGRESS

FORMAT_VERSION = 1


def check_same_run(folder: Path, identity: Identity) -> None:
    """Refuse to add to the rows of another run, or to pass them off as this one's. One without rows leaves nothing."""
    written = [folder / "summary.json", *folder.glob("*.jsonl"), *folder.glob(f"{PROGRESS}/*.jsonl")]
    if not (folder / RUN_RECORD).exists() or not any(file.exists() and file.stat().st_size for file in written):
        return
    record = read_json(folder / RUN_RECORD)
    parts = [record.get(key) for key in ("identity", "precisions")]
    if record.get("format_version") != FORMAT_VERSION or not all(isinstance(part, dict) for part in parts):
        raise UserError(
            f"{folder / RUN_RECORD} is damaged, or from a later rloom. Upgrade, or set another `output_dir`."
        )
    # `auto` stays open until the workers' devices are known, and then stands for what it came to.
    settled = {key: value for key, value in record["precisions"].items() if key in identity}
    old, new = record["identity"] | settled, json.loads(to_json(identity))
    if changes := differences(old, new):
        raise UserError(
            f"{folder} holds the rows of a run that differs from this one:{changes}\n"
            "Change that back to go on with it, or set another `output_dir`."
        )


def finished_summary(folder: Path, files: Sequence[str]) -> dict[str, Any] | None:
    whole = all((folder / name).exists() for name in ("summary.json", *files))
    return read_json(folder / "summary.json") if whole else None


def start_or_resume(folder: RunFolder[Path], identity: Identity, precisions: Mapping[str, str]) -> None:
    check_same_run(folder.path, identity | dict(precisions))
    folder.write_json(RUN_RECORD, {"format_version": FORMAT_VERSION, "identity": identity, "precisions": precisions})
    (folder.path / "summary.json").unlink(missing_ok=True)  # of rows that were removed, and are now written again


def open_ledger(folder: RunFolder[Path], number: int, files: Sequence[str]) -> Ledger:
    return Ledger(folder.path / PROGRESS / f"pass-{number}.jsonl", folder.path, files)
