"""The state cache alone, in models all of whose layers are recurrent. `test_decoders.py` has it in the decoder."""

import numpy as np
import pytest
import torch

from rloom.models.recurrent import accept_recurrence
from rloom.rollout.states import StateCache
from tests import tiny

CPU = torch.device("cpu")
KINDS = {"qwen3_5_text": "linear_attention", "lfm2": "conv"}


class Rollout:
    """Sequences of random tokens, each step of which is compared with a plain pass over the whole text."""

    def __init__(self, architecture, capacity):
        model = tiny.causal(architecture, layer_types=[KINDS[architecture]] * 2)
        accept_recurrence(model)
        self.backbone, self.cache = model.base_model, StateCache(model, capacity, CPU)
        self.texts, self.random = [], np.random.default_rng(0)

    def tokens(self, count):
        return self.random.integers(tiny.VOCABULARY, size=count).tolist()

    def run(self, ids, **arguments):
        return self.backbone(input_ids=torch.tensor(ids), use_cache=False, **arguments)[0]

    def admit(self, rows):
        packed = []
        for prompt_length, lengths in rows:
            prompt, branches = self.tokens(prompt_length), [self.tokens(length) for length in lengths]
            packed += prompt + [token for branch in branches for token in branch]
            self.texts += [prompt + branch for branch in branches]
        self.run([packed], recurrence=self.cache.prefill(rows))

    def keep(self, survivors):
        self.cache.keep(np.array(survivors, np.int64))
        self.texts = [self.texts[number] for number in survivors]

    def check_step(self, filler=0, runs=1):
        self.texts = [text + self.tokens(1) for text in self.texts]
        texts = self.texts + self.texts[:1] * filler
        expected = torch.stack([self.run([text])[0, -1] for text in texts])
        self.cache.prepare(len(texts))
        for _ in range(runs):
            actual = self.run([text[-1:] for text in texts], recurrence=self.cache.step())[:, 0]
            torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
        self.cache.advance()


@torch.no_grad()
@pytest.mark.parametrize(("filler", "runs"), [(0, 1), (2, 2)], ids=["live rows once", "filled up and run twice"])
@pytest.mark.parametrize("architecture", KINDS)
def test_each_sequence_goes_on_from_its_own_state_while_others_end_and_join(architecture, filler, runs):
    rollout = Rollout(architecture, capacity=9)
    rollout.admit([(1, [0, 0]), (40, [0, 1, 35])])
    rollout.admit([(2, [2, 0])])
    for survivors, newcomers in (([1, 3, 4, 6], [(1, [0, 1]), (5, [0])]), ([6, 0, 4], []), ([], [(2, [0])])):
        rollout.check_step(filler, runs)
        rollout.check_step(filler, runs)
        rollout.keep(survivors)
        if newcomers:
            rollout.admit(newcomers)
    rollout.check_step(filler, runs)


@torch.no_grad()
def test_the_cache_holds_one_state_for_each_slot_and_layer():
    rollout = Rollout("qwen3_5_text", capacity=5)
    rollout.admit([(30, [0, 9])])
    window, state, noted = 4 * (2 * 2 * 8 + 4 * 6), 4 * 8 * 6, 4 * (1 + 8 + 6)
    assert rollout.cache.nbytes == 2 * 5 * (window + state + noted) * 4
