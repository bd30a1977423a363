import numpy as np
import pytest
import torch

from rloom.models.packing import Row
from rloom.records import SamplingSeed
from tests import tiny
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of, tokens_of


def rows_of(prompts, samples):
    return [Row(prompt.token_ids, [prompt.token_ids[:0]] * samples) for prompt in prompts]


@pytest.mark.parametrize("architecture", ["mistral"])
@torch.no_grad()
def test_sequences_go_on_from_the_tokens_that_they_have(architecture):
    random, plain = np.random.default_rng(0), tiny.causal(architecture)
    rows = [
        Row(prompt.token_ids, [random.integers(tiny.VOCABULARY, size=size, dtype=np.int32) for size in sizes])
        for prompt, sizes in zip(PROMPTS, ([0, 5, 0], [1], [9, 2], [0]), strict=True)
    ]
    texts = [[*row.prompt.tolist(), *tokens.tolist()] for row in rows for tokens in row.completions]
    with sampler_of(tiny.causal(architecture)).decoders.open(rows, 2) as decoder:
        assert decoder.room_for(rows) == 4
        logits = [decoder.admit(rows), decoder.step(torch.full((len(texts),), 3))]
    expected = torch.stack([plain(torch.tensor([[*text, 3]])).logits[0, -2:] for text in texts])
    torch.testing.assert_close(torch.stack(logits, dim=1), expected, atol=1e-4, rtol=0)


def test_a_waiting_prompt_takes_the_place_of_a_finished_group_while_the_others_go_on():
    prompts, sizes = list(enumerate(PROMPTS * 3)), []
    expected = sampler_of(tiny.causal(), (2, 7)).sample(prompts, 2, SamplingSeed(0, 1))
    sampler = sampler_of(tiny.causal(), (2, 7), **{"rollout.max_batch_size": 6})
    sampler._draw = lambda logits, noise, draw=sampler._draw: sizes.append(len(logits)) or draw(logits, noise)
    groups = sampler.sample(prompts, 2, SamplingSeed(0, 1))
    assert tokens_of(groups) == tokens_of(expected)

    lines = [0, 0, 0]  # when each is free again
    for group in sorted(groups, key=lambda group: -len(group.prompt.token_ids)):
        lines[lines.index(min(lines))] += max(len(completion.token_ids) for completion in group.completions)
    assert (len(sizes), max(sizes)) == (max(lines), 6)
