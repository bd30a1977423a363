"""What a tracker's process is told, and what each tracker has to do with it."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

Outcome = Literal["finished", "stopped", "failed"]
# The clients read these when they are imported. The user's own settings go first.
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_REPORTING": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}
PROJECT = "rloom"  # unless the tracker's own variable names another


@dataclass(frozen=True)
class Run:
    """The description of a run that a tracker's client is opened with."""

    id: str  # stays the same when the run is resumed
    name: str
    command: str
    settings: dict[str, Any]  # by dotted key, and without secrets
    folder: Path  # local, and this tracker's alone
    timeout: float


@dataclass(frozen=True)
class Table:
    """A table of samples, in plain values that every tracker takes."""

    columns: list[str]
    rows: list[list[Any]]

    def as_csv(self) -> str:
        """The table as CSV. A text that a spreadsheet would run as a formula gets an apostrophe before it."""

        def cell(value: Any) -> Any:
            return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[-+=@]", value) else value

        # All text is quoted, for the spreadsheets that also split at a semicolon.
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(cell, row) for row in (self.columns, *self.rows))
        return text.getvalue()


@dataclass(frozen=True)
class Entry:
    """The metrics and tables of one step."""

    step: int
    metrics: dict[str, float]  # finite
    tables: dict[str, Table]

    @property
    def metrics_in_sections(self) -> dict[str, float]:
        """The metrics as TRL names them for the trackers that group their charts by prefix."""
        return {
            f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
            for name, value in self.metrics.items()
        }


class Client(Protocol):
    """The interface that each tracker's client implements."""

    link: str | None  # to the run's page, if it has one

    def __init__(self, run: Run) -> None: ...

    def log(self, entry: Entry) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


@dataclass(frozen=True)
class Reply:
    """A tracker process's answer to one request."""

    link: str | None = None
    error: str | None = None
