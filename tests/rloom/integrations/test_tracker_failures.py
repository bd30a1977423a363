import logging
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from rloom import storage
from rloom.config.loading import load_config
from rloom.config.outputs import TRACKERS, Tracker
from rloom.config.sft import SftConfig
from rloom.errors import Stopped
from rloom.integrations.trackers import tracking
from rloom.runs.folder import RunFolder
from rloom.runs.reports import Report

pytestmark = pytest.mark.ray


class Sampled(Report):
    def samples(self, count):
        return [{"prompt": "x" * 100_000}]  # more than a pipe holds


@pytest.fixture
def tracked(monkeypatch, tmp_path):
    monkeypatch.setitem(TRACKERS, "wandb", Tracker("Flaky", "wandb", "tests.trackers:Unreliable"))

    @contextmanager
    def start(name="sound", folder=None, **changes):
        settings = {"model_name_or_path": "m", "max_steps": 3, "report_to": "wandb", "run_name": name}
        with tracking(load_config(SftConfig, settings, changes), folder or RunFolder(tmp_path)) as trackers:
            yield trackers

    return start


def take(trackers, steps, kind=Report):
    for step in steps:
        trackers.on_step(kind(step, {"loss": 1.0}))


def told(folder):
    file = folder / "trackers/wandb/told"
    return " ".join(file.read_text().split()) if file.exists() else ""


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("fault", "heard", "message"),
    [
        ("error at start", "", "could not start: https://...@tracker.example/run is down"),
        ("error at step 1, step 2, end", "3+", "failed at step 1"),
        ("error at end", "1+ 2+ 3+", "failed at the end"),
        ("death at step 2", "1+", "ended with code -9"),
        ("hang at start", "", "`tracker_timeout`"),
        ("hang at step 2", "1+", "`tracker_timeout`"),
        ("hang at end", "1+ 2+ 3+", "`tracker_timeout`"),
    ],
)
def test_a_failure_is_told_once_and_stops_nothing(tracked, tmp_path, caplog, fault, heard, message):
    with tracked(fault, tracker_timeout=1 if "hang" in fault else 60) as trackers:
        trackers._connections["wandb"]._has_answered.wait(60)  # Python's start must not use up the short time-out
        take(trackers, (1, 2, 3), Sampled)
        assert bool(trackers.summary()) == ("start" not in fault)
    assert told(tmp_path) == heard
    [warning] = warnings(caplog)
    assert message in warning
    assert "hunter2" not in caplog.text + (tmp_path / "trackers/wandb/client.log").read_text()
    assert not psutil.pid_exists(int((tmp_path / "trackers/wandb/pid").read_text()))


def test_a_folder_that_a_tracker_cannot_use_is_a_failure_like_any_other(tracked, tmp_path, caplog):
    (tmp_path / "trackers").write_text("mine")
    with tracked() as trackers:
        take(trackers, (1, 2, 3))
        assert trackers.summary() == {}
    assert len(warnings(caplog)) == 1


def test_a_run_that_goes_on_sends_no_step_twice_and_says_how_each_part_ended(tracked, tmp_path, caplog):
    with pytest.raises(Stopped), tracked(max_steps=4) as trackers:
        take(trackers, (1, 2))
        raise Stopped("", 15)
    with pytest.raises(ZeroDivisionError), tracked(max_steps=4) as trackers:
        take(trackers, (1, 2, 3))
        raise ZeroDivisionError
    with tracked(max_steps=4) as trackers:
        take(trackers, (3, 4))
    assert told(tmp_path) == "1 2 stopped 3 failed 4 finished"
    assert warnings(caplog) == []


def test_a_tracker_closes_its_run_and_ends_when_the_job_is_killed(tmp_path):
    job = f"""
import os, pathlib
from rloom.config.outputs import Tracker
from rloom.integrations.tracker_protocol import Run
from rloom.integrations.trackers import Connection
run = Run("id", "sound", "sft", {{}}, pathlib.Path({str(tmp_path / "trackers/wandb")!r}), 60)
Connection(Tracker("Flaky", "wandb", "tests.trackers:Unreliable"), run).place()
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", job], cwd=Path(__file__).parents[3]).returncode == -9
    with suppress(psutil.NoSuchProcess):
        tracker = psutil.Process(int((tmp_path / "trackers/wandb/pid").read_text()))
        deadline = time.monotonic() + 60
        while tracker.status() != psutil.STATUS_ZOMBIE:  # in a container, nothing may reap it
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert told(tmp_path) == "failed"


def test_a_long_run_sends_fifty_tables_and_the_last_steps(tracked, tmp_path):
    with tracked(max_steps=500) as trackers:
        take(trackers, range(1, 501), Sampled)
    assert [int(line[:-1]) for line in told(tmp_path).split() if "+" in line] == [*range(1, 500, 10), 500]


def test_an_object_store_gets_the_trackers_files_also_when_the_job_fails(tracked, tmp_path):
    run = storage.location(f"memory://bucket/{tmp_path.name}")
    with pytest.raises(ZeroDivisionError), tracked(folder=RunFolder(run)) as trackers:
        take(trackers, (1,))
        raise ZeroDivisionError
    [file] = run.glob("trackers/*/wandb/told")
    assert file.read_text().split() == ["1", "failed"]
