"""A run's folder. Nothing that an earlier run finished is ever overwritten."""

import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rloom import __version__
from rloom.config.loading import dump_config
from rloom.config.schema import CommandConfig
from rloom.errors import UserError
from rloom.runs.json_text import to_json
from rloom.runs.reports import Callback, Report

_CONFIG_MARK = "# Written by rloom"
_RESULTS = ("metrics.jsonl", "completions.jsonl", "results.jsonl", "summary.json", "checkpoints", "final")
_SELECTIONS = ("pairs.jsonl", "apo.jsonl")
# A folder that holds one of these belongs to a command that goes on in it when it is run again.
PROGRESS = "progress"
RUN_RECORD, PIPELINE_RECORD = f"{PROGRESS}/run.json", f"{PROGRESS}/pipeline.json"
_EVALUATIONS = ("eval_completions.jsonl", "eval_scores.jsonl")
# Part of the path at which Ray unpacks a job's `--working-dir`.
_RAY_COPY = "working_dir_files"


def choose_folder(output_dir: str | None, run_name: str, resumes: str | None = None) -> Path:
    """Check, without writing anything, where the run will go. A folder that holds `resumes` may be used again."""
    if output_dir is None:
        stem = re.sub(r"[^\w.-]+", "-", run_name).lstrip(".") + time.strftime("-%Y%m%d-%H%M%S")
        output_dir = f"runs/{stem}-{os.urandom(2).hex()}"
    if "://" in output_dir:
        raise UserError(f"`output_dir` is {output_dir}, but this version of rloom writes only to folders.")
    path = Path(output_dir).expanduser().resolve()
    if _RAY_COPY in path.parts:
        raise UserError(
            f"`output_dir` would be {path}, inside Ray's temporary copy of the working directory, and would vanish "
            "with it. Set `output_dir` to an absolute path that all nodes share."
        )
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to `output_dir` {path}: {nearest} is not a writable folder. Choose another.")
    _check_unused(path, resumes)
    return path


def _check_unused(path: Path, resumes: str | None) -> None:
    # A run that stopped before its first step leaves nothing worth keeping, so its folder may be used again.
    taken = [name for name in (*_RESULTS, *_SELECTIONS) if (path / name).exists()]
    taken += [PROGRESS for file in path.glob(f"{PROGRESS}/*") if file.suffix != ".partial"]
    taken += [PROGRESS] * (path / PROGRESS).is_file()
    if resumes is not None and (path / resumes).exists():
        taken = []
    if (path / "config.yaml").exists() and not (path / "config.yaml").read_bytes().startswith(_CONFIG_MARK.encode()):
        taken.append("config.yaml")
    if not (path / "config.yaml").exists():
        taken += [name for name in _EVALUATIONS if (path / name).exists()]
    if taken:
        raise UserError(f"{path} already holds {taken[0]}, which rloom will not overwrite. Set another `output_dir`.")


@contextmanager
def claim_folder(config: CommandConfig) -> Iterator["RunFolder"]:
    """For a run that starts from nothing."""
    assert config.output_dir is not None
    with lock_folder(Path(config.output_dir)) as folder:
        folder.write_config(dump_config(config))
        for name in _EVALUATIONS:  # of a start that took no step; `_check_unused` has refused any others
            (folder.path / name).unlink(missing_ok=True)
        yield folder


@contextmanager
def lock_folder(path: Path, resumes: str | None = None) -> Iterator["RunFolder"]:
    """Create the folder, and keep other runs out of it. The lock ends with the process, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to `output_dir` {path}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {path}. Set another `output_dir`.") from None
        except OSError:
            pass  # some cluster file systems have no locks
        _check_unused(path, resumes)
        yield RunFolder(path)


class RunFolder(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def write_config(self, text: str) -> None:
        header = f"{_CONFIG_MARK} {__version__}. Run it into a new `output_dir` to repeat this run.\n"
        self._replace("config.yaml", header + text)

    def on_step(self, report: Report) -> None:
        for name, rows in report.logged_rows().items():
            self.append(name, rows)
        self.append("metrics.jsonl", [{"step": report.step, **report.metrics}])

    def on_evaluation(self, report: Report) -> None:
        for name, rows in report.logged_rows().items():
            self.append(f"eval_{name}", rows)

    def write_json(self, name: str, value: Any) -> None:
        self._replace(name, to_json(value, indent=2) + "\n")

    @contextmanager
    def writing_final(self) -> Iterator[Path]:
        """`final/` appears only once it is whole."""
        partial = self.path / "final.partial"
        partial.mkdir(exist_ok=True)
        yield partial
        partial.rename(self.path / "final")

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> int:
        """Returns how many there were."""
        with (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            return sum(bool(file.write(to_json(row) + "\n")) for row in rows)

    def _replace(self, name: str, text: str) -> None:
        partial = self.path / f"{name}.partial"
        partial.parent.mkdir(exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(self.path / name)
