"""One run, stopped and then extended, is told to all the real clients offline. Each test reads one's files back."""

import csv
import html
import io
import json
import logging
import os
import re
import struct
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from rloom.algorithms.rl.state import RolloutReport
from rloom.config.loading import load_config
from rloom.config.outputs import TRACKERS
from rloom.config.rloo import RlooConfig
from rloom.errors import Stopped
from rloom.installation import TRACKER_MODULES
from rloom.integrations.tracker_protocol import NO_TELEMETRY
from rloom.integrations.trackers import tracking
from rloom.rewards.functions import Scores
from rloom.runs.folder import RunFolder
from rloom.runs.reports import Report
from tests import servers, tiny

pytestmark = pytest.mark.ray

SECRET = "hunter2hunter2"
HOSTILE = '![x](http://host.example/x.png) <img src=x> **a** "b", c\n# d'
SETTINGS = {
    "model_name_or_path": "org/base",
    "reward_funcs": [{"name": "my:judge", "kwargs": {"api_key": SECRET, "max_tokens": 7}}],
    "rollout": {"engine": "vllm", "runtime_env": {"env_vars": {"ANY": SECRET}}},
    "run_name": "trial",
    "beta": 0.25,
}
REWARDS = [(1, 1.0), (2, 2.0), (3, 3.0)]


def rollout(step, metrics):
    total = np.array([[step, np.nan]])
    scores = Scores(total, {"<lambda>": total}, {}, {})
    group = tiny.text_group([{"role": "user", "content": "hi"}], [HOSTILE, "half \ud83d"])
    return RolloutReport(step, metrics, [group], scores, np.zeros((1, 2)))


def take(trackers, steps):
    for step in steps:
        trackers.on_step(rollout(step, {"reward": step, "rewards/<lambda>/mean": 0.5, "reward_std": np.nan}))


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "COMET_", "TRACKIO_", "XDG_"))
        ]:
            patch.delenv(name)
        switches = {"HOME": str(home), "WANDB_MODE": "offline", "COMET_START_ONLINE": "0"}
        switches["TRACKIO_DIR"] = str(home / "trackio")
        for name, value in (NO_TELEMETRY | switches).items():
            patch.setenv(name, value)
        for name in TRACKER_MODULES:
            patch.delitem(sys.modules, name, raising=False)  # tests/conftest.py hides them
        patch.chdir(home)
        yield patch


