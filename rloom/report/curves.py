"""From a metric to a chart: smoothing, thinning, and whether it has moved by more than its noise."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from rloom.algorithms.preferences.pairs import Values
from rloom.report.page import Chart, Figure, Mark, Series, shown
from rloom.report.run import Curve, Run, evenly

BUCKETS = 400  # about as many as a chart has pairs of pixels
_SMOOTHED_FROM = 12  # points
MANY_EVALUATIONS = 60  # fewer are shown as they are
_NARROWEST, _WIDEST = 3, 50  # steps that stand for the start or the end of a run
_BARS, _DOTS = 40, 3000


class Change(NamedTuple):
    """The change of a metric between two means, with its margin of noise."""

    before: float
    after: float
    margin: float  # half the 95% interval of the difference; NaN if there is too little to tell
    size: int  # on either side

    @property
    def side(self) -> int:
        """1 for a rise and -1 for a fall that noise does not explain."""
        return int(self.after - self.before > self.margin) - int(self.before - self.after > self.margin)

    def __str__(self) -> str:
        return f"from {shown(self.before)} to {shown(self.after)}"


def change(values: Values) -> Change:
    """Compare the first fifth of the steps with the last, by Student's t-test."""
    if len(values) < 2 * _NARROWEST:
        return Change(values[0], values[-1], math.nan, 1) if len(values) else Change(math.nan, math.nan, math.nan, 0)
    count = min(_WIDEST, max(_NARROWEST, len(values) // 5))
    first, last = values[:count], values[-count:]
    margin = special.stdtrit(2 * count - 2, 0.975) * math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
    return Change(first.mean(), last.mean(), margin, count)


def paired_change(before: Values, after: Values) -> Change:
    """Compare two measurements of the same items, by a paired t-test."""
    margin = special.stdtrit(len(after) - 1, 0.975) * (after - before).std(ddof=1) / math.sqrt(len(after))
    return Change(before.mean(), after.mean(), margin, len(after))


def trend(run: Run, name: str, label: str, form: str = "") -> Figure:
    """Make the tile of a metric's mean at the end of the run, and at its start."""
    moved = change(run.curve(name).values)
    return Figure(label, shown(moved.after, form), f"from {shown(moved.before, form)}")


def smoothed(values: Values) -> Values:
    """A centred mean over a fortieth of the run, and over at least five steps."""
    if len(values) < _SMOOTHED_FROM:
        return values
    # Not by cumulative sums, in which one huge value would wipe out the digits of all that follow.
    window = np.ones(2 * min(250, max(2, len(values) // 80)) + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def thinned(values: Values) -> NDArray[np.int64]:
    """Return the indices of the ends, and of each bucket's lowest and highest value, so that no spike is lost."""
    if len(values) <= 2 * BUCKETS:
        return np.arange(len(values))
    size = math.ceil(len(values) / BUCKETS)
    buckets = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    starts = np.arange(0, len(values), size)
    return np.unique([0, *starts + buckets.argmin(axis=1), *starts + buckets.argmax(axis=1), len(values) - 1])


def lines(curve: Curve, name: str, colour: int = 0, smoothed_from: int = _SMOOTHED_FROM) -> list[Series]:
    """Return a metric's series: the smoothed line in front of what was measured."""
    steps, values = curve
    if len(values) < smoothed_from:
        return [Series(name, steps, values, "points", colour)]
    kept, even = thinned(values), evenly(range(len(values)), BUCKETS)
    return [
        Series(name, steps[kept], values[kept], "faint", colour),
        Series(name, steps[even], smoothed(values)[even], "line", colour),
    ]


def evaluations(curve: Curve, name: str, colour: int) -> list[Series]:
    """Return a held-out metric's series, smoothed only if there are many evaluations."""
    return lines(curve, name, colour, MANY_EVALUATIONS)


def over_steps(run: Run, name: str, title: str, unit: str, caption: str = "", marks: Sequence[Mark] = ()) -> Chart:
    """Chart a metric in training and, if evaluations have it, on held-out rows."""
    series = [*lines(run.curve(name), "training"), *evaluations(run.curve(f"eval_{name}"), "held-out", 1)]
    return Chart(title, "step", unit, series, caption, marks, percent="y" * (unit == "share"))


def histogram(title: str, x: str, samples: Mapping[str, Sequence[float]], caption: str = "") -> Chart:
    """Chart the distribution of each sample as shares, in the same bins."""
    known = {name: [value for value in values if math.isfinite(value)] for name, values in samples.items()}
    pooled = np.array([value for values in known.values() for value in values])
    low, high = (pooled.min(), pooled.max()) if len(pooled) else (0.0, 1.0)
    room = 0.5 * max(1.0, abs(high)) * (high - low <= 1e-9 * abs(high))  # equal values still need a bin
    edges = np.linspace(low - room, high + room, min(_BARS, max(9, int(2 * math.sqrt(len(pooled))))) + 1)
    series = [
        Series(name, (edges[1:] + edges[:-1]) / 2, np.histogram(values, edges)[0] / len(values), "bars", colour)
        for colour, (name, values) in enumerate(known.items())
        if values
    ]
    return Chart(title, x, "share", series, caption, percent="y")


def dots(name: str, pairs: Sequence[tuple[float, float]], colour: int = 0) -> Series:
    """Return a scatter series of evenly spaced (x, y) pairs."""
    x, y = np.array(evenly(pairs, _DOTS), float).reshape(-1, 2).T
    return Series(name, x, y, "dots", colour)
