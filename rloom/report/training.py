"""What the pages of all training jobs have: times, warnings, recoveries and every other metric."""

import math
from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from rloom.algorithms.preferences.pairs import Values
from rloom.report import curves
from rloom.report.page import Cell, Chart, Figure, Finding, Mark, Section, Series, Table, shown
from rloom.report.run import Run, evenly, mapping, number

LEARNING = "Is it learning?"
_OF_CALLS = "Of a role's mean worker, from 0.1% up. Roles overlap."
_MOST_EVENTS, _MOST_MARKS, _MOST_METRICS = 200, 20, 60
_SLIGHT = 0.001  # calls below this share of the time, such as a new worker's handshake, are left out


def verdict(side: int, detail: str, question: str = LEARNING) -> Finding:
    """Answer a question by the sign of `side`: yes, no, or for 0 not clearly."""
    if side:
        return Finding(question, "Yes", "good", detail) if side > 0 else Finding(question, "No", "bad", detail)
    return Finding(question, "Not clearly", "caution", f"{detail} That may be noise.")


def too_early(run: Run) -> Finding:
    """Return the finding for a run with too few steps to tell whether it is learning."""
    return Finding(LEARNING, "Too early to tell", "plain", f"Steps so far: {run.last_step}.")


def held_out(run: Run, name: str, label: str, form: str = "") -> Figure:
    """Make the tile of a held-out metric: its latest value, and its first."""
    values = run.curve(name).values
    return Figure(label, shown(run.latest(name), form), f"from {shown(values[0], form)}" if len(values) > 1 else "")


def duration(run: Run) -> Figure:
    """Make the tile of the total and the median step time."""
    times = run.curve("step_time").values
    if not len(times):
        return Figure("Time", "-")
    return Figure("Time", str(timedelta(seconds=round(min(times.sum(), 1e12)))), f"{shown(np.median(times))} s a step")


def marks(run: Run) -> list[Mark]:
    """Return chart marks for the run's recoveries, changes, warnings and best step."""
    events = [(row.get("step"), "recovery") for row in run.log("recoveries.jsonl").rows()]
    events += [(change.get("after_step"), "change") for change in run.changes]
    events += [(row.get("step"), str(row.get("kind"))) for row in run.log("warnings.jsonl").rows()]
    events += [(run.summary.get("best_step"), "best")] * (run.summary.get("best_step") != run.last_step)
    labels: dict[float, dict[str, None]] = {}
    for step, label in events:
        if math.isfinite(number(step)):
            labels.setdefault(number(step), {})[label] = None
    return evenly([Mark(step, ", ".join(step_labels)) for step, step_labels in labels.items()], _MOST_MARKS)


def warnings(run: Run) -> Section:
    """Lay out the run's latest warnings."""
    rows = run.log("warnings.jsonl").rows()
    cells: list[list[str | Cell]] = [
        [shown(number(row.get("step")), ",.0f"), Cell(str(row.get("kind")), tone="caution"), str(row.get("message"))]
        for row in rows[-_MOST_EVENTS:]
    ]
    return Section("Warnings", [Table("", ["Step", "Kind", "Message"], cells, _the_last(len(rows)), has_prose=True)])


def closing_sections(run: Run, charted: Sequence[str]) -> list[Section]:
    """Lay out the changes, times and recoveries, and the metrics that are not among those `charted` already."""
    return [*_changes(run), _times(run), _recoveries(run), _other_metrics(run, charted)]


def _changes(run: Run) -> list[Section]:
    cells: list[list[str | Cell]] = []
    for change in run.changes:
        step = shown(number(change.get("after_step")), ",.0f")
        values = mapping(change.get("settings")) | {"learning rate of the step": change.get("learning_rate")}
        for key, pair in values.items():
            before, after = (mapping(pair).get(side) for side in ("from", "to"))
            cells.append([step, key, *("unset" if value is None else str(value)[:300] for value in (before, after))])
    table = Table("", ["After step", "Setting", "From", "To"], cells[-_MOST_EVENTS:], _the_last(len(cells)))
    return [Section("Changes", [table])] if cells else []


