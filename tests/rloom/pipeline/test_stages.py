"""Which folder a stage gets, where its function imports modules or takes secrets."""

import hashlib
import json
import sys
from pathlib import Path

import pytest
import yaml

from jobs import pipeline
from rloom.errors import RunError, UserError
from rloom.records import digest
from tests import tiny

MAKER = """
import wording

def rows(rows, api_key, url=""):
    if api_key.endswith("wrong"):
        raise PermissionError(api_key)
    yield {"text": wording.TEXT, "key_length": len(api_key)}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("maker.py").write_text(MAKER)
    Path("wording.py").write_text("TEXT = 'one'")

    def run(variables=None, **arguments):
        stages = {"made": {"command": "prepare", "function": "maker.py:rows", "kwargs": arguments}}
        stage = pipeline.run({"output_dir": "out", "vars": variables, "stages": stages}).summary["stages"]["made"]
        [row] = tiny.read_jsonl(Path(stage["folder"], "results.jsonl"))
        return stage["skipped"], *row.values()

    return run


def all_written():
    return "".join(file.read_text() for file in Path("out").rglob("*") if file.is_file())


def test_an_edited_neighbour_runs_the_stage_again_and_a_new_secret_does_not(run, capsys, caplog):
    assert run(api_key="hush") == (False, "one", 4)
    assert run(api_key="hush-hush") == (True, "one", 4)
    Path("wording.py").write_text("TEXT = 'two'")
    with pytest.raises(RunError, match="PermissionError") as raised:
        run(api_key="hush-wrong")
    assert "hush" not in all_written()
    assert run(api_key="hush") == (False, "two", 4)
    Path("wording.py").write_text("TEXT = 'one'")
    assert run(api_key="hush") == (True, "one", 4)
    assert "hush" not in all_written() + str(raised.value) + str(capsys.readouterr()) + caplog.text
    with pytest.raises(UserError, match=r"Stage `made`: `kwargs\.api_key` held a secret"):
        pipeline.run("out/config.yaml")


def test_a_variable_that_goes_into_a_secret_is_not_stored(run, monkeypatch):
    variables = {"a": "hush", "b": "hushed", "host": "db.example"}
    run(variables, api_key="${a}", url="ftp://me:${b}@${host}")
    assert "hush" not in all_written()
    assert yaml.safe_load(Path("out/config.yaml").read_text())["vars"] == {"a": None, "b": None, "host": "db.example"}
    with pytest.raises(UserError, match=r"--vars\.a VALUE"):
        pipeline.run("out/config.yaml")
    assert pipeline.run("out/config.yaml", {"vars.a": "x", "vars.b": "y"}).summary["stages"]["made"]["skipped"]
    monkeypatch.setenv("MAKER_KEY", "hush!")
    assert run(api_key="${env:MAKER_KEY}") == (False, "one", 5)
    assert "hush" not in all_written()


@pytest.mark.parametrize("key", ["hush", "another"])
def test_a_folder_of_the_first_release_is_found_and_from_then_on_notices_edits(run, key):
    checksum = hashlib.sha256(hashlib.sha256(MAKER.encode()).digest()).hexdigest()[:16]
    fingerprint = {"function": f"sha256:{checksum}:rows", "kwargs": {"api_key": "hush"}}
    (folder := Path("out", f"made-{digest(['prepare', fingerprint]).hex()[:12]}")).mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(fingerprint | {"function": "maker.py:rows"}))
    (folder / "summary.json").write_text('{"rows_written": 1}')
    tiny.write_jsonl(folder / "results.jsonl", [{"text": "released"}])
    Path("out/progress").mkdir()
    Path("out/progress/pipeline.json").write_text(json.dumps({"format_version": 1}))

    assert run(api_key=key, url="other") == (False, "one", len(key))
    assert run(api_key=key) == run(api_key=key) == (True, "released")
    Path("wording.py").write_text("TEXT = 'two'")
    assert run(api_key=key) == (False, "two", len(key))
    Path("wording.py").write_text("TEXT = 'one'")
    assert run(api_key=key) == (True, "released")
