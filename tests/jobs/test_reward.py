import json
import subprocess

import numpy as np
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rloom.errors import RunError, UserError
from tests import oracles, preferences, tiny
from tests.forking.server import PYTHON

pytestmark = pytest.mark.ray

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 3e-3, "max_grad_norm": 1.0}


def record_of(run):
    return json.loads((run.folder / "final/reward_model.json").read_text())


@pytest.fixture(scope="module")
def trained(train_reward, files):
    settings = {"model_name_or_path": files.policy, "max_steps": None, "batch_size": 16} | ADAM
    return train_reward(1, preferences.liking_good(1600), preferences.liking_good(100, seed=1), **settings)


def test_a_reward_model_learns_and_drives_rloo_with_no_further_settings(trained, train):
    assert trained.summary["eval_accuracy"] > 0.9
    settings = {"max_steps": 25, "num_generations": 8, "beta": 0, "reward_standardize": True} | ADAM
    run = train(reward_model_name_or_path=trained.folder / "final", **settings)
    rewards = run.metric("reward")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 1
    first, last = (sum(c.text.count("good") for g in run.steps[at].groups for c in g.completions) for at in (0, -1))
    assert last > 3 * first


def test_the_recorded_spread_is_that_of_the_held_out_scores_and_standardises_rloos(trained, train):
    scores = [score for row in tiny.read_jsonl(trained.folder / "eval_scores.jsonl") for score in row["scores"]]
    mean, std = np.mean(scores), np.std(scores, ddof=1)
    assert record_of(trained)["scores"] == pytest.approx(
        {"mean": mean, "std": std, "responses": 200, "measured_on": "held_out"}
    )
    settings = {"reward_model_name_or_path": trained.folder / "final", "max_steps": 1}
    raw, standard = (train(2, **settings, reward_standardize=on).steps[0].scores.total for on in (False, True))
    np.testing.assert_allclose(standard, (raw - mean) / std, atol=1e-9)


def test_the_worst_mistakes_are_stored_with_their_texts_and_all_rows_with_their_lengths(train_reward):
    rows = preferences.liking_good(60, seed=2)
    rows += [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]  # so half are wrong
    run = train_reward(1, preferences.PAIRS, rows)
    lines = [line for line in tiny.read_jsonl(run.folder / "eval_scores.jsonl") if line["step"] == 1]
    ranked = sorted(zip(lines, rows, strict=True), key=lambda both: both[0]["scores"][0] - both[0]["scores"][1])
    assert ["responses" in line for line, _ in ranked] == [True] * 50 + [False] * 70
    worst, row = ranked[0]
    assert (worst["prompt"], worst["responses"]) == (row["prompt"], [row["chosen"], row["rejected"]])
    assert worst["lengths"] == [len(text.split()) for text in worst["responses"]]


def test_plain_transformers_gives_the_same_scores_alone_and_in_a_padded_batch(trained):
    final = trained.folder / "final"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(final), AutoTokenizer.from_pretrained(final)
    rows = preferences.liking_good(100, seed=1)
    texts = [row["prompt"] + row[side] + "</s>" for row in rows for side in ("chosen", "rejected")]
    with torch.no_grad():
        together = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
        first = model(**tokenizer(texts[0], return_tensors="pt")).logits.item()
    np.testing.assert_allclose(together, trained.evaluations[-1].scores["eval"], atol=1e-4)
    assert first == pytest.approx(together[0].item(), abs=1e-4)


def test_rloo_refuses_settings_that_contradict_the_record(trained, setup_of, tmp_path):
    with pytest.raises(UserError, match="was trained on concat"):
        setup_of(reward_model_name_or_path=trained.folder / "final", reward_input="pair")
    with pytest.raises(UserError, match="`reward_standardize` needs the mean"):
        setup_of(reward_standardize=True)
    newer = tiny.save(tmp_path, tiny.classifier(), tiny.encoder_tokenizer())
    (tmp_path / "reward_model.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        setup_of(reward_model_name_or_path=newer)


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "expected"),
    [
        (preferences.PAIRS[0], {"add_sep_token": True}, "we", "we<sep> good"),
        (
            {"prompt": [{"role": "user", "content": "we"}], "chosen": "good", "rejected": "bad"},
            {},
            "we",
            "User: we\n\nAssistant: good",
        ),
        (
            {side: f"\n\nHuman: we\n\nAssistant: {text}" for side, text in (("chosen", "good"), ("rejected", "bad"))},
            {"last_turn_only": True},
            [{"role": role, "content": role} for role in ("user", "assistant", "user")],
            "\n\nHuman: user\n\nAssistant: good",
        ),
        (
            {side: f"\n\nHuman: we\n\nAssistant: {text}" for side, text in (("chosen", "good"), ("rejected", "bad"))},
            {},
            "we",
            "\n\nHuman: we\n\nAssistant: good",
        ),
    ],
    ids=["separator", "no chat template", "transcripts and turns", "transcripts and text"],
)
def test_scoring_formats_text_as_training_did(train_reward, setup_of, row, settings, prompt, expected):
    final = train_reward(1, [row], **settings).folder / "final"
    again = train_reward(1, [row], model_name_or_path=final).folder / "final"
    for folder in (final, again):
        formatter = setup_of(reward_model_name_or_path=folder).reward_model.formatter()
        assert formatter.render(prompt, " good") == expected
        assert formatter.encode(prompt, " good", ended=False).token_ids[-1] == tiny.EOS


