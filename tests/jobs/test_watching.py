"""Judges, warnings, `target_kl` and early stopping, in real runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rloom.errors import Stopped, UserError
from tests import oracles, preferences, tiny
from tests.jobs.interruptions import After, assert_unharmed, column, signal_worker, stop_after
from tests.oracles import relative_error, saved

pytestmark = pytest.mark.ray

FUNCTIONS = """
def praise(completions, **_):
    return [text.count("good") for text in completions]

def variety(completions, **_):
    return [len(set(text.split())) for text in completions]

def praises_at_all(completions, **_):
    return [float("good" in text) for text in completions]

def best_at_step_two(completions, trainer_state, weight, **_):
    return [-own * abs(trainer_state.global_step - 2) for own in weight]
"""
LEARNING = {"optim": "adamw_torch_fused", "reward_model_name_or_path": None, "num_generations": 8, "eval_steps": 4}


@pytest.fixture(scope="module")
def function(tmp_path_factory):
    file = tmp_path_factory.mktemp("judges") / "judges.py"
    file.write_text(FUNCTIONS)
    return lambda name: f"{file}:{name}"


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    rows = [row | {"weight": 1} for row in tiny.prompt_rows(32)]
    return {"eval_dataset_name": tiny.write_jsonl(tmp_path_factory.mktemp("held-out") / "rows.jsonl", rows)}


def warnings_in(folder):
    return [(row["step"], row["kind"]) for row in tiny.read_jsonl(folder / "warnings.jsonl")]


def unfinished_copy(folder, target, *without):
    """As a kill leaves it: with logs that run past the checkpoint."""
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("final", "summary.json", *without))


def test_a_gamed_reward_is_named_once_however_the_run_is_broken(train, function, held_out, tmp_path, caplog):
    settings = LEARNING | held_out | {"learning_rate": 1e-2, "beta": 0, "max_steps": 12}
    settings |= {"reward_funcs": function("praise"), "eval_reward_funcs": function("variety")}
    run = train(**settings, save_steps=1, save_total_limit=None)
    [(step, kind)] = warnings_in(run.folder)
    assert kind == "reward_gamed"
    assert run.steps[step - 1].warnings[0].message in caplog.text
    assert "the held-out reward `variety` fell" in caplog.text
    assert step < 12
    for last, said in ((step - 1, 1), (step, 0)):
        caplog.clear()
        folder = unfinished_copy(run.folder, tmp_path / str(last), *(f"step-{n}" for n in range(last + 1, 13)))
        train(**settings, output_dir=folder)
        assert warnings_in(folder) == [(step, kind)]
        assert caplog.text.count("game its reward") == said


def test_a_healthy_run_raises_no_warning(train, function, held_out):
    functions = {"reward_funcs": function("praises_at_all"), "eval_reward_funcs": function("praise")}
    run = train(
        **LEARNING | {"eval_steps": 10}, **held_out, **functions, learning_rate=1e-3, max_steps=30, prompts_per_step=5
    )
    assert run.summary["eval_judges/praise/mean"] > run.summary["initial_eval_judges/praise/mean"] + 0.3
    assert not (run.folder / "warnings.jsonl").exists()


def test_judges_score_evaluations_and_nothing_else_and_are_replaced_if_they_die(train, function, held_out, tmp_path):
    model = tiny.save(tmp_path / "critic", tiny.classifier(seed=7), tiny.encoder_tokenizer())
    judges = {"eval_reward_model_name_or_path": model, "eval_reward_funcs": function("variety")}
    shaped = {"reward_weights": [3], "reward_clip_range": (-0.4, 0.5), "missing_eos_penalty": 1}
    settings, folder = held_out | shaped | {"eval_steps": 1, "max_steps": 3}, tmp_path / "run"
    kills = {1: lambda: signal_worker(folder, "eval_reward"), 2: lambda: signal_worker(folder, "eval_reward_funcs")}
    run = train(**settings, **judges, actors=True, output_dir=folder, callbacks=[After(kills)])
    plain = train(**settings, actors=True)

    assert column(folder, "role", "recoveries.jsonl") == ["eval_reward", "eval_reward_funcs"]
    assert column(folder, "steps_lost", "recoveries.jsonl") == [0, 0]
    assert saved(folder / "final").equal(saved(plain.folder / "final"))
    assert run.metric("eval_reward") == plain.metric("eval_reward")
    identity, same = (json.loads((own.folder / "progress/training.json").read_text()) for own in (run, plain))
    assert identity["identity"] == same["identity"]

    rows = [row for row in tiny.read_jsonl(folder / "eval_completions.jsonl") if row["step"] == 3]
    expected = {
        "critic": [oracles.reward(model, row["prompt"] + row["completion"]) for row in rows],
        "variety": [len(set(row["completion"].split())) for row in rows],
    }
    for name, scores in expected.items():
        np.testing.assert_allclose([row["judges"][name] for row in rows], scores, atol=1e-5)
        figures = [run.summary[f"eval_judges/{name}/{figure}"] for figure in ("mean", "std")]
        np.testing.assert_allclose(figures, [np.mean(scores), np.std(scores, ddof=1)], atol=1e-5)
    assert run.summary["best_eval_judges/critic/mean"] == max(run.metric("eval_judges/critic/mean"))


def test_an_adapted_beta_gives_the_gradients_of_plain_reinforce_at_any_layout_and_after_a_resume(
    train, files, tmp_path
):
    settings = {"target_kl": 0.1, "target_kl_gain": 2, "beta": 1, "learning_rate": 0.01, "max_steps": 6}
    run = train(**settings)
    model, reference = (AutoModelForCausalLM.from_pretrained(files.policy) for _ in range(2))
    start, optimizer, beta, errors = oracles.weights(model), torch.optim.SGD(model.parameters(), 0.01), 1.0, []
    for step in run.steps:
        logprobs = oracles.sequence_logprobs(model, step.groups)
        kl = (logprobs - oracles.sequence_logprobs(reference, step.groups)).detach()
        returns = torch.tensor(step.scores.total) - beta * kl
        advantages = returns - (returns.sum(1, keepdim=True) - returns) / 3
        optimizer.zero_grad()
        (-(advantages * logprobs).mean()).backward()
        optimizer.step()
        assert step.metrics["beta"] == pytest.approx(beta, rel=1e-4)
        assert step.metrics["grad_norm"] == pytest.approx(oracles.gradient(model).norm().item(), rel=1e-4)
        errors.append(np.clip(kl.mean().item() / 0.1 - 1, -0.2, 0.2))
        beta *= 1 + 2 * errors[-1]
    assert min(errors[:-1]) < 0 < max(errors[:-1])
    final = AutoModelForCausalLM.from_pretrained(run.folder / "final")
    assert relative_error(oracles.weights(final) - start, oracles.weights(model) - start) < 1e-4

    settings |= {"output_dir": tmp_path}
    with pytest.raises(Stopped):
        train(**settings, **{"rollout.workers": 1}, callbacks=[stop_after(3)])
    train(2, **settings, **{"policy.zero_stage": 3}, max_tokens_per_microbatch=24)
    assert column(tmp_path, "beta") == pytest.approx(run.metric("beta"), rel=1e-4)
    assert_unharmed(tmp_path, run.folder, saved(Path(files.policy)))


def test_a_run_stops_by_its_judge_ends_with_the_best_and_goes_on_with_more_patience(
    train, function, held_out, tmp_path, capsys
):
    # Only the held-out rows have the column that this judge reads.
    settings = held_out | {"eval_reward_funcs": function("best_at_step_two"), "eval_steps": 1, "max_steps": 9}
    settings |= {"output_dir": tmp_path, "save_total_limit": 1}
    run, two_steps = train(**settings, early_stopping_patience=2), saved(train().folder / "final")
    assert [run.summary[key] for key in ("stopped_early", "steps", "best_step", "final_step")] == [True, 4, 2, 2]
    assert run.summary["eval_reward"] == run.metric("eval_reward")[1] != run.metric("eval_reward")[3]
    assert saved(tmp_path / "final").equal(two_steps)
    assert train(**settings | {"max_steps": 20}, early_stopping_patience=2).steps == []
    assert "finished already, and stays as it is. A larger `early_stopping_patience`" in capsys.readouterr().out

    longer = train(**settings, early_stopping_patience=3, load_best_model_at_end=False)
    assert [report.step for report in longer.steps] == [5]
    assert saved(tmp_path / "final").equal(saved(train(max_steps=5).folder / "final"))
    assert saved(tmp_path / "final-step-2").equal(two_steps)


def test_the_best_is_forgotten_when_the_held_out_data_changes(train, function, tmp_path, caplog):
    def run(weight, steps):
        file = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "we", "weight": weight}])
        judged = {"eval_dataset_name": file, "eval_reward_funcs": function("best_at_step_two"), "eval_steps": 1}
        return train(**judged, max_steps=steps, output_dir=tmp_path / "run").summary

    assert run(1, 2)["best_step"] == run(1, 3)["best_step"] == 2
    changed = run(2, 4)
    assert (changed["best_step"], "initial_eval_reward" in changed) == (4, False)
    assert "the earlier best no longer counts:\n  held_out" in caplog.text


def test_supervised_jobs_forget_their_best_too(tune, train_reward, tmp_path, caplog):
    rows = [{"prompt": row["prompt"], "completion": " good"} for row in tiny.prompt_rows(4)]
    for steps in (1, 2):
        tune(1, rows, rows[:steps], max_steps=steps, output_dir=tmp_path / "sft")
        train_reward(held_out=preferences.PAIRS[:steps], max_steps=steps, output_dir=tmp_path / "reward")
    assert caplog.text.count("the earlier best no longer counts:\n  held_out") == 2


def test_sharded_fine_tuning_stops_early_and_survives_the_loss_of_its_best_checkpoint(tune, files, tmp_path, caplog):
    rows = [{"prompt": row["prompt"], "completion": " good film"} for row in tiny.prompt_rows(10)]
    held_out = [row | {"completion": " good soup"} for row in rows]  # they start alike, and then contradict
    settings = {"optim": "adamw_torch_fused", "learning_rate": 0.02, "batch_size": 10, "eval_steps": 1}
    stopping = settings | {"max_steps": 30, "early_stopping_patience": 2, "policy.zero_stage": 3}
    final, summary = tune(2, rows, held_out, **stopping)
    losses, best, start = column(final.parent, "eval_loss"), summary["best_step"], saved(Path(files.policy))
    assert (summary["eval_loss"], len(losses)) == (min(losses), best + 2)
    assert (
        relative_error(
            saved(final) - start, saved(tune(1, rows, **settings | {"eval_steps": 0}, max_steps=best)[0]) - start
        )
        < 1e-3
    )

    folder = unfinished_copy(final.parent, tmp_path / "run", f"step-{best}")
    assert tune(1, rows, held_out, **stopping, output_dir=folder)[1]["final_step"] == best + 2
    assert "is lost or damaged, so `final/` gets the last weights" in caplog.text


def test_a_reward_model_records_the_spread_of_its_best_weights(train_reward, caplog):
    reversed_pairs = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in preferences.PAIRS]
    settings = {"held_out": reversed_pairs, "eval_steps": 1, "learning_rate": 0.01, "max_steps": 3}
    run = train_reward(**settings, load_best_model_at_end=True, metric_for_best_model="loss")
    assert [run.summary[key] for key in ("stopped_early", "steps", "final_step")] == [False, 3, 1]
    rows = tiny.read_jsonl(run.folder / "eval_scores.jsonl")
    assert run.summary["score_mean"] == pytest.approx(np.mean([row["scores"] for row in rows if row["step"] == 1]))
    assert "By eval_loss, the model was better before training" in caplog.text
    with pytest.raises(UserError, match="Did you mean `eval_accuracy`"):
        train_reward(**settings, metric_for_best_model="acuracy")
