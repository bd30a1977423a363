"""What the draws of a run do when it resumes with changes."""

import numpy as np
import pytest

from rloom.algorithms.rl.prompt_selection import PromptSampler
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet
from rloom.records import Group, Prompt

SETTINGS = {"model_name_or_path": "m", "reward_funcs": "a:b", "prompts_per_step": 10, "shuffle_dataset": False}
SETTINGS |= {"dataset_weights": [1, 1], "retire_pass_rate": 1}


def sampler(token=1, **changes):
    prompts = [Prompt(row, "", np.array([token], np.int32)) for row in range(40)]
    return PromptSampler(PromptSet(prompts, first_rows={"a": 0, "b": 20}), load_config(RlooConfig, SETTINGS, changes))


@pytest.fixture
def state():
    """After 20 steps, in which the first five rows were mastered, and with step 21 drawn ahead."""
    first = sampler()
    for step in range(1, 21):
        prompts, _ = first.of_step(step), first.of_step(step + 1)
        groups = [Group(position, prompt, ()) for position, prompt in enumerate(prompts)]
        first.finish_step(step, groups, np.array([[float(prompt.row < 5)] for prompt in prompts]))
    return first.state_dict()


def rows_after(state, **changes):
    resumed = sampler(**changes)
    resumed.restore(state, 20)
    return [[prompt.row for prompt in resumed.of_step(step)] for step in range(21, 27)]


def test_new_weights_hold_at_once(state):
    assert [sum(row < 20 for row in rows) for rows in rows_after(state, dataset_weights=[1, 4])] == [5] + [2] * 5


def test_rows_stay_retired_only_in_the_same_data_and_while_the_key_is_set(state):
    assert np.min(rows_after(state)) == 5
    assert np.min(rows_after(state, token=2)) == np.min(rows_after(state, retire_pass_rate=None)) == 0


def test_a_step_that_was_drawn_ahead_takes_the_new_size(state):
    assert {len(rows) for rows in rows_after(state, prompts_per_step=4)} == {4}
