import gc
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.records import Prompt, SamplingPurpose, SamplingSeed
from rloom.rollout import linear_layers
from rloom.rollout.sampler import Sampler, draw, noise_for, truncate
from tests import oracles, tiny
from tests.rloom.models.hosted import hosted

PROMPTS = [
    Prompt(n, "", group.prompt.token_ids)
    for n, group in enumerate(tiny.random_groups([(n, []) for n in (6, 1, 11, 3)]))
]
MANY_STOPS = (2, 7, 9, 12)


def sampler_of(model, stop_ids=MANY_STOPS, **changes):
    settings = {"model_name_or_path": "-", "reward_funcs": "a:b", "max_completion_length": 12}
    config = load_config(RlooConfig, settings, changes)
    module = hosted(model, config.temperature).model
    return Sampler(module, tiny.word_tokenizer(), config, stop_ids, torch.device("cpu"))


def tokens_of(groups):
    return {g.position: [c.token_ids.tolist() for c in g.completions] for g in groups}


def assert_follows(counts, probabilities):
    """A chi-squared test, with the rare outcomes pooled."""
    expected = probabilities / probabilities.sum() * counts.sum()
    assert counts[expected == 0].sum() == 0
    rare = expected < 10
    observed, expected = (np.append(values[~rare], values[rare].sum()) for values in (counts, expected))
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_5_text", "nemotron"])
def test_a_rollout_frees_its_cache_for_training_without_a_garbage_collection(architecture):
    sampler = sampler_of(tiny.causal(architecture), (), max_completion_length=max(12, 70 * (architecture == "llama")))
    sampler.sample([(0, PROMPTS[1])], 2, SamplingSeed(0, 1))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        sampler.sample(list(enumerate(PROMPTS)), 2, SamplingSeed(0, 1))
        gc.collect()
        assert [found for found in gc.garbage if isinstance(found, torch.Tensor)] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
def test_frequencies_of_two_token_completions_match_the_exact_distribution(architecture):
    size, prompt, model = tiny.VOCABULARY, PROMPTS[0], tiny.causal(architecture)
    with torch.no_grad():
        lines = torch.tensor([[*prompt.token_ids.tolist(), first] for first in range(size)])
        probabilities = (model(lines).logits.double() / 0.8).softmax(-1)
    exact = (probabilities[0, -2, :, None] * probabilities[:, -1]).flatten().numpy()

    sampler = sampler_of(
        tiny.causal(architecture), (), max_completion_length=2, temperature=0.8, **{"rollout.max_batch_size": 4000}
    )
    groups = sampler.sample([(position, prompt) for position in range(750)], 16, SamplingSeed(0, 1))
    outcomes = [c.token_ids[0] * size + c.token_ids[1] for group in groups for c in group.completions]
    assert_follows(np.bincount(outcomes, minlength=size * size), exact)


@pytest.mark.parametrize("vocabulary", [2, 27, 28, 1000])
def test_the_draw_is_exact_for_any_vocabulary_size(vocabulary):
    weights = torch.rand(vocabulary, generator=torch.Generator().manual_seed(0)) ** 3
    weights[2::3] = 0
    noise = noise_for([np.random.default_rng(1)], 20_000, vocabulary, torch.device("cpu"))[0]
    tokens = draw(weights.expand(len(noise), -1), noise)
    assert_follows(np.bincount(tokens, minlength=vocabulary), weights.double().numpy())


def test_no_noise_is_so_small_that_an_impossible_token_wins():
    generator = np.random.default_rng(0)
    smallest = min(noise_for([generator], 20_000, 10**6, torch.device("cpu")).min() for _ in range(8))
    assert smallest > 1e-12  # of 48 million draws, the least should be near 2e-8


