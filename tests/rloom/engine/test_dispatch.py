import pickle

import numpy as np
import pytest

from rloom.algorithms.rl.batch import dispatch
from rloom.algorithms.rl.objective import Objective
from rloom.config.rloo import RlooConfig
from rloom.engine.dispatch import Dispatcher, text_shares
from rloom.rewards.functions import ScoredGroups, Scores
from tests import tiny
from tests.training import spread_over_tokens


def computed_tokens(prompt, budget=4096):
    plan = Dispatcher(1, budget, True, "cuda").microbatches(tiny.random_groups([(prompt, [65] * 8)]))
    return [sum(len(part.prompt) + 64 * len(part.samples) for part in microbatch) for microbatch in plan[0]]


@pytest.mark.parametrize("prompt", [3500, 4000, 4096, 9000])
def test_a_prompt_near_the_budget_is_computed_once(prompt):
    assert computed_tokens(prompt) == [prompt + 8 * 64]


@pytest.mark.parametrize("prompt", [10, 128, 200, 256])
def test_only_a_prompt_of_over_half_the_budget_takes_a_pass_beyond_it(prompt):
    assert max(computed_tokens(prompt, 256)) <= max(256, prompt + 128)


@pytest.mark.parametrize("mini_batches", [1, 3])
def test_each_rank_is_sent_only_its_own_tokens(mini_batches):
    random = np.random.default_rng(0)
    groups = tiny.random_groups([(30, random.integers(500, 1500, 8).tolist()) for _ in range(48)])
    scores = random.normal(size=(48, 8))
    part = ScoredGroups(groups, Scores(scores, {}), spread_over_tokens(groups, scores))
    objective = Objective(RlooConfig.model_construct(num_mini_batches=mini_batches))
    batch, shares = dispatch([part], 0.1, objective, Dispatcher(16, 16384, True, "cuda"))

    slices = [part for share in shares for update in share.mini_batches for parts in update for part in parts]
    assert sorted((part.group, sample) for part in slices for sample in part.samples) == list(np.ndindex(48, 8))
    whole = 12 * batch.lengths.sum()  # a token's id, and the sampler's and the reference's log-probs
    assert max(len(pickle.dumps((batch, share))) for share in shares) < 1.3 * whole / 16


@pytest.mark.parametrize("ranks", [1, 2, 5, 40])
def test_a_reward_models_ranks_get_each_text_once_and_whole_groups_where_they_can(ranks):
    groups = [tiny.text_group("A prompt", ["word " * n] * size) for n, size in ((5, 4), (5, 4), (0, 2), (5, 4))]
    shares = text_shares(groups, ranks)
    dealt = [(number, sample) for share in shares for number, run in share for sample in range(run.start, run.stop)]
    assert sorted(dealt) == [(number, n) for number, group in enumerate(groups) for n in range(len(group.completions))]
    assert (sum(map(len, shares)) == len(groups)) == (ranks <= 2)
    assert len(shares) == ranks and sum(map(bool, shares)) == min(ranks, 13)
