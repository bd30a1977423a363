"""Models with sliding windows, sinks and soft caps: which of them pack, and that they equal eager transformers."""

import copy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from rloom.models import tiles
from rloom.models.packing import Row, pack
from rloom.records import Prompt, SamplingSeed
from tests import families, oracles, tiny
from tests.rloom.models import test_classifier as classifiers
from tests.rloom.models.hosted import hosted
from tests.rloom.models.test_forward_modes import assert_matches_plain
from tests.rloom.rollout.test_sampler import sampler_of
from tests.training import train_step

# No sequence of the start-up probe reaches it. The first prompt and some branches are longer.
WINDOW = 21
GROUPS = tiny.random_groups([(33, [25, 3, 1]), (5, [28, 2, 19])])
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SETTINGS = {
    "mistral": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "gemma2": {"attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 8},
    "gemma3_text": _ALTERNATING,
    "gemma4_text": _SHARING | {"global_head_dim": 16},
    "gpt_oss": families.FAMILIES["gpt_oss"],
    "phimoe": {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | _ALTERNATING | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "olmoe": _EXPERTS,
}


def build(family, auto_class=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    settings = families.TEXT | {"sliding_window": WINDOW} | SETTINGS.get(family, {}) | changes
    return auto_class.from_config(AutoConfig.for_model(family, **settings), attn_implementation="eager").eval()


def assert_gradients_equal(ours, theirs, tolerance):
    """The sinks by themselves too, since they are a small part of the whole."""
    assert oracles.relative_error(oracles.flat(ours.values()), oracles.flat(theirs[name] for name in ours)) < tolerance
    assert all(oracles.relative_error(ours[name], theirs[name]) < tolerance for name in ours if "sinks" in name)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_SIZES", tiles.TileSizes(8, 64, 16))


@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss"])
def test_packed_logprobs_and_gradients_equal_eager_ones_beyond_the_window(family):
    runner, plain = hosted(build(family), longest=64), build(family)
    assert runner.fallback_reason is None
    rows = [Row(g.prompt.token_ids, [c.token_ids for c in g.completions]) for g in GROUPS]
    actual, _ = runner.model(batch=pack(rows, torch.device("cpu"), runner.model.last_layer))
    expected = torch.cat([oracles.token_logprobs(plain, row.prompt, c) for row in rows for c in row.completions])
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    (actual.sin().sum() + expected.sin().sum()).backward()
    assert gradients(runner.model.pretrained).keys() == gradients(plain).keys()
    assert_gradients_equal(gradients(runner.model.pretrained), gradients(plain), 1e-5)


def test_gemma_3_keeps_its_window_beside_a_vision_tower(tmp_path):
    config = AutoConfig.from_pretrained(families.checkpoint(tmp_path, "gemma3"))
    config.text_config.update(families.CURRENT["gemma3_text"])
    plain = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    runner = hosted(copy.deepcopy(plain))
    assert runner.fallback_reason is None
    assert_matches_plain(runner, plain, 1.0)


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "gpt_oss"])
@torch.no_grad()
def test_the_sampler_draws_with_eager_logprobs_beyond_the_window(family):
    sampler, plain = sampler_of(build(family), (), max_completion_length=25), build(family)
    prompts = [(n, Prompt(n, "", group.prompt.token_ids)) for n, group in enumerate(GROUPS)]
    for group in sampler.sample(prompts, 2, SamplingSeed(0, 1)):
        for completion in group.completions:
            expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids)
            np.testing.assert_allclose(completion.sampler_logprobs, expected, atol=2e-5)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_reward_models_scores_and_gradients_equal_eager_ones_beyond_the_window(family):
    ours, plain = (build(family, AutoModelForSequenceClassification, num_labels=1) for _ in range(2))
    runner = classifiers.hosted(ours, longest=64)
    assert runner.fallback_reason is None
    rows = [[[*g.prompt.token_ids.tolist(), *c.token_ids.tolist()] for c in g.completions] for g in GROUPS]
    work, expected = runner.plan(classifiers.inputs(rows)), classifiers.one_by_one(plain, rows)
    numbers, scores = runner.forward(work, *work.microbatches)
    torch.testing.assert_close(scores.float(), expected[numbers], atol=2e-5, rtol=0)
    (scores.sin().sum() + expected.sin().sum()).backward()
    assert_gradients_equal(gradients(ours), gradients(plain), 1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma4_text"])
def test_a_recomputed_step_under_zero_3_is_that_of_eager_transformers(family, policy_of, tmp_path):
    plain, scores = build(family), np.array([[1.0, -2.0, 0.5], [0.0, 4.0, -1.0]])
    policy = policy_of(
        model_name_or_path=tiny.save(tmp_path / "start", plain, tiny.word_tokenizer()),
        gradient_checkpointing=True,
        learning_rate=1.0,
        max_prompt_length=33,
        max_completion_length=28,
        num_generations=3,
        **{"policy.zero_stage": 3},
    )
    assert policy.runner.fallback_reason is None
    train_step(policy, GROUPS, scores, beta=0)
    policy.export(tmp_path / "end")
    end = AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    advantages = torch.tensor(scores - (scores.sum(1, keepdims=True) - scores) / 2)
    (-(advantages * oracles.sequence_logprobs(plain, GROUPS)).mean()).backward()
    moved = {name: (plain.get_parameter(name) - end.get_parameter(name)).detach() for name in gradients(plain)}
    assert_gradients_equal(moved, gradients(plain), 1e-4)


@pytest.mark.parametrize(
    "family",
    ["phimoe", "qwen2_moe", "olmoe", "llama"],
    ids=["only in the mask", "only in some layers' masks", "only in the argument", "only in the config"],
)
def test_a_window_that_mask_and_argument_do_not_both_give_is_packed_only_if_no_sequence_outgrows_it(family):
    assert f"sliding window of {WINDOW}" in hosted(build(family), longest=WINDOW + 1).fallback_reason
    assert hosted(build(family), longest=WINDOW).fallback_reason is None


def test_one_layer_that_names_another_window_than_its_masks_is_noticed():
    model = build("gemma3_text", layer_types=["sliding_attention"] * 2)
    model.model.layers[1].self_attn.sliding_window += 1
    assert "sliding window" in hosted(model).fallback_reason


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"attention_chunk_size": 30}, "`attention_chunk_size` of 30"),
        ("doge", {}, "a mask of its own"),
    ],
)
def test_other_patterns_of_attention_are_not_packed(family, changes, reason):
    assert reason in hosted(build(family, **changes)).fallback_reason


def test_a_layer_that_sees_later_tokens_is_not_packed():
    model = tiny.causal()
    model.model.layers[0].self_attn.is_causal = False
    assert "later tokens" in hosted(model).fallback_reason


def test_a_soft_cap_is_kept_where_transformers_has_chosen_sdpa():
    model = build("gemma2")
    model.config._attn_implementation = "sdpa"  # as transformers 5.19 does
    assert_matches_plain(hosted(model), build("gemma2"), 1.0)
