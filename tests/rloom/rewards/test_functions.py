import asyncio

import numpy as np
import pytest
import torch
import trl.rewards

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.scoring import RewardFactory
from rloom.errors import RunError, UserError
from rloom.rewards.functions import RewardFunctions, TrainerState, mix
from rloom.rewards.gsm8k import gsm8k_reward
from rloom.rewards.lookup import sources_of
from tests import tiny

TEXTS = [r"<think>so</think> \boxed{\frac{1}{2}}", r"\boxed{3}"]
GROUP = tiny.group(
    [1], [[5] * 9, [3, 4, 5, 2]], 7, [{"role": "user", "content": "?"}], TEXTS, solution=r"$\frac{1}{2}$"
)
TRL_REWARDS = {
    "accuracy_reward": (None, [1, 0]),
    "reasoning_accuracy_reward": (None, [1, 0]),
    "think_format_reward": (None, [1, 0]),
    "get_cosine_scaled_reward": ({"max_len": 4}, [0.5, -0.5]),
    "get_repetition_penalty_reward": ({"ngram_size": 2}, [-7 / 8, 0]),
    "get_soft_overlong_punishment": ({"max_completion_len": 10, "soft_punish_cache": 4}, [-0.75, 0]),
}


def call(*entries, timeout=10):
    functions = RewardFunctions(entries, {"solution": True}, timeout, {})
    return np.concatenate(functions.call(range(len(entries)), [GROUP], TrainerState(0, 1, 0)).values)


def test_all_of_trls_rewards_work_unchanged():
    assert set(trl.rewards._class_to_module) == set(TRL_REWARDS)
    for name, (kwargs, expected) in TRL_REWARDS.items():
        entry = f"trl.rewards:{name}" if kwargs is None else RewardFactory(name=f"trl.rewards:{name}", kwargs=kwargs)
        np.testing.assert_allclose(call(entry), [expected], err_msg=name)


def test_a_file_need_not_be_on_the_workers_node(tmp_path):
    (tmp_path / "mine.py").write_text("def two(completions):\n    return [2] * len(completions)")
    entries = [f"{tmp_path}/mine.py:two"]
    sources = sources_of(entries)
    (tmp_path / "mine.py").unlink()
    functions = RewardFunctions(entries, {}, 1, {}, sources)
    assert functions.call([0], [GROUP], TrainerState(0, 1, 0)).values[0].tolist() == [[2, 2]]


def test_async_functions_run_together():
    met = asyncio.Barrier(2)

    async def first(**_):
        await met.wait()
        return [1, None]

    class Second:
        async def __call__(self, prompts):
            await met.wait()
            return torch.tensor([2.0, 3.0])

    np.testing.assert_array_equal(call(first, Second()), [[1, np.nan], [2, 3]])


def test_an_async_function_that_stalls_is_named():
    async def stalls(**_):
        await asyncio.sleep(60)

    with pytest.raises(RunError, match=r"`stalls` took more than 0.01 s on rows 7"):
        call(stalls, timeout=0.01)


def test_a_functions_own_timeout_is_its_own_error():
    async def gives_up(**_):
        raise TimeoutError("the judge is down")

    with pytest.raises(RunError, match=r"(?s)`gives_up`, on rows 7.*in gives_up.*the judge is down"):
        call(gives_up)


@pytest.mark.parametrize(
    ("output", "message"),
    [([1], "1 rewards for 2"), (None, "list of numbers"), ("12", "list of numbers"), ([1, float("inf")], "infinite")],
)
def test_a_malformed_result_is_an_error(output, message):
    with pytest.raises(RunError, match=message):
        call(lambda **_: output)


def test_a_function_cannot_change_what_the_next_one_sees():
    def vandal(prompts, **_):
        prompts[0].clear()
        return [0, 0]

    assert call(vandal, lambda prompts: [len(prompt) for prompt in prompts])[1].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rloom.rewards.gsm8k:gsm8k_reward", "needs `answer`"),
        ("trl.rewards:get_cosine_scaled_reward", "needs `max_len`.*kwargs"),
        ("trl.rewards:accuracy_reward", "only one of the training and the held-out data"),
        ("no_such_module:f", "No module named"),
        (RewardFactory(name="trl.rewards:get_cosine_scaled_reward"), "max_len"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_the_start(entry, message):
    with pytest.raises(UserError, match=message):
        RewardFunctions([entry], {"solution": False}, 1, {})


def test_a_score_is_the_weighted_sum_of_what_is_known_clamped_and_then_penalised():
    settings = {"reward_weights": [2, 1], "reward_clip_range": [-1, 4], "missing_eos_penalty": 10}
    config = load_config(RlooConfig, {"model_name_or_path": "m", "reward_funcs": ["a:b", "a:c"]}, settings)
    rewards = [np.array([[1, np.nan, np.nan, 3]]), np.array([[1, -5, np.nan, 3]])]
    total = mix(rewards, np.array([[True, True, False, False]]), config)
    np.testing.assert_array_equal(total, [[3, -1, np.nan, -6]])


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("#### 42\n" + "Then 7 more came. " * 25, "so\n#### 42", 1),
        ("#### 1,234", "#### 1234", 1),
        ("It costs $1234.00.", "#### 1,234", 1),
        ("#### -5", "#### -5", 1),
        ("The answer is \N{MINUS SIGN}$5, not 6", -5, 1),
        (r"\boxed{18} after 3 days", 18, 1),
        ("9-5", 5, 1),
        ("#### 5", "#### -5", 0),
        ("#### 421", "#### 42", 0),
        ("#### 4.2", "#### 4", 0),
        ("no idea", "#### 0", 0),
        ("#### 1", "unknown", None),
    ],
)
def test_the_gsm8k_checker_finds_the_final_number(completion, answer, reward):
    assert gsm8k_reward([completion, [{"role": "assistant", "content": completion}]], [answer] * 2) == [reward] * 2
