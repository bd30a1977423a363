"""`rollout.tokens_per_step`: steps that train on the groups which have ended, and carry the others over."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rloom.config.grpo import GrpoConfig
from rloom.errors import RunError, Stopped, UserError
from tests import oracles, tiny
from tests.jobs.interruptions import ADAM, After, assert_unharmed, column, signal_worker, stop_after
from tests.jobs.test_recovery import recoveries
from tests.jobs.test_rloo_layouts import SMALL_BATCHES, assert_agree
from tests.oracles import saved

pytestmark = pytest.mark.ray

T = "rollout.tokens_per_step"
DEDICATED = {"rollout.workers": 1}  # the pool's size decides
SHARDED = SMALL_BATCHES | {"policy.zero_stage": 3, "reference.zero_stage": 3}
DYNAMIC = {"schema": GrpoConfig, "dynamic_sampling": True, "max_sampling_rounds": 2, "retire_pass_rate": 0.6}


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Groups end after one to four steps, and none in the first. Those of prompts that start with `a` are flat."""

    def reward(prompts, completion_ids):
        return [0.1 if text[0] == "a" else sum(ids) % 3 / 2 for text, ids in zip(prompts, completion_ids, strict=True)]

    rows = [{"prompt": f"{first} {second}"} for first in ("the", "a", "we", "it") for second in tiny.WORDS.split()[2:9]]
    base = {"dataset_name": tiny.write_jsonl(tmp_path_factory.mktemp("partial") / "prompts.jsonl", rows)}
    base |= {"reward_model_name_or_path": None, "reward_funcs": [reward], "stop_token_id": [5, 7, 9, 12, 15]}
    base |= {T: 2, "num_generations": 3, "max_steps": 6, "learning_rate": 0.05}
    return lambda workers=1, **changes: train(workers, **base | changes)


@pytest.fixture(scope="module")
def start(files):
    return saved(Path(files.policy))


def by_start(record):
    """The completions of each trained group, by the step that started it and its prompt."""
    return {
        (report.step - group.age, group.prompt.row): [c.token_ids.tolist() for c in group.completions]
        for report in record.steps
        for group in report.groups
    }


def test_unchanged_weights_draw_what_whole_rollouts_draw_and_every_group_is_accounted_for(run, caplog):
    settings = {"learning_rate": 0, "eval_dataset_size": 2, "eval_steps": 3}
    partial, whole = run(**settings), run(**settings, **{T: None})
    assert by_start(partial).items() < by_start(whole).items()
    for (step, row), completions in by_start(whole).items():
        assert ((step, row) in by_start(partial)) == (step + math.ceil(max(map(len, completions)) / 2) - 1 <= 6)
    assert column(partial.folder, "completion", "eval_completions.jsonl") == column(
        whole.folder, "completion", "eval_completions.jsonl"
    )

    finished, carried = partial.metric("rollout/finished_groups"), partial.metric("rollout/carried_groups")
    assert finished == [len(report.groups) for report in partial.steps] and min(finished) < 3 < max(finished)
    assert (np.cumsum(finished) + carried).tolist() == [3, 6, 9, 12, 15, 18]
    assert partial.summary["rollout/carried_groups"] == carried[-1] > 0
    assert f"ends with {carried[-1]} unfinished groups" in caplog.text
    np.testing.assert_equal(partial.metric("rollout/mean_age"), partial.metric("staleness"))
    assert partial.metric("rollout/max_age")[-1] == max(group.age for group in partial.steps[-1].groups) > 0


@pytest.mark.parametrize("loss", ["rloo", "dapo"])
def test_the_gradient_is_that_of_the_groups_that_ended_with_each_token_corrected_for_its_sampler(
    run, files, start, loss
):
    settings = {"schema": GrpoConfig, "scale_rewards": "none"} if loss == "dapo" else {}
    record = run(**settings, beta=0, importance_cap=1.1)
    model, weights = AutoModelForCausalLM.from_pretrained(files.policy), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for report in (report for report in record.steps if report.groups):
        completions = [(group.prompt, c) for group in report.groups for c in group.completions]
        centred = (report.scores.total - report.scores.total.mean(axis=1, keepdims=True)).flatten()
        tokens = sum(len(c.token_ids) for _, c in completions)
        factors = centred / tokens if loss == "dapo" else centred * 3 / 2 / len(completions)
        optimizer.zero_grad()
        for (prompt, completion), factor in zip(completions, factors, strict=True):
            logprobs = oracles.token_logprobs(model, prompt.token_ids, completion.token_ids)
            weights.append((logprobs.detach() - torch.tensor(completion.sampler_logprobs)).exp().clamp(max=1.1))
            (-factor * (weights[-1] * logprobs).sum()).backward()
        optimizer.step()
    assert torch.cat(weights).min() < 0.9 and torch.cat(weights).max() == 1.1
    trained = AutoModelForCausalLM.from_pretrained(record.folder / "final")
    before = oracles.weights(AutoModelForCausalLM.from_pretrained(files.policy))
    assert oracles.relative_error(oracles.weights(trained) - before, oracles.weights(model) - before) < 1e-4


