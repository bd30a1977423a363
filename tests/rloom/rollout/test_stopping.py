"""Stop strings, against transformers' `StopStringCriteria` and against plain decoding."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast, StopStringCriteria

from rloom.records import Prompt, SamplingSeed
from rloom.rollout.stopping import StopCriteria, StopMatcher
from tests import oracles, tiny
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of, tokens_of

PIECES = [
    "</answer>",
    "</answer>.",
    "</ans",
    "wer",
    ">",
    " ",
    "\n",
    "\n\n",
    "é",
    "答案",
    "答",
    "🙂",
    "🙃",
    "<|x|>",
    "a.b",
]
STOPS = [["</answer>"], ["\n\n"], ["答案"], ["🙂"], ["é\n"], ["<|x|>"], ["|> "], [" </ans"], ["a.b>", "🙃🙂", ".\n"]]
WORD_STOPS = ["was g", "soup is", "ry not", "d we", "t a", "m b", "g I"]


def texts(count, seed):
    random = np.random.default_rng(seed)
    return ["".join(random.choice(PIECES, 30)) for _ in range(count)]


def byte_level():
    """Its tokens begin and end within characters."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(texts(20, seed=0), trainer)
    core.add_special_tokens(["<|x|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def byte_fallback():
    """As in Llama 2, a newline and every rare character are tokens of single bytes."""
    merges = [("<", "/"), ("e", "r"), ("er", ">"), ("er>", "."), ("\u2581", "</"), ("a", "n")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581</>.abcdefnrsw答"]
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    return LlamaTokenizer(vocabulary, merges, extra_special_tokens=["<|x|>"])


def end_of(criteria, *pieces):
    matcher = StopMatcher(criteria)
    for piece in pieces:
        matcher.read(piece)
    return matcher.length if matcher.ended else None


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
@pytest.mark.parametrize("strings", STOPS)
def test_a_completion_ends_where_transformers_ends_it_and_its_text_first_holds_a_stop_string(build, strings):
    tokenizer, ends = build(), set()
    criteria, theirs = StopCriteria(tokenizer, (), strings), StopStringCriteria(tokenizer, strings)
    for text in texts(25, seed=1):
        ids = tokenizer.encode("b" + text, add_special_tokens=False)
        prefixes = torch.tensor([([ids[0]] * len(ids) + ids[:n])[-len(ids) :] for n in range(1, len(ids) + 1)])
        hits = theirs(prefixes, None).nonzero()
        expected = int(hits[0]) + 1 if len(hits) else None
        assert expected == oracles.length_at_stop_string(tokenizer, ids, strings)
        assert end_of(criteria, ids) == end_of(criteria, *(ids[n : n + 3] for n in range(0, len(ids), 3))) == expected
        ends.add(expected)
    assert len(ends) > 2


def test_a_stop_string_may_end_in_a_token_that_also_begins_a_character():
    core = Tokenizer(models.BPE({"a": 0, "<": 1, ">Ã": 2, "©": 3}, []))  # `Ã©` spells the two bytes of `é`
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    assert tokenizer.decode([1, 2, 3]) == "<>é"
    assert [end_of(StopCriteria(tokenizer, (), [stop]), [1, 2, 3, 0]) for stop in ("<>", "é", "\ufffd")] == [2, 3, None]


def test_an_id_that_the_tokenizer_lacks_adds_no_text():
    tokenizer = tiny.word_tokenizer()
    film, was = tokenizer.encode("film was", add_special_tokens=False)
    assert end_of(StopCriteria(tokenizer, (), ["film was"]), [film, *[len(tokenizer) + 3] * 20, was, film]) == 22


def test_the_work_for_a_token_does_not_grow_with_the_completion(monkeypatch):
    tokenizer, decoded, tail = tiny.word_tokenizer(), [], b""
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, own=tokenizer.decode, **k: decoded.extend(ids) or own(ids, **k)
    )
    criteria = StopCriteria(tokenizer, (), ["never"])
    for token_id in [3, 4, 5] * 1000:
        tail = criteria.advance(tail, token_id)
        assert len(tail) <= len("never")
    assert len(decoded) < 10


@pytest.mark.parametrize(
    ("architecture", "tokens_between_checks", "batch"), [("llama", 1, 128), ("llama", 8, 16), ("nemotron", 8, 128)]
)
def test_the_sampler_cuts_the_same_draws_at_the_first_stop(architecture, tokens_between_checks, batch):
    def sampled(**changes):
        sampler = sampler_of(tiny.causal(architecture), (tiny.EOS,), temperature=3, **changes)
        sampler.tokens_between_checks = tokens_between_checks
        sampler.decoders.static_shapes = tokens_between_checks > 1
        return [
            c for group in sampler.sample(list(enumerate(PROMPTS)), 8, SamplingSeed(0, 1)) for c in group.completions
        ]

    kinds = set()
    for whole, cut in zip(
        sampled(), sampled(stop_strings=WORD_STOPS, **{"rollout.max_batch_size": batch}), strict=True
    ):
        length = oracles.length_at_stop_string(tiny.word_tokenizer(), whole.token_ids, WORD_STOPS)
        assert cut.token_ids.tolist() == whole.token_ids[:length].tolist()
        np.testing.assert_allclose(cut.sampler_logprobs, whole.sampler_logprobs[:length], atol=1e-4)
        assert cut.ended is (whole.ended or length is not None)
        kinds.add("string" if length else "token" if whole.ended else "limit")
    assert kinds == {"string", "token", "limit"}


@pytest.mark.parametrize("tokens_between_checks", [1, 8])
def test_a_sequence_leaves_the_batch_at_the_first_check_after_its_stop_string(tokens_between_checks):
    sampler, sizes = sampler_of(tiny.causal(), (), stop_strings=WORD_STOPS, temperature=3, max_completion_length=32), []
    sampler.tokens_between_checks = tokens_between_checks
    sampler._draw = lambda logits, noise, draw=sampler._draw: sizes.append(len(logits)) or draw(logits, noise)
    [group] = sampler.sample([(0, PROMPTS[0])], 16, SamplingSeed(0, 1))
    drawn = [-(-len(c.token_ids) // tokens_between_checks) * tokens_between_checks for c in group.completions]
    assert sizes == [sum(count > step for count in drawn) for step in range(max(drawn))]
    assert len(set(sizes)) > 2


def test_a_match_in_the_prompt_does_not_count_and_one_at_the_limit_does():
    tokenizer = tiny.word_tokenizer()
    prompt = Prompt(0, "the film was", np.array(tokenizer.encode("the film was"), np.int32))

    def sampled(*strings):
        sampler = sampler_of(tiny.causal(), (), stop_strings=list(strings), max_completion_length=3, top_k=1)
        return sampler.sample([(0, prompt)], 1, SamplingSeed(0, 1))

    [whole] = sampled()[0].completions
    for strings, ended in ((["the film", "was" + whole.text[:2]], False), ([whole.text], True)):
        groups = sampled(*strings)
        assert (tokens_of(groups), groups[0].completions[0].ended) == ({0: [whole.token_ids.tolist()]}, ended)
