import numpy as np
import pytest

from rloom.algorithms.sft import algorithm as sft
from rloom.config.loading import load_config
from rloom.config.sft import SftConfig
from rloom.errors import UserError
from tests import oracles, preferences, tiny
from tests.demonstrations import chat

pytestmark = pytest.mark.ray

CHECKER = {"reward_model_name_or_path": None, "reward_funcs": "rloom.rewards.gsm8k:gsm8k_reward"}
LENGTH = [lambda completions: [len(text if isinstance(text, str) else text[-1]["content"]) for text in completions]]
BY_LENGTH = {"reward_model_name_or_path": None, "reward_funcs": LENGTH}


@pytest.mark.parametrize(
    ("row", "added"),
    [
        ({"prompt": "q", "completion": "abc", "note": {"kept": [1]}}, {"reward": 3}),
        ({"Question": "q", "Answer": "ab"}, {"reward": 2}),
        ({"messages": chat("q", "abcd")}, {"reward": 4}),
        ({"prompt": "q", "completion": "abc", "sample_id": "s", "sample_x": "y"}, {"reward": 3}),
        ({"messages": chat("q", "abcd"), "answer": "42", "score": None}, {"reward": 4}),
        ({"prompt": "q", "response_a": "a", "response_b": "ab"}, {"rewards": [1, 2]}),
        ({"text": "abc"}, {"reward": 3}),
        ({"prompt": "q", "rejected": "a", "chosen": "abc"}, {"rewards": [3, 1]}),
        ({"chosen": chat("q", "ab"), "rejected": chat("q", "a")}, {"rewards": [2, 1]}),
        ({"prompt": "q", "responses": ["ab"]}, {"rewards": [2]}),
        ({"prompt": "q", "responses": []}, {"rewards": []}),
        ({"text": ["q<sep>a", "q<sep>abc"], "scores": [0, 0]}, {"rewards": [1, 3]}),
        ({"query": "q", "sample_0": "ab", "sample_1": None, "sample_2": "", "answer": "x"}, {"rewards": [2, None, 0]}),
    ],
)
def test_a_row_comes_back_whole_with_its_scores(run, row, added):
    assert run("score", [row], **BY_LENGTH).rows == [row | added]


def test_a_column_of_the_same_name_is_kept_under_another(run):
    row = {"prompt": "q", "completion": "abc", "reward": 7, "input_reward": 8}
    assert run("score", [row], **BY_LENGTH).rows == [row | {"input_input_reward": 7, "reward": 3}]


def test_a_column_of_that_name_need_not_hold_numbers(run):
    [row] = run("score", [{"prompt": "q", "completion": "abc", "reward": "high"}], **BY_LENGTH).rows
    assert (row["input_reward"], row["reward"]) == ("high", 3)


@pytest.mark.parametrize("workers", [1, 2])
def test_lists_of_any_size_get_the_scores_of_each_text_alone(run, files, workers):
    texts = [" was good", " is not very bad", " liked it", " and"]
    rows = [row | {"responses": texts[: n % 5]} for n, row in enumerate(tiny.prompt_rows(9))]
    result = run("score", rows, workers, reward_funcs=LENGTH, reward_weights=[1, 0.5], **{"reward.zero_stage": 3})
    for row in result.rows:
        expected = [oracles.reward(files.reward, row["prompt"] + text) + len(text) / 2 for text in row["responses"]]
        assert row["rewards"] == pytest.approx(expected, abs=1e-5)
    assert "accuracy" not in result.summary


def test_accuracy_and_calibration_are_worked_out_from_the_labels(run):
    pairs = [
        {"prompt": str(n), "chosen": "x" * a, "rejected": "y" * b}
        for n, (a, b) in enumerate([(3, 1), (3, 1), (1, 3), (1, 1)])
    ]
    apart = [
        {"prompt": p["prompt"], "response": p[side], "score": s}
        for side, s in (("chosen", 5), ("rejected", 2))
        for p in pairs
    ]
    chance = 1 / (1 + np.exp(-2))
    for rows in (pairs, apart):
        summary = run("score", rows, **BY_LENGTH).summary
        assert (summary["pairs"], summary["ties"], summary["accuracy"]) == (4, 1, 2.5 / 4)
        assert summary["ece"] == pytest.approx(6 / 8 * (chance - 2 / 3))
        assert summary["calibration"][-1] == pytest.approx({"predicted": chance, "observed": 2 / 3, "count": 3})


