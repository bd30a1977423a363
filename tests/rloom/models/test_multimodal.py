import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.engine.engine import trained_parameters
from rloom.errors import UserError
from rloom.integrations.merging import merge
from rloom.models.causal import ForwardMode
from rloom.models.loading import load_trainable_classifier
from rloom.models.multimodal import WRAPPERS
from rloom.models.spec import find_causal, find_model, find_tokenizer
from rloom.records import SamplingSeed
from tests import families, oracles, tiny
from tests.training import logprobs_of

load = AutoModelForImageTextToText.from_pretrained
GROUPS = tiny.random_groups([(5, [3, 5]), (2, [1, 4])])


@pytest.mark.parametrize("packs", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("family", WRAPPERS)
def test_samples_and_log_probs_are_those_of_the_models_own_forward_pass(
    policy_of, tmp_path, monkeypatch, family, packs
):
    if not packs:
        monkeypatch.setattr("rloom.models.causal.packing_obstacle", lambda *_: "the test says so")
    policy = policy_of(model_name_or_path=families.checkpoint(tmp_path, family))
    assert policy.runner.model.mode is (ForwardMode.PACKED if packs else ForwardMode.PADDED)
    [groups] = policy.sample([group.prompt for group in GROUPS], 2, SamplingSeed(0, 1), 1)
    plain, logprobs = load(tmp_path), logprobs_of(policy, groups)
    for group in groups:
        for sample, completion in enumerate(group.completions):
            expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids).detach()
            np.testing.assert_allclose(completion.sampler_logprobs, expected, atol=2e-5)
            np.testing.assert_allclose(logprobs[group.position, sample], expected, atol=2e-5)


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"use_peft": True},
        {"use_peft": True, "lora_target_modules": "all-linear", "lora_modules_to_save": "lm_head"},
    ],
    ids=["full", "LoRA", "LoRA everywhere"],
)
def test_only_the_language_model_is_trained_and_the_whole_is_saved(sft_of, tmp_path, family, method):
    base, final = families.checkpoint(tmp_path / "base", family, tie_word_embeddings=True), tmp_path / "final"
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    trainer, samples = sft_of(base, **method)
    assert all("language_model" in name or "lm_head" in name for name in trainer.engine.trained)
    trainer.train_step(samples)
    trainer.export(final)
    tiny.word_tokenizer().save_pretrained(final)
    assert (final / "preprocessor_config.json").exists()

    plain = PeftModel.from_pretrained(load(base), final, is_trainable=True).eval() if method else load(final)
    assert sft_of(str(final))[0].eval_step(samples) == pytest.approx(trainer.eval_step(samples), rel=1e-5)
    oracles.assert_takes_the_plain_step(trainer, samples, plain)
    if method:
        merge(load_config(SftConfig, {"model_name_or_path": base}), final, tmp_path / "merged", (), None)
        torch.testing.assert_close(
            oracles.sft_loss(load(tmp_path / "merged"), samples), oracles.sft_loss(plain, samples)
        )
    assert not any(load(tmp_path / "merged" if method else final, output_loading_info=True)[1].values())


def test_the_processors_chat_template_is_found(tmp_path):
    base = families.checkpoint(tmp_path, "mistral3")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    config = load_config(SftConfig, {"model_name_or_path": base})
    assert find_tokenizer(config, find_causal(base, "key", None, False))[0].chat_template == tiny.CHAT_TEMPLATE


def test_a_wrapper_that_is_more_than_a_causal_model_is_refused(tmp_path):
    AutoConfig.for_model("paligemma").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"paligemma model, not a causal language model.*qwen3_vl"):
        find_causal(str(tmp_path), "key", None, False)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_reward_model_trains_just_the_weights_that_text_reaches(ranking_of, files, tmp_path, family):
    base = families.checkpoint(tmp_path, family)
    config = ranking_of(model_name_or_path=base, tokenizer_name_or_path=files.policy)[0].config
    model = load_trainable_classifier(find_model(base, ""), config, config.reward, torch.device("cpu"))
    trained = trained_parameters(model).keys()
    model.requires_grad_(True)(input_ids=torch.tensor([[3, 4, 5]])).logits.sum().backward()
    assert trained == {name for name, weight in model.named_parameters() if weight.grad is not None}
