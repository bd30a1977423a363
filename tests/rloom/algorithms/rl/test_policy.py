"""The policy with real DeepSpeed, in this process."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rloom.algorithms.reference import Reference
from rloom.algorithms.rl import objective
from rloom.algorithms.rl.policy import Policy
from rloom.errors import RunError, UserError
from rloom.records import Prompt, SamplingSeed
from tests import oracles, tiny
from tests.training import logprobs_of, spread_over_tokens, train_step

GROUPS = tiny.random_groups([(5, [1, 1, 9, 9]), (2, [4, 2, 7, 1])])
SCORES = np.array([[1.0, -2.0, 0.5, 3.0], [0.0, 1.0, 4.0, -1.0]])
REFERENCE_SUMS = np.array([[-3.0, -4.0, -30.0, -25.0], [-12.0, -7.0, -20.0, -2.0]])
REFERENCE = spread_over_tokens(GROUPS, REFERENCE_SUMS)
PROMPTS = [Prompt(n, "", group.prompt.token_ids) for n, group in enumerate(GROUPS)]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def expected_gradient(model, beta=0.1):
    """REINFORCE with a leave-one-out baseline, written out."""
    logprobs = oracles.sequence_logprobs(model, GROUPS)
    returns = torch.tensor(SCORES) - beta * (logprobs.detach() - torch.tensor(REFERENCE_SUMS))
    advantages = returns - (returns.sum(1, keepdim=True) - returns) / 3
    (-(advantages * logprobs).mean()).backward()
    return oracles.gradient(model)


def applied_gradient(policy, start, folder):
    output = train_step(policy, GROUPS, SCORES, REFERENCE)
    policy.export(folder)
    return (oracles.weights(load(start)) - oracles.weights(load(folder))) / 0.01, output


def count_passes(policy):
    passes = []
    policy.runner.model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    return passes


@pytest.fixture
def adapter(files, tmp_path):
    torch.manual_seed(0)
    lora = LoraConfig(r=4, init_lora_weights=False, lora_dropout=0.5, task_type="CAUSAL_LM")
    return tiny.save(tmp_path / "adapter", get_peft_model(load(files.policy), lora))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_tokens_per_microbatch": 22},
        {"max_tokens_per_microbatch": 1},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "policy.zero_stage": 3, "max_tokens_per_microbatch": 14},
    ],
    ids=str,
)
def test_the_gradient_is_that_of_reinforce_however_the_step_is_cut(policy_of, files, tmp_path, changes):
    actual, output = applied_gradient(policy_of(**changes), files.policy, tmp_path)
    expected = expected_gradient(load(files.policy))
    assert oracles.relative_error(actual, expected) < 1e-4
    assert output.metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-5)


@pytest.mark.parametrize("architecture", ["gpt2", "nemotron"])
def test_dropout_stays_off_and_padded_batches_train_alike(policy_of, tmp_path, architecture):
    start = tiny.save(tmp_path / "start", tiny.causal(architecture, attention_dropout=0.5), tiny.word_tokenizer())
    policy = policy_of(model_name_or_path=start, gradient_checkpointing=True, max_tokens_per_microbatch=30)
    actual, _ = applied_gradient(policy, start, tmp_path / "end")
    assert oracles.relative_error(actual, expected_gradient(load(start))) < 1e-4


def test_gradient_checkpointing_keeps_fewer_activations(policy_of):
    def kept(policy):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            train_step(policy, GROUPS, SCORES, REFERENCE)
        return sum(sizes)

    assert kept(policy_of(gradient_checkpointing=True)) < kept(policy_of()) / 4


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, [True]),
        ({"max_tokens_per_microbatch": 21}, [True, True]),
        ({"max_tokens_per_microbatch": 20}, [False, False, True, True, True]),
        ({"num_iterations": 2}, [False, True, True]),
    ],
    ids=["one batch", "whole groups", "a split group", "two updates"],
)
def test_pi_old_costs_a_pass_only_for_a_split_group_or_a_second_update(policy_of, changes, passes):
    policy = policy_of(**changes)
    seen = count_passes(policy)
    train_step(policy, GROUPS, SCORES, REFERENCE)
    assert seen == passes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_before_any_update_the_kl_is_zero_at_any_temperature(setup_of, alone, dtype):
    setup = setup_of(temperature=0.6, dtype=dtype)
    policy = Policy(setup, alone)
    [groups] = policy.sample(PROMPTS, 4, SamplingSeed(0, 1), parts=1)
    metrics = train_step(policy, groups, SCORES, logprobs_of(Reference(setup.for_reference(), alone), groups)).metrics
    assert metrics["kl"] == 0
    assert metrics["clip_ratio/region_mean"] == 0
    assert metrics["sampling/sampling_logp_difference/mean"] < (1e-5 if dtype == "float32" else 0.05)


def test_an_unscored_or_lone_sample_has_advantage_zero(policy_of):
    scores = np.array([[-1, -3, np.nan, np.nan], [np.nan, 7, np.nan, np.nan]])
    output = train_step(policy_of(beta=0), GROUPS, scores, None)
    np.testing.assert_array_equal(output.advantages, [[2, -2, 0, 0], [0, 0, 0, 0]])


def test_a_step_with_every_completion_masked_changes_nothing(policy_of, files, tmp_path):
    actual, output = applied_gradient(policy_of(mask_truncated_completions=True), files.policy, tmp_path)
    assert actual.norm() == 0 == output.metrics["grad_norm"]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_gradient_that_is_not_finite_is_reported_and_changes_nothing(policy_of, files, tmp_path, stage):
    policy = policy_of(**{"policy.zero_stage": stage})
    assert not np.isfinite(train_step(policy, GROUPS, SCORES * 1e300, REFERENCE).metrics["grad_norm"])
    policy.export(tmp_path)
    assert torch.equal(oracles.weights(load(tmp_path)), oracles.weights(load(files.policy)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("existing", [False, True], ids=["new adapter", "existing adapter"])
def test_a_lora_policy_is_its_own_reference_as_it_was_at_step_zero(
    policy_of, files, adapter, tmp_path, stage, existing
):
    start = PeftModel.from_pretrained(load(files.policy), adapter) if existing else load(files.policy)
    expected = oracles.sequence_logprobs(start.eval(), GROUPS).detach()
    model = {"model_name_or_path": adapter} if existing else {"use_peft": True}
    policy = policy_of(**model, **{"policy.zero_stage": stage, "gradient_checkpointing": True})
    for _ in range(2):
        np.testing.assert_allclose(logprobs_of(policy, GROUPS, as_reference=True).sums(GROUPS), expected, atol=5e-5)
        before = logprobs_of(policy, GROUPS).sums(GROUPS)
        train_step(policy, GROUPS, SCORES, REFERENCE)
        assert np.abs(logprobs_of(policy, GROUPS).sums(GROUPS) - before).max() > 0.01

    policy.export(tmp_path / "end")
    assert [path.name for path in (tmp_path / "end").iterdir() if path.is_dir()] == []
    exported = PeftModel.from_pretrained(load(files.policy), tmp_path / "end").eval()
    np.testing.assert_allclose(
        oracles.sequence_logprobs(exported, GROUPS).detach(), logprobs_of(policy, GROUPS).sums(GROUPS), atol=5e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    "lora",
    [
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"modules_to_save": ["norm"]},
        {},
    ],
    ids=str,
)
def test_an_adapter_that_alters_its_base_gets_a_true_reference_and_is_exported_whole(
    setup_of, alone, tmp_path, lora, stage
):
    base = tiny.save(tmp_path / "base", tiny.causal(), tiny.word_tokenizer())
    start = get_peft_model(load(base), LoraConfig(r=4, task_type="CAUSAL_LM", **lora))
    start.get_input_embeddings().weight.data.mul_(1.5)
    start.save_pretrained(tmp_path / "start", save_embedding_layers=True)

    def plain(name):
        return oracles.sequence_logprobs(PeftModel.from_pretrained(load(base), tmp_path / name).eval(), GROUPS).detach()

    setup = setup_of(model_name_or_path=tmp_path / "start", **{"policy.zero_stage": stage})
    policy = Policy(setup, alone)
    np.testing.assert_allclose(
        logprobs_of(Reference(setup.for_reference(), alone), GROUPS).sums(GROUPS), plain("start"), atol=5e-5
    )
    np.testing.assert_allclose(logprobs_of(policy, GROUPS).sums(GROUPS), plain("start"), atol=5e-5)
    train_step(policy, GROUPS, SCORES, REFERENCE)
    policy.export(tmp_path / "end")
    np.testing.assert_allclose(plain("end"), logprobs_of(policy, GROUPS).sums(GROUPS), atol=5e-5)
    assert (plain("end") - plain("start")).abs().max() > 0.01


def test_a_mistyped_lora_target_is_refused(policy_of):
    with pytest.raises(UserError, match=r"`v_prj`.*Did you mean `v_proj`"):
        policy_of(use_peft=True, lora_target_modules=["q_proj", "v_prj"])


def test_damaged_weights_are_named(policy_of, tmp_path):
    folder = tiny.save(tmp_path, tiny.causal(), tiny.word_tokenizer())
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        policy_of(model_name_or_path=folder)


def test_a_separate_reference_includes_the_starting_adapter(setup_of, files, adapter, alone):
    reference = Reference(setup_of(model_name_or_path=adapter, **{"reference.workers": 1}).for_reference(), alone)
    expected = oracles.sequence_logprobs(PeftModel.from_pretrained(load(files.policy), adapter).eval(), GROUPS)
    np.testing.assert_allclose(logprobs_of(reference, GROUPS).sums(GROUPS), expected.detach(), atol=5e-5)


@pytest.mark.parametrize(("bits", "stage"), [(32, 0), (4, 0), (4, 2), (4, 3), (8, 2)])
def test_lora_and_qlora_gradients_equal_those_of_plain_peft(setup_of, alone, files, adapter, tmp_path, bits, stage):
    quantised = {} if bits == 32 else {f"load_in_{bits}bit": True}

    def plain(folder):
        settings = BitsAndBytesConfig(**quantised, bnb_4bit_quant_type="nf4") if quantised else None
        base = AutoModelForCausalLM.from_pretrained(files.policy, quantization_config=settings, device_map="cpu")
        model = PeftModel.from_pretrained(base, folder, is_trainable=True).train()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        return model

    roles = {"policy.zero_stage": stage, "reference.workers": 1, "reference.zero_stage": 3 if stage == 3 else 0}
    setup = setup_of(model_name_or_path=adapter, **quantised, **roles)
    policy = Policy(setup, alone)
    np.testing.assert_array_equal(
        logprobs_of(Reference(setup.for_reference(), alone), GROUPS).sums(GROUPS),
        logprobs_of(policy, GROUPS).sums(GROUPS),
    )
    assert list(map(len, policy.sample(PROMPTS, 2, SamplingSeed(0, 1), parts=1))) == [2]
    train_step(policy, GROUPS, SCORES, REFERENCE)
    policy.export(tmp_path / "end")

    actual = (oracles.weights(plain(adapter)) - oracles.weights(plain(tmp_path / "end"))) / 0.01
    # int8 also rounds the activations, in a way that depends on the rest of the batch.
    assert oracles.relative_error(actual, expected_gradient(plain(adapter))) < (0.05 if bits == 8 else 1e-4)


def test_a_checkpoint_that_lacks_weights_is_refused(policy_of, tmp_path):
    headless = tiny.save(tmp_path, tiny.causal().model, tiny.word_tokenizer())
    with pytest.raises(UserError, match=r"no weights for lm_head\.weight"):
        policy_of(model_name_or_path=headless)


def test_a_generation_config_that_transformers_would_not_save_does_not_lose_the_model(policy_of, tmp_path):
    start = tiny.save(tmp_path / "start", tiny.causal(), tiny.word_tokenizer())
    (tmp_path / "start/generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 2}')
    policy_of(model_name_or_path=start, stop_token_id=7).export(tmp_path / "end")
    assert load(tmp_path / "end").generation_config.eos_token_id == [2, 7]


def test_a_new_adapter_has_the_stated_rank_and_scale(policy_of, tmp_path):
    policy_of(use_peft=True, lora_r=3, lora_alpha=5).export(tmp_path)
    saved = LoraConfig.from_pretrained(tmp_path)
    assert (saved.r, saved.lora_alpha) == (3, 5)


def test_a_loss_gets_each_tokens_values_in_its_own_place(policy_of, files, monkeypatch):
    seen = []
    monkeypatch.setitem(objective.LOSSES, "rloo", lambda inputs: seen.append(inputs) or inputs.logprobs)
    output = train_step(policy_of(), GROUPS, SCORES, REFERENCE)
    [inputs], model = seen, load(files.policy)
    for row, (number, sample) in enumerate(np.ndindex(SCORES.shape)):
        tokens, mask = GROUPS[number].completions[sample].token_ids, inputs.mask[row]
        expected = oracles.token_logprobs(model, GROUPS[number].prompt.token_ids, tokens).detach()
        assert mask.tolist() == [column < len(tokens) for column in range(9)]
        np.testing.assert_allclose(inputs.logprobs[row, mask].detach(), expected, atol=2e-5)
        np.testing.assert_array_equal(inputs.ref_logprobs[row, mask], REFERENCE[number, sample])
        np.testing.assert_allclose(inputs.advantages[row, mask], output.advantages[number, sample])


def test_a_loss_of_another_shape_is_refused_and_not_broadcast(policy_of, monkeypatch):
    monkeypatch.setitem(objective.LOSSES, "rloo", lambda inputs: inputs.logprobs.sum(dim=1, keepdim=True))
    with pytest.raises(RunError, match=r"must have the shape \(8, 9\)"):
        train_step(policy_of(), GROUPS, SCORES, REFERENCE)


def test_in_bfloat16_a_sharded_policy_with_biases_has_the_logprobs_of_a_whole_one(policy_of, files, tmp_path):
    model, settings = tiny.causal("qwen2"), {"dtype": "bfloat16", "tokenizer_name_or_path": files.policy}
    for bias in (weight for name, weight in model.named_parameters() if name.endswith(".bias")):
        bias.data.normal_()
    folder = tiny.save(tmp_path, model)
    prompts, sampled, computed = [group.prompt for group in tiny.random_groups([(5, [1]), (2, [1])])], [], []
    for stage in (2, 3):
        policy = policy_of(model_name_or_path=folder, **settings, **{"policy.zero_stage": stage})
        [groups] = policy.sample(prompts, 4, SamplingSeed(0, 1), 1)
        sampled.append([c.sampler_logprobs.tolist() for group in groups for c in group.completions])
        computed.append({key: values.tolist() for key, values in logprobs_of(policy, groups).items()})
    assert sampled[0] == sampled[1]
    assert computed[0] == computed[1]
