"""A run's folder. Nothing that an earlier run finished is ever overwritten."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from rloom import __version__, storage
from rloom.config.loading import dump_config
from rloom.config.schema import CommandConfig, JobConfig, TrainingConfig
from rloom.data.files import read_json
from rloom.errors import UserError
from rloom.records import to_json
from rloom.runs.lease import Lease
from rloom.runs.logs import EVALUATIONS, PROGRESS, Logs, mirrored_logs
from rloom.runs.reports import Callback, Report

if TYPE_CHECKING:
    from upath import UPath

Place = TypeVar("Place", Path, "UPath")
Job = TypeVar("Job", bound=JobConfig)

CONFIG_MARK = "# Written by rloom"
REPORT = "report.html"
_RESULTS = ("metrics.jsonl", "completions.jsonl", "results.jsonl", "summary.json", "checkpoints", "final")
_SELECTIONS = ("pairs.jsonl", "apo.jsonl")
# A folder that holds one of these belongs to a command that resumes in it when it is run again.
RUN_RECORD, PIPELINE_RECORD = f"{PROGRESS}/run.json", f"{PROGRESS}/pipeline.json"
TRAINING_RECORD = f"{PROGRESS}/training.json"
_MOVE_NOTE = f"{PROGRESS}/move.json"
# Part of the path at which Ray unpacks a job's `--working-dir`.
_RAY_COPY = "working_dir_files"


@overload
def choose_folder(output_dir: str | None, run_name: str, resumes: str | None = None) -> Path: ...
@overload
def choose_folder(
    output_dir: str | None, run_name: str, resumes: str | None = None, *, remote: Literal[True]
) -> UPath: ...
def choose_folder(
    output_dir: str | None, run_name: str, resumes: str | None = None, *, remote: bool = False
) -> Path | UPath:
    """Check, without writing anything, where the run will go. A folder that holds `resumes` may be used again.

    With `remote`, it may be in an object store.
    """
    if output_dir is None:
        stem = re.sub(r"[^\w.-]+", "-", run_name).lstrip(".") + time.strftime("-%Y%m%d-%H%M%S")
        output_dir = f"runs/{stem}-{os.urandom(2).hex()}"
    output_dir = re.sub("^(file|local)://", "", output_dir) if remote else output_dir
    if "://" not in output_dir:
        path = _writable_folder(output_dir)
        _check_unused(path, resumes)
        return storage.location(str(path)) if remote else path
    storage.refuse_secrets(output_dir)
    if not remote:
        raise UserError(
            f"`output_dir` is {output_dir}, but only the jobs that train write to an object store. Set a folder."
        )
    store = storage.location(output_dir)
    storage.check_reachable(store)
    storage.with_retries(store, partial(_check_unused, store, resumes))
    return store


def in_folder(config: Job, folder: Path | UPath) -> Job:
    """Return the config with its `output_dir`, and with the `chat_template_date` of the run that it continues."""
    day = config.chat_template_date
    checkpoint = getattr(config, "resume_from_checkpoint", None)
    for run in [folder, *([storage.location(checkpoint).parent.parent] if isinstance(checkpoint, str) else [])]:
        if day is None and (stored := storage.read_if_there(run / "config.yaml")):
            found = re.search(rb"(?m)^chat_template_date: '?([\d-]{10})", stored)
            day = found[1].decode() if found else None
    return config.model_copy(update={"output_dir": str(folder), "chat_template_date": day or time.strftime("%Y-%m-%d")})


@contextmanager
def claim_folder(config: CommandConfig) -> Iterator[RunFolder[UPath]]:
    """Lock the job's `output_dir`, and yield it.

    A training run may also get its own earlier folder, as it was left. Any other job starts from nothing.
    """
    assert config.output_dir is not None
    trains = isinstance(config, TrainingConfig)
    with lock_folder(storage.location(config.output_dir), TRAINING_RECORD if trains else None) as folder:
        if not trains:
            folder.write_config(dump_config(config))
            folder.rewind({})
        yield folder


@contextmanager
def lock_folder(path: Place, resumes: str | None = None) -> Iterator[RunFolder[Place]]:
    """Create the folder, and keep other runs out of it. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            lease = _lock(path, stack)
        except UserError:
            raise
        except Exception as error:  # each store's client has errors of its own
            raise storage.unusable(path, error) from None
        storage.with_retries(path, partial(_check_unused, path, resumes))
        finish_move(path)
        yield RunFolder(path, lease, _open_logs(path, lease, stack))


