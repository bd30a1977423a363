"""The callback that passes a training run on to the trackers of `report_to`."""

from __future__ import annotations

import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rloom.config.public import public_settings
from rloom.config.schema import TrainingConfig
from rloom.errors import UserError, first_line
from rloom.runs.logs import PROGRESS
from rloom.runs.reports import Callback, Report
from rloom.runs.stores import staged
from rloom.tracking.client import TRACKERS, Entry, Outcome, Run, Table
from rloom.tracking.connection import Connection
from rloom.tracking.tables import tables_of

if TYPE_CHECKING:
    from pathlib import Path

    from upath import UPath

    from rloom.runs.folder import RunFolder

log = logging.getLogger("rloom.tracking")

_RECORD = f"{PROGRESS}/trackers.json"
_TABLES_PER_RUN = 50  # of each kind: trackers store each as a file of its own, and slow down with thousands


class Trackers(Callback):
    def __init__(self, connections: Mapping[str, Connection], steps: int) -> None:
        self._connections, self._steps = connections, steps
        self._tables: dict[str, Table] = {}
        self._last_tables: dict[str, int] = {}

    def on_evaluation(self, report: Report) -> None:
        """A later evaluation's figures come again with its step."""
        if self._connections:
            self._add_tables(report, "eval_")
            if report.step == 0:
                self._send(report)

    def on_step(self, report: Report) -> None:
        if self._connections:
            self._add_tables(report, "")
            self._send(report)

    def summary(self) -> dict[str, Any]:
        """For `summary.json` and the model card: each tracker's link to the run, or its id."""
        places = {name: place for name, own in self._connections.items() if (place := own.place())}
        return {"trackers": places} if places else {}

    def _add_tables(self, report: Report, prefix: str) -> None:
        since = report.step - self._last_tables.get(prefix, -math.inf)
        if since >= self._steps / _TABLES_PER_RUN or report.step == self._steps:
            self._last_tables[prefix] = report.step
            self._tables |= {prefix + name: table for name, table in tables_of(report).items()}

    def _send(self, report: Report) -> None:
        metrics = {name: float(value) for name, value in report.metrics.items() if math.isfinite(value)}
        entry, self._tables = Entry(report.step, metrics, self._tables), {}
        for connection in self._connections.values():
            connection.send(entry)


@contextmanager
def tracking(config: TrainingConfig, folder: RunFolder[UPath]) -> Iterator[Trackers]:
    """The trackers start in the background, and have `tracker_timeout` in all to finish."""
    assert config.max_steps is not None
    connections: dict[str, Connection] = {}
    with ExitStack() as stack:
        if config.report_to:
            home, run_id, settings = stack.enter_context(_home(folder.path)), _run_id(folder), public_settings(config)
            title = config.run_name or folder.path.name
            for name in config.report_to:
                run = Run(run_id, title, config.command, settings, home / name, config.tracker_timeout)
                connections[name] = Connection(TRACKERS[name], run)
                stack.callback(connections[name].end)
        outcome: Outcome = "failed"
        try:
            yield Trackers(connections, config.max_steps)
            outcome = "finished"
        except KeyboardInterrupt:
            outcome = "stopped"
            raise
        finally:
            deadline = time.monotonic() + config.tracker_timeout
            for connection in connections.values():
                connection.send(outcome)
            for connection in connections.values():
                connection.wait(deadline)


def _run_id(folder: RunFolder[UPath]) -> str:
    with suppress(UserError):  # a damaged record costs no more than a new run in the tracker
        if re.fullmatch(r"[0-9a-f]{32}", earlier := str((folder.read_json(_RECORD) or {}).get("id"))):
            return earlier
    run_id = os.urandom(16).hex()
    folder.write_json(_RECORD, {"id": run_id})
    return run_id


@contextmanager
def _home(run: UPath) -> Iterator[Path]:
    """The clients need a local folder. An object store gets its content when the job ends, however that goes."""
    destination = run / "trackers"
    if "://" in str(run):
        destination /= time.strftime("%Y%m%d-%H%M%S")
    stack = ExitStack()
    try:
        yield stack.enter_context(staged(destination))
    finally:
        try:
            stack.close()
        except Exception as error:
            log.warning("The trackers' files did not reach %s: %s", destination, first_line(error))
