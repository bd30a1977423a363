"""The callback that passes a training run on to the trackers of `report_to`.

Each tracker's client lives in a process of its own, where it can fail or hang and harm nothing.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

import numpy as np

from rloom.config.loading import public_settings
from rloom.config.outputs import TRACKERS, Tracker
from rloom.config.schema import TrainingConfig
from rloom.errors import UserError, first_line, without_secrets
from rloom.integrations.tracker_protocol import NO_TELEMETRY, Entry, Outcome, Reply, Run, Table
from rloom.runs.logs import PROGRESS
from rloom.runs.reports import Callback, Report
from rloom.storage import staged

if TYPE_CHECKING:
    from pathlib import Path

    from upath import UPath

    from rloom.runs.folder import RunFolder

log = logging.getLogger("rloom.integrations")

_MOST_ROWS = 64
_COLUMNS = ("prompt", "completion", "reward", "advantage", "ended")

_RECORD = f"{PROGRESS}/trackers.json"
_TABLES_PER_RUN = 50  # of each kind: trackers store each as a file of its own, and slow down with thousands


class Trackers(Callback):
    """The callback that sends each step's metrics and sample tables to every tracker."""

    def __init__(self, connections: Mapping[str, Connection], steps: int) -> None:
        self._connections, self._steps = connections, steps
        self._tables: dict[str, Table] = {}
        self._last_tables: dict[str, int] = {}

    def on_evaluation(self, report: Report) -> None:
        """Keep the evaluation's tables. Only step 0 is sent here: later evaluations' metrics come with their step."""
        if self._connections:
            self._add_tables(report, "eval_")
            if report.step == 0:
                self._send(report)

    def on_step(self, report: Report) -> None:
        if self._connections:
            self._add_tables(report, "")
            self._send(report)

    def summary(self) -> dict[str, Any]:
        """Return each tracker's link to the run, or its id, for `summary.json` and the model card."""
        places = {name: place for name, connection in self._connections.items() if (place := connection.place())}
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
    """Start the trackers in the background, and yield their callback. They have `tracker_timeout` in all to finish."""
    assert config.max_steps is not None
    connections: dict[str, Connection] = {}
    with ExitStack() as stack:
        if config.report_to:
            local_folder, run_id, settings = (
                stack.enter_context(_local_folder(folder.path)),
                _run_id(folder),
                public_settings(config),
            )
            title = config.run_name or folder.path.name
            for name in config.report_to:
                run = Run(run_id, title, config.command, settings, local_folder / name, config.tracker_timeout)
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


class Connection:
    """The coordinator's end of one tracker's process. Sending never waits and never fails."""

    def __init__(self, tracker: Tracker, run: Run) -> None:
        self._tracker, self._run = tracker, run
        self._requests: SimpleQueue[Entry | Outcome] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered, self._has_warned = Event(), False
        self._link_or_id: str | None = None
        self._thread = Thread(target=self._serve, name=f"tracker {tracker.title}", daemon=True)
        self._thread.start()

    def send(self, request: Entry | Outcome) -> None:
        if self._thread.is_alive():
            self._requests.put(request)

    def place(self) -> str | None:
        """The run's link, or failing that its id. None if the tracker could not start."""
        self._has_answered.wait(self._run.timeout)
        return self._link_or_id

    def wait(self, deadline: float) -> None:
        """Wait until the deadline for the tracker to handle all that was sent, of which the outcome is the last."""
        self._thread.join(max(0, deadline - time.monotonic()))

    def end(self) -> None:
        """Kill the process if it is still running, with a warning if it had not finished."""
        if self._thread.is_alive():
            self._warn(f"did not finish within {self._run.timeout:g} s (`tracker_timeout`), and may lack steps")
        if self._process is not None and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._thread.join(5)

    def _serve(self) -> None:
        try:
            self._process = self._start()
            with self._process:
                self._converse()
        except Exception as error:
            code = self._process and self._process.returncode
            cause = f"its process ended with code {code}" if code else first_line(error)
            if code == -signal.SIGALRM:
                cause = f"no answer within {self._run.timeout:g} s (`tracker_timeout`)"
            self._warn(f"is given up: {cause}")
        finally:
            self._has_answered.set()

    def _start(self) -> subprocess.Popen[bytes]:
        self._run.folder.mkdir(parents=True, exist_ok=True)
        environment = NO_TELEMETRY | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with (self._run.folder / "client.log").open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rloom.integrations.tracker_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                start_new_session=True,  # out of reach of Ctrl-C, after which the job still takes a step
            )

    def _converse(self) -> None:
        opened = self._ask((self._tracker.client, self._run))
        if opened.error:
            return self._warn(f"could not start: {opened.error}")
        self._link_or_id = without_secrets(opened.link) if opened.link else self._run.id
        log.info("%s: %s", self._tracker.title, self._link_or_id if opened.link else self._run.folder)
        self._has_answered.set()
        while isinstance(request := self._requests.get(), Entry):
            if error := self._ask(request).error:  # a server may well come back, so later steps are still sent
                self._warn(f"failed at step {request.step}: {error}")
        if error := self._ask(request).error:
            self._warn(f"failed at the end: {error}")
        return None

    def _ask(self, request: object) -> Reply:
        assert self._process is not None and self._process.stdin is not None and self._process.stdout is not None
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _warn(self, event: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s %s. Training does not depend on it, and metrics.jsonl has every step. Its log is %s.",
                self._tracker.title,
                event.rstrip("."),
                self._run.folder / "client.log",
            )


def tables_of(report: Report) -> dict[str, Table]:
    """Tabulate RLOO's completions, or else whatever samples the job shows, such as a reward model's scored pairs."""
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


def _run_id(folder: RunFolder[UPath]) -> str:
    """Return the run's id in the trackers, which is stored so that a resumed run keeps it."""
    with suppress(UserError):  # a damaged record costs no more than a new run in the tracker
        if re.fullmatch(r"[0-9a-f]{32}", earlier := str((folder.read_json(_RECORD) or {}).get("id"))):
            return earlier
    run_id = os.urandom(16).hex()
    folder.write_json(_RECORD, {"id": run_id})
    return run_id


@contextmanager
def _local_folder(run: UPath) -> Iterator[Path]:
    """Yield the local folder that the clients need.

    An object store gets its content when the job ends, however it ends.
    """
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