@pytest.mark.slow
def test_rounding_errors_do_not_change_the_draw_in_a_large_vocabulary():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(500, 50_000, generator=generator)
    rounded = logits + 1e-5 * torch.randn(logits.shape, generator=generator)
    noise = noise_for([np.random.default_rng(1)], 500, 50_000, torch.device("cpu"))[0]
    assert torch.equal(draw(logits.softmax(-1), noise), draw(rounded.softmax(-1), noise))


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (8, 0.7), (500, 0.01)])
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, logits)).softmax(-1)
    kept = truncate(logits.softmax(-1), top_k, top_p)
    torch.testing.assert_close(kept / kept.sum(-1, keepdim=True), expected)


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if "bert" not in name])
def test_cached_decoding_gives_the_logprobs_of_a_plain_pass(architecture):
    sampler = sampler_of(tiny.causal(architecture), temperature=0.6, max_tokens_per_microbatch=12)
    groups, plain = sampler.sample(list(enumerate(PROMPTS)), 3, SamplingSeed(0, 1)), tiny.causal(architecture)
    assert len({len(c.token_ids) for group in groups for c in group.completions}) > 1
    for group in groups:
        for completion in group.completions:
            expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids, 0.6)
            np.testing.assert_allclose(completion.sampler_logprobs, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
def test_completions_do_not_depend_on_batching(architecture):
    prompts, seed = list(enumerate(PROMPTS)), SamplingSeed(3, 5)
    sampler = sampler_of(tiny.causal(architecture))
    together = tokens_of(sampler.sample(prompts, 4, seed))
    assert tokens_of(sampler.sample(prompts[2:], 4, seed) + sampler.sample(prompts[:2], 4, seed)) == together
    sampler.tokens_between_checks = 5  # as on a GPU
    assert tokens_of(sampler.sample(prompts, 4, seed)) == together
    one_by_one = sampler_of(tiny.causal(architecture), **{"rollout.max_batch_size": 1})
    assert tokens_of(one_by_one.sample(prompts, 4, seed)) == together


def test_seed_step_purpose_position_and_sample_each_give_another_stream():
    streams = [
        SamplingSeed(1, 1),
        SamplingSeed(2, 1),
        SamplingSeed(1, 2),
        SamplingSeed(1, 1, SamplingPurpose.EVALUATION),
    ]
    firsts = [s.generator(position, sample).random() for s in streams for position in range(3) for sample in range(3)]
    assert len(set(firsts)) == len(firsts)


@pytest.mark.parametrize("architecture", ["llama", "nemotron"])
def test_a_prompt_is_read_once_and_a_finished_sequence_leaves_the_batch(architecture):
    model, seen = tiny.causal(architecture), []
    sampler = sampler_of(model)
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].numel()))
    [group] = sampler.sample([(0, PROMPTS[2])], 8, SamplingSeed(0, 1))
    lengths = [len(completion.token_ids) for completion in group.completions]
    assert seen == [11] + [sum(length > step for length in lengths) for step in range(1, max(lengths))]


def test_any_stop_id_ends_a_completion_and_is_kept():
    groups = sampler_of(tiny.causal(), (2, 7)).sample(list(enumerate(PROMPTS)), 32, SamplingSeed(0, 1))
    completions = [completion for group in groups for completion in group.completions]
    for completion in completions:
        assert not np.isin(completion.token_ids[:-1], (2, 7)).any()
        assert completion.ended == (completion.token_ids[-1] in (2, 7))
        assert completion.ended or len(completion.token_ids) == 12
    assert Counter(int(c.token_ids[-1]) for c in completions if c.ended).keys() == {2, 7}


def test_the_models_generation_config_has_no_say():
    opinionated = tiny.causal()
    opinionated.generation_config.update(top_k=1, temperature=0.1, repetition_penalty=2.0, do_sample=True)
    first, second = (
        sampler_of(m).sample(list(enumerate(PROMPTS)), 4, SamplingSeed(0, 1)) for m in (opinionated, tiny.causal())
    )
    assert tokens_of(first) == tokens_of(second)


def test_a_group_is_handed_on_as_soon_as_it_ends():
    sampler, steps = sampler_of(tiny.causal(), tuple(range(2, 8)), max_completion_length=30), []
    sampler._draw = lambda *arguments, draw=sampler._draw: steps.append(1) or draw(*arguments)
    prompts = [(at, group.prompt) for at, group in enumerate(tiny.random_groups([(3, [1])] * 6))]
    ends = [
        (len(steps), max(len(c.token_ids) for c in g.completions))
        for g in sampler.generate(prompts, 2, SamplingSeed(0, 1))
    ]
    assert len(ends) == 6
    assert len(set(ends)) > 2
    assert all(drawn == longest for drawn, longest in ends)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_prepacked_weights_are_those_of_this_rollout_and_leave_the_model_as_it_was(architecture, monkeypatch):
    calls, linear = [], linear_layers._linear
    monkeypatch.setattr(linear_layers, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(linear_layers, "_linear", lambda *arguments: calls.append(1) or linear(*arguments))
    model, plain = tiny.causal(architecture), tiny.causal(architecture, seed=5)
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # or the biases would be 0
    sampler = sampler_of(model)
    sampler.sample(list(enumerate(PROMPTS)), 2, SamplingSeed(0, 1))
    model.load_state_dict(plain.state_dict())
    for group in sampler.sample(list(enumerate(PROMPTS)), 2, SamplingSeed(0, 1)):
        for completion in group.completions:
            expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids)
            np.testing.assert_allclose(completion.sampler_logprobs, expected.detach(), atol=1e-4)
    assert calls
    assert "forward" not in vars(model.lm_head)
