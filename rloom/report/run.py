"""Finding and reading a run's folder: live, crashed or finished. Reading changes nothing and takes no lock."""

from __future__ import annotations

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rloom import storage
from rloom.algorithms.preferences.pairs import Values
from rloom.config.files import parse_yaml
from rloom.errors import UserError, suggest
from rloom.rewards.functions import Scores
from rloom.rewards.pass_rates import DEFAULT_THRESHOLD, evaluation_metrics
from rloom.runs.folder import CONFIG_MARK, RUN_RECORD, TRAINING_RECORD

if TYPE_CHECKING:
    from upath import UPath

Row = dict[str, Any]
Item = TypeVar("Item")

READ_AT_MOST = 2**24  # bytes, roughly, of a file of samples
_PLACES = 50  # the number of offsets at which a longer file is read
_NUMBERS = (float, int)
_FIRST_BLOCK, _LARGEST_BLOCK = 2**16, 2**23

# `progress/` names a run's command. A folder without that gets the first command that has one of these as a setting, a
# metric or a key of the summary.
_COMMAND_KEYS = {
    "pipeline": {"stages"},
    "distill": {"teacher_model_name_or_path"},
    "dpo": {"precompute_ref_log_probs", "rewards/margins"},
    "grpo": {"scale_rewards"},
    "rloo": {"prompts_per_step", "completions/mean_length"},
    "reward": {"center_rewards_coefficient", "mean_reward"},
    "sft": {"optim", "learned_tokens"},
    "evaluate": {"policies", "comparisons"},
    "sample": {"keep_top", "best_of_n"},
    "score": {"reward_funcs", "responses"},
    "prepare": {"function"},
}


def number(value: Any) -> float:
    """Convert a stored value to a float: NaN for null, and for whatever else is not a finite number."""
    return float(value) if isinstance(value, _NUMBERS) and abs(value) < 1e150 else math.nan


def mapping(value: Any) -> Row:
    """Return the value if it is a dict, or else an empty one."""
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    """Return the value if it is a list, or else an empty one."""
    return value if isinstance(value, list) else []


def evenly(items: Sequence[Item], most: int) -> list[Item]:
    """Pick at most `most` evenly spaced items, including the first and the last."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def scores_of(groups: Sequence[Sequence[Row]]) -> Scores:
    """Rebuild the scores of logged completions, from groups of equal size."""
    rewards = [[mapping(row.get("rewards")) for row in group] for group in groups]
    names = dict.fromkeys(name for group in rewards for own in group for name in own)
    by_reward = {name: np.array([[number(own.get(name)) for own in group] for group in rewards]) for name in names}
    return Scores(np.array([[number(row.get("reward")) for row in group] for group in groups]), by_reward)


class Log:
    """A reader of a run's JSONL file, which may be torn, still growing, in an object store, or many gigabytes long.

    It reads the file up to the length that it had when the reader was made. A missing file is empty.
    """

    def __init__(self, file: Path | UPath) -> None:
        self._file, self.size, self.changed = file, 0, 0.0
        self.damaged: set[int] = set()  # the offsets of the lines that were skipped
        with suppress(FileNotFoundError):
            status = file.stat()
            self.size, self.changed = status.st_size, status.st_mtime

    @property
    def is_long(self) -> bool:
        return self.size > READ_AT_MOST

    def rows(self) -> list[Row]:
        return [row for _, row in self._rows_from(0)]

    def sample_rows(self) -> list[Row]:
        """Return all rows, or of a long file some from evenly spaced offsets."""
        numbers = itertools.count()
        return [row for [row] in self.sample_groups(lambda _: next(numbers))]

    def sample_groups(self, key: Callable[[Row], Any]) -> list[list[Row]]:
        """Like `sample_rows`, but in whole runs of consecutive rows that have the same key."""
        if not self.is_long:
            return [list(rows) for _, rows in itertools.groupby(self.rows(), key)]
        share, runs, reached = READ_AT_MOST // _PLACES, [], 0
        for start in np.linspace(0, self.size - share, _PLACES).astype(int).tolist():
            groups = itertools.groupby(self._rows_from(max(start, reached)), lambda entry: key(entry[1]))
            if start > reached:
                next(groups, None)  # it may have begun earlier
            for count, (_, entries) in enumerate(groups):
                offsets, rows = zip(*entries, strict=True)
                reached = offsets[0]
                if count and reached >= start + share:
                    break
                runs.append(list(rows))
            else:
                break
        return runs

    def of_step(self, step: float) -> list[Row]:
        """Return the rows of one step, up to the limit on bytes. The file is in the order of its steps."""

        def step_at(offset: int) -> float:
            return next((number(row.get("step")) for _, row in self._rows_from(offset)), math.inf)

        start = bisect.bisect_left(range(self.size), step, key=step_at) if self.is_long else 0
        rows = []
        for offset, row in self._rows_from(start):
            if offset >= start + READ_AT_MOST or number(row.get("step")) > step:
                break
            rows += [row] * (row.get("step") == step)
        return rows

    def _rows_from(self, start: int) -> Iterator[tuple[int, Row]]:
        """Yield the offset and the row of each line that starts at `start` or later."""
        offset = max(0, start - 1)
        for line in self._lines(offset):
            if offset >= start and line.strip():
                try:
                    row = json.loads(line.decode(errors="replace").removeprefix("\ufeff"))
                except (ValueError, RecursionError):
                    row = None
                if isinstance(row, dict):
                    yield offset, row
                elif offset + len(line) < self.size or b"\r" in line:  # else it is being written, or was torn
                    self.damaged.add(offset)
            offset += len(line) + 1

    def _lines(self, offset: int) -> Iterator[bytes]:
        rest, size = b"", _FIRST_BLOCK
        while offset < self.size and (block := self._read(offset, min(size, self.size - offset))):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
            offset, size = offset + len(block), min(2 * size, _LARGEST_BLOCK)
        yield rest

    def _read(self, start: int, size: int) -> bytes:
        # By ranges, since an open object would fail once a live run has uploaded a longer one.
        if not isinstance(self._file, Path):
            return self._file.fs.cat_file(self._file.path, start=start, end=start + size)
        with self._file.open("rb") as file:
            file.seek(start)
            return file.read(size)


class Curve(NamedTuple):
    """One metric's values, and the steps at which they were measured."""

    steps: Values
    values: Values


