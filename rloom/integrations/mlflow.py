"""MLflow: the server or database of MLFLOW_TRACKING_URI, or else files in the run's folder."""

import os
import re
import time
from contextlib import suppress
from urllib.parse import urlsplit

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

from rloom.integrations.tracker_protocol import PROJECT, Entry, Outcome, Run

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",  # mlflow-skinny has no other local store
    # MLflow's default retries would outlast `tracker_timeout`, and a short outage would then end the tracking.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # with any password that it holds
}


class Mlflow:
    """The tracker client for MLflow. A resumed run continues its earlier MLflow run."""

    def __init__(self, run: Run) -> None:
        os.environ.update(_DEFAULTS | dict(os.environ))
        address = os.environ.get("MLFLOW_TRACKING_URI") or (run.folder / "mlruns").as_uri()
        self._client = MlflowClient(address)
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        if earlier := self._client.search_runs([experiment], f"tags.rloom_id = '{run.id}'", max_results=1):
            mlflow_run = earlier[0]
            self._client.update_run(mlflow_run.info.run_id, "RUNNING")
        else:
            tags = {"rloom_id": run.id, "rloom_command": run.command}
            mlflow_run = self._client.create_run(experiment, tags=tags, run_name=run.name)
        self._id = mlflow_run.info.run_id
        self._log_settings(run, mlflow_run.data.params)

        server = urlsplit(address)
        page = f"{server.netloc.rpartition('@')[2]}{server.path.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"
        self.link = f"{server.scheme}://{page}" if server.scheme in ("http", "https") else None

    def log(self, entry: Entry) -> None:
        now = int(1000 * time.time())
        metrics = [Metric(_allowed(name), value, now, entry.step) for name, value in entry.metrics.items()]
        self._client.log_batch(self._id, metrics)
        for name, table in entry.tables.items():  # each is appended to the earlier ones of its name
            columns = dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))
            self._client.log_table(self._id, columns, f"{name}.json")

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome])

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                with suppress(MlflowException):  # another job may just have made it
                    experiment = self._client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        return experiment.experiment_id

    def _log_settings(self, run: Run, earlier: dict[str, str]) -> None:
        """Log the settings as parameters.

        Those can never change, so an extended run's new `max_steps` becomes a tag.
        """
        values = {key: str(value)[:MAX_PARAM_VAL_LENGTH] for key, value in run.settings.items()}
        new = [Param(key, value) for key, value in values.items() if key not in earlier]
        changed = [RunTag(f"changed.{key}", value) for key, value in values.items() if earlier.get(key, value) != value]
        self._client.log_batch(self._id, params=new, tags=changed)


def _allowed(name: str) -> str:
    """Make a metric's name valid for MLflow. Metrics are named after users' functions and files, such as `<lambda>`."""
    parts = (re.sub(r"[^\w. -]|^\.+", "_", part) for part in name[:250].split("/") if part)
    return "/".join(parts)