def test_a_trained_model_scores_as_in_its_own_evaluation(run, train_reward):
    trained = train_reward(1, preferences.LISTS, preferences.LISTS)
    result = run("score", preferences.LISTS, reward_model_name_or_path=trained.folder / "final")
    scores = [score for row in result.rows for score in row["rewards"]]
    np.testing.assert_allclose(scores, trained.evaluations[-1].scores["eval"], atol=1e-5)
    assert result.summary["accuracy"] == trained.summary["eval_accuracy"]


def test_sampling_keeps_each_prompts_best_and_the_next_jobs_read_its_files(run, files, ranking_of):
    rows = [row | {"answer": " was very good", "id": n} for n, row in enumerate(tiny.prompt_rows(10))]
    settings = {"model_name_or_path": files.policy, "num_generations": 6}
    everything = run("sample", rows, **settings, keep_top=6)
    best = run("sample", rows, 2, **settings, write_pairs=True, write_apo=True)
    for row in everything.rows:
        assert row["reward"] == pytest.approx(oracles.reward(files.reward, row["prompt"] + row["completion"]), abs=1e-5)
    expected = [
        max((row for row in everything.rows if row["id"] == n), key=lambda row: row["reward"]) for n in range(10)
    ]
    assert best.rows == [pytest.approx(row, abs=1e-5) for row in expected]
    curve = list(best.summary["best_of_n"].values())
    assert curve == sorted(set(curve))
    assert curve[-1] == pytest.approx(np.mean([row["reward"] for row in best.rows]))

    config = load_config(SftConfig, {"model_name_or_path": files.policy, "dataset_name": best.folder / "results.jsonl"})
    samples = sft.prepare(config)[1].train.samples(slice(None))
    assert [sample.token_ids[-1] == tiny.EOS for sample in samples] == [row["ended"] for row in best.rows]
    for name, count in (("pairs.jsonl", 10), ("apo.jsonl", 60)):
        rankings = ranking_of(dataset_name=best.folder / name)[1].train.rankings(slice(None))
        assert [ranking.apo for ranking in rankings] == [name == "apo.jsonl"] * count


def test_given_candidates_are_checked_and_the_gold_answer_is_not_one_of_them(run):
    samples = [("A: 3", "A: 4"), ("A: 5", "A: 6"), ("", " "), ("A: 4", None)]
    rows = [
        {"query_id": n, "query": "2+2", "sample_0": a, "sample_1": b, "answer": "A: 4"}
        for n, (a, b) in enumerate(samples)
    ]
    result = run("sample", rows, 2, **CHECKER)
    assert [(row["query_id"], row["completion"], row["reward"]) for row in result.rows] == [
        (0, "A: 4", 1),
        (1, "A: 5", 0),
        (3, "A: 4", 1),
    ]
    assert result.summary["best_of_n"] == pytest.approx({"1": 0.5, "2": 2 / 3})
    summary = run("sample", rows, **CHECKER, min_reward=1, max_rows=3).summary
    assert summary["rows_skipped"] == {"below_min_reward": 1, "no_usable_candidate": 1, "over_max_rows": 1}
    assert (summary["rows_read"], summary["rows_used"]) == (4, 1)


def test_rows_of_one_candidate_each_are_joined_by_their_prompt(run):
    rows = [
        {"prompt": prompt, "completion": text} for prompt, text in (("q", "a"), ("r", "bb"), ("q", "ccc"), ("r", "d"))
    ]
    result = run("sample", rows, **BY_LENGTH)
    assert [(row["prompt"], row["completion"]) for row in result.rows] == [("q", "ccc"), ("r", "bb")]
    assert result.summary["rows_used"] == 4
    assert len(run("sample", [{"text": "a"}, {"text": "b"}], **BY_LENGTH).rows) == 2


def test_apo_rows_need_a_gold_answer(run):
    with pytest.raises(UserError, match="`write_apo` needs gold answers"):
        run("sample", [{"prompt": "q", "responses": ["a"]}], write_apo=True)
