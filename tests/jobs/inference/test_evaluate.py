import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rloom.errors import RunError
from tests import oracles, servers, tiny
from tests.demonstrations import chat

pytestmark = pytest.mark.ray

load = AutoModelForCausalLM.from_pretrained


def column(result, name):
    return [row[name] for row in result.rows]


def test_greedy_answers_scores_and_kl_are_those_of_plain_transformers(run, files, other, tmp_path):
    torch.manual_seed(0)
    adapted = get_peft_model(load(other), LoraConfig(init_lora_weights=False, target_modules="all-linear")).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    foreign = tiny.save(tmp_path / "foreign", tiny.causal(vocab_size=40), tiny.encoder_tokenizer())
    policies = {"base": files.policy, "lora": tmp_path / "adapter", "foreign": foreign}
    result = run("evaluate", tiny.prompt_rows(12), 2, policies=policies, temperature=0, **{"policy.zero_stage": 3})

    tokenizer, models, log_ratios, ended = tiny.word_tokenizer(), {"base": load(files.policy), "lora": adapted}, [], []
    for row in result.rows:
        prompt = tokenizer.encode(row["prompt"])
        for name, model in models.items():
            tokens = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=8)[0].tolist()
            assert row["prompt"] + row[f"{name}_output"] == tokenizer.decode(tokens, skip_special_tokens=True)
            assert row[f"{name}_score"] == pytest.approx(
                oracles.reward(files.reward, row["prompt"] + row[f"{name}_output"]), abs=1e-5
            )
        base, lora = (
            oracles.token_logprobs(model, prompt, tokens[len(prompt) :]).detach() for model in models.values()
        )
        log_ratios.append(lora - base)
        ended.append(tokens[-1] == tiny.EOS)
    figures = result.summary["systems"]
    expected = {
        "kl_per_sequence": torch.cat(log_ratios).sum() / 12,
        "kl": torch.cat(log_ratios).mean(),
        "mean_tokens": len(torch.cat(log_ratios)) / 12,
        "ended": np.mean(ended),
        "reward": np.mean(column(result, "lora_score")),
    }
    assert {name: figures["lora"][name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )
    assert figures["foreign"]["kl"] is None
    assert [(own["system"], own["against"]) for own in result.summary["comparisons"]] == [
        ("lora", "base"),
        ("foreign", "base"),
    ]


def test_a_model_ties_with_itself_and_under_another_seed_differs_by_noise(run, files, capsys):
    policies = {"a": files.policy, "same": files.policy, "reseeded": {"model_name_or_path": files.policy, "seed": 1}}
    result = run("evaluate", tiny.prompt_rows(200), policies=policies)
    same, reseeded = result.summary["comparisons"]
    assert column(result, "a_output") == column(result, "same_output") != column(result, "reseeded_output")
    assert (same["tie"], same["reward_difference"]) == (1, 0)
    assert reseeded["tie"] < 0.2
    for name, even in {"win_rate": 0.5, "length_controlled_win_rate": 0.5, "reward_difference": 0}.items():
        assert reseeded[f"{name}_low"] < even < reseeded[f"{name}_high"]
    assert result.summary["systems"]["reseeded"]["kl"] == pytest.approx(0, abs=1e-6)
    assert "the difference between reseeded and a is within noise." in capsys.readouterr().out


def test_reference_answers_work_as_they_are_and_the_template_reaches_only_the_policy(run, files, tmp_path):
    rows = [row | {"openassistant-answer": " was good", "chatgpt-answer": " is not bad"} for row in tiny.prompt_rows(6)]
    rows[2]["chatgpt-answer"] = None
    tiny.write_jsonl(tmp_path / "test.jsonl", rows)
    tiny.write_jsonl(tmp_path / "train.jsonl", rows[:1])
    settings = {"dataset_name": tmp_path, "policies": [f"tuned={files.policy}"]}
    result, bare = run("evaluate", **settings, prompt_template="user {} assistant"), run("evaluate", **settings)
    assert column(result, "prompt") == [row["prompt"] for row in rows]
    assert column(result, "tuned_output") != column(bare, "tuned_output")
    for name in ("tuned", "openassistant-answer", "chatgpt-answer"):
        texts = [
            None if row[f"{name}_output"] is None else row["prompt"] + row[f"{name}_output"] for row in result.rows
        ]
        assert column(result, f"{name}_score") == pytest.approx(
            [t and oracles.reward(files.reward, t) for t in texts], abs=1e-5
        )
    assert column(result, "chatgpt-answer_output") == [row["chatgpt-answer"] for row in rows]
    [against] = [own for own in result.summary["comparisons"] if own["against"] == "chatgpt-answer"]
    wins = [row["tuned_score"] > row["chatgpt-answer_score"] for row in result.rows if row["chatgpt-answer_output"]]
    assert (against["system"], against["prompts"], against["win"]) == ("tuned", 5, np.mean(wins))


@pytest.mark.parametrize(
    ("row", "references"),
    [
        ({"messages": chat("we", "liked it")}, {"messages": "liked it"}),
        (
            {"chosen": "\n\nHuman: we\n\nAssistant: liked", "rejected": "\n\nHuman: we\n\nAssistant: hated"},
            {"chosen": " liked"},
        ),
        ({"question": "we", "answer": "liked it", "label": 1}, {"answer": "liked it"}),
        ({"prompt": "we", "answer": "42", "label": [1]}, {}),
    ],
)
def test_reference_answers_are_found_in_other_layouts(run, files, row, references):
    [result] = run("evaluate", [row], policies={"p": files.policy}).rows
    assert {
        key.removesuffix("_output"): result[key] for key in result if key.endswith("_output") and key != "p_output"
    } == references


@pytest.mark.parametrize("bits", [8, 4])
def test_a_policy_can_be_loaded_quantised(run, files, bits):
    policies = {"full": files.policy, "small": {"model_name_or_path": files.policy, f"load_in_{bits}bit": True}}
    assert 1e-6 < abs(run("evaluate", tiny.prompt_rows(8), policies=policies).summary["systems"]["small"]["kl"]) < 0.5


def test_a_language_model_and_a_url_judge_beside_each_other_through_setbacks(run, files, other, monkeypatch, capfd):
    monkeypatch.setenv("RLOOM_REWARD_TOKEN", "reward-secret")  # the workers were started without it
    monkeypatch.setenv("RLOOM_JUDGE_TOKEN", "judge-secret")
    setbacks = [None, servers.status(429, Retry_After=1), servers.stall, servers.status(500)]
    with (
        servers.serving(servers.longer_wins, *setbacks) as judge,
        servers.serving(servers.lengths, *setbacks) as reward,
    ):
        result = run(
            "evaluate",
            tiny.prompt_rows(20),
            policies={"a": files.policy, "b": other},
            reward_model_name_or_path=None,
            reward_funcs=[{"url": reward.url, "timeout": 1, "batch_size": 4}],
            judge={"url": judge.url, "model": "m", "timeout": 1},
        )
    by_reward, by_judge = result.summary["comparisons"]
    assert column(result, "b_score") == list(map(len, column(result, "b_output")))
    assert 0 < by_judge["win"] < 1
    assert [by_judge[name] for name in ("win", "tie", "loss")] == [by_reward[name] for name in ("win", "tie", "loss")]
    assert {request.headers["Authorization"] for request in reward.requests} == {"Bearer reward-secret"}
    assert {request.headers["Authorization"] for request in judge.requests} == {"Bearer judge-secret"}
    written = "".join(file.read_text() for file in result.folder.rglob("*") if file.is_file())
    assert "-secret" not in written + str(capfd.readouterr())


def test_references_alone_under_a_judge_that_goes_down_need_no_worker_and_lose_nothing(run, tmp_path):
    rows = [row | {"short_answer": "a", "long_answer": "a film"} for row in tiny.prompt_rows(8)]
    with servers.serving(servers.longer_wins, *[None] * 10, servers.status(500)) as server:
        settings = {"reward_model_name_or_path": None, "output_dir": tmp_path, "batch_size": 2}
        settings["judge"] = {"url": server.url, "model": "m", "retries": 0}
        with pytest.raises(RunError, match="answered 500"):
            run("evaluate", rows, **settings)
        assert len(tiny.read_jsonl(tmp_path / "results.jsonl")) == 4
        result = run("evaluate", rows, **settings)
    assert [(row["short_answer_score"], row["long_answer_score"]) for row in result.rows] == [(0, 1)] * 8
    assert result.summary["comparisons"][0]["verdict"] == "better"