class Run:
    """A read-only view of a run's folder: its config, summary, metrics and logs."""

    def __init__(self, path: Path | UPath, logs: Path | None = None) -> None:
        """`logs` is a nearer copy of the folder's JSONL files."""
        self.path, self._logs_folder = path, logs or path
        self._logs: dict[str, Log] = {}
        self._curves: dict[str, Curve] = {}
        self._read_errors: list[str] = []
        self.config = self._document("config.yaml", _settings)
        self.summary = self._document("summary.json", json.loads)
        rows = self.log("metrics.jsonl").rows()
        by_step = {step: row for row in rows if math.isfinite(step := number(row.get("step")))}
        self.metrics = [by_step[step] for step in sorted(by_step)]
        if lost := len(rows) - len(by_step):
            self._read_errors.append(
                f"Lines of metrics.jsonl that have no `step` of their own, and are left out: {lost}."
            )

    @cached_property
    def initial(self) -> Row:
        """The metrics of the evaluation before training. Until there is a summary, they come from its completions."""
        if self.summary:
            names = (name for name in self.summary if name.startswith("initial_"))
            return {name.removeprefix("initial_"): self.summary[name] for name in names}
        rows = self.log("eval_completions.jsonl").of_step(0)
        scores: dict[str, list[float]] = {}
        for row in rows:
            for name, score in mapping(row.get("judges")).items():
                scores.setdefault(f"eval_judges/{name}/mean", []).append(number(score))
        means = {
            name: np.mean(known) for name, values in scores.items() if (known := list(filter(math.isfinite, values)))
        }
        # A live run may be writing a prompt's rows, and so have fewer of them.
        groups = [list(own) for _, own in itertools.groupby(rows, lambda row: row.get("row"))]
        if not (groups := [group for group in groups if len(group) == len(groups[0])]):
            return means
        sets = [str(group[0].get("set")) for group in groups] if "set" in rows[0] else []
        return means | evaluation_metrics(scores_of(groups), self.pass_threshold, sets)

    @property
    def pass_threshold(self) -> float:
        return number(self.config.get("pass_threshold", DEFAULT_THRESHOLD))

    @cached_property
    def command(self) -> str | None:
        """The command that made the run, or None if the folder is not a run's."""
        for name in (TRAINING_RECORD, RUN_RECORD):
            with suppress(ValueError, RecursionError, KeyError, TypeError):
                return str(json.loads(storage.read_if_there(self.path / name) or "")["identity"]["command"])
        for names in (self.config, self.metric_names, self.summary):
            for command, keys in _COMMAND_KEYS.items():
                if not keys.isdisjoint(names):
                    return command
        return None

    @cached_property
    def changes(self) -> list[Row]:
        """The changes that a training run was resumed with."""
        with suppress(ValueError, RecursionError):
            record = mapping(json.loads(storage.read_if_there(self.path / TRAINING_RECORD) or ""))
            return list(map(mapping, listed(record.get("changes"))))
        return []

    @property
    def name(self) -> str:
        return str(self.config.get("run_name") or self.path.name)

    @cached_property
    def metric_names(self) -> list[str]:
        return [name for name in dict.fromkeys(itertools.chain.from_iterable(self.metrics)) if name != "step"]

    @property
    def last_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def curve(self, name: str) -> Curve:
        """Return a metric at the steps where it was measured. The evaluation before training stands at step 0."""
        if name not in self._curves:
            rows = [row for row in ({"step": 0, name: self.initial.get(name)}, *self.metrics) if name in row]
            steps, values = np.array([[row["step"] for row in rows], [number(row[name]) for row in rows]], float)
            self._curves[name] = Curve(steps[~np.isnan(values)], values[~np.isnan(values)])
        return self._curves[name]

    def latest(self, name: str) -> float:
        """Return a metric's last value, or NaN if it has none."""
        values = self.curve(name).values
        return float(values[-1]) if len(values) else math.nan

    def last_evaluation(self, until: float = math.inf) -> int:
        """Return the step of the last evaluation up to `until`, or 0.

        A step's line is written after its evaluation's rows, so those are whole.
        """
        steps = (row["step"] for row in reversed(self.metrics) if any(name.startswith("eval_") for name in row))
        return int(next((step for step in steps if not step > until), 0))

    def log(self, name: str) -> Log:
        if name not in self._logs:
            self._logs[name] = Log(self._logs_folder / name)
        return self._logs[name]

    def faults(self) -> Iterator[str]:
        """Yield a notice for whatever could not be read so far."""
        yield from self._read_errors
        for name, log in self._logs.items():
            if log.damaged:
                yield f"Lines of {name} that are no JSON objects in UTF-8, and are left out: {len(log.damaged)}."

    def _document(self, name: str, parse: Callable[[bytes], Any]) -> Row:
        if (data := storage.read_if_there(self.path / name)) is None:
            return {}
        try:
            values = mapping(parse(data))
        except (ValueError, RecursionError, UserError):
            values = {}
        if not values:
            self._read_errors.append(f"{name} is damaged or not rloom's, and is left out.")
        return values


