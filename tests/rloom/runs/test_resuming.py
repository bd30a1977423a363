"""Runs that the first release began."""

import json

import pytest

from rloom.config.inference import ScoreConfig
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.runs.fingerprint import fingerprint_of, imports_in
from rloom.runs.folder import RUN_RECORD, TRAINING_RECORD, lock_folder
from rloom.runs.resuming import finished_summary, start_or_resume, training_fingerprints
from rloom.runs.state import WITHOUT_GAIN


def write_record(file, **fingerprints):
    file.parent.mkdir(parents=True)
    stored = {key: {k: v for k, v in own.items() if k not in imports_in(own)} for key, own in fingerprints.items()}
    file.write_text(json.dumps({"format_version": 1} | stored).replace("<secret-not-stored>", "hush"))


def test_one_that_stopped_early_stays_finished_although_its_reward_has_imports_and_a_key(tmp_path):
    (tmp_path / "reward.py").write_text("import its_neighbour")
    (tmp_path / "its_neighbour.py").write_text("")
    settings = {"reward_funcs": [{"name": f"{tmp_path}/reward.py:make", "kwargs": {"api_key": "hush"}}]}
    settings |= {"model_name_or_path": "a/b", "max_steps": 9, "output_dir": tmp_path, "eval_dataset_size": 1}
    config = load_config(RlooConfig, settings, {"eval_steps": 1, "early_stopping_patience": 1})
    run, evaluation = training_fingerprints(config, {"data": "rows"})
    write_record(tmp_path / TRAINING_RECORD, identity=run, yardstick=evaluation)
    record = json.loads((tmp_path / TRAINING_RECORD).read_text()) | {"ends_with_best": config.ends_with_best}
    (tmp_path / TRAINING_RECORD).write_text(json.dumps(record))
    summary = {"steps": 2, "stopped_early": True, WITHOUT_GAIN: 1}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    (tmp_path / "final").mkdir()
    assert finished_summary(config, run, evaluation) == summary


@pytest.mark.parametrize(("reward", "warnings"), [("rloom.rewards.gsm8k:gsm8k_reward", 1), ("trl.rewards:other", 0)])
def test_one_that_goes_on_with_a_corrected_reward_says_so_once(tmp_path, caplog, reward, warnings):
    config = load_config(ScoreConfig, {"reward_funcs": [reward]})
    fingerprint = fingerprint_of(config) | {"command": "score"}
    write_record(tmp_path / RUN_RECORD, identity=fingerprint)
    for _ in range(2):
        with lock_folder(tmp_path, RUN_RECORD) as folder:
            start_or_resume(folder, config, fingerprint)
    assert caplog.text.count("some scores may differ from here on") == warnings
