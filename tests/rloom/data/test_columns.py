"""Which columns a job reads as what: late ones, nested ones, labels, and the gold answer."""

import json

import pytest

from rloom.data.prompts import PromptTokenizer
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.sources import dataset_part
from rloom.errors import UserError
from tests.rloom.data.test_layouts import assistant, gist, read, system, user
from tests.rloom.data.test_prompts import ENCODER, load

VERL = {"prompt": [user("Q")], "reward_model": {"style": "rule_2", "ground_truth": "7"}, "extra": {"tags": ["a", "b"]}}


def counted(rows, reader=Reader.of_demonstrations, columns=None):
    row_counts = RowCounts()
    return list(reader(columns or {}).read([dataset_part(rows, "rows")], row_counts)), row_counts


@pytest.mark.parametrize("reader", [Reader.of_demonstrations, Reader.of_prompts, Reader.of_candidates])
@pytest.mark.parametrize("container", [list, iter])
def test_a_column_that_appears_late_is_read_as_an_early_one_is(reader, container):
    late = {"instruction": "Q", "input": "x", "system": "S", "history": [["h", "i"]], "output": "a"}
    rows = [{"instruction": "Q", "output": "a"}] * 150 + [late]
    assert counted(container(rows), reader)[0][-1].prompt == [system("S"), user("h"), assistant("i"), user("Q\n\nx")]


def test_a_late_column_that_is_not_read_is_named_and_counted(caplog):
    row = {"messages": [user("Q"), assistant("a") | {"rating": 1}], "id": 1}
    examples, row_counts = counted([row] * 150 + [row | {"prompt": "P", "response": "b"}] * 2)
    assert gist(examples[-1])[0] == [user("Q")]
    assert "only later rows have `prompt`, `response`" in caplog.text
    expected = {"id": 152, "prompt": 2, "response": 2, "messages.rating": 152}
    assert row_counts.row_summary(152)["columns_not_read"] == expected


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps], ids=["nested", "spelled"])
def test_dotted_names_reach_into_mappings_and_lists(spell):
    row = {name: spell(value) for name, value in VERL.items()}
    [example] = read(
        [row], {"prompt": "prompt.0.content", "completion": "extra.tags.1"}, False, Reader.of_demonstrations
    )
    assert gist(example) == ("Q", ["b"], None)
    assert read([row], reader=Reader.of_prompts)[0].columns["answer"] == "7"
    assert read([row], {"solution": "reward_model.style"}, reader=Reader.of_prompts)[0].columns["solution"] == "rule_2"


def test_a_dotted_name_that_leads_nowhere_is_refused_with_the_nearest():
    with pytest.raises(UserError, match=r"Did you mean `reward_model\.ground_truth`"):
        read([VERL], {"answer": "reward_model.truth"}, reader=Reader.of_prompts)


def test_verls_gold_answer_is_no_response_and_no_part_of_the_checksum():
    for reader in (Reader.of_demonstrations, Reader.of_candidates):
        with pytest.raises(UserError, match="fit no layout"):
            read([VERL], reader=reader)
    for part in load(rows=[VERL | {"prompt": prompt} for prompt in ("we", "it")], eval_dataset_size=1):
        assert list(part.row_counts.written_columns(part.prompts[0].columns)) == ["reward_model", "extra"]


@pytest.mark.parametrize("gold", ["answer", "solution", "label"])
@pytest.mark.parametrize(
    "row",
    [{"prompt": "Q", "completion": "a"}, {"prompt": "Q", "output": "a"}, {"messages": [user("Q"), assistant("a")]}],
)
def test_a_gold_answer_that_is_mapped_for_a_reward_is_never_the_response(row, gold):
    [example] = read([row | {"truth": "b"}], {gold: "truth"}, reader=Reader.of_candidates)
    assert (example.responses[0] in ("a", [assistant("a")]), example.columns[gold]) == (True, "b")


