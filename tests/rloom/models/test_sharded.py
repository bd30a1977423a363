"""Models with windows, sinks, soft caps or recurrent layers, on two ranks at ZeRO-3, against eager transformers.

The same two workers serve every test.
"""

import gc

import numpy as np
import pytest
import ray
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from jobs.supervised import start_workers
from rloom.algorithms.reward_model.trainer import RewardTrainer
from rloom.algorithms.rl.policy import Policy
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.engine.zero import full_copy
from rloom.records import SamplingSeed, TokenLogprobs
from rloom.rollout import tracing
from tests import families, oracles, preferences, tiny
from tests.training import logprobs_of, train_step

pytestmark = pytest.mark.ray

# Prompts of one token, shorter than the convolution and longer than a chunk, and completions of one token.
GROUPS = tiny.random_groups([(35, [19, 1, 18]), (1, [2, 9, 1]), (2, [1, 1, 1]), (7, [3, 8, 2])])
SCORES = np.array([[1.0, -2.0, 0.5], [0.0, 4.0, -1.0], [2.0, 0.0, 1.0], [-1.0, 0.5, 3.0]])
RATE = 0.02
POLICY = {"max_prompt_length": 35, "max_completion_length": 19, "num_generations": 3, "learning_rate": RATE}
POLICY |= {"max_tokens_per_microbatch": 40, "policy.zero_stage": 3}


@pytest.fixture(scope="module")
def on_both_ranks(cluster, files):
    """Calls a function with each worker's `Ranks`, and returns both results."""
    config = load_config(SftConfig, {"model_name_or_path": files.policy, "policy.workers": 2})

    def call(worker, function, *arguments):
        gc.collect()
        gc.freeze()  # or DeepSpeed's collections would go through the engines of all earlier tests
        return function(worker.ranks, *arguments)

    with start_workers(config) as groups:
        yield lambda *work: ray.get([member.actor.__ray_call__.remote(call, *work) for member in groups["policy"]])


def weights_of(engine):
    return {name.removeprefix("model."): full_copy(parameter, True) for name, parameter in engine.trained.items()}


def assert_stepped_down_the_gradient(plain, loss, weights):
    """Check the step, and give `plain` the new weights.

    Each parameter is also checked alone, since sinks and decays are a tiny part of the whole.
    """
    trained = {name: parameter for name, parameter in plain.named_parameters() if parameter.requires_grad}
    assert weights.keys() == trained.keys()
    steps = torch.autograd.grad(RATE * loss, list(trained.values()))
    moved = [(parameter - weights[name]).detach() for name, parameter in trained.items()]
    assert oracles.relative_error(oracles.flat(moved), oracles.flat(steps)) < 1e-4
    for (name, parameter), actual, step in zip(trained.items(), moved, steps, strict=True):
        rounding = torch.finfo(torch.float32).eps * parameter.norm()
        assert (actual - step).norm() <= 1e-4 * step.norm() + rounding, name
        parameter.data = weights[name]


def assert_logprobs_equal(plain, groups, logprobs):
    assert len(logprobs) == sum(len(group.completions) for group in groups)
    for group in groups:
        for sample, completion in enumerate(group.completions):
            expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids).detach()
            np.testing.assert_allclose(logprobs[group.position, sample], expected, atol=2e-5, rtol=0)


def train_policy(ranks, setup, groups):
    """Take a step on the groups, and sample before and after it. The later rollout is traced early."""
    policy, prompts = Policy(setup, ranks), [group.prompt for group in GROUPS[:2]]
    [before] = policy.sample(prompts, 2, SamplingSeed(0, 1), parts=1)
    result = {"reason": policy.fallback_reason, "microbatches": policy.runner.microbatches(groups), "before": before}
    result["logprobs"] = logprobs_of(policy, groups)
    train_step(policy, groups, SCORES[[group.position for group in groups]], beta=0)
    result["weights"] = weights_of(policy.engine)
    if setup.policy.adapter:
        result["reference"] = logprobs_of(policy, groups, as_reference=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "_STEPS_BEFORE_TRACING", 1)
        [result["after"]] = policy.sample(prompts, 2, SamplingSeed(0, 2), parts=1)
    result["replays"] = policy.sampler.decoders.traces.replays
    policy.engine.close()
    return result


