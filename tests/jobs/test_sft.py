from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import demonstrations, oracles, tiny
from tests.demonstrations import CHATS, ROWS, TEXTS
from tests.oracles import saved

pytestmark = pytest.mark.ray

SHARDED = {"policy.zero_stage": 3, "max_tokens_per_microbatch": 9}
WORDS = ("film", "soup", "good", "bad")


@pytest.mark.parametrize("rows", [TEXTS, TEXTS[:1]], ids=["five rows", "one row"])
def test_two_workers_at_stage_3_take_trls_step(tune, files, tmp_path, rows):
    final, summary = tune(2, rows, rows, learning_rate=1, **SHARDED)
    model, loss = demonstrations.trl_loss(files.policy, rows, tmp_path)
    loss.backward()
    assert [summary["loss"], summary["initial_eval_loss"]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    moved = oracles.weights(model) - oracles.weights(AutoModelForCausalLM.from_pretrained(final))
    assert oracles.relative_error(moved, oracles.gradient(model)) < 1e-4


@pytest.mark.parametrize("method", [{}, {"max_grad_norm": 0.05}, {"use_peft": True}], ids=["full", "clipped", "LoRA"])
def test_every_stage_trains_the_same_model(tune, method):
    settings = {"batch_size": 4, "max_steps": 3, "learning_rate": 0.1} | method
    start = saved(tune(1, TEXTS, **settings | {"learning_rate": 0})[0])
    expected, summary = tune(1, TEXTS, **settings)
    for layout in [*({"policy.zero_stage": stage} for stage in range(3)), SHARDED | {"gradient_checkpointing": True}]:
        final, own = tune(2, TEXTS, **settings, **layout)
        np.testing.assert_allclose(own["grad_norm"], summary["grad_norm"], rtol=1e-4)
        assert oracles.relative_error(saved(final) - start, saved(expected) - start) < 1e-3


@pytest.mark.parametrize("lora", [False, True])
def test_the_saved_model_gives_the_answers_in_plain_transformers_and_stops(tune, tmp_path, lora):
    (tmp_path / "chat.jinja").write_text(tiny.CHAT_TEMPLATE)
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "max_steps": 60,
        "chat_template_path": tmp_path / "chat.jinja",
    }
    final, _ = tune(
        1, ROWS["messages"], **settings, **{"use_peft": True, "lora_target_modules": "all-linear"} if lora else {}
    )
    model = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(final, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(final)
    for messages in CHATS:
        inputs = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == messages[-1]["content"] + "</s>"
    assert "rloom sft" in Path(final, "README.md").read_text()


def test_responses_of_1_1_9_and_9_tokens_give_one_gradient_as_a_batch_in_micro_batches_and_on_two_ranks(tune, files):
    rows = [{"prompt": word, "completion": f" {word}" * count} for word, count in zip(WORDS, (1, 1, 9, 9), strict=True)]
    start = saved(Path(files.policy))
    layouts = [(1, 4096), (1, 16), (2, 4096)]
    whole, *cut = (tune(ranks, rows, learning_rate=1, max_tokens_per_microbatch=most)[0] for ranks, most in layouts)
    for final in cut:
        assert oracles.relative_error(saved(final) - start, saved(whole) - start) < 1e-4
