"""Each job trains an adapter on warm workers, and its own command then merges and uploads the finished run."""

import json
import sys

import pytest
import torch
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from jobs import supervised
from jobs.cli import main
from rloom.installation import TRACKER_MODULES
from tests import servers, tiny
from tests.demonstrations import TEXTS

pytestmark = pytest.mark.ray

LORA = {"use_peft": True, "lora_target_modules": "all-linear", "learning_rate": 0.1, "report_to": "tensorboard"}


def publish(command, folder):
    flags = ["--config", str(folder / "config.yaml"), "--merge_lora", "--push_to_hub", "--hub_model_id", "tuned"]
    return main([command, *flags])


def check_uploaded(hub, folder, architecture, base):
    download = folder.with_name(f"{folder.name}-downloaded")
    download.mkdir()
    for name, content in hub.repositories["ann/tuned"]["files"].items():
        (download / name).write_bytes(content)
        assert servers.WRITE_TOKEN.encode() not in content
    inputs = AutoTokenizer.from_pretrained(download)(tiny.PROMPTS[1], return_tensors="pt")
    merged, untrained = architecture.from_pretrained(download), architecture.from_pretrained(base)
    before = untrained(**inputs).logits
    expected = PeftModel.from_pretrained(untrained, folder / "final")(**inputs).logits
    torch.testing.assert_close(merged(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    assert (expected - before).abs().max() > 0.01
    run_id = json.loads((folder / "summary.json").read_text())["trackers"]["tensorboard"]
    assert f"- TensorBoard: run `{run_id}`" in (download / "README.md").read_text()
    return merged, EventAccumulator(str(folder / "trackers/tensorboard")).Reload()


def test_a_policy_from_two_sharded_ranks_after_an_upload_that_failed(train, hub, files, capsys):
    run = train(2, **LORA, **{"policy.zero_stage": 3})
    hub.faults = {"/commit/": servers.status(500)}
    assert publish("rloo", run.folder) == 1
    assert "tries again without training" in capsys.readouterr().err
    hub.faults = {}
    assert publish("rloo", run.folder) == 0
    _, events = check_uploaded(hub, run.folder, AutoModelForCausalLM, files.policy)
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(run.metric("reward"))
    assert [event.step for event in events.Tensors("completions")] == [1, 2]


def test_a_reward_model_from_two_sharded_ranks(train_reward, hub, reward_base):
    run = train_reward(2, **LORA, eval_dataset_size=1, **{"reward.zero_stage": 3})
    assert publish("reward", run.folder) == 0
    merged, events = check_uploaded(
        hub, run.folder, AutoModelForSequenceClassification, reward_base["model_name_or_path"]
    )
    assert merged.config.pad_token_id is not None
    headings, *rows = make_ndarray(events.Tensors("eval_samples")[-1].tensor_proto).tolist()
    assert headings == [b"step", b"prompt", b"(score) chosen", b"(score) rejected"] and rows


def test_a_fine_tuned_model_whose_workers_import_no_trackers_client(tune, hub, files, tmp_path, monkeypatch):
    imported, run_on = [], supervised.run_on

    def watched(workers, *arguments):
        result = run_on(workers, *arguments)
        [worker] = workers["policy"].members
        imported.extend(worker.result(worker.actor.__ray_call__.remote(lambda _: list(sys.modules))))
        return result

    monkeypatch.setattr(supervised, "run_on", watched)
    final, _ = tune(1, None, actors=True, dataset_name=tiny.write_jsonl(tmp_path / "rows.jsonl", TEXTS), **LORA)
    assert {"deepspeed", "trl.trainer.utils"} <= set(imported) and not set(TRACKER_MODULES) & set(imported)
    assert publish("sft", final.parent) == 0
    _, events = check_uploaded(hub, final.parent, AutoModelForCausalLM, files.policy)
    assert events.Scalars("train/loss")