def check_free(path: UPath) -> None:
    """Raise if a live run holds the folder."""
    with ExitStack() as stack, suppress(OSError):  # `lock_folder` explains those
        _lock(path, stack)


class RunFolder(Callback, Generic[Place]):
    """A run's output folder, local or in an object store, and the callback that writes its logs.

    Every method that writes raises `LeaseLost` once another job has taken the folder over.
    """

    def __init__(self, path: Place, lease: Lease | None = None, logs: Logs | None = None) -> None:
        self.path: Place = path
        self._lease, self._logs = lease, logs or Logs(Path(str(path)))

    @property
    def logs_path(self) -> Path:
        """A local folder with the JSONL files. The copies in a store may lag behind."""
        return self._logs.folder

    def check_owned(self) -> None:
        """Raise if another job has taken the folder over. Call it before a write that would harm that job."""
        if self._lease:
            self._lease.confirm()

    def write_config(self, text: str) -> None:
        header = f"{CONFIG_MARK} {__version__}. Run it into a new `output_dir` to repeat this run.\n"
        self._replace("config.yaml", header + text)

    def on_step(self, report: Report) -> None:
        for name, rows in report.logged_rows().items():
            self.append(name, rows)
        self.append("metrics.jsonl", [{"step": report.step, **report.metrics}])

    def on_evaluation(self, report: Report) -> None:
        for name, rows in report.logged_rows().items():
            self.append(f"eval_{name}", rows)

    def write_json(self, name: str, value: Any) -> None:
        if name == "summary.json":  # it says that the run has finished, after which nobody would complete the logs
            self.sync()
        self._replace(name, to_json(value, indent=2) + "\n")

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (data := storage.with_retries(self.path, partial(storage.read_if_there, self.path / name))) is None:
            return None
        with suppress(ValueError):
            if isinstance(value := json.loads(data), dict):
                return value
        raise UserError(f"{self.path / name} is damaged. Restore it, or set another `output_dir`.")

    def append(self, name: str, rows: Iterable[dict[str, Any]]) -> int:
        """Append rows to the `.jsonl` file `name`, and return how many there were. It never waits for a store."""
        if self._lease:
            self._lease.check()
        return self._logs.append(name, rows)

    def mark(self) -> dict[str, Any]:
        """Return the current ends of the logs of steps and evaluations, as JSON for `rewind`."""
        return self._logs.mark()

    def sync(self) -> None:
        """Make all that was appended outlast this machine."""
        self._logs.sync()

    def rewind(self, mark: Mapping[str, Any]) -> None:
        """Cut those logs back to a mark, or to the start with `{}`. What is cut is kept under `progress/`."""
        self.check_owned()
        self._logs.rewind(mark)

    @contextmanager
    def writing_final(self) -> Iterator[Place]:
        """Yield a temporary folder that becomes `final/` once it is whole.

        Any process may write there, through `staged`.
        """
        unfinished = self.path / "final.partial"
        self._finish_pending_move()
        storage.remove_tree(unfinished)
        if isinstance(unfinished, Path):
            unfinished.mkdir()
        yield unfinished
        self.check_owned()
        move(self.path, "final", "final-earlier")  # of a run that was killed just before its summary
        move(self.path, unfinished.name, "final")

    def retire_final(self, step: int) -> None:
        """Make room for the results of a longer run. After a crash in between, call it again."""
        self._finish_pending_move()
        # The summary goes first, since with it the run would pass for finished.
        move(self.path, "summary.json", f"summary-step-{step}", ".json")
        move(self.path, "final", f"final-step-{step}")

    def _finish_pending_move(self) -> None:
        self.check_owned()
        finish_move(self.path)

    def _replace(self, name: str, text: str) -> None:
        self.check_owned()
        data = text.encode(errors="backslashreplace")
        try:
            storage.with_retries(self.path, partial(storage.write_atomic, self.path / name, data))
        except OSError as error:
            raise storage.unusable(self.path, error) from None


