import json

import pytest

from jobs.commands import SCHEMAS
from rloom.report import run
from rloom.report.run import Log, Run
from tests import run_folders, tiny

ROWS = [{"step": step, "text": "é" * (step % 7)} for step in range(0, 3000, 2) for _ in range(3)]


@pytest.fixture
def long_log(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "READ_AT_MOST", 10_000)
    monkeypatch.setattr(run, "_FIRST_BLOCK", 64)
    tiny.write_jsonl(tmp_path / "log.jsonl", ROWS)
    return Log(tmp_path / "log.jsonl")


def test_a_long_file_gives_whole_runs_from_its_start_to_its_end_and_is_not_read_whole(long_log):
    runs = long_log.sample_groups(lambda row: row["step"])
    steps = [rows[0]["step"] for rows in runs]
    assert {len(rows) for rows in runs} == {3}
    assert (steps[0], steps[-1], steps) == (0, 2998, sorted(set(steps)))
    assert 50 <= len(runs) < 200
    assert 50 <= len(long_log.sample_rows()) < 500
    assert not long_log.damaged


@pytest.mark.parametrize("step", [0, 2, 1000, 1001, 2998, 5000])
def test_a_step_is_found_in_a_long_file(long_log, step):
    assert long_log.of_step(step) == [row for row in ROWS if row["step"] == step]


def test_a_torn_last_line_is_passed_over_and_other_damage_is_counted(tmp_path):
    lines = [
        '\ufeff{"step": 1, "loss": 4}',
        "",
        "[1]",
        '{"step": "5"}',
        "\0\0",
        '{"step": 3, "loss": NaN}',
        '{"step": 2, "loss": 3}',
    ]
    (tmp_path / "metrics.jsonl").write_text("\r\n".join([*lines, '{"step": 4, "lo']), "utf-8")
    (tmp_path / "summary.json").write_text('{"steps": ')
    run = Run(tmp_path)
    assert ([own.tolist() for own in run.curve("loss")], run.last_step) == ([[1, 2], [4, 3]], 3)
    assert [fault.split()[-1] for fault in run.faults()] == ["out.", "1.", "2."]
    (tmp_path / "old.jsonl").write_bytes(b"{}\r{}\r")
    assert (run.log("old.jsonl").rows(), len(list(run.faults()))) == ([], 4)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=lambda s: s.command)
def test_a_run_is_known_by_its_settings_alone(tmp_path, schema):
    assert Run(run_folders.write(tmp_path, dict.fromkeys(schema.model_fields))).command == schema.command


def test_a_config_of_the_users_own_makes_no_run(tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"prompts_per_step": 2}))
    assert Run(tmp_path).command is None
