"""What DPO makes of each layout of preferences, and the settings that it refuses."""

import pytest

from rloom.algorithms.dpo.algorithm import prepare
from rloom.algorithms.dpo.state import has_collapsed
from rloom.config.dpo import DpoConfig
from rloom.config.loading import load_config
from rloom.errors import UserError
from tests import tiny
from tests.demonstrations import chat


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Returns the first row's prompt and responses as text, and the data."""
    tokenizer = tiny.word_tokenizer(chat=True)
    model = tiny.save(tmp_path_factory.mktemp("model"), tiny.causal().config, tokenizer)

    def read(*rows, **changes):
        _, data = prepare(load_config(DpoConfig, {"model_name_or_path": model}, changes), rows)
        [row] = data.train.rankings([0])
        parts = [row.texts[0].token_ids[: row.prompt_length], *(t.token_ids[row.prompt_length :] for t in row.texts)]
        return [" ".join(tokenizer.convert_ids_to_tokens(ids.tolist())).replace("\u2581", "") for ids in parts], data

    return read


TEXT = ["<s> the film was", "good </s>", "very bad </s>"]
CHAT = ["<s> user the film </s> assistant", "good </s>", "very bad </s>"]


def answer(text):
    return [{"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "the film was", "chosen": " good", "rejected": " very bad"}, TEXT),
        ({"chosen": "the film was good", "rejected": "the film was very bad"}, TEXT),
        ({"prompt": "the film was ", "chosen": "good", "rejected": "very bad"}, TEXT),
        ({"prompt": "the film was", "responses": [" good", " very bad"], "scores": [2, 1]}, TEXT),
        ({"text": ["the film was<sep> good", "the film was<sep> very bad"], "scores": [2, 1]}, TEXT),
        ({"chosen_ids": [1, 3, 5, 7, 9, 2], "rejected_ids": [1, 3, 5, 7, 11, 10, 2]}, TEXT),
        ({"chosen_ids": [9], "rejected_ids": [11, 10]}, ["<s>", "good", "very bad"]),
        ({"chosen": "good", "rejected": "very bad"}, ["<s>", *TEXT[1:]]),
        ({"prompt": chat("the film"), "chosen": answer("good"), "rejected": answer("very bad")}, CHAT),
        ({"chosen": chat("the film", "good"), "rejected": chat("the film", "very bad")}, CHAT),
        ({"prompt": chat("the film"), "chosen": "good", "rejected": "very bad"}, CHAT),
    ],
    ids=str,
)
def test_every_layout_becomes_a_prompt_and_its_responses(read, row, expected):
    assert read(row)[0] == expected


def test_an_empty_answer_only_ends_its_turn(read, caplog):
    texts, _ = read({"prompt": chat("the film"), "chosen": answer("good"), "rejected": answer("")})
    assert texts[0] == CHAT[0] and texts[2].replace("<unk> ", "") == "</s>"
    assert "1 training rows have an empty response" in caplog.text


def test_rows_that_are_cut_or_skipped_and_parts_that_are_not_read_are_counted(read, caplog):
    texts, data = read(
        {"prompt": "the film", "chosen": " was very good", "rejected": " is bad", "margin": 1},
        {"prompt": "the very long film", "chosen": " good", "rejected": " bad", "margin": 0},
        {"prompt": "the film", "chosen": " was very good", "rejected": " was very bad", "margin": 0},
        max_length=5,
    )
    assert texts == ["<s> the film", "was very", "is bad"]
    summary = data.row_summary()
    assert (summary["rows_truncated"], summary["rows_skipped"]) == (1, {"too_long": 1, "identical_after_truncation": 1})
    assert "1 rows have a `margin`" in caplog.text


def test_a_response_of_several_turns_counts_whole_and_is_named(read, caplog):
    texts, _ = read({"chosen": chat("the film", "good", "and", "long"), "rejected": chat("the film", "very bad")})
    assert texts == [CHAT[0], "good </s> user and </s> assistant long </s>", CHAT[2]]
    assert "In 1 rows a response holds a tool's or a user's turn" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss_type": "apo_zero"}, "no loss `apo_zero`"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": 1}, "has 1 entries"),
        ({"label_smoothing": 0.1}, "Only the `robust` loss"),
        ({"ld_alpha": 0.5}, "no LD-DPO"),
        ({"reference.workers": 0}, "precompute_ref_log_probs: true"),
    ],
    ids=str,
)
def test_a_setting_that_would_not_be_honoured_is_refused(read, changes, message):
    with pytest.raises(UserError, match=message):
        read({"chosen": "good", "rejected": "bad"}, **changes)


@pytest.mark.parametrize(
    ("nll", "reference", "expected"), [(1.3, 0.9, False), (0.7, 0.3, True), (0.2, 0.05, False), (5.1, 4.0, True)]
)
def test_a_collapse_is_a_loss_that_has_doubled_or_risen_by_a_nat(nll, reference, expected):
    assert has_collapsed(nll, reference) == expected