def move(folder: Path | UPath, source: str, stem: str, suffix: str = "") -> None:
    """Rename `source`, if it exists, to `stem + suffix`, or to a numbered name if that is taken.

    A store can only copy and delete, so a note lets the next job finish the move.
    """
    if not storage.with_retries(folder, (folder / source).exists):
        return
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    target = next(name for name in names if not storage.with_retries(folder, (folder / name).exists))
    if isinstance(folder, Path):
        (folder / source).rename(folder / target)
        return
    storage.with_retries(
        folder, partial(storage.write_atomic, folder / _MOVE_NOTE, json.dumps([source, target]).encode())
    )
    finish_move(folder)


def finish_move(folder: Path | UPath) -> None:
    """Complete the move that the folder's note describes, if there is one. Only a store has such notes."""
    if not isinstance(folder, Path):
        storage.with_retries(folder, partial(_finish_move, folder))


def summary_if_complete(folder: Path, files: Sequence[str]) -> dict[str, Any] | None:
    """Return the summary of a local run, if it has finished and still has these files."""
    is_complete = all((folder / name).exists() for name in ("summary.json", *files))
    return read_json(folder / "summary.json") if is_complete else None


def _writable_folder(output_dir: str) -> Path:
    path = Path(output_dir).expanduser().resolve()
    if _RAY_COPY in path.parts:
        raise UserError(
            f"`output_dir` would be {path}, inside Ray's temporary copy of the working directory, and would vanish "
            "with it. Set `output_dir` to an absolute path that all nodes share."
        )
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to `output_dir` {path}: {nearest} is not a writable folder. Choose another.")
    return path


def _check_unused(path: Path | UPath, resumes: str | None) -> None:
    # A run that stopped before its first step leaves nothing worth keeping, so its folder may be used again.
    taken = [name for name in (*_RESULTS, *_SELECTIONS, "warnings.jsonl") if (path / name).exists()]
    taken += [PROGRESS for name in storage.names_in(path / PROGRESS) if not re.search(r"\.(partial|cut-\d+)$", name)]
    taken += [PROGRESS] * (path / PROGRESS).is_file()
    config = storage.read_if_there(path / "config.yaml")
    if config is None:
        taken += [name for name in EVALUATIONS if (path / name).exists()]
    if resumes is not None and (path / resumes).exists():
        taken = []
    if config is not None and not config.startswith(CONFIG_MARK.encode()):
        taken.append("config.yaml")
    if taken:
        raise UserError(f"{path} already holds {taken[0]}, which rloom will not overwrite. Set another `output_dir`.")


def _lock(path: Path | UPath, stack: ExitStack) -> Lease | None:
    busy = UserError(f"Another run is writing to {path}. Set another `output_dir`.")
    if isinstance(path, Path):
        path.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context((path / ".lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return None
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # some cluster file systems have no locks
    else:
        storage.check_reachable(path)
    lease = Lease(path / ".lease")
    if not lease.acquire():
        raise busy
    stack.callback(lease.release)
    return lease


def _open_logs(path: Path | UPath, lease: Lease | None, stack: ExitStack) -> Logs:
    if isinstance(path, Path):
        return Logs(Path(path))
    assert lease is not None
    return stack.enter_context(mirrored_logs(path, lease))


def _finish_move(folder: UPath) -> None:
    if (note := storage.read_if_there(folder / _MOVE_NOTE)) is None:
        return
    try:
        source, target = (folder / name for name in json.loads(note))
        if not source.parent == target.parent == (folder / "final").parent:
            raise ValueError
    except (ValueError, TypeError):
        raise UserError(f"{folder / _MOVE_NOTE} is damaged. Remove it, and check that `final` is whole.") from None
    keys = storage.keys_in(source)  # the model's config comes last and goes first
    for key in reversed(keys):
        folder.fs.cp_file(key, target.path + key.removeprefix(source.path))
    for key in keys:
        folder.fs.rm_file(key)
    folder.fs.rm_file((folder / _MOVE_NOTE).path)
