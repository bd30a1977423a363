"""Whole jobs with tools and environments: their gradients, their layouts and kills, and what they write."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from jobs import check, evaluate, sample
from rloom.algorithms.sft.algorithm import Sft
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.sft import SftConfig
from rloom.errors import RunError, Stopped, UserError
from tests import agent_tools, agents, oracles, tiny
from tests.agents import TOOLS, call
from tests.jobs.interruptions import After, assert_unharmed, column, signal_worker, stop_after

pytestmark = pytest.mark.ray

CALLS = [call("add", a=1, b=2), call("dawdle", text="<b>x"), call("step", by=2), call("misbehave", how="raise")]
FUNCTIONS = {"tools": [f"{TOOLS}:{name}" for name in ("add", "dawdle", "misbehave")]}
COUNTER = FUNCTIONS | {"environment_factory": f"{TOOLS}:Counter", "reward_funcs": [f"{TOOLS}:turns", f"{TOOLS}:totals"]}
SHARDED = {"policy.zero_stage": 3, "reference.zero_stage": 3, "max_tokens_per_microbatch": 2500}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    return {
        "model_name_or_path": agents.save_policy(folder / "policy", CALLS),
        "dataset_name": tiny.write_jsonl(folder / "rows.jsonl", agents.rows(12)),
        "reward_funcs": [f"{TOOLS}:turns"],
        "max_completion_length": 400,
        "dtype": "float32",
    }


@pytest.fixture(scope="module")
def run(train, agent):
    base = agent | {"prompts_per_step": 2, "num_generations": 3, "max_steps": 2, "optim": "sgd", "learning_rate": 0.05}
    base |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "max_prompt_length": 1600}
    return lambda workers=1, schema=GrpoConfig, **changes: train(workers, base, schema=schema, **changes)


@pytest.fixture(scope="module")
def start(agent):
    return oracles.saved(Path(agent["model_name_or_path"]))


def episodes_of(report):
    return [(group.prompt, completion) for group in report.groups for completion in group.completions]


class ReplayingTrainer(GRPOTrainer):
    """It is given the policy's turns alone. It parses them, calls the tools, and builds the ids and the mask itself."""

    def replay(self, run):
        self._steps, self.batches = iter(run.steps), []
        self.train()

    def _generate(self, prompts):
        self._episodes = episodes_of(next(self._steps))
        return super()._generate(prompts)

    def _generate_single_turn(self, prompt_ids, *_, **__):
        turns, left = [], iter(self._episodes)
        for context in prompt_ids:  # they come in the order of their episodes, and each must be the start of its own
            for prompt, completion in left:
                start, ids = len(context) - len(prompt.token_ids), [*prompt.token_ids, *completion.token_ids]
                if ids[: len(context)] == context and len(ids) > len(context):
                    length = np.append(completion.episode.mask[start:], False).argmin()
                    turns.append(completion.token_ids[start : start + length].tolist())
                    break
        assert len(turns) == len(prompt_ids)
        return turns, None, None

    def _generate_and_score_completions(self, inputs):
        self.batches.append(super()._generate_and_score_completions(inputs))
        return self.batches[-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"loss_type": "dapo"},
        {"loss_type": "grpo", "beta": 0.3, "num_iterations": 2, "importance_sampling_level": "sequence"},
    ],
    ids=str,
)
def test_ids_mask_loss_and_gradients_equal_those_of_trl(run, agent, start, tmp_path, changes):
    model = agents.save_policy(tmp_path / "policy", [CALLS[0], call("add", a=30, b=4), CALLS[3]])
    tools, changes = [agent_tools.add, agent_tools.misbehave], changes | {"max_tool_calling_iterations": 2}
    changes |= {"max_completion_length": 600}
    own = {"reward_funcs": [agent_tools.letters], "skip_flat_groups": False}  # which would leave them out of `entropy`
    record = run(model_name_or_path=model, tools=tools, **own, **changes)
    settings = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    settings |= {"num_generations": 3, "per_device_train_batch_size": 6, "shuffle_dataset": False, "logging_steps": 1}
    arguments = GRPOConfig(
        tmp_path, max_steps=2 * changes.get("num_iterations", 1), report_to="none", **settings | changes
    )
    prompts = Dataset.from_list([{"prompt": group.prompt.content} for step in record.steps for group in step.groups])

    def letters(completions, **_):
        return agent_tools.letters(completions, [], [])

    trainer = ReplayingTrainer(
        model, letters, arguments, prompts, processing_class=AutoTokenizer.from_pretrained(model), tools=tools
    )
    trainer.replay(record)

    for report, batch in zip(record.steps, trainer.batches, strict=True):
        for (_, c), ids, real, mask in zip(
            episodes_of(report), batch["completion_ids"], batch["completion_mask"], batch["tool_mask"], strict=True
        ):
            assert (ids[real.bool()].tolist(), mask[real.bool()].tolist()) == (
                c.token_ids.tolist(),
                c.episode.mask.tolist(),
            )
    for name in ("loss", "grad_norm", "completions/mean_length", "entropy", *["kl"] * ("beta" in changes)):
        logged = np.reshape([entry[name] for entry in trainer.state.log_history if name in entry], (2, -1))
        expected = logged[:, 0] if name == "entropy" else logged.mean(axis=1)  # rloom's is under pi_old
        np.testing.assert_allclose(record.metric(name), expected, rtol=1e-4, atol=1e-5, err_msg=name)
    trainer.model.save_pretrained(tmp_path / "trl")
    first = oracles.saved(Path(model))
    moved, expected = (oracles.saved(folder) - first for folder in (record.folder / "final", tmp_path / "trl"))
    assert oracles.relative_error(moved, expected) < 1e-4
    assert max(record.metric("episodes/stop_reason/max_turns")) > 0 < max(record.metric("tools/failure_frequency"))


