"""Completions that other weights sampled, and steps that come in parts."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rloom.algorithms.rl.batch import dispatch
from rloom.algorithms.rl.native_sampler import NativeSampler
from rloom.errors import RunError
from rloom.rewards.functions import ScoredGroups, Scores
from rloom.rollout.dedicated import Entry, WeightManifest
from tests import oracles, tiny
from tests.training import spread_over_tokens, train_step

STALE = {"max_staleness": 1, "rollout.workers": 1, "beta": 0, "learning_rate": 0.05, "importance_cap": 1.5}
SCORES = np.array([[1.0, 0.0, 3.0], [0.5, 2.0, -1.0]])


def sampled_by_another():
    other = tiny.causal(seed=3)

    def with_logprobs(group, completion):
        logprobs = oracles.token_logprobs(other, group.prompt.token_ids, completion.token_ids)
        return replace(completion, sampler_logprobs=logprobs.detach().numpy())

    groups = tiny.random_groups([(4, [5, 1, 7]), (6, [3, 8, 2])])
    return [replace(group, completions=tuple(with_logprobs(group, c) for c in group.completions)) for group in groups]


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("budget", [4096, 12])
def test_each_tokens_gradient_weighs_its_capped_ratio_under_the_old_policy(policy_of, files, iterations, budget):
    groups, model = sampled_by_another(), AutoModelForCausalLM.from_pretrained(files.policy)
    samples = [(group.prompt.token_ids, c) for group in groups for c in group.completions]
    advantages = (SCORES - (SCORES.sum(1, keepdims=True) - SCORES) / 2).flatten()
    start = oracles.weights(model)
    old = [oracles.token_logprobs(model, prompt, c.token_ids).detach() for prompt, c in samples]
    weights = [
        (own - torch.tensor(c.sampler_logprobs)).exp().clamp(max=1.5) for own, (_, c) in zip(old, samples, strict=True)
    ]
    every = torch.cat(weights)
    assert 0 < (every == 1.5).sum() < len(every)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(iterations):
        optimizer.zero_grad()
        for (prompt, completion), before, weight, advantage in zip(samples, old, weights, advantages, strict=True):
            now = oracles.token_logprobs(model, prompt, completion.token_ids)
            ratio = float((now.detach() - before).sum().exp())
            if not (ratio > 1.2 if advantage > 0 else ratio < 0.8):  # else it is clipped, and has no gradient
                (-advantage * ratio * (weight * now).sum() / 6).backward()
        optimizer.step()

    policy = policy_of(**STALE, num_iterations=iterations, max_tokens_per_microbatch=budget)
    output = train_step(policy, groups, SCORES)
    assert (
        oracles.relative_error(oracles.weights(policy.runner.model.model) - start, oracles.weights(model) - start)
        < 1e-4
    )
    assert output.metrics["sampling/importance_ess"] == pytest.approx(
        float(every.mean() ** 2 / every.square().mean()), rel=1e-4
    )


@pytest.mark.parametrize(
    "settings", [{}, {"normalize_advantages": True, "max_grad_norm": 0.1}, {"num_mini_batches": 2}]
)
def test_a_step_in_parts_in_any_order_is_the_whole_step(policy_of, settings):
    groups = tiny.random_groups([(4, [5, 1, 7]), (6, [3, 8, 2]), (2, [4, 4, 1])])
    scores, reference = np.random.default_rng(0).normal(size=(2, 3, 3))
    whole, parted = policy_of(**settings), policy_of(**settings, max_tokens_per_microbatch=12)
    start = oracles.weights(whole.runner.model)
    expected = train_step(whole, groups, scores, spread_over_tokens(groups, reference))
    parts = []
    for part in ([1], [0, 2]):
        some = [groups[at] for at in part]
        reference_part = spread_over_tokens(some, reference[part])
        parts.append(ScoredGroups(some, Scores(scores[part], {}), reference_part))
    for held in [[part] for part in parts] if parted.objective.streams else [parts]:
        batch, [share] = dispatch(held, 0.1, parted.objective, parted.runner.dispatcher)
        parted.learner.forward_backward(batch, share)
    output = parted.learner.update()
    np.testing.assert_allclose(output.advantages, expected.advantages, atol=1e-5)
    assert output.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-5)
    assert (
        oracles.relative_error(
            oracles.weights(parted.runner.model) - start, oracles.weights(whole.runner.model) - start
        )
        < 1e-4
    )


def test_a_sampler_takes_each_parameters_dtype_from_the_policy_and_refuses_other_parameters(setup_of, alone):
    sampler = NativeSampler(setup_of(dtype="bfloat16"), alone)
    first, *rest = (Entry(name, tuple(own.shape), own.dtype) for name, own in sampler.trained.items())
    sampler.set_manifest(WeightManifest([replace(first, dtype=torch.float32), *rest]))
    assert [own.dtype for own in sampler.trained.values()] == [torch.float32] + [torch.bfloat16] * len(rest)
    with pytest.raises(RunError, match=first.name):
        sampler.set_manifest(WeightManifest(rest))


def test_a_group_survives_pickling_whatever_its_arrays_types():
    [group] = tiny.random_groups([(2, [3, 1])])
    wide = [
        replace(c, token_ids=c.token_ids.astype(np.int64), sampler_logprobs=-c.token_ids / 2) for c in group.completions
    ]
    copy = pickle.loads(pickle.dumps(replace(group, completions=tuple(wide), version=3)))
    assert copy.version == 3
    for ours, theirs in zip(copy.completions, wide, strict=True):
        assert ours.token_ids.tolist() == theirs.token_ids.tolist() == (-2 * ours.sampler_logprobs).tolist()


@pytest.mark.parametrize("count", [0, 2])
def test_a_ranks_share_of_log_probs_survives_pickling_even_if_it_is_empty(count):
    share = spread_over_tokens(sampled_by_another()[:count], SCORES[:count])
    copy = pickle.loads(pickle.dumps(share))
    assert type(copy) is type(share)
    assert {key: values.tolist() for key, values in copy.items()} == {key: x.tolist() for key, x in share.items()}
