import numpy as np
import pytest
import torch
from transformers import GptOssConfig, GptOssForCausalLM

from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row
from rloom.records import SamplingSeed
from rloom.rollout import kv_cache
from rloom.rollout.decoders import DecoderFactory
from tests import tiny
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of, tokens_of

CPU = torch.device("cpu")


def with_sinks():
    torch.manual_seed(0)
    shape = tiny.ARCHITECTURES["llama"] | {"head_dim": 8, "sliding_window": 6, "num_local_experts": 4}
    model = GptOssForCausalLM(GptOssConfig(**shape, vocab_size=tiny.VOCABULARY, initializer_range=0.2)).eval()
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.arange(4.0) - 1
    return model


MODELS = {
    "grouped heads": tiny.causal,
    "learned positions": lambda: tiny.causal("gpt2"),
    "a window": lambda: tiny.causal("mistral"),
    "a soft cap": lambda: tiny.causal("gemma2", sliding_window=7, attn_logit_softcapping=0.1),
    "sinks": with_sinks,
    "recurrent layers": lambda: tiny.causal("qwen3_5_text"),
}


@pytest.fixture
def small_pages(monkeypatch):
    for name in ("_SMALLEST_PAGE", "_LARGEST_PAGE", "_STATIC_PROMPT_PAGE", "_STATIC_PROMPT"):
        monkeypatch.setattr(kv_cache, name, 4)


def rows_of(prompts, samples):
    return [Row(prompt.token_ids, [prompt.token_ids[:0]] * samples) for prompt in prompts]


def decoders_of(model, mode=ForwardMode.PACKED, static=False, **settings):
    module = CausalLM(model, 1.0)
    module.set_mode(mode)
    decoders = DecoderFactory(module, sampler_of(tiny.causal(), **settings)._config, CPU)
    decoders.static_shapes = static
    return decoders


def random_rows(random, count):
    """Rows of one to four sequences, of which half have tokens already."""

    def tokens(least, most):
        return random.integers(tiny.VOCABULARY, size=random.integers(least, most + 1), dtype=np.int32)

    return [
        Row(tokens(1, 14), [tokens(0, 13 * random.integers(2)) for _ in range(random.integers(1, 5))])
        for _ in range(count)
    ]


@torch.no_grad()
def assert_decodes_as_plain(decoders, plain, seed=0, rows=8, most_tokens=14):
    """Let random sequences join, grow and end, and compare all their logits with those of one plain pass each."""
    random = np.random.default_rng(seed)
    waiting, live, ended = random_rows(random, rows), [], []
    with decoders.open(waiting, most_tokens) as decoder:
        while waiting or live:
            if count := decoder.room_for(waiting):
                joining, waiting = waiting[:count], waiting[count:]
                texts = [[*row.prompt.tolist(), *tokens.tolist()] for row in joining for tokens in row.completions]
                live += [(text, [logits]) for text, logits in zip(texts, decoder.admit(joining).cpu(), strict=True)]
            stays = [len(seen) < most_tokens and random.random() > 0.1 for _, seen in live]
            if not all(stays):
                decoder.keep(np.flatnonzero(stays))
                ended += [sequence for sequence, stay in zip(live, stays, strict=True) if not stay]
                live = [sequence for sequence, stay in zip(live, stays, strict=True) if stay]
            if live:
                tokens = torch.from_numpy(random.integers(tiny.VOCABULARY, size=len(live)))
                stepped = decoder.step(tokens.to(decoders._device)).cpu()
                for (text, seen), token, logits in zip(live, tokens.tolist(), stepped, strict=True):
                    text.append(token)
                    seen.append(logits)
    for text, seen in ended:
        expected = plain(torch.tensor([text])).logits[0, -len(seen) :]
        torch.testing.assert_close(torch.stack(seen), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("feature", MODELS)
def test_the_paged_decoder_gives_plain_logits_while_sequences_join_and_end(feature, static, small_pages):
    settings = {"rollout.max_batch_size": 7, "max_tokens_per_microbatch": 16}
    decoders = decoders_of(MODELS[feature](), static=static, **settings)
    assert_decodes_as_plain(decoders, MODELS[feature](), seed=static)


@pytest.mark.parametrize("architecture", ["mistral", "lfm2"])
def test_the_padded_decoder_gives_plain_logits_while_sequences_join_and_end(architecture):
    decoders = decoders_of(tiny.causal(architecture), ForwardMode.PADDED, **{"rollout.max_batch_size": 7})
    assert_decodes_as_plain(decoders, tiny.causal(architecture))


@pytest.mark.parametrize(("budget", "passes"), [(100, [11 + 9 + 7]), (12, [11 + 9, 11 + 7])])
@torch.no_grad()
def test_sequences_that_go_on_compute_their_prompt_once_unless_they_exceed_the_budget(budget, passes):
    model, seen = tiny.causal(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0].numel()))
    rows = [Row(PROMPTS[2].token_ids, [np.ones(length, np.int32) for length in (9, 0, 7)])]
    with decoders_of(model, max_tokens_per_microbatch=budget).open(rows, 5) as decoder:
        decoder.admit(rows)
    assert seen == passes


