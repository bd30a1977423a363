"""A report's samples, as tables of plain values that every tracker takes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rloom.runs.reports import Report
from rloom.tracking.client import Table

_MOST_ROWS = 64
_COLUMNS = ("prompt", "completion", "reward", "advantage", "ended")


def tables_of(report: Report) -> dict[str, Table]:
    """RLOO's completions, or else whatever samples the job shows, such as a reward model's scored pairs."""
    if (logged := report.logged_rows().get("completions.jsonl")) is not None:
        name, rows = "completions", [_completion(row) for row in itertools.islice(logged, _MOST_ROWS)]
    else:
        name, rows = "samples", report.samples(_MOST_ROWS)
    if not rows:
        return {}
    return {name: Table(["step", *rows[0]], [[report.step, *map(_cell, row.values())] for row in rows])}


def _completion(row: Mapping[str, Any]) -> dict[str, Any]:
    each = {f"rewards/{name}": value for name, value in row["rewards"].items()}
    each |= {f"judges/{name}": value for name, value in row.get("judges", {}).items()}
    return {column: row[column] for column in _COLUMNS if column in row} | each


def _cell(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Sequence) and not isinstance(value, str):
        value = "\n".join(f"{message['role']}: {message['content']}" for message in value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()  # data may hold half a surrogate pair
    return None if isinstance(value, float) and not math.isfinite(value) else value
