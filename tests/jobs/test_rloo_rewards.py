"""What reward functions get in an RLOO run, what they log, and runs in which they score nothing."""

import math

import numpy as np
import pytest

from rloom.errors import RunError
from rloom.runs.reports import Callback
from tests import reasoners, tiny

pytestmark = pytest.mark.ray

ALONE = {"reward_model_name_or_path": None, "beta": 0}


def silent_in(steps):
    def moody(completions, trainer_state):
        return [math.nan if trainer_state.global_step + 1 in steps else len(text) for text in completions]

    return moody


def logged_steps(folder):
    file = folder / "metrics.jsonl"
    return [row["step"] for row in tiny.read_jsonl(file)] if file.exists() else []


class Kill(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, report):
        if report.step == self.step:
            raise RunError("killed")


def test_unscored_steps_in_a_row_stop_the_run_at_the_same_step_after_a_kill(train, tmp_path):
    settings = ALONE | {"max_steps": 20, "max_unscored_steps": 3, "reward_funcs": [silent_in((1, 2, 4, 5, 6))]}
    with pytest.raises(RunError, match="killed"):
        train(**settings, output_dir=tmp_path, callbacks=[Kill(4)])
    for _ in range(2):
        with pytest.raises(RunError, match=r"3 steps in a row .* In step 6, `moody` gave None or NaN for all 12"):
            train(**settings, output_dir=tmp_path)
        assert logged_steps(tmp_path) == [1, 2, 3, 4, 5]
        assert not (tmp_path / "final").exists()
    assert train(**settings | {"max_unscored_steps": 4, "max_steps": 7}, output_dir=tmp_path).summary["steps"] == 7


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"reward_funcs": [silent_in((1, 2))]}, "`moody` gave None or NaN"),
        ({"reward_funcs": [silent_in((1, 2)), silent_in(())], "reward_weights": [1, 0]}, "`moody` gave None or NaN"),
        ({"reward_funcs": [lambda completions: [1, None, None, None] * 3]}, "no prompt has two scored"),
        (
            {"reward_funcs": [silent_in(())], "mask_truncated_completions": True, "stop_token": []},
            "every scored completion is cut off at 8 tokens",
        ),
    ],
)
def test_a_short_run_that_never_had_a_score_to_train_on_does_not_succeed(train, tmp_path, changes, reason):
    for _ in range(2):
        with pytest.raises(RunError, match=f"No step of the run .* In step 2, {reason}"):
            train(**ALONE, **changes, output_dir=tmp_path)
    assert not (tmp_path / "final").exists() and not (tmp_path / "summary.json").exists()


def test_nor_does_one_that_stops_early_but_one_scored_step_is_enough(train, tmp_path, caplog):
    settings = ALONE | {"eval_dataset_size": 1, "eval_steps": 1, "early_stopping_patience": 1, "max_steps": 9}
    with pytest.raises(RunError, match="stops early, and no step had a scored completion"):
        train(**settings, reward_funcs=[silent_in(range(99))], output_dir=tmp_path)
    assert not (tmp_path / "final").exists()
    assert train(**ALONE, reward_funcs=[silent_in((2,))]).summary["total_unscored"] == 12
    assert caplog.text.count("`moody` gave None or NaN for every completion of step 2") == 1


def test_a_logged_mean_is_that_of_all_completions_in_any_layout(train):
    def size(completions, log_metric):
        log_metric("length", np.mean(list(map(len, completions))))
        log_metric("call", len(completions))
        for text in completions:
            log_metric("each", len(text))
        return list(map(len, completions))

    streamed = {"rollout.workers": 2, "rollout.stream_parts": 2}
    settings = ALONE | {"prompts_per_step": 5, "eval_dataset_size": 3, "max_steps": 1, "reward_funcs": [size]}
    [step] = train(2, **settings, **streamed).steps
    for prefix in ("", "eval_"):
        mean = step.metrics[f"{prefix}reward"]
        assert (step.metrics[f"{prefix}length"], step.metrics[f"{prefix}each"]) == pytest.approx((mean, mean))
    assert step.metrics["eval_call"] == pytest.approx((1 * 1 + 2 * 2) / 3)  # the calls were uneven


def test_a_rollout_that_was_stored_gives_rewards_the_same_texts(train, tmp_path):
    def sees(completions, completions_with_special_tokens, log_extra):
        log_extra("whole", completions_with_special_tokens)
        return [len(turns[0]["content"]) for turns in completions]

    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in tiny.PROMPTS]
    settings = ALONE | {"rollout.workers": 1, "max_staleness": 1, "max_steps": 3, "reward_funcs": [sees]}
    settings["model_name_or_path"] = reasoners.save(tmp_path / "model", "qwen3_5_think")
    settings["dataset_name"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings["max_completion_length"] = 40  # enough to meet a special token
    with pytest.raises(RunError, match="killed"):
        train(**settings, output_dir=tmp_path / "run", callbacks=[Kill(1)])
    [stored] = (tmp_path / "run").glob("checkpoints/*/*rollouts.json")
    assert '"token_ids"' in stored.read_text()

    runs = train(**settings, output_dir=tmp_path / "run"), train(**settings)
    resumed, unbroken = (
        [(row["completion"], row["extra"]["whole"]) for row in tiny.read_jsonl(run.folder / "completions.jsonl")]
        for run in runs
    )
    assert resumed == unbroken
    assert all(text.startswith("<think>\n") for texts in resumed for text in texts)
    assert any(text != whole for text, whole in resumed)