def test_scoring_the_gold_column_itself_is_warned_of(caplog):
    read([{"prompt": "Q", "generation": "a", "answer": "b"}], reader=Reader.of_candidates)
    assert "responses are read from `answer`, which reward functions may take for the gold" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "a"},
        {"instruction": "Q", "output": "a"},
        {"question": "Q", "answer": "a"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "a"}]},
    ],
)
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("label", True, False), ("label", 1, 0), ("KTO_tag", "TRUE", "FALSE"), ("is_correct", "1", "0"), ("weight", 2, 0)],
)
def test_a_row_that_is_labelled_bad_is_known_in_any_layout(row, name, good, bad):
    examples, _ = counted([row | {name: good}] * 120 + [row | {name: bad}, row])
    assert [example.labelled_bad for example in examples] == [False] * 120 + [True, False]


def test_a_label_that_is_a_class_skips_nothing_and_is_warned_of(caplog):
    rows = [{"instruction": "Q", "output": "a", "label": label} for label in [0, 1] * 60 + [2]]
    assert not any(example.labelled_bad for example in counted(rows)[0])
    assert "learned whatever its `label`" in caplog.text
    assert not any(example.labelled_bad for example in counted(rows[:2], columns={"label": ""})[0])


@pytest.mark.parametrize(
    "columns",
    [{}, {"prompt": "context", "response_1": "response1", "response_2": "response2", "label": "overall_preference"}],
)
def test_a_signed_preference_favours_the_second_response_above_zero(columns):
    row = {"context": [user("Q")], "response1": "a", "response2": "b"}
    examples = read([row | {"overall_preference": sign} for sign in (1, -1, 0, "3", "-2")], columns)
    assert [list(example.scores) for example in examples] == [[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]]
    assert examples[0].prompt == [user("Q")]


def test_a_negative_label_of_unknown_meaning_is_never_skipped():
    rows = [{"prompt": "Q", "response_1": "a", "response_2": "b", "choice": label} for label in (1, -1)]
    with pytest.raises(UserError, match=r"set `columns: \{overall_preference: choice\}`"):
        read(rows, skips=True)
    assert [list(example.scores) for example in read(rows, {"overall_preference": "choice"})] == [[0, 1], [1, 0]]


def test_every_final_turn_of_the_assistant_is_kept_out_of_a_prompt():
    turns = [{"role": "HUMAN", "content": "we"}, {"role": "AI", "content": "it"}, {"role": "Model", "content": "is"}]
    assert load(rows=[{"messages": turns}])[0].prompts[0].content == [user("we")]


def test_the_parts_of_a_row_that_its_layout_leaves_out_are_counted():
    turns = [system("A"), user("Q"), assistant("a") | {"weight": 0.5}, user("Thanks")]
    expected = {"system_column": 1, "turn_weight": 1, "turns_after_answer": 1}
    assert counted([{"system": "B", "messages": turns}])[1].parts_dropped == expected


def test_long_prompts_reach_the_tokenizer_a_few_at_a_time(monkeypatch):
    sizes, encode = [], PromptTokenizer.encode
    monkeypatch.setattr(
        PromptTokenizer, "encode", lambda self, texts: sizes.append(sum(map(len, texts))) or encode(self, texts)
    )
    train, _ = load(rows=[{"prompt": "we " * 20_000}] * 20 + [{"prompt": "we"}], limit=len(ENCODER.encode(["we"])[0]))
    assert train.row_counts.skipped == {"prompt_too_long": 20}
    assert max(sizes) <= 2**18 + 60_000


