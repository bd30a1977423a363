"""The layout does not change the result."""

import numpy as np
import pytest

from tests import families, oracles, tiny
from tests.oracles import saved

pytestmark = pytest.mark.ray

SHARDED = {"policy.zero_stage": 3, "reference.zero_stage": 3, "reward.zero_stage": 3}
LAYOUTS = {
    "stage 0": {"policy.zero_stage": 0},
    "stage 1": {"policy.zero_stage": 1},
    "stage 2": {"policy.zero_stage": 2},
    "stage 3": SHARDED,
    "stage 2, offloaded": {"policy.zero_stage": 2, "policy.offload": "optimizer"},
    "stage 3, offloaded": SHARDED
    | {"gradient_checkpointing": True}
    | {f"{r}.offload": True for r in ("policy", "reference", "reward")},
}
# Small enough to split groups and to leave the ranks with unequal work.
SMALL_BATCHES = {"max_tokens_per_microbatch": 24}
OBJECTIVES = {
    "one SGD step": {"max_steps": 1},
    "one clipped SGD step": {"max_steps": 1, "max_grad_norm": 0.05, "learning_rate": 1.0},
    "AdamW": {"max_steps": 3, "optim": "adamw_torch_fused", "learning_rate": 1e-3, "weight_decay": 0.1},
    "clipped AdamW": {"max_steps": 3, "optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_grad_norm": 0.05},
}


def assert_agree(run, expected, start, tolerance):
    assert run.completions == expected.completions
    np.testing.assert_allclose(run.metric("grad_norm"), expected.metric("grad_norm"), rtol=1e-4)
    np.testing.assert_allclose(run.metric("kl"), expected.metric("kl"), atol=1e-5)
    assert oracles.saved_shapes(run.folder / "final") == oracles.saved_shapes(expected.folder / "final")
    moved = saved(expected.folder / "final") - start
    assert oracles.relative_error(saved(run.folder / "final") - start, moved) < tolerance


@pytest.fixture(scope="module")
def start(train):
    return saved(train(max_steps=1, learning_rate=0).folder / "final")


@pytest.fixture(scope="module", params=OBJECTIVES)
def one_worker(request, train):
    return OBJECTIVES[request.param], train(1, **OBJECTIVES[request.param], **{"policy.zero_stage": 0})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_workers_at_any_stage_agree_with_one(train, one_worker, start, layout):
    objective, expected = one_worker
    run = train(2, **objective, **LAYOUTS[layout], **SMALL_BATCHES)
    if objective.get("max_grad_norm"):
        assert min(run.metric("grad_norm")) > objective["max_grad_norm"]
    # One SGD step is the gradient itself.
    assert_agree(run, expected, start, 1e-4 if objective["max_steps"] == 1 else 1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"prompts_per_step": 1},
        {"prompts_per_step": 5, "normalize_advantages": True, "mask_truncated_completions": True},
        {"num_iterations": 2, "num_mini_batches": 5},
    ],
    ids=str,
)
def test_sharded_ranks_with_little_or_nothing_to_do_agree_with_one_worker(train, start, changes):
    assert_agree(train(2, **changes, **SHARDED), train(1, **changes), start, 1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "nemotron"])
def test_other_architectures_agree_when_sharded(train, tmp_path, architecture):
    model = {"model_name_or_path": tiny.save(tmp_path, tiny.causal(architecture), tiny.word_tokenizer())}
    assert_agree(train(2, **model, **SHARDED, **SMALL_BATCHES), train(1, **model), saved(tmp_path), 1e-4)


def test_a_model_with_sinks_and_a_short_window_agrees_when_sharded(train, tmp_path):
    model = {"model_name_or_path": families.checkpoint(tmp_path, "gpt_oss", sliding_window=3)}
    sharded = train(2, **model, **SHARDED, **SMALL_BATCHES, gradient_checkpointing=True)
    assert_agree(sharded, train(1, **model), saved(tmp_path), 1e-4)


@pytest.mark.parametrize("quantised", [False, True], ids=["LoRA", "4-bit QLoRA"])
def test_sharded_adapters_agree_with_one_worker_whoever_plays_the_reference(train, quantised):
    lora = {"use_peft": True, "lora_target_modules": "all-linear", "load_in_4bit": quantised, "max_steps": 3}
    start = saved(train(1, **lora | {"max_steps": 1, "learning_rate": 0}).folder / "final")
    expected = train(1, **lora)
    sharded = lora | SMALL_BATCHES | {"policy.zero_stage": 3, "gradient_checkpointing": True}
    assert_agree(train(2, **sharded), expected, start, 1e-4)
    assert_agree(train(2, **sharded, **{"reference.zero_stage": 3}), expected, start, 1e-4)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_bfloat16_on_two_workers_follows_one_worker(train, stage):
    half = {"dtype": "bfloat16", "max_steps": 1}
    run, expected = train(2, **half, **{"policy.zero_stage": stage}), train(1, **half)
    assert run.completions == expected.completions
    assert run.metric("kl") == [0]
    np.testing.assert_allclose(run.metric("grad_norm"), expected.metric("grad_norm"), rtol=2**-7)


def test_a_seed_repeats_a_run_and_workers_never_repeat_each_other(train, tmp_path):
    same_prompt = tiny.write_jsonl(tmp_path / "one.jsonl", [{"prompt": "the film was"}])
    settings = {"dataset_name": same_prompt, "prompts_per_step": 4, "stop_token": [], "learning_rate": 0}
    first, second, third = (train(2, **settings, seed=seed).completions for seed in (1, 1, 2))
    assert first == second
    everything = [tuple(completion) for step in first + third for group in step for completion in group]
    assert len(set(everything)) == len(everything)


def test_sharded_ranks_may_stop_generating_at_different_lengths(train):
    """Each of the two has one prompt."""
    run = train(2, **SHARDED, prompts_per_step=2, num_generations=2, max_steps=3, stop_token_id=list(range(3, 10)))
    longest = [[max(map(len, group)) for group in step] for step in run.completions]
    assert any(first != second for first, second in longest)