@pytest.fixture(scope="module")
def run(offline, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = load_config(RlooConfig, SETTINGS, {"report_to": list(TRACKERS), "max_steps": 2})
    with pytest.raises(Stopped), tracking(config, RunFolder(folder)) as trackers:
        trackers.on_evaluation(rollout(0, {"eval_reward": 0.5}))
        take(trackers, (1, 2))
        raise Stopped("", 15)
    with tracking(config.model_copy(update={"max_steps": 3}), RunFolder(folder)) as trackers:
        take(trackers, (2, 3))
        places = trackers.summary()["trackers"]
    [run_id] = set(places.values())
    assert list(places) == list(TRACKERS)
    return SimpleNamespace(id=run_id, folder=folder / "trackers")


def test_tensorboard_has_each_step_once_and_shows_completions_as_text(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(run.folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/reward")] == REWARDS
    assert [(event.step, event.value) for event in events.Scalars("eval/reward")] == [(0, 0.5)]
    assert [b"beta", b"0.25"] in make_ndarray(events.Tensors("config")[0].tensor_proto).tolist()
    assert [event.step for event in events.Tensors("completions")] == [1, 2, 3]
    page = text_array_to_html(make_ndarray(events.Tensors("eval_completions")[0].tensor_proto), True)
    assert set(re.findall(r"<(\w+)", page)) == {"table", "tbody", "tr", "td", "p", "br"}
    assert HOSTILE in html.unescape(page.replace("<br>", "\n"))


def test_trackio_has_one_run_with_each_step_once(run):
    from trackio.sqlite_storage import SQLiteStorage

    [name] = SQLiteStorage.get_runs("rloom")
    logs = SQLiteStorage.get_logs("rloom", name)
    assert name == f"trial-{run.id[:8]}" and logs[0]["eval/reward"] == 0.5
    assert [(row["step"], row["train/reward"]) for row in logs[1:]] == REWARDS
    assert logs[-1]["completions"]["_value"][0]["completion"] == HOSTILE


def wandb_records(file):
    """It is a LevelDB log: after a header, blocks of 32 KiB hold checksummed fragments of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(record)
            record = b""


def test_wandb_has_both_parts_under_one_id(run):
    def values(items):
        return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}

    files = sorted(run.folder.glob(f"wandb/wandb/offline-run-*/run-{run.id}.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    starts = [record.run for record in records if record.HasField("run")]
    assert {(start.run_id, start.project, start.display_name) for start in starts} == {(run.id, "rloom", "trial")}
    assert values(starts[-1].config.update)["max_steps"] == 3
    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert [(row["_step"], row["train/reward"]) for row in history[1:]] == REWARDS
    assert history[0]["eval/reward"] == 0.5
    table = json.loads((files[-1].parent / "files" / history[-1]["completions.path"]).read_text())
    assert table["columns"] == ["step", "prompt", "completion", "reward", "advantage", "ended", "rewards/<lambda>"]
    assert [row[:4] for row in table["data"]] == [[3, "user: hi", HOSTILE, 3], [3, "user: hi", "half \\ud83d", None]]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert not any(record.HasField("stats") for record in records)


def test_mlflow_has_one_run_with_the_changed_setting_as_a_tag(run, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((run.folder / "mlflow/mlruns").as_uri())
    [own] = client.search_runs([client.get_experiment_by_name("rloom").experiment_id])
    assert (own.info.run_name, own.info.status) == ("trial", "FINISHED")
    assert (own.data.params["max_steps"], own.data.tags["changed.max_steps"]) == ("2", "3")
    assert "'max_tokens': 7" in own.data.params["reward_funcs"]
    assert [(metric.step, metric.value) for metric in client.get_metric_history(own.info.run_id, "reward")] == REWARDS
    assert own.data.metrics == {"eval_reward": 0.5, "reward": 3, "rewards/_lambda_/mean": 0.5}
    [file] = run.folder.glob("mlflow/mlruns/*/*/artifacts/completions.json")
    assert [row[:3] for row in json.loads(file.read_text())["data"][::2]] == [
        [n, "user: hi", HOSTILE] for n in (1, 2, 3)
    ]


def test_comet_has_an_archive_of_each_part_under_one_key(run):
    rewards, tables, parameters = [], {}, set()
    for archive in map(zipfile.ZipFile, run.folder.glob(f"comet_ml/{run.id}*.zip")):
        start = json.loads(archive.read("experiment.json"))
        assert (start["offline_id"], start["project_name"]) == (run.id, "rloom")
        for message in map(json.loads, archive.read("messages.json").splitlines()):
            kind, payload = message["type"], message["payload"]
            assert kind not in ("cloud_details", "system_details", "git_metadata")
            if kind == "metric_msg" and (metric := payload["metric"])["metricName"] == "reward":
                rewards.append((metric["step"], metric["metricValue"]))
            elif "param" in payload:
                parameters.add((payload["param"]["paramName"], str(payload["param"]["paramValue"])))
            elif kind == "file_upload":
                asset = payload["additional_params"]
                tables[asset["fileName"], asset["step"]] = archive.read(payload["file_path"]).decode()
    assert sorted(rewards) == REWARDS
    assert {("beta", "0.25"), ("max_steps", "2"), ("max_steps", "3")} <= parameters
    assert next(csv.DictReader(io.StringIO(tables["completions.csv", 3], newline="")))["completion"] == HOSTILE


def test_no_client_has_stored_a_secret_or_failed(run):
    for file in filter(os.path.isfile, run.folder.rglob("*")):
        archive = zipfile.ZipFile(file) if file.suffix == ".zip" else None
        content = b"".join(map(archive.read, archive.namelist())) if archive else file.read_bytes()
        assert SECRET.encode() not in content, file
        assert file.name != "client.log" or b"Traceback" not in content, content.decode()


def test_a_server_that_refuses_mlflow_is_told_of_without_its_password(offline, monkeypatch, tmp_path, caplog):
    class Refusing(servers.Handler):
        def do_GET(self):
            self.send(401, "Who are you?", {})

    config = load_config(RlooConfig, SETTINGS, {"report_to": "mlflow", "max_steps": 1})
    with servers.serving(None, handler=Refusing) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", f"//me:{SECRET}@"))
        with tracking(config, RunFolder(tmp_path)) as trackers:
            trackers.on_step(Report(1, {"reward": 1}))
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "MLflow could not start" in warning and "401" in warning
    assert SECRET not in warning + (tmp_path / "trackers/mlflow/client.log").read_text()
