"""Modules that are trained whole, added tokens and vision towers give the same run in every layout."""

import pytest
import torch
from safetensors.torch import load_file

from jobs import export
from tests import families, oracles
from tests.adapters import base_with_untrained_end, with_added_tokens
from tests.demonstrations import TEXTS, chat
from tests.jobs.interruptions import ADAM
from tests.jobs.test_rloo_layouts import SHARDED, SMALL_BATCHES, assert_agree
from tests.oracles import saved

pytestmark = pytest.mark.ray

WHOLE = {"use_peft": True, "lora_modules_to_save": ["lm_head", "embed_tokens", "norm"]}


def start_of(train, settings):
    return saved(train(**settings | {"learning_rate": 0, "max_steps": 1}).folder / "final")


def test_modules_to_save_agree_when_sharded_and_with_dedicated_samplers(train):
    settings = WHOLE | {"max_steps": 3}
    start, expected = start_of(train, settings), train(**settings)
    assert expected.metric("kl")[0] == 0 != expected.metric("kl")[-1]
    for layout in ({"policy.zero_stage": 3}, {"policy.zero_stage": 2, "rollout.workers": 1}, SHARDED):
        assert_agree(train(2, **settings, **SMALL_BATCHES, **layout), expected, start, 1e-3)


def test_a_run_with_modules_to_save_resumes_in_another_layout(tune, tmp_path):
    settings = WHOLE | {"optim": "adamw_torch", "learning_rate": 0.01, "batch_size": 2, "save_steps": 1}
    start, expected = (saved(tune(1, TEXTS, **settings | own)[0]) for own in ({"learning_rate": 0}, {"max_steps": 3}))
    tune(2, TEXTS, **settings, max_steps=2, output_dir=tmp_path, **{"policy.zero_stage": 3})
    final, _ = tune(1, TEXTS, **settings, max_steps=3, output_dir=tmp_path)
    assert oracles.relative_error(saved(final) - start, expected - start) < 1e-3


@pytest.mark.parametrize(
    ("way", "tied"), [("as in TRL", False), ("single rows", True), ("kept tied", True), ("LoRA on both", False)]
)
def test_an_adapter_with_added_tokens_agrees_when_sharded(train, tmp_path, way, tied):
    settings = {"model_name_or_path": with_added_tokens(tmp_path, way, tied)[0]}
    assert_agree(train(2, **settings, **SHARDED), train(**settings), start_of(train, settings), 1e-3)


@pytest.mark.parametrize(("family", "lora"), [("qwen3_vl", False), ("qwen3_vl_moe", False), ("mistral3", True)])
def test_a_model_with_a_vision_tower_agrees_when_sharded(train, tmp_path, family, lora):
    settings = {"model_name_or_path": families.checkpoint(tmp_path, family), "use_peft": lora}
    assert_agree(train(2, **settings, **SHARDED), train(**settings), start_of(train, settings), 1e-3)


def test_weight_decay_spares_gemmas_tower_and_a_run_that_had_stored_it_goes_on(tune, tmp_path, monkeypatch):
    def tower_of(folder):
        weights = load_file(f"{folder}/model.safetensors")
        return oracles.flat(weights[name] for name in sorted(weights) if "language_model" not in name)

    base, run = families.checkpoint(tmp_path / "base", "gemma3"), tmp_path / "run"
    settings = ADAM | {"model_name_or_path": base, "lr_scheduler_type": "constant", "batch_size": 2}
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.setattr("rloom.models.multimodal._TOWER_NAMES", ())
        shrunk, _ = tune(1, TEXTS, **settings, max_steps=2, output_dir=run)
    assert tower_of(shrunk).norm() < tower_of(base).norm()
    assert torch.equal(tower_of(export.run(run)), tower_of(base))

    resumed, _ = tune(2, TEXTS, **settings, max_steps=3, output_dir=run, **{"policy.zero_stage": 3})
    unbroken, start = tune(1, TEXTS, **settings, max_steps=3)[0], saved(tmp_path / "base")
    assert torch.equal(tower_of(resumed), tower_of(base)) and torch.equal(tower_of(unbroken), tower_of(base))
    assert oracles.relative_error(saved(resumed) - start, saved(unbroken) - start) < 1e-3


def test_sharded_workers_warn_once_of_an_end_token_that_lora_cannot_teach(tune, tmp_path, caplog):
    settings = {"model_name_or_path": base_with_untrained_end(tmp_path)[0], "use_peft": True, "policy.zero_stage": 3}
    tune(2, [{"messages": chat("we", "good")}], **settings)
    assert caplog.text.count("LoRA cannot teach the model to end with <end>") == 1