def test_the_gradient_of_rloo_is_that_of_plain_torch_with_the_mask(run, agent, start, tmp_path):
    """The episodes of one group start with different texts, and one row's environment does not start."""
    rows = [row | {"varies": True, "fails": "reset: raise" * (row["number"] == 1)} for row in agents.rows(3)]
    settings = {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "prompts_per_step": 3, "beta": 0.5}
    record = run(schema=RlooConfig, **COUNTER, **settings)
    model, reference = (AutoModelForCausalLM.from_pretrained(agent["model_name_or_path"]) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for report in record.steps:
        optimizer.zero_grad()
        for group, scores in zip(report.groups, report.scores.total, strict=True):
            assert np.isnan(scores).all() == (group.prompt.row == 1)
            if group.prompt.row != 1:
                new, old = (
                    torch.stack(
                        [
                            oracles.token_logprobs(m, group.prompt.token_ids, c.token_ids)[
                                c.episode.mask.tolist()
                            ].sum()
                            for c in group.completions
                        ]
                    )
                    for m in (model, reference)
                )
                returns = torch.tensor(scores) - 0.5 * (new - old).detach()
                (-((returns - returns.mean()) * 3 / 2 * new).sum() / 9).backward()
                assert all(c.episode.start for c in group.completions)
        optimizer.step()
    trained = AutoModelForCausalLM.from_pretrained(record.folder / "final")
    before = oracles.weights(reference)
    assert oracles.relative_error(oracles.weights(trained) - before, oracles.weights(model) - before) < 1e-4
    assert record.metric("episodes/stop_reason/environment_failed") == [1 / 3, 1 / 3]
    assert list(record.steps[0].scores.by_reward) == ["turns", "totals", "Counter"]


def assert_same_episodes(folder, unbroken, start):
    assert_unharmed(folder, unbroken, start)
    for name in ("messages", "rewards", "observation"):
        assert column(folder, name, "completions.jsonl") == column(unbroken, name, "completions.jsonl")


def test_with_tools_that_sleep_for_random_times_one_worker_and_several_agree(run, start):
    settings = COUNTER | {"beta": 0.1, "dynamic_sampling": True, "eval_dataset_size": 2, "eval_steps": 2}
    one, several = run(**settings), run(2, **settings, **SHARDED, tool_workers=2)
    assert_same_episodes(several.folder, one.folder, start)
    assert (
        one.evaluations[-1].metrics["eval_tools/call_frequency"]
        == several.evaluations[-1].metrics["eval_tools/call_frequency"]
        > 0
    )
    assert min(one.metric("tools/by_name/dawdle/calls")) > 0 < min(one.metric("tools/mean_seconds"))

    page = (one.folder / "report.html").read_text()
    assert 'class="turn reply"><small>tool dawdle' in page and "&lt;b&gt;x" in page and "<b>x" not in page


@pytest.mark.parametrize("more", [{}, {"rollout.tokens_per_step": 5}], ids=str)
def test_a_run_that_loses_a_tool_worker_and_a_sampler_and_is_stopped_ends_as_an_unbroken_one(
    run, start, tmp_path, more
):
    (notes := tmp_path / "notes").mkdir()
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"notes": str(notes)} for row in agents.rows(12)])
    settings = COUNTER | more | {"dataset_name": rows, "rollout.workers": 1, "max_staleness": 1, "max_steps": 6}
    unbroken, folder, pids = run(**settings), tmp_path / "run", []
    kills = After({1: lambda: pids.append(signal_worker(folder, "tools")), 2: lambda: signal_worker(folder, "rollout")})
    with pytest.raises(Stopped):
        run(**settings, output_dir=folder, callbacks=[kills, stop_after(4, signal.SIGTERM)])
    assert pids[0] not in [worker["pid"] for worker in json.loads((folder / "workers.json").read_text())]
    run(**settings, output_dir=folder)
    assert_same_episodes(folder, unbroken.folder, start)
    assert not list(notes.iterdir())


