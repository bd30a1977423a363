"""What a conversation means in each dialect, beyond what tests/rloom/data/test_dialects.py draws at random."""

import json

import pytest

from rloom.data.literals import parse_literal
from rloom.data.messages import normal_messages, normal_tools, spells_messages

ASK = {"role": "user", "content": "Rain?"}
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"town": "Ayr"}}}
SPELLED = '{"name": "sky", "arguments": {"town": "Ayr"}}'


def answer(content="", **keys):
    return {"role": "assistant", "content": content} | keys


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ([{"role": " USER ", "content": "Rain?"}, {"role": "Bot", "content": "No."}], [ASK, answer("No.")]),
        ([{"from": "Human", "value": "Rain?", "markdown": {}}], [ASK]),
        ([{"parts": [{"text": "Ra"}, {"text": "in?"}]}], [ASK]),
        ([json.dumps(ASK)], [ASK]),
        ([ASK | {"name": "Ada", "mood": "dry"}], [ASK | {"name": "Ada", "mood": "dry"}]),
        ([answer(None, function_call={"name": "sky", "arguments": '{"town": "Ayr"}'})], [answer(tool_calls=[CALL])]),
        ([answer(tool_calls=f"[{SPELLED}]")], [answer(tool_calls=[CALL])]),
        ([answer("No.", tool_calls=[])], [answer("No.")]),
        (
            [answer("Wait."), *[{"role": "tool_call", "content": SPELLED}] * 2],
            [answer("Wait.", tool_calls=[CALL, CALL])],
        ),
        ([{"from": "function_call", "value": f"<tool_call>\n{SPELLED}\n</tool_call>"}], [answer(tool_calls=[CALL])]),
        ([{"role": "function", "content": {"mm": 0.5}}], [{"role": "tool", "content": '{"mm": 0.5}'}]),
        ([{"role": "ipython", "content": [1, "é"]}], [{"role": "tool", "content": '[1, "é"]'}]),
        ([{"from": "gpt", "value": "No.", "weight": "0"}], [answer("No.", weight=0)]),
        ([answer("No.", masked=True)], [answer("No.", masked=True, weight=0)]),
        ([answer(None, refusal="No.")], [answer("No.")]),
        ([answer("No.", reasoning_content="", thinking="Dry.")], [answer("No.", reasoning_content="Dry.")]),
        ([answer("No.", loss_scale=0)], [answer("No.", loss_scale=0, weight=0)]),
        ([answer("No.", loss=True)], [answer("No.", loss=True)]),
    ],
)
def test_a_dialect_is_read_into_the_normal_form(written, expected):
    assert normal_messages(written) == expected
    assert normal_messages(expected) == expected


def test_a_null_argument_stays_unless_arrow_has_padded_it():
    call = {"function": {"name": "sky", "arguments": {"town": "Ayr", "day": None}}}

    def arguments(*arguments, **options):
        return normal_messages(*arguments, **options)[-1]["tool_calls"][0]["function"]["arguments"]

    assert arguments([ASK, answer(tool_calls=[call])]) == {"town": "Ayr", "day": None}
    assert arguments([ASK, answer(tool_calls=[call])], padded=True) == {"town": "Ayr"}
    assert arguments([ASK | {"tool_calls": None}, answer(tool_calls=[call])]) == {"town": "Ayr"}


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "narrator", "content": "Dusk."}, "the role 'narrator' is unknown"),
        ({"from": "critic", "value": "Dull."}, "the role 'critic' is unknown"),
        (ASK | {"content": [{"type": "image_url", "image_url": "a.png"}]}, "a part of another kind"),
        (ASK | {"content": [{"type": "image", "value": "a.png"}]}, "a part of another kind"),
        (ASK | {"content": None}, "must be text"),
        (ASK | {"tool_calls": [CALL]}, "only the assistant's can have"),
        (answer(tool_calls=[{"function": {"name": "sky", "arguments": '{"town": '}}]), "must be a JSON object"),
        ({"from": "function_call", "value": "sky(Ayr)"}, "must be JSON with `name`"),
    ],
)
def test_what_cannot_be_read_is_refused(message, problem):
    with pytest.raises(ValueError, match=problem):
        normal_messages([message])


def test_a_schemas_own_words_stay():
    parameters = {"type": "object", "properties": {"type": {"type": "string", "enum": ["STRING"], "default": None}}}
    tool = {"type": "function", "function": {"name": "cast", "parameters": parameters}}
    assert normal_tools([{"name": "cast", "parameters": json.dumps(parameters)}]) == normal_tools([tool]) == [tool]
    assert list(normal_tools([dict(sorted(tool.items()))])[0]) == ["function", "type"]
    with pytest.raises(ValueError, match="must be a JSON schema"):
        normal_tools(["cast"])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "role": "engineer"}',
        '{"role": "chef", "content": "soup"}',
        "[1]",
        'Say "role": "user"',
        '{"from": "ada@example.org"}\nIs this spam?',
        '[{"from": "USD", "to": "EUR", "value": 3}]',
    ],
)
def test_json_that_a_model_is_to_write_stays_text(text):
    assert not spells_messages(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("['Oslo' \"it's\"\n 'a, b']", ["Oslo", "it's", "a, b"]),
        ("[ 1.  -0.5  2e-03]", [1, -0.5, 0.002]),
        ("[-1 -2]", [-1, -2]),
        ("[array(['a', 'b'], dtype=object) array([], dtype='<U1')]", [["a", "b"], []]),
        ("[np.float64(0.5), np.True_]", None),
        ("[np.float64(0.5), np.int64(2)]", [0.5, 2]),
        ("['array(' 'x, dtype=y']", ["array(", "x, dtype=y"]),
        ("[1 2 ... 8 9]", None),
    ],
)
def test_a_list_that_numpy_printed_is_parsed_or_left_as_text(text, expected):
    assert parse_literal(text) == (expected or text)