def assert_trains_as(plain, groups, results):
    def assert_sampled_by_plain(rollout):
        sampled = [group for result in results for group in result[rollout]]
        own = {(g.position, n): c.sampler_logprobs for g in sampled for n, c in enumerate(g.completions)}
        assert len(own) == 4
        assert_logprobs_equal(plain, sampled, own)

    assert [result["reason"] for result in results] == [None, None]
    assert_sampled_by_plain("before")
    for name in {"logprobs", "reference"} & results[0].keys():
        assert_logprobs_equal(plain, groups, TokenLogprobs.join(result[name] for result in results))
    scores = SCORES[[group.position for group in groups]]
    advantages = torch.tensor(scores - (scores.sum(1, keepdims=True) - scores) / 2)
    loss = -(advantages * oracles.sequence_logprobs(plain, groups)).mean()
    assert_stepped_down_the_gradient(plain, loss, results[0]["weights"])
    assert_sampled_by_plain("after")
    assert plain.config.model_type in tiny.RECURRENT or any(result["replays"] for result in results)


@pytest.mark.parametrize("family", families.CURRENT)
def test_a_policy_samples_and_trains_as_plain_transformers(family, on_both_ranks, setup_of, tmp_path):
    plain = families.eager(family)
    setup = setup_of(model_name_or_path=tiny.save(tmp_path, plain, tiny.word_tokenizer()), **POLICY)
    results = on_both_ranks(train_policy, setup, GROUPS)
    passes = [[part.position for part in parts] for result in results for parts in result["microbatches"]]
    assert sum(0 in positions for positions in passes) > 1, "a group is split"
    assert max(map(len, passes)) > 1, "a pass has several rows"
    assert_trains_as(plain, GROUPS, results)


@pytest.mark.parametrize("family", families.CURRENT)
def test_a_recomputed_adapter_trains_alike_beside_an_idle_rank(family, on_both_ranks, setup_of, tmp_path):
    tiny.save(tmp_path / "base", base := families.eager(family), tiny.word_tokenizer())
    base.name_or_path = str(tmp_path / "base")
    targets = r".*\.(self_attn|linear_attn|conv)\.\w*proj\w*"
    plain = get_peft_model(base, LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)).eval()
    setup = setup_of(model_name_or_path=tiny.save(tmp_path / "adapter", plain), gradient_checkpointing=True, **POLICY)
    results = on_both_ranks(train_policy, setup, GROUPS[3:])
    assert results[1]["microbatches"] == [[]]
    assert_trains_as(plain, GROUPS[3:], results)


def train_reward_model(ranks, setup, rows):
    trainer = RewardTrainer(setup, ranks)
    result = {"reason": trainer.fallback_reason, "scores": ranks.sum(trainer.eval_step(rows))}
    trainer.train_step(rows)
    result["weights"] = weights_of(trainer.engine)
    trainer.engine.close()
    return result


@pytest.mark.parametrize("family", [family for family in families.CURRENT if family != "lfm2"])  # it has no classifier
def test_a_reward_model_scores_and_trains_as_plain_transformers(family, on_both_ranks, ranking_of, tmp_path):
    plain = families.eager(family, AutoModelForSequenceClassification, num_labels=1)
    tokenizer = tiny.word_tokenizer()
    settings = {"reward.zero_stage": 3, "max_tokens_per_microbatch": 12, "learning_rate": RATE} | preferences.WEIGHTS
    setup, data = ranking_of(preferences.LISTS, model_name_or_path=tiny.save(tmp_path, plain, tokenizer), **settings)
    rows = data.train.rankings(slice(None))
    result, _ = on_both_ranks(train_reward_model, setup, rows)
    assert result["reason"] is None
    texts = [torch.tensor([text.token_ids.tolist()]) for row in rows for text in row.texts]
    assert max(text.numel() for text in texts) > families.WINDOW
    np.testing.assert_allclose(result["scores"], [plain(text).logits.item() for text in texts], atol=2e-5, rtol=0)
    loss = preferences.list_loss(plain, tokenizer, preferences.LISTS, preferences.WEIGHTS)
    assert_stepped_down_the_gradient(plain, loss, result["weights"])
