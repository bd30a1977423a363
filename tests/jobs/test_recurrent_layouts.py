"""Models with recurrent layers, packed on two ranks at ZeRO-3, take the step of plain transformers."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from rloom import fast_paths
from tests import demonstrations, oracles, tiny
from tests.jobs.test_rloo_layouts import SHARDED, SMALL_BATCHES, assert_agree
from tests.oracles import saved

pytestmark = pytest.mark.ray

QLORA = {"use_peft": True, "lora_target_modules": "all-linear", "load_in_4bit": True}


@pytest.fixture
def settings_of(tmp_path):
    yield lambda model: {"model_name_or_path": tiny.save(tmp_path / "model", model, tiny.word_tokenizer())}
    fast_paths.set_disabled([])


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3_next", {"gradient_checkpointing": True}),
        ("lfm2_moe", {"prompts_per_step": 1}),  # one rank has only filler
        ("qwen3_5_text", QLORA | {"gradient_checkpointing": True}),
    ],
    ids=["Qwen3-Next, recomputed", "LFM2, an idle rank", "Qwen3.5 with QLoRA"],
)
def test_rloo(train, settings_of, architecture, changes, caplog):
    settings = settings_of(tiny.causal(architecture)) | changes
    start = saved(train(1, **settings, max_steps=1, learning_rate=0).folder / "final")
    run = train(2, **settings, **SHARDED, **SMALL_BATCHES)
    assert "padded" not in caplog.text
    plain = train(1, **settings, disabled_fast_paths=["fused_head"])
    assert "the model's own full logits" in caplog.text
    assert_agree(run, plain, start, 1e-4)


def test_sft(tune, settings_of, tmp_path, caplog):
    settings, rows = settings_of(tiny.causal("qwen3_5_text")), demonstrations.TEXTS
    final, summary = tune(
        2, rows, **settings, learning_rate=1, max_tokens_per_microbatch=16, **{"policy.zero_stage": 3}
    )
    assert "padded" not in caplog.text
    model, loss = demonstrations.trl_loss(settings["model_name_or_path"], rows, tmp_path)
    loss.backward()
    np.testing.assert_allclose(summary["loss"], loss.item(), rtol=1e-5)
    moved = oracles.weights(model) - oracles.weights(AutoModelForCausalLM.from_pretrained(final))
    assert oracles.relative_error(moved, oracles.gradient(model)) < 1e-4