def place_of(name: str, subject: str) -> Path | UPath:
    """Resolve `name` to a local path, or to one in a store that is reachable. Errors call it `subject`."""
    name = name.removeprefix("file://")
    if "://" not in name:
        return Path(name).expanduser().resolve()
    try:
        place = storage.location(name)
        storage.check_reachable(place)
    except UserError as error:
        raise UserError(str(error).replace("`output_dir`", subject)) from None
    return place


def find_run(name: str) -> Run:
    """Open the run that the user named. Raises a `UserError`, with a nearby run if there is one."""
    path = place_of(name, "RUN")
    if not path.exists():
        hint = suggest(path.name, storage.names_in(path.parent)) or " Name a run's `output_dir`."
        raise UserError(f"There is no folder {path}.{hint}")
    if path.is_dir() and (run := Run(path)).command:
        return run
    near = [path.parent, *(path / child for child in reversed(storage.names_in(path)[-50:]))]
    other = next((place for place in near if place.is_dir() and Run(place).command), None)
    hint = (
        f"Did you mean {other}?" if other else "Name a run's `output_dir`, which has the config.yaml that rloom wrote."
    )
    raise UserError(f"{path} is no run's folder. {hint}")


def _settings(data: bytes) -> Any:
    """Parse a config.yaml that rloom wrote. A config of the user's own does not make a folder a run."""
    text = data.decode("utf-8-sig")
    return parse_yaml(text, "config.yaml") if CONFIG_MARK in text else None
