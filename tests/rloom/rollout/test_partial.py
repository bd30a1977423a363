"""Completions that the native sampler draws in several steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rloom.records import Completion, Group, SamplingSeed
from rloom.rollout.partial import next_part, shard_carried, split_finished, unfinished_tokens
from tests import oracles, tiny
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of
from tests.rloom.rollout.test_stopping import WORD_STOPS

SHARE = list(enumerate(PROMPTS))


def in_steps(samplers, max_tokens):
    """Start the prompts in step 1, and go on with each sampler in turn. Returns the groups, in the prompts' order."""
    finished, carried = [], []
    for step, sampler in enumerate(samplers, 1):
        groups = sampler.generate(SHARE * (step == 1), 4, SamplingSeed(0, step), carried, max_tokens)
        new, carried = split_finished(groups, step - 1)
        assert all(group.age == step - 1 and group.version == 0 for group in new)
        assert all(max(len(c.token_ids) for c in group.completions) == step * max_tokens for group in carried)
        finished += new
    assert not carried
    return sorted(finished, key=lambda group: group.prompt.row)


@pytest.mark.parametrize(
    ("architecture", "max_tokens", "tokens_between_checks", "batch"),
    [("llama", 1, 1, 128), ("llama", 5, 3, 8), ("qwen3_5_text", 5, 1, 128), ("bloom", 5, 8, 128)],
)
def test_the_same_weights_draw_the_same_completions_with_stop_strings_across_steps(
    architecture, max_tokens, tokens_between_checks, batch
):
    settings = {"stop_strings": WORD_STOPS, "temperature": 3, "rollout.max_batch_size": batch}
    sampler = sampler_of(tiny.causal(architecture), (tiny.EOS,), **settings)
    expected = [c for group in sampler.sample(SHARE, 4, SamplingSeed(0, 1)) for c in group.completions]
    sampler.tokens_between_checks, sampler.decoders.static_shapes = tokens_between_checks, tokens_between_checks > 1
    actual = [c for group in in_steps([sampler] * 12, max_tokens) for c in group.completions]
    for parted, whole in zip(actual, expected, strict=True):
        assert (parted.token_ids.tolist(), parted.text, parted.ended) == (
            whole.token_ids.tolist(),
            whole.text,
            whole.ended,
        )
        np.testing.assert_allclose(parted.sampler_logprobs, whole.sampler_logprobs, atol=1e-4)
    assert {c.ended for c in actual} == {True, False}
    if max_tokens == 1:  # so each of these strings spans two steps
        assert any(c.ended and c.token_ids[-1] != tiny.EOS for c in actual)


def test_each_token_keeps_the_log_prob_of_the_weights_that_drew_it():
    groups = in_steps([sampler_of(tiny.causal(seed=seed), (tiny.EOS,)) for seed in range(3)], 4)
    assert max(group.age for group in groups) == 2
    for seed in range(3):
        model, drawn = tiny.causal(seed=seed), slice(4 * seed, 4 * seed + 4)
        for group in groups:
            for completion in group.completions:
                with torch.no_grad():
                    logprobs = oracles.token_logprobs(model, group.prompt.token_ids, completion.token_ids)
                np.testing.assert_allclose(completion.sampler_logprobs[drawn], logprobs[drawn], atol=1e-4)


def test_carried_groups_are_shared_out_by_the_tokens_that_go_on():
    def group(*completions):
        return Group(-1, PROMPTS[0], tuple(Completion(np.ones(n), "", ended, np.ones(n)) for n, ended in completions))

    groups = [group((8, False), (3, True)), group((8, False), (8, False)), *[group((4, False), (4, True))] * 2]
    assert [list(map(unfinished_tokens, share)) for share in shard_carried(groups, 2)] == [[8, 4, 4], [16]]


def test_the_parts_of_a_rollout_share_out_its_finished_groups_although_most_are_paused():
    groups = iter([replace(tiny.group([1], [[2]], n), is_partial=n == 1 or n > 9) for n in range(40)])
    parts = [next_part(groups, 8, part, 4) for part in range(4)]
    assert [sum(not group.is_partial for group in part) for part in parts] == [2, 2, 2, 3]
    assert [group.position for part in parts for group in part] == list(range(40))
