"""Resuming after edits to imported modules, with new secrets, by force, and for longer."""

import hashlib
import json
import sys

import pytest

from actors.checkpointing import Checkpointer
from rloom.errors import Stopped, UserError
from tests import tiny
from tests.jobs.interruptions import column, stop_after

pytestmark = pytest.mark.ray

REWARD = """
import scale

def make(api_key, url):
    assert api_key.startswith("hush")
    return lambda completions: [scale.FACTOR * len(text) for text in completions]
"""


@pytest.fixture
def run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "scale.py").write_text("FACTOR = 1")

    def run(key="hush-1", stop=None, **changes):
        entry = {"name": f"{tmp_path}/reward.py:make", "kwargs": {"api_key": key, "url": f"ftp://me:{key}@host"}}
        settings = {"reward_funcs": [entry], "reward_model_name_or_path": None, "beta": 0, "max_steps": 4} | changes
        if stop is None:
            return train(**settings, output_dir=tmp_path / "run")
        with pytest.raises(Stopped):
            train(**settings, output_dir=tmp_path / "run", callbacks=[stop_after(stop)])
        return None

    return run


def record_of(folder):
    return json.loads((folder / "progress/training.json").read_text())


def as_the_first_release_left_it(folder, key):
    """With the secrets in clear, and with no word of imports, changes or `max_steps`."""

    def released(record):
        text = json.dumps(
            {name: value for name, value in record.items() if name not in ("fingerprint_version", "changes")}
        )
        record = json.loads(text.replace("<secret-not-stored>@", f"me:{key}@").replace("<secret-not-stored>", key))
        for part in ("identity", "yardstick"):
            del record[part]["reward_funcs imports scale"]
        return record

    (folder / "progress/training.json").write_text(json.dumps(released(record_of(folder))))
    file = max(folder.glob("checkpoints/*/manifest.json"))
    manifest = json.loads(file.read_text())
    del manifest["checksum"], manifest["state"]["max_steps"]
    manifest["state"] = released(manifest["state"])
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    file.write_text(json.dumps(manifest | {"checksum": checksum}))


def test_an_edited_neighbour_is_refused_and_a_forced_change_is_kept_once(run, tmp_path, caplog, capsys, monkeypatch):
    run(stop=1)
    run("hush-2", stop=2)
    (tmp_path / "scale.py").write_text("FACTOR = 0")
    with pytest.raises(UserError, match=r"this one:\n  reward_funcs imports scale: sha256:\w+ -> sha256:\w+\nCh") as no:
        run("hush-3")

    def twice(checkpointer, restore=Checkpointer.restore):
        """As after a recovery, which goes back to the checkpoint from before the change."""
        restore(checkpointer)
        checkpointer._roles._load_roles({"policy"})
        return restore(checkpointer)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "restore", twice)
        run(stop=3, resume_with_changes=True)
    rest = run(resume_with_changes=True)

    [change] = rest.summary["changes"]
    assert (change["after_step"], change["forced"], list(change["settings"])) == (
        2,
        True,
        ["reward_funcs imports scale"],
    )
    assert record_of(rest.folder)["changes"] == [change]
    assert caplog.text.count("`resume_with_changes` changes the run after step 2:\n  reward_funcs imports scale") == 1
    assert [reward == 0 for reward in column(rest.folder, "reward")] == [False, False, True, True]
    assert "reward_funcs imports scale" in (rest.folder / "report.html").read_text()
    written = [file.read_bytes() for file in rest.folder.rglob("*") if file.is_file()]
    assert "hush" not in str([written, no.value, caplog.text, capsys.readouterr()])


def test_an_extended_run_says_which_learning_rate_it_gets(run, caplog):
    settings = {"lr_scheduler_type": "linear", "num_iterations": 2}
    for steps in (1, 2):
        run(**settings, max_steps=steps)
    last = run(**settings, max_steps=4)
    rates = column(last.folder, "learning_rate")
    assert last.summary["changes"] == [
        {
            "after_step": step,
            "forced": False,
            "settings": {"max_steps": {"from": step, "to": 2 * step}},
            "learning_rate": {"from": rates[step - 1], "to": pytest.approx(rates[step])},
        }
        for step in (1, 2)
    ]
    assert f"Step 3 gets a learning rate of {rates[2]:.3g}, where step 2 had {rates[1]:.3g}." in caplog.text


def test_a_run_of_the_first_release_resumes_with_a_new_key_and_by_force_on_other_rows(run, tmp_path, caplog):
    run(stop=1)
    as_the_first_release_left_it(tmp_path / "run", "hush-1")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{prompt} a"} for prompt in tiny.PROMPTS])
    with pytest.raises(
        UserError, match=r"(?s)this one:\n  data: [^\n]*\nCh.*first release.*`--resume_with_changes`"
    ) as no:
        run("hush-2", dataset_name=rows)
    run("hush-2", stop=2)
    assert "changes" not in record_of(tmp_path / "run")

    as_the_first_release_left_it(tmp_path / "run", "hush-1")
    [change] = run("hush-2", dataset_name=rows, resume_with_changes=True, max_steps=3).summary["changes"]
    assert (list(change["settings"]), change["settings"]["max_steps"]) == (["data", "max_steps"], {"from": 4, "to": 3})
    assert "hush" not in str([no.value, caplog.text, record_of(tmp_path / "run")])