def test_a_step_without_groups_moves_no_weight_and_is_neither_skipped_nor_unscored(run, tmp_path, caplog):
    settings = ADAM | {T: 1, "prompts_per_step": 1, "lr_scheduler_type": "constant", "max_steps": 12}
    settings |= {"max_unscored_steps": 1, "max_skipped_steps": 1, "target_kl": 0.1}
    counts = run(**settings).metric("rollout/finished_groups")
    step = next(step for step in range(2, 13) if counts[step - 2] and not counts[step - 1])
    before = run(**settings | {"max_steps": step - 1}, output_dir=tmp_path)
    weights = saved(tmp_path / "final")
    after = run(**settings | {"max_steps": step}, output_dir=tmp_path)
    assert torch.equal(saved(tmp_path / "final"), weights)
    assert column(tmp_path, "reward")[-1] is None and after.summary["skipped_steps"] == 0
    assert after.summary["reward"] == before.summary["reward"]
    assert "Is it learning?" in (tmp_path / "report.html").read_text("utf-8")
    assert [line for line in caplog.records if line.levelname == "WARNING" and "step" in line.message][1:] == []
    with pytest.raises(RunError, match=r"no group has ended.* 8 steps"):
        run(**settings | {"max_steps": 1})


@pytest.mark.parametrize(
    "method",
    [{"normalize_advantages": True, "num_iterations": 2, "num_mini_batches": 2}, DYNAMIC],
    ids=["rloo with several updates", "grpo with dynamic sampling"],
)
def test_sharded_ranks_and_dedicated_samplers_agree_with_one_worker(run, start, method):
    expected = run(**method)
    for layout in (SHARDED, SHARDED | DEDICATED):
        other = run(2, **method, **layout)
        assert_agree(other, expected, start, 1e-3)
        assert other.metric("rollout/carried_tokens") == expected.metric("rollout/carried_tokens")


def test_a_flat_group_is_replaced_by_one_more_prompt_in_the_next_step(run):
    record = run(**DYNAMIC | {"max_steps": 10, "beta": 0})
    finished = np.array(record.metric("rollout/finished_groups"))
    started = finished + np.diff(record.metric("rollout/carried_groups"), prepend=0)
    dropped = finished - [report.metrics.get("dynamic_sampling/kept_groups", 0) for report in record.steps]
    assert started.tolist() == [3, *np.minimum(3 + dropped[:-1], 6)] and dropped.any()
    flat = Counter(report.step for report in record.steps for scores in report.scores.total if not np.ptp(scores))
    assert dropped.tolist() == [flat[step] for step in range(1, 11)]


@pytest.mark.parametrize("staleness", [None, 1, 2])
def test_a_stopped_run_ends_as_an_unbroken_one_in_another_layout(run, start, tmp_path, staleness):
    settings = ADAM | DYNAMIC | {"max_steps": 8} | (DEDICATED | {"max_staleness": staleness} if staleness else {})
    with pytest.raises(Stopped):
        run(**settings, output_dir=tmp_path, callbacks=[stop_after(3)])
    carried = json.loads((tmp_path / "checkpoints/step-3/rloom-carried.json").read_text())
    assert list(map(int, carried)) == list(range(3, 4 + (staleness or 0))) and all(carried.values())
    run(2, **settings, **SHARDED, output_dir=tmp_path)
    assert_unharmed(tmp_path, run(**settings).folder, start)


def test_a_run_whose_samplers_and_policy_are_killed_ends_as_an_unbroken_one(run, start, tmp_path):
    settings = ADAM | DEDICATED | {"max_staleness": 2, "max_steps": 8, "save_steps": 3, "beta": 0}
    kills = {2: lambda: signal_worker(tmp_path, "rollout", 1), 5: lambda: signal_worker(tmp_path, "policy")}
    run(2, **settings, output_dir=tmp_path, callbacks=[After(kills)])
    assert recoveries(tmp_path) == [("died", "rollout", 0), ("died", "policy", 2)]
    assert_unharmed(tmp_path, run(**settings).folder, start)


def test_a_step_that_fails_after_its_rollout_leaves_the_groups_of_the_step_before(run, start, tmp_path):
    def fussy(completion_ids, trainer_state, marker=str(tmp_path / "broken")):
        if trainer_state.global_step == 3 and Path(marker).exists():
            raise ValueError("not now")
        return [sum(ids) % 3 for ids in completion_ids]

    settings = ADAM | DEDICATED | {"max_staleness": 1, "reward_funcs": [fussy]}
    (tmp_path / "broken").touch()
    with pytest.raises(RunError, match="`fussy`"):
        run(**settings, output_dir=tmp_path / "run")
    (tmp_path / "broken").unlink()
    assert len(run(**settings, output_dir=tmp_path / "run").steps) == 3
    assert_unharmed(tmp_path / "run", run(**settings).folder, start)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({T: 8}, None),
        ({T: None}, "since `rollout.tokens_per_step` has changed"),
        ({"max_completion_length": 2}, "since `max_completion_length` has changed"),
        ({"prompt_template": "very {}"}, "since their rows no longer hold the same prompts"),
    ],
    ids=str,
)
def test_after_a_change_the_carried_groups_go_on_or_a_warning_counts_them(run, tmp_path, caplog, change, warning):
    carried = run(max_steps=4, output_dir=tmp_path, beta=0).summary["rollout/carried_groups"]
    settings = change | {"max_steps": 5, "output_dir": tmp_path, "beta": 0}
    with pytest.raises(UserError, match="resume_with_changes"):
        run(**settings)
    [report] = run(**settings, resume_with_changes=True).steps
    assert sum(group.age > 0 for group in report.groups) == (0 if warning else carried)
    dropped = [line for line in caplog.messages if "groups are dropped" in line]
    assert [line.startswith(f"{carried} ") and warning in line for line in dropped] == [True] * bool(warning)
