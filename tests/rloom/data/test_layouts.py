import pytest
from hypothesis import given
from hypothesis import strategies as st

from rloom.data.conversations import split_prompt
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.sources import dataset_part
from rloom.errors import UserError


def turn(role):
    return lambda content: {"role": role, "content": content}


system, user, assistant = turn("system"), turn("user"), turn("assistant")
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Tea?\n\nAssistant:"
AB, PAIR = {"chosen": "a", "rejected": "b"}, [1, 0]
TURNS = {"chosen": [assistant("a")], "rejected": [assistant("b")]}
WHOLE = {side: [user("Q"), *turns] for side, turns in TURNS.items()}


def read(rows, columns=None, skips=False, reader=Reader.of_responses):
    return list(reader(columns or {}).read([dataset_part(rows, "rows")], RowCounts(skips)))


def gist(example):
    return example.prompt, list(example.responses), example.scores and list(example.scores)


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ({"prompt": "Q"} | AB, "pairs (", ("Q", ["a", "b"], PAIR)),
        ({"prompt": [user("Q")]} | TURNS, "pairs (", ([user("Q")], list(TURNS.values()), PAIR)),
        (WHOLE, "whole texts", ([user("Q")], list(TURNS.values()), PAIR)),
        ({"prompt": "Q"} | WHOLE, "pairs (", ([user("Q")], list(TURNS.values()), PAIR)),
        ({"prompt": [user("Q")]} | WHOLE, "pairs (", ([user("Q")], list(TURNS.values()), PAIR)),
        ({"system": "S", "question": "Q"} | AB, "pairs (", ([system("S"), user("Q")], ["a", "b"], PAIR)),
        (
            {"chosen": HH + " Yes now", "rejected": HH + " Yes later"},
            "transcripts",
            (HH, [" Yes now", " Yes later"], PAIR),
        ),
        ({"prompt": HH, "chosen": HH + " a", "rejected": HH + " b"}, "transcripts", (HH, [" a", " b"], PAIR)),
        ({"system": "", "question": "Q"} | AB, "pairs (", ([user("Q")], ["a", "b"], PAIR)),
        ({"messages": WHOLE["chosen"]} | WHOLE, "pairs (", ([user("Q")], list(TURNS.values()), PAIR)),
        ({"messages": WHOLE["chosen"]} | TURNS, "pairs (", ([user("Q")], list(TURNS.values()), PAIR)),
        ({"system": "S", "prompt": "Q?"} | WHOLE, "pairs (", ([system("S"), user("Q")], list(TURNS.values()), PAIR)),
        (
            {"prompt": [user("h"), assistant("i")]} | WHOLE,
            "pairs (",
            ([user("h"), assistant("i")], list(WHOLE.values()), PAIR),
        ),
        ({"prompt": "Tea?", "chosen": HH + " a", "rejected": HH + " b"}, "transcripts", (HH, [" a", " b"], PAIR)),
        ({"query": "Q", "text": ["a", "b"], "scores": PAIR}, "scored lists (columns: query", ("Q", ["a", "b"], PAIR)),
        ({"query": "Q", "text": ["Qa", "Qb"], "scores": PAIR}, "scored lists", ("Q", ["a", "b"], PAIR)),
        ({"chosen": "Yes ", "rejected": "No"}, "whole texts", ("", ["Yes ", "No"], PAIR)),
        ({"chosen": "It is", "rejected": "It is red"}, "whole texts", ("It is", ["", " red"], PAIR)),
        ({"chosen": "It is real", "rejected": "It is red"}, "whole texts", ("It is", [" real", " red"], PAIR)),
        (
            {"conversations": [{"from": "human", "value": "Q"}]}
            | {side: {"from": "gpt", "value": text} for side, text in AB.items()},
            "ShareGPT",
            ([user("Q")], list(TURNS.values()), PAIR),
        ),
        ({"instruction": "Q", "input": "x"} | AB, "Alpaca", ([user("Q\n\nx")], ["a", "b"], PAIR)),
        (
            {"instruction": "Q", "input": "", "history": [["h", "i"]]} | AB,
            "Alpaca",
            ([user("h"), assistant("i"), user("Q")], ["a", "b"], PAIR),
        ),
        (
            {"prompt": "Q", "response_0": "a", "response_1": "b", "better_response_id": 1},
            "label",
            ("Q", ["a", "b"], [0, 1]),
        ),
        ({"prompt": "Q", "output_1": "a", "output_2": "b", "label": "1"}, "label", ("Q", ["a", "b"], PAIR)),
        ({"prompt": "Q", "output_1": "a", "output_2": "b", "label": 2.0}, "label", ("Q", ["a", "b"], [0, 1])),
        ({"prompt": "Q", "answer_a": "a", "answer_b": "b", "winner": "Tie"}, "label", ("Q", ["a", "b"], [0, 0])),
        ({"text": ["Q<sep>a", "Q<sep>b<sep>"], "score": ["1,5", 2]}, "scored lists", ("Q", ["a", "b<sep>"], [1.5, 2])),
        (
            {"text": [HH + " a", HH + " b"], "scores": PAIR, "query_ids": [1, 1]},
            "scored lists",
            (HH, [" a", " b"], PAIR),
        ),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": PAIR}, "scored lists", ("Q", ["a", "b"], PAIR)),
        (
            {"query": "Q", "query_id": 1, "sample_0": "a", "ans_x": None, "gpt4_rationale": "c", "gpt4": "b"},
            "candidates",
            ("Q", ["a", "b"], None),
        ),
        ({"query": "Q", "sample_0": "b", "answer": "a"}, "gold answer", ("Q", ["a", "b"], PAIR)),
    ],
)
def test_a_layout_is_recognised_named_and_read(caplog, row, layout, expected):
    assert [gist(example) for example in read([row])] == [expected]
    assert layout in caplog.text


