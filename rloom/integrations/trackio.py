"""Logging to Trackio."""

import trackio

from rloom.integrations.tracker_protocol import PROJECT, Entry, Outcome, Run


class Trackio:
    """The tracker client for Trackio, which logs to this machine unless `trackio_space_id` names a Space."""

    link = None

    def __init__(self, run: Run) -> None:
        trackio.init(
            project=run.settings.get("project") or PROJECT,
            name=f"{run.name}-{run.id[:8]}",  # it resumes the run that has this name
            space_id=run.settings.get("trackio_space_id"),
            config=run.settings,
            resume="allow",
            auto_log_cpu=False,  # they would be those of the coordinator's machine
            auto_log_gpu=False,
            capture_console=False,
        )

    def log(self, entry: Entry) -> None:
        tables = {name: trackio.Table(columns=table.columns, data=table.rows) for name, table in entry.tables.items()}
        trackio.log(entry.metrics_in_sections | tables, step=entry.step)

    def close(self, outcome: Outcome) -> None:
        trackio.finish()
