import asyncio
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import trl.rewards

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.scoring import RewardFactory
from rloom.errors import RunError, UserError
from rloom.records import Completion, Group
from rloom.rewards.functions import Mean, RewardFunctions, Scores, TrainerState, join_scores, mix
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


@pytest.mark.parametrize(
    "output",
    [
        pd.DataFrame([[5.0, 6.0], [7.0, 8.0]]),
        pa.table({"a": [5], "b": [6]}),
        MappingProxyType({0: 5.0, 1: 6.0}),
        {0: 5.0, 1: 6.0}.keys(),
        frozenset({5, 6}),
        b"56",
        ["5", "6"],
        np.array(["5", "6"]),
        np.ones((2, 2)),
        torch.ones(2, 2),
        [[5], [6]],
        [{"score": 5}, {"score": 6}],
        np.array([5j, 6j]),
        [10**400, 1],
        torch.tensor(5.0),
    ],
    ids=lambda output: type(output).__name__,
)
def test_what_is_not_one_number_for_each_completion_is_refused(output):
    with pytest.raises(RunError, match=f"returned the {type(output).__name__} .* one for each completion"):
        call(lambda **_: output)


@pytest.mark.parametrize(
    "container", [tuple, iter, np.array, torch.tensor, pd.Series, lambda values: torch.tensor(values)[:, None]]
)
def test_numbers_may_come_in_any_sequence(container):
    assert call(lambda **_: container([5.0, 6.0])).tolist() == [[5, 6]]


def test_an_error_in_a_generator_is_the_functions_own():
    with pytest.raises(RunError, match=r"(?s)raised:.*ZeroDivisionError"):
        call(lambda completions: (1 / 0 for _ in completions))


def test_a_table_is_no_column_to_log():
    with pytest.raises(RunError, match="got a DataFrame"):
        call(lambda log_extra: log_extra("a", pd.DataFrame([[5, 6], [7, 8]])))


def test_a_call_weighs_its_completions_however_often_it_logs():
    async def each(log_metric, **_):
        for value in (1, 2, 6, float("nan")):
            log_metric("shared", value)
        return [0, 0]

    async def once(log_metric, **_):
        log_metric("shared", 9)
        return [0, 0]

    logged = RewardFunctions([each, once], {}, 1, {}).call([0, 1], [GROUP], TrainerState(0, 1, 0)).metrics
    assert logged == {"shared": [Mean(3, 2), Mean(9, 2)]}


def test_a_part_weighs_only_the_completions_whose_calls_logged():
    parts = [[tiny.text_group("?", ["a", "b"], position) for position in positions] for positions in ((0, 2, 3), (1,))]
    scores = [
        Scores(np.zeros((3, 2)), {}, {}, {"rare": 1.0, "lost": np.nan}, {"rare": 2, "lost": 0}),
        Scores(np.zeros((1, 2)), {}, {}, {"rare": 5.0, "lost": 4.0}, {"rare": 2, "lost": 2}),
    ]
    assert join_scores(parts, scores).metrics == {"rare": 3, "lost": 4}


def test_a_response_from_the_data_has_its_own_text_as_the_one_with_special_tokens():
    group = Group(0, GROUP.prompt, (Completion.given("a<|end|>"),))
    functions = RewardFunctions(
        [lambda completions_with_special_tokens: map(len, completions_with_special_tokens)], {}, 1, {}
    )
    assert functions.call([0], [group], TrainerState(0, 1, 0)).values[0].tolist() == [[8]]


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
