import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from jobs.cli import main
from rloom.errors import UserError
from rloom.runs.reports import Callback
from tests import tiny

pytestmark = pytest.mark.ray

ROWS = [row | {"answer": " was good", "responses": [" is bad", " liked it"]} for row in tiny.prompt_rows(11)]


class Stopped(Exception):
    pass


class Counting(Callback):
    def __init__(self, most=None):
        self.batches, self.most = 0, most

    def on_step(self, report):
        self.batches += 1
        if self.batches == self.most:
            raise Stopped


@pytest.fixture
def settings(files, other):
    return {
        "score": {},
        "sample": {"model_name_or_path": files.policy, "keep_top": 2, "write_pairs": True, "write_apo": True},
        "evaluate": {"policies": {"a": files.policy, "b": other}},
    }


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    else:
        assert actual == pytest.approx(expected, abs=1e-5)


def assert_same_folders(actual, expected):
    for file in expected.glob("*.jsonl"):
        assert_same(tiny.read_jsonl(actual / file.name), tiny.read_jsonl(file))
    assert_same(*(json.loads((folder / "summary.json").read_text()) for folder in (actual, expected)))


@pytest.mark.parametrize("command", ["score", "sample", "evaluate"])
def test_a_run_that_stops_after_every_batch_and_changes_its_layout_equals_an_unbroken_one(
    run, settings, tmp_path, command
):
    expected, own = run(command, ROWS, **settings[command]), settings[command] | {"output_dir": tmp_path}
    for attempt in range(9):
        with suppress(Stopped):
            run(command, ROWS, 2 - attempt % 2, [Counting(1)], batch_size=3 + attempt % 2, **own)
            break
        assert "<b>Failed</b>" in (tmp_path / "report.html").read_text("utf-8")
        for file in [*tmp_path.glob("*.jsonl"), max(tmp_path.glob("progress/*.jsonl"))]:
            with file.open("a") as text:
                text.write('{"prompt": "half a li')
    assert attempt == (8 if command == "evaluate" else 4)
    assert_same_folders(tmp_path, expected.folder)
    page = (tmp_path / "report.html").read_text("utf-8")
    chart = {"score": "Rewards", "sample": "Best of N", "evaluate": "Win rates and length"}[command]
    assert all(part in page for part in ("<b>Finished</b>", f'"Chart: {chart}"', ROWS[-1]["prompt"]))


def test_other_settings_data_or_weights_are_refused_with_the_difference(run, files, other, tmp_path):
    model = shutil.copytree(files.policy, tmp_path / "model")
    own = {"model_name_or_path": model, "output_dir": tmp_path / "run", "batch_size": 4}
    with pytest.raises(Stopped):
        run("sample", ROWS, callbacks=[Counting(1)], **own)
    before = (tmp_path / "run/results.jsonl").read_bytes()
    for rows, changes, message in [
        (ROWS, {"seed": 1}, "seed: unset -> 1"),
        (ROWS, {"dtype": "bfloat16"}, "dtype: float32 -> bfloat16"),
        (ROWS[::-1], {}, "data: 11 rows"),
    ]:
        with pytest.raises(UserError, match=message):
            run("sample", rows, **own | changes)
    shutil.copy(Path(other, "model.safetensors"), model)
    with pytest.raises(UserError, match="model_name_or_path: sha256"):
        run("sample", ROWS, **own)
    assert (tmp_path / "run/results.jsonl").read_bytes() == before
    assert len(run("sample", ROWS, **own | {"model_name_or_path": files.policy}).rows) == 11


GATE = """
import os, time

def gate(prompts, **_):
    while "{prompt}" in prompts and os.path.exists("{path}"):
        time.sleep(0.1)
    return [0] * len(prompts)
"""


def test_a_job_that_is_killed_goes_on_and_a_finished_one_changes_nothing(run, files, settings, tmp_path, capsys):
    (tmp_path / "closed").touch()
    (tmp_path / "gate.py").write_text(GATE.format(prompt=ROWS[6]["prompt"], path=tmp_path / "closed"))
    own = settings["sample"] | {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "batch_size": 3}
    own |= {
        "reward_model_name_or_path": files.reward,
        "reward_funcs": f"{tmp_path}/gate.py:gate",
        "max_completion_length": 8,
    }
    folder = tmp_path / "run"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(own | {"output_dir": str(folder), "reward_func_workers": 1}))
    flags = ["--config", str(tmp_path / "config.yaml")]

    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    job = psutil.Popen([sys.executable, "-m", "jobs.sample", *flags], cwd=Path(__file__).parents[3], env=environment)
    try:
        ledger, deadline = folder / "progress/pass-0.jsonl", time.monotonic() + 300
        while not (ledger.exists() and ledger.read_text().count("\n") == 2):
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        family = [job, *job.children(recursive=True)] if job.poll() is None else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
    (tmp_path / "closed").unlink()

    counting = Counting()
    run("sample", None, 2, [counting], **own, output_dir=folder)
    assert counting.batches == 2
    assert_same_folders(folder, run("sample", **own).folder)

    times = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    assert main(["sample", *flags]) == main(["sample", "--config", str(folder / "config.yaml")]) == 0
    assert "has finished already" in capsys.readouterr().out
    assert {file: file.stat().st_mtime_ns for file in folder.rglob("*")} == times
