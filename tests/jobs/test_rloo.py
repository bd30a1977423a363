"""The job as users see it: its rewards, its evaluations and its folder."""

import json
import os

import numpy as np
import pytest
import ray
import torch
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from cluster.placement import Request, Resources, plan_placement
from cluster.pool import launch
from cluster.worker import Worker
from jobs import rloo
from rloom.errors import RunError, UserError
from tests import oracles, tiny

pytestmark = pytest.mark.ray

FUNCTIONS = """
import asyncio, os, time

def is_good(completions, **_):
    return [text.count("good") for text in completions]

def constant(completions, **_):
    return [1.0] * len(completions)

async def tagged(tag, log_extra, log_metric, trainer_state, **_):
    await asyncio.sleep(0)
    log_extra("pid", [os.getpid()] * len(tag))
    log_metric("steps_seen", trainer_state.global_step)
    return tag

def broken(completions, **_):
    return [1 / 0 for _ in completions]

def slow(completions, **_):
    time.sleep(2)
"""


@pytest.fixture
def function(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return lambda name: f"{tmp_path}/rewards.py:{name}"


def test_the_policy_learns_what_is_rewarded(train, function):
    settings = {"optim": "adamw_torch_fused", "learning_rate": 3e-3, "max_steps": 25, "num_generations": 8, "beta": 0}
    run = train(reward_model_name_or_path=None, reward_funcs=function("is_good"), **settings)
    assert np.mean(run.metric("reward")[-5:]) > np.mean(run.metric("reward")[:3]) + 2
    assert [worker["role"] for worker in json.loads((run.folder / "workers.json").read_text())] == [
        "policy",
        "reward_funcs",
    ]
    assert "kl" not in run.steps[0].metrics


def test_the_folder_holds_what_happened_and_its_config_repeats_the_run(train, tmp_path):
    rows = [{"prompt": prompt} for prompt in [*tiny.PROMPTS, " ", "very " * 70]]
    run = train(
        actors=True,
        dataset_name=tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        max_steps=None,
        num_train_epochs=1.5,
        trace=True,
    )

    metrics = tiny.read_jsonl(run.folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert metrics[0].keys() >= {"step_time", "reward", "kl", "entropy", "loss", "grad_norm", "completions/mean_length"}
    calls = ["policy/sample", "reference/reference_logprobs", "reward/score", "policy/accumulate", "policy/update"]
    for line in metrics:  # on one machine's cores the roles take turns
        assert all(line[f"busy/{call}"] > 0 for call in calls)
        working = sum(1 - line[f"idle/{role}"] for role in ("policy", "reference", "reward"))
        assert line["idle/all"] == pytest.approx(1 - working, abs=1e-6)
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    roles = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    traced = [f"{roles[event['pid']]}/{event['name']}" for event in events if event["ph"] == "X"]
    assert [traced.count(call) for call in (*calls, "policy/load", "coordinator/step 3")] == [4, 3, 4, 3, 3, 1, 1]
    completions = tiny.read_jsonl(run.folder / "completions.jsonl")
    assert [line["advantage"] for line in completions] == [a for step in run.steps for a in step.advantages.flat]
    returns = np.reshape([line["reward"] - 0.1 * line["kl"] for line in completions], (-1, 4))
    others = (returns.sum(1, keepdims=True) - returns) / 3
    assert (returns - others).ravel() == pytest.approx([line["advantage"] for line in completions])
    assert any(line["kl"] for line in completions)
    assert np.mean([line["reward"] for line in completions if line["step"] == 3]) == pytest.approx(metrics[2]["reward"])
    assert {line["prompt"] for line in completions} == set(tiny.PROMPTS)
    summary = json.loads((run.folder / "summary.json").read_text())
    assert (summary["rows_read"], summary["rows_used"]) == (7, 5)
    assert summary["rows_skipped"] == {"empty_prompt": 1, "prompt_too_long": 1}
    workers = json.loads((run.folder / "workers.json").read_text())
    assert [(w["role"], w["rank"], w["node"], w["device"]) for w in workers] == [
        (role, 0, "127.0.0.1", "cpu") for role in ("policy", "reference", "reward")
    ]
    assert len({worker["pid"] for worker in workers}) == 3
    assert "rloo" in (run.folder / "final/README.md").read_text()
    assert {name.rpartition("-")[0] for name in ray.util.list_named_actors()} >= {"policy-0", "reference-0", "reward-0"}
    again = tiny.read_jsonl(run.folder / "final_completions.jsonl")
    assert [(line["step"], line["prompt"]) for line in again] == [(3, line["prompt"]) for line in completions[:12:4]]
    assert "Is it learning?" in (run.folder / "report.html").read_text()

    resolved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (resolved["max_steps"], resolved["dtype"], resolved["policy"]["zero_stage"]) == (3, "float32", 0)
    again = train(actors=True, config=run.folder / "config.yaml")
    assert (again.completions, again.metric("grad_norm")) == (run.completions, run.metric("grad_norm"))


def test_the_reward_is_that_of_the_decoded_text_scored_alone(train, files):
    [step] = train(2, max_steps=1, prompt_template="user {} assistant").steps
    model, tokenizer = (
        kind.from_pretrained(files.reward) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    for group, scores in zip(step.groups, step.scores.total, strict=True):
        texts = [group.prompt.content + completion.text for completion in group.completions]
        alone = [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
        np.testing.assert_allclose(scores, alone, atol=1e-5)


def test_the_penalty_falls_on_completions_that_did_not_end_even_if_the_prompt_holds_eos(train, function, tmp_path):
    chat = tiny.save(tmp_path / "chat", tiny.causal(), tiny.word_tokenizer(chat=True))
    rows = [
        {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": "bad"}]} for p in tiny.PROMPTS
    ]
    [step] = train(
        model_name_or_path=chat,
        dataset_name=tiny.write_jsonl(tmp_path / "chat.jsonl", rows),
        reward_model_name_or_path=None,
        reward_funcs=function("constant"),
        missing_eos_penalty=3,
        stop_token_id=7,
        num_generations=16,
        max_steps=1,
    ).steps
    assert all(tiny.EOS in g.prompt.token_ids and (g.prompt.token_ids == tiny.BOS).sum() == 1 for g in step.groups)
    last = np.array([[completion.token_ids[-1] for completion in group.completions] for group in step.groups])
    np.testing.assert_array_equal(step.scores.total, np.where((last == 2) | (last == 7), 1, -2))
    assert {2, 7} < set(last.flat)


def test_rewards_are_weighted_and_functions_see_the_other_columns_on_parallel_actors(train, function, tmp_path):
    rows = [{"prompt": prompt, "tag": 10.0 * n} for n, prompt in enumerate(tiny.PROMPTS)]
    run = train(
        2,
        dataset_name=tiny.write_jsonl(tmp_path / "tagged.jsonl", rows),
        reward_funcs=[function("tagged"), function("constant"), function("constant")],
        reward_weights=[2, 0.5, 1, 3],
    )
    lines = tiny.read_jsonl(run.folder / "completions.jsonl")
    for line in lines:
        assert list(line["rewards"]) == ["reward", "tagged", "constant", "constant_2"]
        assert line["reward"] == pytest.approx(2 * line["rewards"]["reward"] + 5 * line["row"] + 4)
    assert len({line["extra"]["pid"] for line in lines}) == 2
    assert run.metric("steps_seen") == [0, 1]


def test_a_function_that_raises_stops_the_run_with_its_name_rows_and_traceback(train, function):
    with pytest.raises(RunError) as caught:
        train(reward_funcs=function("broken"), shuffle_dataset=False)
    for part in ("reward_funcs rank 0 on node", "`broken`", "rows 0, 1, 2", "1 / 0 for _", "ZeroDivisionError"):
        assert part in str(caught.value)


def test_a_function_that_takes_too_long_is_named(train, function):
    with pytest.raises(RunError, match=r"`slow` took more than 0.5 s on rows"):
        train(reward_funcs=[function("constant"), function("slow")], reward_timeout=0.5, actors=True)


def test_a_function_that_cannot_be_found_is_a_users_error(train, function):
    with pytest.raises(UserError, match="Did you mean `constant`"):
        train(reward_funcs=function("constnat"))


def test_evaluations_use_held_out_prompts_and_leave_training_as_it_is(train, files, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "we hated it"}, {"prompt": "a short film"}])
    run = train(
        2, eval_dataset_name=held_out, eval_steps=2, max_steps=5, num_generations_eval=3, **{"policy.zero_stage": 3}
    )
    assert [report.step for report in run.evaluations] == [0, 2, 4, 5]
    assert [line["step"] for line in tiny.read_jsonl(run.folder / "metrics.jsonl") if "eval_reward" in line] == [
        2,
        4,
        5,
    ]
    assert {line["prompt"] for line in tiny.read_jsonl(run.folder / "eval_completions.jsonl")} == {
        "we hated it",
        "a short film",
    }
    assert run.completions == train(max_steps=5).completions

    last = run.evaluations[-1]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (run.folder / "final", files.policy)]
    with torch.no_grad():
        policy, reference = (oracles.sequence_logprobs(model, last.groups) for model in models)
    assert run.evaluations[0].metrics["eval_kl"] == pytest.approx(0, abs=1e-6)
    assert last.metrics["eval_kl_per_sequence"] == pytest.approx((policy - reference).mean().item(), abs=1e-4)
    assert AutoTokenizer.from_pretrained(run.folder / "final").encode("we") == tiny.word_tokenizer().encode("we")


def test_a_failure_in_the_last_evaluation_does_not_lose_the_model(train, tmp_path):
    def fails_at_the_end(completions, trainer_state, **_):
        return [1 / (trainer_state.max_steps - trainer_state.global_step)] * len(completions)

    with pytest.raises(RunError, match="ZeroDivisionError"):
        train(reward_funcs=fails_at_the_end, eval_dataset_size=1, output_dir=tmp_path)
    assert (tmp_path / "final/model.safetensors").exists()


def test_python_callers_pass_data_and_functions_and_a_dead_worker_is_named(cluster, base, tmp_path):
    def fatal_at_the_second_step(completions, trainer_state, **_):
        return os._exit(1) if trainer_state.global_step else [len(text) for text in completions]

    free = ray.available_resources()["CPU"]
    with pytest.raises(RunError, match=r"reward_funcs rank 0 on node 127.0.0.1 died"):
        rloo.run(
            base | {"reward_model_name_or_path": None, "dataset_name": None, "beta": 0, "reward_func_workers": 1},
            {"output_dir": tmp_path / "run"},
            train_dataset=Dataset.from_dict({"prompt": tiny.PROMPTS}),
            reward_funcs=[fatal_at_the_second_step],
        )
    assert len(tiny.read_jsonl(tmp_path / "run/metrics.jsonl")) == 1
    assert not (tmp_path / "run/final").exists()
    probe = ray.util.placement_group([{"CPU": free}])  # fits only if the failed job left nothing reserved
    assert probe.wait(20)
    ray.util.remove_placement_group(probe)


def test_resources_that_never_come_free_end_the_wait_with_need_and_supply(cluster):
    plan = plan_placement({"policy": Request(2)}, Resources(cpus=4, gpus=2))
    with (
        pytest.raises(UserError, match=r"needs 2 GPUs .* 0 GPUs and .* are free"),
        launch(plan, {"policy": Worker}, 0.2),
    ):
        pass


def test_gpus_asked_of_a_cpu_cluster_are_refused_with_need_and_supply(cluster, base, tmp_path):
    with pytest.raises(UserError, match=r"needs 2 GPUs .* the cluster has 0"):
        rloo.run(base, {"policy.workers": 2, "policy.gpus_per_worker": 1, "output_dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
