import numpy as np
import pytest

from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.data.splits import rows_for_step
from rloom.errors import UserError
from rloom.rewards.dropped import RewardDropFinder
from rloom.rewards.formatting import RewardFormatter
from tests import preferences, tiny

USER = {"role": "user", "content": "the film"}
TURNS = [{"role": "system", "content": "a"}, USER, {"role": "assistant", "content": "bad"}, {**USER, "content": "we"}]


def pair(prompt, chosen=" good", rejected=" bad"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def read(data):
    """What the model reads, for each training row."""
    decode = data.tokenizer.convert_ids_to_tokens
    rows = data.train.rankings(slice(None))
    return [[" ".join(decode(text.token_ids)).replace("\u2581", "") for text in row.texts] for row in rows]


def test_truncation_takes_the_oldest_context_and_keeps_bos_and_the_end(ranking_of):
    _, data = ranking_of([pair("I liked the long cold film but it was", " very good")], max_length=8)
    assert read(data) == [["<s> film but it was very good </s>", "<s> cold film but it was bad </s>"]]
    assert data.row_summary()["rows_truncated"] == 1


def test_a_difference_survives_the_limit_or_the_row_is_counted(ranking_of):
    shared = " the" * 20
    late, early = pair(shared), pair("we", " good" + shared, " bad" + shared)
    _, data = ranking_of([late, early], max_length=16)
    assert [text.split()[-2] for text in read(data)[0]] == ["good", "bad"]
    assert data.row_summary()["rows_skipped"] == {"identical_after_truncation": 1}
    _, data = ranking_of([late, early, pair("we")], max_length=16, overlong="skip")
    assert data.row_summary()["rows_skipped"] == {"too_long": 2}
    with pytest.raises(UserError, match=r"no rows to learn from: 1 read, 1 identical_after.* Raise `max_length`"):
        ranking_of([early], max_length=16)


def test_every_row_is_used_or_counted(ranking_of, tmp_path):
    lists = [{"text": t, "scores": s} for t, s in [(["a", "we"], [1, 1]), (["a", "a"], [1, 0]), (["a"], [1]), ([], [])]]
    lists += [{"text": ["a", "we"], "scores": [1]}, {"text": ["a", "we"], "scores": [1, 0]}]
    singles = [{"prompt": p, "response": r, "score": len(r)} for p, r in [("a", " I"), ("we", " I"), ("a", " is")]]
    names = [tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate((lists, singles))]
    _, data = ranking_of(dataset_name=names, skip_bad_rows=True)
    skipped = {"all_tied": 1, "identical_responses": 1, "too_few_responses": 3, "bad_row": 1}
    assert data.row_summary() == {"rows_read": 9, "rows_used": 3, "rows_skipped": skipped, "rows_truncated": 0}


@pytest.mark.parametrize(
    ("row", "changes", "expected"),
    [
        (pair("we", " good</s>"), {}, "<s> we good </s>"),
        (
            pair(TURNS[1:], "good", "bad"),
            {},
            "<s> user the film </s> assistant bad </s> user we </s> assistant good </s>",
        ),
        (pair(TURNS, "good", "bad"), {"last_turn_only": True}, "<s> <unk> a </s> user we </s> assistant good </s>"),
        (pair("\n\nHuman: we\n\nAssistant:"), {"reward_input": "chat"}, "<s> user we </s> assistant good </s>"),
    ],
)
def test_what_a_chat_model_reads(ranking_of, tmp_path, row, changes, expected):
    model = tiny.save(tmp_path, tiny.causal(), tiny.word_tokenizer(chat=True))
    assert read(ranking_of([row], model_name_or_path=model, **changes)[1])[0][0] == expected


def test_last_turn_only_keeps_a_transcripts_last_exchange(ranking_of):
    start = "\n\nHuman: the film\n\nAssistant: long\n\nHuman: we \n\nAssistant:"
    _, data = ranking_of([{"chosen": start + " good", "rejected": start + " bad"}], last_turn_only=True)
    assert read(data)[0][0] == "<s> <unk> we <unk> good </s>"


def test_add_sep_token_puts_the_separator_between_query_and_response(ranking_of, files):
    rows = [{"text": ["the film <sep> good", "the film <sep> bad"], "scores": [1, 0]}]
    for adds, expected in ((False, "[CLS] the film good [SEP]"), (True, "[CLS] the film [SEP] good [SEP]")):
        assert read(ranking_of(rows, model_name_or_path=files.reward, add_sep_token=adds)[1])[0][0] == expected


def test_tokenised_rows_lose_their_padding_and_nothing_else(ranking_of):
    row = {"input_ids_chosen": [0, 1, 3, 2, 4, 2], "attention_mask_chosen": [0, 1, 1, 1, 1, 1]}
    row |= {"input_ids_rejected": [1, *range(3, 13), 2], "attention_mask_rejected": [1] * 11 + [0]}
    [ranking] = ranking_of([row], max_length=8)[1].train.rankings([0])
    assert [text.token_ids.tolist() for text in ranking.texts] == [[1, 3, 2, 4, 2], [1, *range(6, 13)]]
    with pytest.raises(UserError, match="row 0: the token id 99 is beyond"):
        ranking_of([row | {"input_ids_chosen": [99] * 6}], skip_bad_rows=True)


def prompts_of(rows):
    return [example.prompt for example, _ in rows.entries()]


def test_a_held_out_share_keeps_a_prompts_rows_on_one_side(ranking_of):
    rows = [pair(" ".join(["we"] * (n % 10 + 1))) for n in range(40)]
    data, again, other = (ranking_of(rows, eval_dataset_size=0.2, seed=seed)[1] for seed in (1, 1, 2))
    held_out = prompts_of(data.held_out["held_out"])
    assert len(held_out) == 8 and not set(held_out) & set(prompts_of(data.train))
    assert held_out == prompts_of(again.held_out["held_out"]) != prompts_of(other.held_out["held_out"])
    assert [data.row_summary()[key] for key in ("rows_used", "rows_skipped", "eval_rows_used")] == [
        32,
        {"held_out": 8},
        8,
    ]


def test_with_too_few_prompts_it_is_split_by_row_and_says_so(ranking_of, caplog):
    _, data = ranking_of([row | {"prompt": "we"} for row in preferences.liking_good(20)], eval_dataset_size=0.25)
    assert (len(data.train), len(data.held_out["held_out"])) == (15, 5)
    assert "too few distinct prompts (1)" in caplog.text


def test_each_epoch_takes_every_row_once_with_a_short_last_step():
    config = load_config(RewardConfig, {"model_name_or_path": "m", "batch_size": 4})
    steps = [rows_for_step(10, step, config) for step in range(1, 7)]
    first, second = np.concatenate(steps[:3]).tolist(), np.concatenate(steps[3:]).tolist()
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_candidates_without_a_gold_answer_are_refused(ranking_of):
    with pytest.raises(UserError, match="no order to learn"):
        ranking_of([{"query": "we", "sample_0": " good", "sample_1": " bad"}])


def test_a_model_gets_a_rows_tools_if_it_was_trained_with_some(ranking_of, tmp_path, caplog):
    tokenizer = tiny.word_tokenizer()
    tokenizer.chat_template = "{{ tools[0].function.name if tools }} " + tiny.CHAT_TEMPLATE
    model, row = tiny.save(tmp_path, tiny.causal(), tokenizer), pair([USER], "good", "bad")
    for rows in ([row], [row] * 150 + [row | {"tools": [{"name": "soup"}]}]):
        setup, data = ranking_of(rows, model_name_or_path=model)
        assert ("soup" in read(data)[-1][0]) == (len(rows) > 1)
        finder = RewardDropFinder(RewardFormatter(tokenizer, setup.format))
        assert finder.dropped([USER], ["good"], {"tools": [{}]}) == ["reward_model/tools"] * (len(rows) == 1)
    ranking_of([pair("we")], model_name_or_path=model)
    assert "has a chat template, but is fed plain text" in caplog.text
