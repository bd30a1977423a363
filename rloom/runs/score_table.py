"""The table of rewards and pass rates, for the terminal and the report."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rloom.rewards.pass_rates import SOLVED

Metrics = Mapping[str, Any]  # None or NaN where nothing was measured

ALL_SETS = "all sets"


def score_table(
    columns: Mapping[str, Metrics], rewards: Sequence[str], verifiable: Mapping[str, str]
) -> list[dict[str, str]]:
    """Format the metrics of `pass_rates.score_metrics`, with a column for each system or set.

    The `rewards` lead by name, and the total follows. `verifiable` is as `pass_rates.verifiable` returns it.
    """
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    lines = [("prompts", "prompts", ",.0f"), *((name, f"rewards/{name}/mean", "z.3f") for name in rewards)]
    lines.append(("total reward" if rewards else "reward", "reward", "z.3f"))
    for prefix, label in verifiable.items():
        lines += [(f"{label}pass@{k}", f"{prefix}pass@{k}", ".1%") for k in ks_of(list(names), prefix)]
        lines += [(f"{label}{how} solved", f"{prefix}solved/{how}", ".1%") for how in SOLVED]
    return [
        {"": label} | {column: with_interval(metrics, name, form) for column, metrics in columns.items()}
        for label, name, form in lines
        if name in names
    ]


def ks_of(names: Sequence[str], prefix: str) -> list[int]:
    """Return each k for which `names` has the metric `prefix` + pass@k, in rising order."""
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(rf"{re.escape(prefix)}pass@(\d+)", name)))


def sets_in(names: Sequence[str]) -> Iterator[str]:
    """Yield the held-out sets that have metrics of their own among `names`."""
    matches = (re.fullmatch(r"eval_(.+)_pass@1", name, re.DOTALL) for name in names)
    return (match[1] for match in matches if match and f"eval_{match[1]}_prompts" in names)


def by_set(metrics: Metrics) -> dict[str, Metrics]:
    """Split an evaluation's metrics into the columns of `score_table`: each set's, and then the pooled ones."""
    prefixes = {name: f"eval_{name}_" for name in sets_in(list(metrics))}
    return {
        column: {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}
        for column, prefix in (prefixes | {ALL_SETS if prefixes else "held-out": "eval_"}).items()
    }


def with_interval(metrics: Metrics, name: str, form: str) -> str:
    """Format a metric, and its interval if it has one."""
    value, low, high = (formatted(metrics.get(name + ending), form) for ending in ("", "_low", "_high"))
    return value if low == "-" else f"{value} ({low} to {high})"


def formatted(value: float | None, form: str) -> str:
    return "-" if value is None or math.isnan(value) else format(value, form)
