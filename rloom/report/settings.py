"""A run's settings and the fate of its rows, as tables."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rloom.config.services import may_be_secret, without_secrets
from rloom.report.cards import text_of
from rloom.report.log import mapping, number
from rloom.report.page import Section, Table, shown
from rloom.report.run import Run

# A report gets passed around more freely than its folder, and these hold whatever the user put there.
_HANDED_ON = re.compile(r"(?s)(?:kwargs|request|runtime_env|vars)\.(.*)")


def flat_settings(run: Run) -> dict[str, str]:
    return dict(_flattened(run.config))


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        if "env_vars." in name or ((argument := _HANDED_ON.search(name)) and may_be_secret(argument[1], value)):
            yield name, "(hidden)"
        elif isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, list):
            yield name, without_secrets(", ".join(map(text_of, value))) or "[]"
        elif value is not None:
            yield name, without_secrets(text_of(value))


def settings_section(run: Run) -> Section:
    counts = []
    for prefix, label in (("", "Rows"), ("eval_", "Held-out rows")):
        found = {f"{label} {name}": run.summary.get(f"{prefix}rows_{name}") for name in ("read", "used", "truncated")}
        skipped = mapping(run.summary.get(f"{prefix}rows_skipped"))
        found |= {f"{label} skipped: {reason}": count for reason, count in skipped.items()}
        counts += [[name, shown(number(count), ",.0f")] for name, count in found.items() if count is not None]
    settings = Table("Settings", ["Key", "Value"], list(flat_settings(run).items()))
    return Section("Data and settings", [Table("Data", ["", "Count"], counts), settings], folded=True)