def test_a_head_of_zeros_gives_ties_and_no_credit_for_them(train_reward, tmp_path):
    model = tiny.classifier("llama")
    model.score.weight.data.zero_()
    path = tiny.save(tmp_path, model, tiny.word_tokenizer())
    summary = train_reward(1, None, preferences.liking_good(10), model_name_or_path=path, learning_rate=0).summary
    assert [summary[f"eval_{name}"] for name in ("pairs", "ties", "accuracy")] == [10, 10, 0.5]


def test_named_files_are_evaluated_each_and_together_with_the_users_figures(train_reward, tmp_path, capsys):
    names = [
        tiny.write_jsonl(tmp_path / f"{n}.jsonl", rows)
        for n, rows in (("a", preferences.PAIRS), ("b", preferences.LISTS))
    ]
    (tmp_path / "mine.py").write_text(
        "def wins(evaluation):\n"
        "    scores, labels = evaluation\n"
        "    return {'wins': (scores[:, 0] > scores[:, 1]).sum(), 'accuracy': -1}\n"
    )
    run = train_reward(
        eval_dataset_name=names,
        compute_metrics=f"{tmp_path}/mine.py:wins",
        max_steps=4,
        eval_steps=2,
        learning_rate=0.01,
    )
    summary = run.summary
    assert [report.step for report in run.evaluations] == [0, 2, 4]
    assert [summary[f"eval_{name}pairs"] for name in ("a_", "b_", "")] == [5, 10, 15]
    assert summary["eval_wins"] == summary["eval_a_wins"] + summary["eval_b_wins"]
    assert summary["eval_accuracy"] == (summary["eval_wins"] + summary["eval_ties"] / 2) / 15
    assert summary["eval_custom_accuracy"] == -1
    assert capsys.readouterr().out.count("(score) chosen") == 3 * 3


def test_a_failing_compute_metrics_does_not_lose_the_model(train_reward, files, tmp_path):
    settings = {"model_name_or_path": files.policy, "compute_metrics": lambda _: 1 / 0, "output_dir": tmp_path}
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train_reward(1, None, preferences.PAIRS, **settings)
    assert (tmp_path / "final/reward_model.json").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_training_goes_on_in_an_adapter_with_or_without_a_head(train_reward, files, tmp_path, workers):
    settings = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    policy = get_peft_model(type(tiny.causal()).from_pretrained(files.policy), settings)
    adapter, merged = (
        tiny.save(tmp_path / "adapter", policy),
        tiny.save(tmp_path / "merged", policy.merge_and_unload(), tiny.word_tokenizer()),
    )

    def run(model, learning_rate):
        layout = {"reward.zero_stage": 3 if workers > 1 else 0}
        return train_reward(
            workers, None, preferences.PAIRS, model_name_or_path=model, learning_rate=learning_rate, **layout
        )

    first = run(adapter, 0.05)
    assert first.metric("loss") == pytest.approx(run(merged, 0).metric("loss"), rel=1e-4)
    second = run(first.folder / "final", 0.05)
    np.testing.assert_allclose(second.evaluations[0].scores["eval"], first.evaluations[-1].scores["eval"], atol=1e-5)
    assert second.summary["eval_loss"] < first.summary["eval_loss"] < first.metric("loss")[0]


def test_the_command_writes_a_run_that_its_config_repeats(train_reward, files, tmp_path):
    tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.liking_good(40))
    flags = ["--model_name_or_path", files.policy, "--dataset_name", "pairs.jsonl", "--eval_dataset_size", "0.2"]
    flags += ["--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "3"]
    command = [*PYTHON, "-m", "jobs.reward", *flags, "--output_dir", tmp_path / "a"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert finished.returncode == 0, finished.stderr
    train_reward(
        actors=True, **yaml.safe_load((tmp_path / "a/config.yaml").read_text()) | {"output_dir": tmp_path / "b"}
    )
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert summary["rows_read"] == 40 == summary["rows_used"] + summary["eval_rows_used"]
    assert summary["steps"] == len(tiny.read_jsonl(tmp_path / "a/metrics.jsonl")) == -(-summary["rows_used"] // 12)
    assert 0 <= summary["eval_accuracy"] <= 1 and summary["train_time"] > 0
    assert torch.equal(oracles.saved(tmp_path / "a/final"), oracles.saved(tmp_path / "b/final"))