def cached_tokens(decoder):
    return decoder.cache_bytes / (2 * 2 * 16 * 4)  # layers, keys and values, their width, and float32


@torch.no_grad()
def advance(decoder, sequences, tokens):
    for _ in range(tokens):
        decoder.step(torch.ones(sequences, dtype=torch.int64))


@torch.no_grad()
def test_memory_follows_the_live_tokens_and_holds_a_prompt_once(small_pages):
    rows = [Row(np.ones(200, np.int32), [np.ones(0, np.int32)] * 16)]
    with decoders_of(tiny.causal()).open(rows, 2000) as decoder:
        decoder.admit(rows)
        advance(decoder, 16, 20)
        assert 200 + 16 * 20 <= cached_tokens(decoder) <= 1.25 * (200 + 16 * 20)
        decoder.keep(np.array([9]))
        advance(decoder, 1, 1)
        assert 200 + 21 <= cached_tokens(decoder) <= 1.25 * (200 + 24)


@torch.no_grad()
def test_pages_behind_a_sliding_window_are_freed(small_pages):
    rows = [Row(np.ones(200, np.int32), [np.ones(0, np.int32)] * 2)]
    with decoders_of(tiny.causal("mistral")).open(rows, 2000) as decoder:
        decoder.admit(rows)
        advance(decoder, 2, 30)
        assert cached_tokens(decoder) <= 3 * 8


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_lone_survivors_of_long_prompts_never_take_more_than_the_caches_bound(static, small_pages):
    rows = waiting = [Row(np.ones(40, np.int32), [np.ones(0, np.int32)] * 4)] * 20
    with decoders_of(tiny.causal(), static=static, **{"rollout.max_batch_size": 12}).open(rows, 8) as decoder:
        live = 0
        while count := decoder.room_for(waiting):
            decoder.admit(waiting[:count])
            decoder.keep(np.append(np.arange(live), live + 4 * np.arange(count)))
            live, waiting = live + count, waiting[count:]
        advance(decoder, live, 7)
        assert cached_tokens(decoder) <= decoder._size.tokens == 3 * 40 + 12 * 8


def test_a_waiting_prompt_takes_the_places_of_finished_samples_while_their_groups_go_on():
    prompts, sizes, settings = list(enumerate([PROMPTS[3]] * 12)), [], {"max_completion_length": 64}
    expected = sampler_of(tiny.causal(), (2, 7), **settings).sample(prompts, 2, SamplingSeed(0, 1))
    sampler = sampler_of(tiny.causal(), (2, 7), **settings, **{"rollout.max_batch_size": 6})
    sampler._draw = lambda logits, noise, draw=sampler._draw: sizes.append(len(logits)) or draw(logits, noise)
    groups = sampler.sample(prompts, 2, SamplingSeed(0, 1))
    assert tokens_of(groups) == tokens_of(expected)

    places = [0] * 6  # when each is free again
    for group in groups:
        places.sort()
        places[:2] = (places[1] + len(completion.token_ids) for completion in group.completions)
    assert (len(sizes), max(sizes)) == (max(places), 6)


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_that_cannot_grow_costs_a_smaller_batch_and_changes_no_completion(
    static, small_pages, monkeypatch, caplog
):
    def resized(pages, capacity, resize=kv_cache._resized):
        if capacity > 12:
            raise torch.OutOfMemoryError
        return resize(pages, capacity)

    sampler, prompts = sampler_of(tiny.causal(), (2,)), list(enumerate(PROMPTS))
    sampler.decoders.static_shapes = static
    expected = tokens_of(sampler.sample(prompts, 2, SamplingSeed(0, 1)))
    monkeypatch.setattr(kv_cache, "_resized", resized)
    assert tokens_of(sampler.sample(prompts, 2, SamplingSeed(0, 1))) == expected
    assert "continues with 4 sequences at a time" in caplog.text
