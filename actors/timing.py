"""Following what the workers of a training job do."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from cluster.calls import CallLog
from cluster.group import WorkerGroup
from rloom.errors import RunError, UserError
from rloom.runs.folder import RunFolder
from rloom.runs.reports import Report
from rloom.runs.timeline import COORDINATOR, Span, Trace, workload


class Timing:
    def __init__(self, groups: Mapping[str, WorkerGroup], trace: Trace | None) -> None:
        self._groups, self._trace, self.calls = groups, trace, CallLog()

    def with_workload(self, report: Report, phases: Sequence[Span]) -> Report:
        """Of the step that has just ended. `phases` are the coordinator's own."""
        end = time.time()
        start, finished = end - report.metrics["step_time"], self.calls.finished()
        workers = {role: len(group) for role, group in self._groups.items()}
        shares = workload(finished + self.calls.running(), start, end, workers)
        if self._trace:
            self._trace.add([Span(COORDINATOR, 1, f"step {report.step}", start, end), *phases, *finished])
        return replace(report, metrics=report.metrics | shares)

    def close(self) -> None:
        finished = self.calls.finished()  # which also keeps Ray from reporting a failed call a second time
        if self._trace:
            with suppress(RunError, UserError):  # it would hide why the run ended
                self._trace.add(finished + self.calls.running())
                self._trace.write()


@contextmanager
def timing(groups: Mapping[str, WorkerGroup], folder: RunFolder[Any], traces: bool) -> Iterator[Timing]:
    own, crew = Timing(groups, Trace(folder) if traces else None), next(iter(groups.values())).crew
    usual, crew.calls = crew.calls, own.calls
    try:
        yield own
    finally:
        crew.calls = usual
        own.close()
