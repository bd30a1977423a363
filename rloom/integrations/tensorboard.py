"""TensorBoard, through its own event writer: torch's would take seconds to import."""

import json
import re
import time
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from rloom.integrations.tracker_protocol import Entry, Outcome, Run, Table

_MARKUP = re.compile(r"[][\\`*_<>&#|!~]|^[-+\s]|(?<=\d)\.(?=\s)")


class TensorBoard:
    """The tracker client for TensorBoard."""

    link = None

    def __init__(self, run: Run) -> None:
        self._writer = EventFileWriter(str(run.folder), flush_secs=5)
        rows = [[key, json.dumps(value, ensure_ascii=False)] for key, value in run.settings.items()]
        self._write_table("config", Table(["key", "value"], rows), 0)

    def log(self, entry: Entry) -> None:
        event = Event(wall_time=time.time(), step=entry.step)
        for name, value in entry.metrics_in_sections.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        for name, table in entry.tables.items():
            self._write_table(name, table, entry.step)
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()

    def _write_table(self, name: str, table: Table, step: int) -> None:
        cells = np.array([[_as_text(cell) for cell in row] for row in (table.columns, *table.rows)], dtype=object)
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=text_pb(name, cells)))


def _as_text(cell: Any) -> str:
    """Escape a cell. TensorBoard reads each as Markdown, and would fetch an image that a completion names."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return re.sub(r"\r\n?|\n", "<br>", _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text))
