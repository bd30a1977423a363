"""A chat template that writes today's date gives a run the same prompts on any day."""

import time

from jobs.training import load_settings
from rloom.algorithms.sft.algorithm import prepare
from rloom.config.loading import dump_config
from rloom.config.sft import SftConfig
from rloom.runs.folder import TRAINING_RECORD, RunFolder
from tests import tiny
from tests.demonstrations import chat


def test_a_run_keeps_the_date_on_which_it_began(files, tmp_path, monkeypatch):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ ' soup ' if strftime_now('%d') == '02' }}" + tiny.CHAT_TEMPLATE)

    def begin(day, folder, **changes):
        with monkeypatch.context() as patch:
            patch.setattr(time, "strftime", lambda _: day)
            settings = {"model_name_or_path": files.policy, "chat_template_path": template, "output_dir": folder}
            config = load_settings(SftConfig, settings, changes)
        return config, prepare(config, [{"messages": chat("we", "liked")}])[1].checksum

    config, checksum = begin("2031-05-01", tmp_path / "run")
    (tmp_path / "run").mkdir()
    RunFolder(tmp_path / "run").write_config(dump_config(config))
    RunFolder(tmp_path / "run").write_json(TRAINING_RECORD, {})
    assert begin("2031-05-02", tmp_path / "run")[1] == checksum
    assert begin("2031-05-02", tmp_path / "new")[1] != checksum
    assert (
        begin("2031-05-02", tmp_path / "new", resume_from_checkpoint=f"{tmp_path}/run/checkpoints/step-1")[1]
        == checksum
    )