@pytest.mark.parametrize(("name", "good", "bad"), [("label", 1, -1), ("kto_tag", "1", "-1"), ("correct", "Yes", "No")])
def test_a_column_may_have_its_own_word_for_bad(name, good, bad, caplog):
    examples, _ = counted([{"prompt": "Q", "completion": "a", name: label} for label in (good, bad)])
    assert [example.labelled_bad for example in examples] == [False, True]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("reader", "row", "warning"),
    [
        (Reader.of_demonstrations, {"completion": "a", "label": "no"}, "unless their `label` is false or 0"),
        (Reader.of_responses, {"chosen": "a", "rejected": "b", "weight": 0}, "learned whatever its `weight`"),
    ],
)
def test_a_label_that_skips_nothing_is_warned_of(reader, row, warning, caplog):
    counted([{"prompt": "Q"} | row], reader)
    assert warning in caplog.text


@pytest.mark.parametrize("reader", [Reader.of_demonstrations, Reader.of_prompts])
@pytest.mark.parametrize(
    ("extra", "missed"),
    [
        ({"question": "Why?"}, "question"),
        ({"choices": ["Ayr", "Wick"]}, "choices"),
        ({"prompt": [user("Which?") | {"images": ["map.png"]}]}, "prompt.images"),
        ({"question": "Which?", "choices": '["Ayr", "Oban"]', "images": [], "input": float("nan")}, None),
    ],
)
def test_context_that_the_model_misses_is_warned_of_and_what_it_gets_anyway_is_not(reader, extra, missed, caplog):
    _, row_counts = counted([{"prompt": "Which?\nAyr or Oban", "completion": "a"} | extra] * 2, reader)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [f"does not read `{missed}`" in warning for warning in warnings] == [True] * bool(missed)
    assert not missed or row_counts.columns_not_read[missed] == 2


def test_later_turns_beside_a_prompt_and_its_response_are_warned_of(caplog):
    row = {"instruction": "Q", "response": "a", "conversations": [user("Q"), assistant("a")]}
    counted([row])
    assert "WARNING" not in caplog.text
    counted([row | {"conversations": [*row["conversations"], user("More"), assistant("b")]}])
    assert "does not read `conversations`" in caplog.text


@pytest.mark.parametrize(("prompt", "dropped"), [(" Q\n", {}), ([user("Hi"), user("Q")], {"prompt_column": 1})])
def test_a_prompt_that_whole_responses_lack_is_counted(prompt, dropped):
    row = {"prompt": prompt, "chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]}
    assert counted([row], Reader.of_responses)[1].parts_dropped == dropped


def test_a_chat_that_the_model_is_asked_to_write_stays_text():
    chat = json.dumps([user("Hi"), assistant("Ho")])
    examples, _ = counted([{"prompt": prompt, "completion": chat} for prompt in ("Invent a chat.", "Hi")])
    assert [gist(each)[:2] for each in examples] == [("Invent a chat.", [chat]), ([user("Hi")], [[assistant("Ho")]])]


def test_openais_preference_file_is_read_with_its_tools():
    tools = [{"type": "function", "function": {"name": "sky"}}]
    sides = {"preferred_output": [assistant("a")], "non_preferred_output": [assistant("b")]}
    [example], row_counts = counted([{"input": {"messages": [user("Q")], "tools": tools}} | sides], Reader.of_responses)
    assert (example.prompt, example.responses, example.scores) == ([user("Q")], list(sides.values()), (1, 0))
    assert (example.variables, row_counts.columns_not_read) == ({"tools": tools}, {})


@pytest.mark.parametrize("tools", ["null", float("nan"), ["search"], "calculator"])
def test_a_tools_column_without_schemas_is_left_to_the_reward_functions(tools):
    [example], _ = counted([{"prompt": [user("Q")], "tools": tools}], Reader.of_prompts)
    assert (example.variables, example.columns["tools"] is tools) == ({}, True)


@pytest.mark.parametrize(("rules", "warns"), [('<tools>[{"name": "sky"}]</tools>', True), ("Use sky.", False)])
def test_tools_that_the_system_message_lists_too_are_warned_of(rules, warns, caplog):
    counted([{"messages": [system(rules), user("Q"), assistant("a")], "tools": [{"name": "sky"}]}])
    assert ("lists the tools already" in caplog.text) == warns