def _times(run: Run) -> Section:
    timed = [row for row in run.metrics if number(row.get("step_time")) > 0]
    if not timed:
        return Section("Time", [])

    def column(name: str) -> Values:
        return np.nan_to_num([number(row.get(name)) for row in timed])

    phases = {name.removeprefix("time/"): column(name) for name in run.metric_names if name.startswith("time/")}
    # Jobs whose step is one call on one role do not time it apart.
    rest = "other" if "train" in phases else "train"
    phases[rest] = np.maximum(column("step_time") - sum(phases.values()), 0) + phases.get(rest, 0)
    phases = dict(sorted(phases.items(), key=lambda entry: -entry[1].sum()))
    starts = np.unique(np.linspace(0, len(timed), curves.BUCKETS // 2, endpoint=False).astype(int))
    sizes, total = np.diff(starts, append=len(timed)), sum(seconds.sum() for seconds in phases.values())
    stack = [
        Series(name, column("step")[starts], np.add.reduceat(seconds, starts) / sizes, "stack", colour)
        for colour, (name, seconds) in enumerate(phases.items())
    ]
    shares = [
        [name, shown(seconds.sum() / total, ".1%"), shown(seconds.sum(), ",.1f"), shown(seconds.mean(), ",.3f")]
        for name, seconds in phases.items()
    ]
    busy = [
        [name.removeprefix("busy/"), shown(seconds.sum() / total, ".1%"), shown(seconds.mean(), ",.3f")]
        for name, seconds in sorted((name, column(name)) for name in run.metric_names if name.startswith("busy/"))
        if seconds.sum() >= _SLIGHT * total
    ]
    caption = f"Means over about {sizes.mean():.0f} steps." if sizes.mean() > 1.5 else ""
    return Section(
        "Time",
        [
            Chart("Where the time went", "step", "seconds", stack, caption),
            Table("By phase", ["Phase", "Share", "Seconds", "Per step"], shares),
            _idle(run),
            Table("By role and call", ["Call", "Share", "Per step"], busy, _OF_CALLS),
            curves.over_steps(run, "tokens_per_second", "Throughput", "tokens per second"),
        ],
    )


def _idle(run: Run) -> Chart:
    names = [name for name in run.metric_names if name.startswith("idle/")]
    if len(names) == 2:  # a lone role is all there is
        names = [name for name in names if name != "idle/all"]
    labels = {name: "all at once" if name == "idle/all" else name.removeprefix("idle/") for name in names}
    series = [curves.lines(run.curve(name), labels[name], colour)[-1] for colour, name in enumerate(names)]
    return Chart("Idle workers", "step", "share of the step", series, percent="y")


def _recoveries(run: Run) -> Section:
    rows = run.log("recoveries.jsonl").rows()
    cells: list[list[str | Cell]] = [
        [
            shown(number(row.get("step")), ",.0f"),
            Cell(str(row.get("kind")), str(row.get("time") or "")),
            str(row.get("role") or "-"),
            Cell("recovered", tone="good") if row.get("recovered") else Cell("gave up", tone="bad"),
            shown(number(row.get("seconds")), ",.0f"),
            shown(number(row.get("steps_lost")), ",.0f"),
            str(row.get("cause") or "").strip().partition("\n")[0][:500],
        ]
        for row in rows[-_MOST_EVENTS:]
    ]
    headings = ["Step", "Failure", "Role", "Outcome", "Seconds", "Steps lost", "Cause"]
    return Section("Recoveries", [Table("", headings, cells, _the_last(len(rows)))], "No worker had to be replaced.")


def _the_last(count: int) -> str:
    return f"The last {_MOST_EVENTS} of {count:,}." if count > _MOST_EVENTS else ""


def _other_metrics(run: Run, charted: Sequence[str]) -> Section:
    names = dict.fromkeys(name.removeprefix("eval_") for name in run.metric_names)
    left_out = {*charted, "epoch", "num_tokens", "tokens_per_second"}
    wanted = [name for name in names if name not in left_out and not name.startswith(("time/", "busy/", "idle/"))]
    charts: list[Chart] = []
    constants = []
    for name in wanted:
        values = np.concatenate([run.curve(name).values, run.curve(f"eval_{name}").values])
        if len(values) and (values == values[0]).all():
            constants.append([name, shown(values[0])])
        elif len(charts) < _MOST_METRICS:
            charts.append(curves.over_steps(run, name, name, ""))
    return Section("Other metrics", [*charts, Table("With one value", ["Metric", "Value"], constants)], folded=True)
