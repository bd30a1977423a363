import pickle

import numpy as np
import pytest
from trl.rewards import think_format_reward

from rloom.data.chat_templates import render_chat
from rloom.data.detokenization import sampled_completion
from rloom.data.tokenization import PromptEncoder
from rloom.records import Group, Prompt
from rloom.rewards.functions import RewardFunctions, TrainerState
from rloom.rewards.gsm8k import gsm8k_reward
from rloom.rewards.math import math_reward
from tests import reasoners

QUESTION = [{"role": "user", "content": "Reason after a <think> tag. What is 7 * 6?"}]
OPENINGS = {
    "deepseek_r1_distill": "<think>\n",
    "qwen3_5_think": "<think>\n",
    "qwen3_thinking_2507": "<think>\n",
    "olmo3_think": "<think>",
}


def sampled(template, written, content=QUESTION, ended=True, prompt_template=None, **variables):
    """The group of a policy that wrote this text, as a worker gets it."""
    tokenizer = reasoners.tokenizer(template)
    encoder = PromptEncoder(tokenizer, prompt_template, variables)
    prompt = Prompt(0, content, encoder.encode([encoder.render(content)])[0], {"answer": 42})
    ids = np.array(tokenizer.encode(written + tokenizer.eos_token * ended), np.int32)
    completion = sampled_completion(tokenizer, prompt, ids, ended, np.zeros(len(ids), np.float32))
    return pickle.loads(pickle.dumps(Group(0, prompt, (completion,))))


def rewards(group, *functions):
    loaded = RewardFunctions(functions, {"answer": True}, 10, {})
    return [values.item() for values in loaded.call(range(len(functions)), [group], TrainerState(0, 1, 0)).values]


@pytest.mark.parametrize("template", OPENINGS)
def test_rewards_get_the_think_that_the_template_opened(template):
    group = sampled(template, written := "The answer is 36? No.</think>It is 42.")
    [completion], eos = group.completions, reasoners.TOKENS[template][0][0]
    assert completion.content == OPENINGS[template] + written
    assert completion.with_special_tokens == OPENINGS[template] + written + eos
    assert rewards(group, think_format_reward, gsm8k_reward, math_reward) == [1, 1, 1]
    unclosed = sampled(template, "The answer is 42.", ended=False)
    assert rewards(unclosed, think_format_reward, gsm8k_reward, math_reward) == [0, 0, 0]


@pytest.mark.parametrize(
    ("template", "variables"), [("qwen3", {}), ("qwen3_5_think", {"enable_thinking": False}), ("gptoss", {})]
)
def test_nothing_is_added_where_no_reasoning_is_open(template, variables):
    group = sampled(template, "It is 42.", **variables)
    assert (group.completions[0].content, rewards(group, gsm8k_reward)) == ("It is 42.", [1])


@pytest.mark.parametrize(
    ("content", "prompt_template"),
    [
        ("7 * 6? <think>", None),
        ("7 * 6?", "{} <think>"),
        ([*QUESTION, {"role": "assistant", "content": "<think>"}], None),
    ],
)
def test_the_users_own_think_is_not_repeated_and_the_checkers_still_know_of_it(content, prompt_template):
    for written, reward in (("It is 42.", 0), ("36?</think>It is 42.", 1)):
        group = sampled("olmo3_think", written, content, prompt_template=prompt_template)
        assert (group.completions[0].text, rewards(group, gsm8k_reward)) == (written, [reward])


@pytest.mark.parametrize(
    ("template", "start", "end"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
    ],
)
def test_reasoning_between_special_tokens_is_told_from_the_reply(template, start, end):
    group, tokenizer = sampled(template, f"{start}so the answer is 36{end}42"), reasoners.tokenizer(template)
    [completion] = group.completions
    assert completion.content == [{"role": "assistant", "content": "42", "reasoning_content": "so the answer is 36"}]
    written = tokenizer.decode(np.concatenate([group.prompt.token_ids, completion.token_ids]))
    assert render_chat(tokenizer, QUESTION + completion.content) == written

    def sees_both(completions, completions_with_special_tokens):
        assert completions[0][0]["content"] == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        return [completions_with_special_tokens == [tokenizer.decode(completion.token_ids)]]

    assert rewards(group, sees_both, gsm8k_reward, math_reward) == [1, 1, 1]
    for wrong in (f"{start}so the answer is 42{end}36", f"{start}so the answer is 42"):
        assert rewards(sampled(template, wrong), gsm8k_reward, math_reward) == [0, 0]