def test_a_frozen_tool_worker_is_restarted_and_changes_no_episode(run, start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("actors.tools._ANSWER_SECONDS", 15)
    settings, folder, pids = COUNTER | {"max_steps": 3}, tmp_path / "run", []
    freeze = After({1: lambda: pids.append(signal_worker(folder, "tools", number=signal.SIGSTOP))})
    run(**settings, output_dir=folder, callbacks=[freeze])
    assert pids[0] not in [worker["pid"] for worker in json.loads((folder / "workers.json").read_text())]
    assert "tool workers do not answer" in caplog.text
    assert_same_episodes(folder, run(**settings).folder, start)


def test_a_run_whose_environments_cannot_start_stops_and_says_why(run, agent, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"fails": "reset: raise"} for row in agents.rows(4)])
    with pytest.raises(RunError, match=r"(?s)6 of 6 episodes could not start.*No such city"):
        run(**COUNTER, dataset_name=rows)
    with pytest.raises(UserError, match=r"(?s)The environment fails on row 0.*No such city"):
        check.run("grpo", agent, COUNTER, {"dataset_name": rows, "output_dir": tmp_path / "checked"})


def test_check_shows_a_scripted_episode_with_its_mask(agent, tmp_path, capsys):
    check.run("grpo", agent, COUNTER, {"output_dir": tmp_path, "num_print_samples": 0})
    shown = capsys.readouterr().out
    assert f"⟦{call('add', a=1, b=1)}<|im_end|>⟧\n<|im_start|>user\n<tool_response>\nRESULT" in shown
    assert "Start at" in shown and "⟦ANSWER<|im_end|>⟧" in shown and "totals" in shown


def test_the_best_episodes_of_sample_are_sft_data_that_teaches_only_the_policys_turns(cluster, agent, tmp_path, caplog):
    rows = [row | {"tools": ["add", "step"]} for row in agents.rows(4)]
    settings = agent | COUNTER | {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    summary = sample.run(
        settings, {"output_dir": tmp_path / "best", "max_tool_calling_iterations": 2, "write_pairs": True}
    ).summary
    best = tiny.read_jsonl(tmp_path / "best" / "results.jsonl")
    assert len(best) == 4 and summary["tools/by_name/unknown/calls"] > 0 and "does not read" not in caplog.text
    assert all("Start at" in row["prompt"][-1]["content"] and len(row["tools"]) == 2 for row in best)
    assert any(message["role"] == "tool" for row in best for message in row["completion"])

    config = load_config(SftConfig, {"model_name_or_path": agent["model_name_or_path"], "max_length": 2048})
    sft = Sft(config.model_copy(update={"dataset_name": str(tmp_path / "best" / "results.jsonl")}))
    learned = "".join(sft.data.tokenizer.decode(s.token_ids[s.loss_mask]) for s in sft.rows(np.arange(4)))
    assert "<tool_call>" in learned and "<tool_response>" not in learned


def test_evaluate_measures_agents_in_the_same_games(cluster, agent, tmp_path):
    model = agent["model_name_or_path"]
    settings = {key: value for key, value in agent.items() if key not in ("model_name_or_path", "reward_funcs")}
    settings |= {"policies": {"base": model, "hot": {"model_name_or_path": model, "temperature": 1.5}}, "max_rows": 3}
    summary = evaluate.run(settings, {"output_dir": tmp_path}, environment_factory=agent_tools.Counter).summary
    for row in tiny.read_jsonl(tmp_path / "results.jsonl"):
        [base], [hot] = row["base_episodes"], row["hot_episodes"]
        assert base["observation"] == hot["observation"] and row["base_score"] is not None
    assert all(system["episodes/mean_turns"] >= 1 for system in summary["systems"].values())
    assert 'class="turn policy"' in (tmp_path / "report.html").read_text()


def test_rows_without_prompts_a_bad_row_in_a_partial_rollout_and_a_reward_model(run, agent, tmp_path):
    rows = [{"number": number, "fails": "reset: raise" * (number == 0)} for number in range(4)]
    model = tiny.classifier("llama", max_position_embeddings=512)
    settings = {"reward_model_name_or_path": tiny.save(tmp_path / "judge", model, tiny.word_tokenizer())}
    settings |= {"dataset_name": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "prompts_per_step": 4, "max_steps": 4}
    record = run(**COUNTER, **settings, **{"rollout.tokens_per_step": 4})
    assert record.metric("episodes/stop_reason/environment_failed")[0] > 0.5
    assert record.metric("completions/clipped_ratio")[0] == 0
    assert any(np.isfinite(step.scores.by_reward["judge"]).any() for step in record.steps)
