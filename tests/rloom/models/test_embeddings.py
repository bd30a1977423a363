import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig

from rloom.algorithms.reference import Reference
from rloom.algorithms.reward_model.trainer import RewardTrainer
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from rloom.integrations.merging import merge
from rloom.models.loading import load_frozen_classifier
from rloom.models.spec import find_causal, find_model, stop_ids_of
from rloom.planning.models import ModelCatalog
from tests import oracles, tiny
from tests.adapters import ADDED, WAYS, base_with_untrained_end, with_added_tokens
from tests.demonstrations import chat
from tests.training import logprobs_of

ROWS = [{"prompt": "the film<tool>", "completion": " was<end> good"}, {"prompt": "we", "completion": "<end>"}]
CPU = torch.device("cpu")


# With tied weights, PEFT itself cannot run TRL's way.
@pytest.mark.parametrize(
    ("way", "tied"), [(w, t) for w in WAYS for t in (False, True) if (w, t) != ("as in TRL", True)]
)
def test_an_adapter_with_added_tokens_trains_on_and_is_saved_and_merged(sft_of, tmp_path, way, tied):
    adapter, plain = with_added_tokens(tmp_path, way, tied)
    trainer, samples = sft_of(adapter, ROWS)
    assert max(samples[0].token_ids) >= tiny.VOCABULARY
    oracles.assert_takes_the_plain_step(trainer, samples, plain)

    trainer.export(tmp_path / "final")
    expected = trainer.eval_step(samples) / sum(sample.loss_mask.sum() for sample in samples)
    merge(load_config(SftConfig, {"model_name_or_path": adapter}), tmp_path / "final", tmp_path / "merged", (), None)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(tiny.VOCABULARY + len(ADDED))
    for saved in PeftModel.from_pretrained(base, tmp_path / "final"), type(base).from_pretrained(tmp_path / "merged"):
        assert oracles.sft_loss(saved, samples).item() == pytest.approx(expected, rel=1e-4)
    catalog = ModelCatalog(False)
    assert catalog.shape(catalog.find(adapter, ""), 9).parameters


@pytest.mark.parametrize("spare_rows", [0, 9], ids=["grown", "shrunk"])
def test_it_is_a_reference_too(setup_of, alone, tmp_path, spare_rows):
    adapter, plain = with_added_tokens(tmp_path, "resized only", spare_rows=spare_rows)
    [group] = groups = [tiny.group([1, tiny.VOCABULARY], [[tiny.VOCABULARY + 1, 5]])]
    actual = logprobs_of(Reference(setup_of(model_name_or_path=adapter).for_reference(), alone), groups)[
        group.position, 0
    ].sum()
    assert actual == pytest.approx(oracles.sequence_logprobs(plain, groups).item(), abs=1e-5)


@pytest.mark.parametrize("way", ["resized only", "whole layers", "as in TRL"])
def test_it_is_the_start_of_a_reward_model(ranking_of, alone, tmp_path, way):
    adapter, plain = with_added_tokens(tmp_path, way)
    setup, _ = ranking_of(model_name_or_path=adapter)
    trainer, ids = RewardTrainer(setup, alone), torch.tensor([[1, tiny.VOCABULARY, 5, tiny.VOCABULARY + 1]])
    trainer.export(tmp_path / "final")
    saved = load_frozen_classifier(
        find_model(str(tmp_path / "final"), ""), 1, None, setup.config.reward, "float32", CPU
    )
    torch.testing.assert_close(saved.get_base_model().model(ids)[0], plain.get_base_model().model(ids)[0])


def test_one_that_was_saved_without_the_added_rows_is_refused(tmp_path):
    adapter, _ = with_added_tokens(tmp_path, "LoRA on both", save_embedding_layers=False)
    with pytest.raises(UserError, match="saved without the embeddings of the added ones"):
        find_causal(adapter, "key", None, False)


def test_an_end_token_that_lora_cannot_teach_is_named_with_a_fix_that_teaches_it(sft_of, tmp_path):
    base, tokenizer, end = base_with_untrained_end(tmp_path / "base")
    rows = [{"messages": chat(prompt, "good")} for prompt in tiny.PROMPTS]
    settings = {"use_peft": True, "optim": "adamw_torch", "learning_rate": 0.01, "lora_target_modules": "all-linear"}
    inputs = tokenizer.apply_chat_template(rows[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    answer, chances = [*tokenizer.encode("good", add_special_tokens=False), end], []
    for fix in ({}, {"lora_modules_to_save": "lm_head"}):
        trainer, samples = sft_of(base, rows, **settings, **fix)
        assert len(trainer.warnings) == (not fix)
        assert all("end with <end>" in text and "`lora_modules_to_save: lm_head`" in text for text in trainer.warnings)
        for _ in range(30):
            trainer.train_step(samples)
        trainer.export(final := tmp_path / f"final-{len(fix)}")
        plain = AutoPeftModelForCausalLM.from_pretrained(final)
        chances.append(oracles.token_logprobs(plain, inputs["input_ids"][0], answer)[-1].exp().item())
    assert chances[0] < 1 / 20 and chances[1] > 0.9

    plain.generation_config = GenerationConfig.from_pretrained(final)
    written = plain.generate(**inputs, max_new_tokens=9)
    assert written[0, inputs["input_ids"].shape[1] :].tolist() == answer
    assert stop_ids_of(find_model(str(final), ""), tokenizer, conversational=False) == (tiny.EOS, end)


def test_there_is_no_warning_of_an_end_token_that_can_be_learned(sft_of, files, tmp_path):
    base, _, _ = base_with_untrained_end(tmp_path)
    assert not sft_of(base, [{"messages": chat("we", "good")}])[0].warnings
    assert not sft_of(base, use_peft=True)[0].warnings  # plain text ends in EOS
    assert not sft_of(files.policy, use_peft=True)[0].warnings
