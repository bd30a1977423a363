import pytest

from rloom.algorithms.sft.dataset import DemonstrationEncoder
from rloom.data.chat_templates import render_chat
from rloom.data.rows import BadRow
from rloom.data.tokenization import PromptEncoder
from rloom.data.turns import Demonstration
from tests import dialects
from tests.dialects import byte_tokenizer

ASK, SAY = {"role": "user", "content": "ASK"}, {"role": "assistant", "content": "SAY"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Łódź"}}}
CALLING, RESULT = SAY | {"content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "DRY"}
TOOLS = {"tools": [{"type": "function", "function": dialects.schema("weather")}]}


def learned(template, messages, **row):
    tokenizer = byte_tokenizer(template)
    demonstration = Demonstration("row", messages[:-1], messages[-1:], whole_conversation=True, **row)
    encoder = DemonstrationEncoder(tokenizer, None, {})
    samples = encoder.encode(demonstration).samples
    return "".join(tokenizer.decode(s.token_ids[s.loss_mask]) for s in samples), encoder.dropped_parts(demonstration)


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3", "qwen3_5_think", "gptoss", "qwen3_training"])
def test_reasoning_is_learned_alike_from_its_key_and_from_a_think_block(template):
    by_key = learned(template, [ASK, SAY | {"reasoning_content": "WHY"}])
    assert by_key == learned(template, [ASK, SAY | {"content": "<think>\nWHY\n</think>\n\nSAY"}])
    assert (by_key[0].count("WHY"), by_key[1]) == (1, [])


def test_a_cut_off_answer_after_reasoning_learns_no_end():
    assert learned("gptoss", [ASK, SAY | {"reasoning_content": "WHY"}], ended=False)[0].endswith("<|message|>SAY")


@pytest.mark.parametrize("template", ["qwen2_5", "deepseekv3", "mistral_large_4", "llama3_1"])
def test_arguments_are_written_as_json_whatever_form_the_template_wants(template):
    assert '{"city": "Łódź"}' in learned(template, [ASK, CALLING], variables=TOOLS)[0]


def test_a_developer_message_is_a_system_message_where_the_template_knows_no_other():
    rules = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    tokenizer = byte_tokenizer("qwen3_5_think")
    assert render_chat(tokenizer, [*rules, ASK]) == render_chat(tokenizer, [rules[0] | {"content": "A\n\nB"}, ASK])


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("qwen2_5", [ASK, CALLING, RESULT, SAY], []),
        ("qwen2_5", [ASK, SAY | {"reasoning_content": "WHY"}], ["reasoning"]),
        ("qwen3", [ASK, SAY | {"reasoning_content": "WHY"}, ASK, SAY], []),
        ("qwen3", [ASK, SAY | {"reasoning_content": "WHY", "weight": 0}, ASK, SAY], ["reasoning"]),
        ("qwen3", [ASK, SAY, ASK, SAY | {"weight": 0}], []),
        ("llama3_1", [ASK, CALLING | {"content": "SAY"}], ["assistant_text"]),
        ("gptoss", [ASK, CALLING | {"tool_calls": [CALL, CALL], "weight": 0}, RESULT, SAY], ["tool_call"]),
        ("gptoss", [ASK, {"role": "system", "content": "LATE"}, ASK, SAY], ["system_message"]),
        ("phi3", [ASK, CALLING | {"weight": 0}, RESULT, SAY], ["tool_call", "tool_result", "tools"]),
    ],
)
def test_what_a_template_leaves_out_of_all_of_a_rows_samples_is_named(template, messages, expected):
    assert learned(template, messages, variables=TOOLS)[1] == expected


def test_a_turn_is_not_learned_with_only_some_of_its_calls():
    with pytest.raises(BadRow, match="not all of a turn's"):
        learned("gptoss", [ASK, CALLING | {"tool_calls": [CALL, CALL]}], variables=TOOLS)


def test_what_a_prompt_loses_is_named():
    encoder, thought = PromptEncoder(byte_tokenizer("qwen3")), SAY | {"content": "<think>WHY</think>SAY"}
    assert encoder.dropped_parts([ASK, thought, ASK], TOOLS) == ["reasoning"]
    assert (encoder.dropped_parts("ASK", TOOLS), encoder.dropped_parts("ASK", {})) == (["tools"], [])


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
def test_reasoning_that_was_never_closed_is_learned_as_it_was_drawn(template):
    tokenizer = byte_tokenizer(template)
    [sample] = DemonstrationEncoder(tokenizer, None, {}).encode(Demonstration("row", [ASK], "<think>\nWHY")).samples
    assert tokenizer.decode(sample.token_ids).endswith("assistant\n<think>\nWHY<|im_end|>\n")


@pytest.mark.parametrize(("template", "date"), [("gptoss", "2031-05-04"), ("llama3_2", "04 May 2031")])
def test_a_template_that_writes_todays_date_writes_the_runs(template, date):
    assert date in render_chat(byte_tokenizer(template), [ASK], chat_template_date="2031-05-04")


@pytest.mark.parametrize(("template", "expected"), [("gptoss", ["tools"]), ("qwen2_5", [])])
def test_parameters_without_a_schema_around_them_are_missed_where_the_template_drops_them(template, expected):
    function = {"name": "weather", "description": "d", "parameters": {"city": {"type": "str", "description": "d"}}}
    assert learned(template, [ASK, CALLING], variables={"tools": [{"function": function}]})[1] == expected
