import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobs import report
from jobs.cli import main
from jobs.commands import REPORTS
from rloom import storage
from rloom.errors import RunError, Stopped
from rloom.report import pages
from rloom.report.writing import reporting
from rloom.runs.folder import TRAINING_RECORD, RunFolder, lock_folder
from tests import run_folders


def text_of(file):
    """Without the plotting library."""
    return Path(file).read_text("utf-8").partition("</main>")[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return run_folders.rloo(tmp_path / "runs/first", finished=False)


@pytest.mark.ray  # it starts a process
def test_a_crashed_run_gets_a_report_without_torch_or_ray_and_is_otherwise_left_alone(folder):
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "rew')
    os.utime(folder / "metrics.jsonl", (0, 90_060))
    before = {file: file.read_bytes() for file in folder.iterdir()}
    script = "import sys; from jobs.cli import main; print(main(), {'torch', 'ray'} & sys.modules.keys())"
    done = subprocess.run(
        [sys.executable, "-c", script, "report", folder], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.stdout == f"The report is in {folder}/report.html\n0 set()\n"
    assert "<b>Not finished</b> 20 of 20 steps; last logged 1970-01-02 01:01 UTC" in text_of(folder / "report.html")
    assert {file: file.read_bytes() for file in folder.iterdir() if file.name != "report.html"} == before


def test_a_real_run_without_its_config_is_known_by_its_metrics(tmp_path):
    old = Path(__file__).parents[1] / "fixtures/checkpoint-v1/unbroken"
    assert "All 8 logged groups" in text_of(report.run(old, tmp_path / "new/old.html"))


def test_several_runs_go_into_one_file_in_the_working_directory(folder, tmp_path):
    assert main(["report", "runs/first", str(run_folders.rloo(tmp_path / "runs/second"))]) == 0
    assert "<h1>2 runs</h1>" in text_of(tmp_path / "comparison.html")
    assert report.run([folder, "runs/second"], "runs") == str(tmp_path / "runs/comparison.html")


def test_a_pipeline_that_was_moved_links_to_the_reports_of_its_stages(tmp_path):
    stages = {"tune": {"folder": "/elsewhere/tune-12ab"}}
    root = run_folders.write(tmp_path, {"stages": {"tune": {}, "later": {}}}, {"stages": stages})
    run_folders.rloo(root / "tune-12ab")
    text = text_of(report.run(root))
    assert all(part in text for part in ('href="./tune-12ab/report.html"', "Is it learning?", "Not begun"))
    assert (root / "tune-12ab/report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: RUN"),
        ("runs/frist", "Did you mean `first`?"),
        ("runs", "is no run's folder. Did you mean {folder}?"),
        ("runs/first/metrics.jsonl", "Did you mean {folder}?"),
        (".", "Name a run's `output_dir`"),
        ("nowhere://bucket/run", "RUN is nowhere://bucket/run, but fsspec knows no such store"),
        ("runs/first --output runs/first/config.yaml", "is no report of rloom's, and stays"),
        ("runs/first --output runs/first/config.yaml/page.html", "Name another place with `--output`"),
    ],
)
def test_a_mistake_exits_2_with_its_fix(folder, capsys, arguments, message):
    assert main(["report", *arguments.split()]) == 2
    assert message.format(folder=folder) in capsys.readouterr().err


def test_what_may_be_a_secret_among_the_settings_is_not_shown(tmp_path):
    private = {"rollout": {"runtime_env": {"env_vars": {"A": "hush"}}}, "stop_token": ["shown"]}
    private |= {"reward_funcs": [{"name": "a:b", "kwargs": {"api_key": "hush"}}]}
    text = text_of(report.run(run_folders.rloo(tmp_path, config=private)))
    assert ("hush" in text, "shown" in text, text.count("(hidden)")) == (False, True, 2)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RunError("It broke."), "<b>Failed</b> It broke"),
        (Stopped("", 15), "<b>Stopped"),
        (SystemExit(15), "<b>Stopped"),
    ],
)
def test_a_job_that_fails_or_is_stopped_leaves_a_report(folder, error, status):
    with pytest.raises(type(error)), reporting(RunFolder(folder), REPORTS):
        raise error
    assert status in text_of(folder / "report.html")


def test_a_report_that_cannot_be_written_fails_no_job_and_hides_no_failure(folder, monkeypatch, caplog):
    (folder / "report.html").write_text("mine")
    with reporting(RunFolder(folder), REPORTS):
        pass
    assert (folder / "report.html").read_text() == "mine"
    monkeypatch.setattr(pages, "page_of", lambda *_: 1 / 0)
    with pytest.raises(RunError), reporting(RunFolder(folder), REPORTS):
        raise RunError
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


@pytest.mark.ray
def test_a_run_in_an_object_store_gets_its_report_there(store, folder):
    place = storage.location(store.url)
    with lock_folder(place, TRAINING_RECORD) as own:
        with reporting(own, REPORTS):  # nothing has been uploaded yet
            shutil.copy(folder / "metrics.jsonl", own.logs_path)
        assert b"20 of 20 steps" in (place / "report.html").read_bytes()
        shutil.copy(folder / "completions.jsonl", own.logs_path)
        own.sync()
        assert report.run(store.url) == f"{store.url}/report.html"  # while the run has its lease
    assert b"All 20 logged groups" in (place / "report.html").read_bytes()
