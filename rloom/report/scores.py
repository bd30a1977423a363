"""Each reward by name, pass@k and the shares of solved prompts, as tiles, charts and tables."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rloom.intervals import is_binary
from rloom.report import curves, training
from rloom.report.page import Chart, Figure, Section, Series, Table, shown
from rloom.report.run import Row, Run, number, scores_of
from rloom.rewards import pass_rates
from rloom.runs.score_table import by_set, ks_of, score_table, sets_in

_SOLVED_COLOURS = {"always": 2, "sometimes": 0, "never": 4}
_INTERVALS = "With 95% intervals over prompts."
_PASS_METRIC = re.compile(r"(rewards/.+/)?(pass@\d+(_low|_high)?|solved/\w+)|(reward|rewards/.+/mean)_(low|high)")


def scores_table(title: str, rows: Sequence[Mapping[str, str]]) -> Table:
    """Lay out the rows of a `score_table`."""
    return Table(title, list(rows[0]), [list(row.values()) for row in rows], _INTERVALS, has_wide_cells=True)


def pass_chart(title: str, columns: Mapping[str, Row], prefix: str) -> Chart:
    """Chart pass@k against k, with a line for each of the `columns` that has several samples."""
    series = []
    for colour, (name, metrics) in enumerate(columns.items()):
        if len(ks := ks_of(list(metrics), prefix)) > 1:
            y, low, high = (
                [number(metrics.get(f"{prefix}pass@{k}{end}")) for k in ks] for end in ("", "_low", "_high")
            )
            series.append(Series(name, ks, y, "points", colour, (low, high)))
    caption = f"The chance that one of k samples is right. {_INTERVALS}"
    return Chart(title, "k", "pass@k", series, caption, percent="y", names_series=True)


class RunScores:
    """The parts of an RL run's page that show its rewards and pass rates."""

    def __init__(self, run: Run, completions: Sequence[Row]) -> None:
        """The logged `completions` tell what kind each reward is, which its mean does not."""
        self._run, scores = run, scores_of([completions])
        matches = (re.fullmatch(r"rewards/(.+)/mean", name, re.DOTALL) for name in run.metric_names)
        self._rewards = [match[1] for match in matches if match]
        total = self._values("reward")
        if len(self._rewards) == 1 and np.array_equal(self._values(f"rewards/{self._rewards[0]}/mean"), total):
            self._rewards = []
        self._verifiable = pass_rates.verifiable(scores, run.pass_threshold)
        self._shares = {name for name, own in scores.by_reward.items() if is_binary(own[~np.isnan(own)])}
        self._sets = list(sets_in(run.metric_names))

    def tiles(self) -> Iterator[Figure]:
        """Yield the tiles of each reward, of the total and of pass@n."""
        run, total = self._run, "Total reward" if self._rewards else "Reward"
        for label, metric, form in (*self._named(), (total, "reward", "")):
            yield curves.trend(run, metric, label, form)
            yield training.held_out(run, f"eval_{metric}", f"{label}, held-out", form)
        for prefix, label in self._verifiable.items():
            for k in ks_of(run.metric_names, f"eval_{prefix}")[-1:]:
                if k > 1 or not prefix:  # else it repeats its reward's mean
                    yield training.held_out(run, f"eval_{prefix}pass@{k}", f"Held-out {label}pass@{k}", ".1%")

    def changes(self) -> Iterator[str]:
        """Say how each reward has moved: on held-out prompts if there are any."""
        for name, metric, form in self._named():
            if len(values := self._values(f"eval_{metric}")) > 1:
                yield f"`{name}` went from {shown(values[0], form)} to {shown(values[-1], form)} on held-out prompts."
            elif len(values := self._values(metric)) > 1:
                moved = curves.change(values)
                yield f"`{name}` went from {shown(moved.before, form)} to {shown(moved.after, form)}."

    def reward_charts(self) -> list[Chart]:
        return [
            curves.over_steps(self._run, metric, f"Reward: {name}", "share" if form else "mean, before its weight")
            for name, metric, form in self._named()
        ]

    def section(self) -> Section:
        """Lay out the last evaluation's table, the solved shares and pass@k over time, and each set's curves."""
        run, step = self._run, self._run.last_evaluation()
        names = [name for name in run.metric_names if name.startswith("eval_")]
        last = {name: number(row.get(name)) for row in run.metrics if row["step"] == step for name in names}
        blocks: list[Chart | Table] = []
        if "eval_prompts" in last and (self._verifiable or self._sets):
            rows = score_table(by_set(last), self._rewards, self._verifiable)
            blocks.append(scores_table(f"Evaluation at step {step:,}", rows))
        for prefix, label in self._verifiable.items():
            evaluations = {"before training": run.initial, f"step {step:,}": last}
            blocks += [
                self._solved(prefix, f"Training prompts solved: {label}".strip(": ")),
                self._solved(f"eval_{prefix}", f"Held-out prompts solved: {label}".strip(": ")),
                self._passes(f"eval_{prefix}", f"Held-out {label}pass@k"),
                pass_chart(f"Held-out {label}pass@k against k", evaluations, f"eval_{prefix}"),
            ]
            for k in ks_of(names, f"eval_{prefix}")[-1:]:
                blocks.append(self._by_set(f"{prefix}pass@{k}", f"{label}pass@{k}", True))
        blocks += [self._by_set(metric, name, bool(form)) for name, metric, form in self._named()]
        blocks.append(self._by_set("reward", "Reward", False))
        return Section("Pass rates" if self._verifiable else "Held-out sets", blocks)

    def covered(self) -> list[str]:
        """Return the metrics, without `eval_`, that these parts show or leave out on purpose."""
        names = [name.removeprefix("eval_") for name in self._run.metric_names]
        of_sets = tuple(f"{name}_" for name in self._sets)
        pooled = {name for name in names if name in ("prompts", "reward") or re.fullmatch(r"rewards/.+/mean", name)}
        pooled |= set(filter(_PASS_METRIC.fullmatch, names))
        return [*pooled, *(prefix + name for prefix in of_sets for name in pooled)]

    def _named(self) -> list[tuple[str, str, str]]:
        """Return each reward's name, metric and format."""
        return [(name, f"rewards/{name}/mean", ".1%" * (name in self._shares)) for name in self._rewards]

    def _values(self, metric: str) -> curves.Values:
        return self._run.curve(metric).values

    def _solved(self, prefix: str, title: str) -> Chart:
        lines = curves.evaluations if prefix.startswith("eval_") else curves.lines
        series = [
            line
            for how, colour in _SOLVED_COLOURS.items()
            for line in lines(self._run.curve(f"{prefix}solved/{how}"), how, colour)
        ]
        caption = "By how many of a prompt's samples are right: all, some or none."
        return Chart(title, "step", "share of prompts", series, caption, percent="y")

    def _passes(self, prefix: str, title: str) -> Chart:
        ks = ks_of(self._run.metric_names, prefix)
        metrics = {f"pass@{k}": f"{prefix}pass@{k}" for k in sorted({*ks[:1], *ks[-1:]})}
        return self._with_intervals(title, metrics, True)

    def _by_set(self, metric: str, label: str, is_share: bool) -> Chart:
        return self._with_intervals(f"{label} by set", {name: f"eval_{name}_{metric}" for name in self._sets}, is_share)

    def _with_intervals(self, title: str, metrics: Mapping[str, str], is_share: bool) -> Chart:
        """Chart held-out metrics over the steps, with their intervals unless the evaluations are too many."""
        series = []
        for colour, (label, metric) in enumerate(metrics.items()):
            curve, low, high = self._run.curve(metric), self._values(f"{metric}_low"), self._values(f"{metric}_high")
            if len(low) == len(curve.values) < curves.MANY_EVALUATIONS:
                series.append(Series(label, *curve, "points", colour, (low, high)))
            else:
                series += curves.evaluations(curve, label, colour)
        caption = _INTERVALS * any(own.interval for own in series)
        unit = "share" if is_share else "mean"
        return Chart(title, "step", unit, series, caption, percent="y" * is_share, names_series=True)
