"""Episodes in the native sampler, which pauses a sequence and goes on from its cache."""

import random
import zlib
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest
import torch

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.records import Completion, Episode, SamplingSeed, StopReason
from rloom.rollout.paged_decoder import PagedDecoder
from rloom.rollout.partial import split_finished
from rloom.rollout.sampler import Sampler
from tests import families, oracles, tiny
from tests.rloom.models.hosted import hosted
from tests.rloom.rollout.test_sampler import MANY_STOPS, PROMPTS, tokens_of

LENGTH, SEED = 48, SamplingSeed(0, 1)


class Replier:
    """In the place of tool workers. Replies follow from the episode, and some come only once the sampler waits."""

    longest_prompt = 16

    def __init__(self, delays=0.5, seed=0):
        self._random, self._delays, self._late, self.overtaken = random.Random(seed), delays, [], 0

    def submit(self, request):
        future, answer = Future(), self._answer(request)
        if self._random.random() < self._delays:
            self._late.insert(self._random.randint(0, len(self._late)), (future, answer))
        else:
            self.overtaken += bool(self._late)
            future.set_result(answer)
        if self._late and self._random.random() < 0.3:
            Future.set_result(*self._late.pop())
        return future

    def wait_for(self, answers):
        if answers.empty():
            Future.set_result(*self._late.pop())
        return answers.get_nowait()

    @staticmethod
    def _answer(request):
        completion = request.completion
        draw = np.random.default_rng([*request.key, 0 if completion is None else zlib.crc32(completion.token_ids)])
        if completion is None:
            own = draw.integers(3, tiny.VOCABULARY, draw.integers(4) * (request.key[-2] % 2))
            empty = Completion(
                np.empty(0, np.int32),
                "",
                False,
                np.empty(0, np.float32),
                episode=Episode(request.key, np.empty(0, bool)),
            )
            return empty.extended(np.append(request.prompt.token_ids, own).astype(np.int32))
        reply = draw.integers(3, tiny.VOCABULARY, draw.choice([1, 2, 9, 18]), np.int32)
        if draw.random() < 0.1 or len(completion.token_ids) - completion.episode.start + len(reply) >= LENGTH:
            return replace(completion, episode=replace(completion.episode, stop_reason=StopReason.FINISHED))
        return completion.extended(reply)


def sampler_of(model, tools, static=False, **changes):
    settings = {"model_name_or_path": "-", "reward_funcs": "a:b", "max_completion_length": LENGTH}
    config = load_config(RlooConfig, settings, changes)
    sampler = Sampler(hosted(model).model, tiny.word_tokenizer(), config, MANY_STOPS, torch.device("cpu"), tools)
    sampler.decoders.static_shapes = static
    return sampler


def model_of(name):
    return families.eager(name, max_position_embeddings=128) if name in families.CURRENT else tiny.causal(name)


@pytest.mark.parametrize("static", [False, True], ids=["cpu", "static shapes"])
@pytest.mark.parametrize("name", ["llama", *families.CURRENT, "bloom", "mamba"])
def test_each_token_is_drawn_from_the_model_given_the_whole_episode_whenever_replies_come(name, static):
    replier = Replier()
    sampler = sampler_of(model_of(name), replier, static, **{"rollout.max_batch_size": 9})
    groups = sampler.sample(list(enumerate(PROMPTS)), 3, SEED)
    plain = model_of(name)
    for group in groups:
        for completion in group.completions:
            with torch.no_grad():
                expected = oracles.token_logprobs(plain, group.prompt.token_ids, completion.token_ids).numpy()
            np.testing.assert_allclose(
                completion.sampled(completion.sampler_logprobs), completion.sampled(expected), atol=1e-4
            )
    masks = [c.episode.mask for group in groups for c in group.completions]
    assert replier.overtaken and max(np.diff(mask).sum() for mask in masks) > 4 and not all(m[0] for m in masks)
    at_once = sampler_of(model_of(name), Replier(delays=0), max_tokens_per_microbatch=8)
    assert tokens_of(at_once.sample(list(enumerate(PROMPTS)), 3, SEED)) == tokens_of(groups)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_no_token_goes_through_the_model_twice(name):
    model, read = model_of(name), []
    sampler = sampler_of(model, Replier(), disabled_fast_paths=["traced_decoding"])
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    groups = sampler.sample(list(enumerate(PROMPTS)), 3, SEED)
    assert sum(read) == sum(len(g.prompt.token_ids) + sum(len(c.token_ids) - 1 for c in g.completions) for g in groups)


def test_groups_are_handed_on_in_the_same_order_however_long_the_replies_take():
    runs = (sampler_of(tiny.causal(), Replier(0.8, n)).generate(list(enumerate(PROMPTS)), 2, SEED) for n in range(4))
    assert len({tuple(group.position for group in groups) for groups in runs}) == 1


def test_partial_rollouts_draw_the_same_episodes():
    sampler = sampler_of(tiny.causal(), Replier())
    whole = sampler.sample(list(enumerate(PROMPTS)), 3, SEED)
    prompts, carried, finished = list(enumerate(PROMPTS)), [], []
    for step in range(1, 30):
        done, carried = split_finished(sampler.generate(prompts, 3, SamplingSeed(0, step), carried, 3), 0)
        prompts, finished = [], finished + [replace(group, position=group.prompt.row) for group in done]
        assert all(c.length == 3 * step or c.episode.stop_reason for group in carried for c in group.completions)
        if not carried:
            break
    assert step > 3 and tokens_of(finished) == tokens_of(whole)


def test_running_out_of_memory_in_a_reply_costs_no_episode(monkeypatch):
    sampler = sampler_of(tiny.causal(), Replier())
    whole, calls = sampler.sample(list(enumerate(PROMPTS)), 3, SEED), []

    def resume(decoder, tokens, original=PagedDecoder.resume):
        calls.append(tokens)
        if len(calls) == 6:
            raise torch.OutOfMemoryError
        return original(decoder, tokens)

    monkeypatch.setattr(PagedDecoder, "resume", resume)
    assert tokens_of(sampler.sample(list(enumerate(PROMPTS)), 3, SEED)) == tokens_of(whole) and len(calls) > 6
