"""A run's folder, as a report reads it: live, crashed or finished. Reading changes nothing and takes no lock."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rloom.config.yaml_text import parse_yaml
from rloom.errors import UserError
from rloom.ranking.pairs import Values
from rloom.report.log import Log, Row, mapping, number
from rloom.runs import stores
from rloom.runs.folder import CONFIG_MARK

if TYPE_CHECKING:
    from upath import UPath

# No file names its command. So the first command that has one of these as a setting, a metric or a figure is taken.
_SIGNS = {
    "pipeline": {"stages"},
    "rloo": {"prompts_per_step", "completions/mean_length"},
    "reward": {"center_rewards_coefficient", "mean_reward"},
    "sft": {"optim", "learned_tokens"},
    "evaluate": {"policies", "comparisons"},
    "sample": {"keep_top", "best_of_n"},
    "score": {"reward_funcs", "responses"},
    "prepare": {"function"},
}


class Curve(NamedTuple):
    steps: Values
    values: Values


class Run:
    def __init__(self, path: Path | UPath, logs: Path | None = None) -> None:
        """`logs` is a nearer copy of the folder's JSONL files."""
        self.path, self._logs_folder = path, logs or path
        self._logs: dict[str, Log] = {}
        self._curves: dict[str, Curve] = {}
        self._faults: list[str] = []
        self.config = self._document("config.yaml", _settings)
        self.summary = self._document("summary.json", json.loads)
        rows = self.log("metrics.jsonl").rows()
        by_step = {step: row for row in rows if math.isfinite(step := number(row.get("step")))}
        self.metrics = [by_step[step] for step in sorted(by_step)]
        if lost := len(rows) - len(by_step):
            self._faults.append(f"Lines of metrics.jsonl that have no `step` of their own, and are left out: {lost}.")

    @cached_property
    def _initial(self) -> Row:
        """The figures of the evaluation before training. Until there is a summary, only its completions tell."""
        if self.summary:
            names = (name for name in self.summary if name.startswith("initial_"))
            return {name.removeprefix("initial_"): self.summary[name] for name in names}
        scores: dict[str, list[float]] = {}
        for row in self.log("eval_completions.jsonl").of_step(0):
            judged = {f"eval_judges/{name}/mean": score for name, score in mapping(row.get("judges")).items()}
            for name, score in ({"eval_reward": row.get("reward")} | judged).items():
                scores.setdefault(name, []).append(number(score))
        return {name: np.mean(known) for name, own in scores.items() if (known := list(filter(math.isfinite, own)))}

    @cached_property
    def command(self) -> str | None:
        for names in (self.config, self.metric_names, self.summary):
            for command, signs in _SIGNS.items():
                if not signs.isdisjoint(names):
                    return command
        return None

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
        """Where it was measured. An evaluation's figure from before training stands at step 0."""
        if name not in self._curves:
            rows = [row for row in ({"step": 0, name: self._initial.get(name)}, *self.metrics) if name in row]
            steps, values = np.array([[row["step"] for row in rows], [number(row[name]) for row in rows]], float)
            self._curves[name] = Curve(steps[~np.isnan(values)], values[~np.isnan(values)])
        return self._curves[name]

    def latest(self, name: str) -> float:
        values = self.curve(name).values
        return float(values[-1]) if len(values) else math.nan

    def last_evaluation(self, until: float = math.inf) -> int:
        """Its step. A step's line is written after its evaluation's rows, so those are whole."""
        steps = (row["step"] for row in reversed(self.metrics) if any(name.startswith("eval_") for name in row))
        return int(next((step for step in steps if not step > until), 0))

    def log(self, name: str) -> Log:
        if name not in self._logs:
            self._logs[name] = Log(self._logs_folder / name)
        return self._logs[name]

    def faults(self) -> Iterator[str]:
        """What could not be read so far."""
        yield from self._faults
        for name, log in self._logs.items():
            if log.damaged:
                yield f"Lines of {name} that are no JSON objects in UTF-8, and are left out: {len(log.damaged)}."

    def _document(self, name: str, parse: Callable[[bytes], Any]) -> Row:
        if (data := stores.read_if_there(self.path / name)) is None:
            return {}
        try:
            values = mapping(parse(data))
        except (ValueError, RecursionError, UserError):
            values = {}
        if not values:
            self._faults.append(f"{name} is damaged or not rloom's, and is left out.")
        return values


def _settings(data: bytes) -> Any:
    """A config of the user's own makes no folder a run."""
    text = data.decode("utf-8-sig")
    return parse_yaml(text, "config.yaml") if CONFIG_MARK in text else None