def test_a_layouts_prompts_serve_rloo_too():
    rows = [{"chosen": HH + " a", "rejected": HH + " b"}]
    [example] = read(rows, reader=Reader.of_prompts)
    assert (example.prompt, example.columns) == (HH, rows[0])


@pytest.mark.parametrize("row", [{"prompt": "Q"} | WHOLE, {"system": "S", "history": [["h", "i"]], "prompt": "Q"} | AB])
def test_both_jobs_find_the_same_prompt_in_a_pair(row):
    assert read([row], reader=Reader.of_prompts)[0].prompt == read([row])[0].prompt != "Q"


@pytest.mark.parametrize("start", [[], [7, 8]], ids=["apart", "included"])
def test_tokenised_responses_get_their_prompt_once(start):
    [example] = read([{"prompt_ids": [7, 8], "chosen_ids": [*start, 1], "rejected_ids": [*start, 2, 3]}])
    assert [tokens.tolist() for tokens in example.token_ids] == [[7, 8, 1], [7, 8, 2, 3]]


def test_transcripts_that_part_before_the_last_turn_keep_the_rest_in_their_responses():
    [example] = read([{"chosen": HH + " a", "rejected": HH.replace("Hello", "Hey") + " b"}])
    assert example.prompt == "\n\nHuman: Hi\n\nAssistant:"
    assert example.prompt + example.responses[0] == HH + " a"


PIECES = st.lists(st.sampled_from(["a", "b", " ", "\n\nHuman:", "\n\nAssistant:", "é"]), max_size=6).map("".join)


@given(PIECES, st.lists(PIECES, min_size=2, max_size=4))
def test_prompt_and_response_always_rebuild_the_text(start, ends):
    texts = [start + end for end in ends]
    prompt, responses = split_prompt(texts)
    assert [prompt + response for response in responses] == texts
    assert prompt.count("\n\nAssistant:") >= start.count("\n\nAssistant:")


def test_scored_responses_are_grouped_wherever_they_stand():
    rows = [{"prompt": p, "response": r, "score": s} for p, r, s in [("P", "a", 1), ("Q", "b", 2), ("P", "c", 3)]]
    assert [(*gist(e), e.rows) for e in read(rows)] == [("P", ["a", "c"], [1, 3], 2), ("Q", ["b"], [2], 1)]


def test_margin_and_type_are_read():
    examples = read([AB | {"margin": "0,5", "type": "APO"}, AB | {"margin": None, "type": "hh"}])
    assert [(example.margin, example.apo) for example in examples] == [(0.5, True), (0, False)]


def test_columns_maps_any_names_and_wins_over_the_datas_own(caplog):
    row = {"Context": "Q", "chosen": "b", "rejected": "a", "id": 7}
    [example] = read([row], {"prompt": "context", "chosen": "rejected", "rejected": "chosen"})
    assert gist(example) == ("Q", ["a", "b"], PAIR)
    assert "not read: id" in caplog.text
    scored = {"response": "chosen", "score": "id", "prompt": "Context"}
    assert gist(read([row], scored)[0]) == ("Q", ["b"], [7])
    with pytest.raises(UserError, match="`promt`, which the layout 'pairs of whole texts' does not have"):
        read([row], {"promt": "Context"})
    with pytest.raises(UserError, match="takes `prompt` from `question`, but the rows have only"):
        read([row], {"prompt": "question"})


@pytest.mark.parametrize(
    ("good", "change", "message"),
    [
        ({"prompt": "Q"} | AB, {"rejected": ...}, "`rejected` is missing"),
        ({"prompt": "Q"} | AB, {"prompt": ...}, "`prompt` is missing"),
        (AB, {"chosen": None}, "`chosen` is null"),
        (AB, {"chosen": 5}, "`chosen` must be text or a list of messages, not 5"),
        (AB, {"chosen": [assistant("a")]}, "one response is text and another is a conversation"),
        (AB, {"margin": "wide"}, "`margin` holds 'wide', which is not a number"),
        ({"text": ["a", "b"], "scores": PAIR}, {"scores": [1]}, "`text` has 2 entries, but `scores` has 1"),
        ({"text": ["a", "b"], "scores": PAIR}, {"scores": [1, float("nan")]}, "not a finite number"),
        ({"text": ["a", "b"], "scores": PAIR}, {"scores": [1, None]}, "not a number"),
        ({"text": ["a", "b"], "scores": PAIR}, {"text": ["P<sep>a", "Q<sep>a"]}, "same query"),
        ({"output_1": "a", "output_2": "b", "label": 1}, {"label": "left"}, "It must be 1 or 2"),
        ({"chosen_ids": [1], "rejected_ids": [2]}, {"chosen_ids": [1.5]}, "whole numbers"),
    ],
)
def test_a_bad_row_is_named_or_skipped_even_if_it_comes_first(good, change, message):
    bad = {key: value for key, value in (good | change).items() if value is not ...}
    with pytest.raises(UserError, match=f"rows, row 0: .*{message}"):
        read([bad, good])
    assert [example.origin for example in read([bad, good], skips=True)] == ["rows, row 1"]


def test_labels_that_count_from_another_number_are_never_skipped():
    with pytest.raises(UserError, match="`label` is 0"):
        read([{"output_1": "a", "output_2": "b", "label": label} for label in (1, 0)], skips=True)
