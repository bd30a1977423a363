import io
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from rloom.algorithms.rl.state import RLState, RolloutReport
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet
from rloom.errors import UserError
from rloom.records import TrainStepOutput
from rloom.rewards.functions import ScoredGroups, Scores
from rloom.runs import terminal
from rloom.runs.folder import choose_folder, claim_folder
from tests import tiny

PROMPTS = [group.prompt for group in tiny.random_groups([(1, [1])] * 20)]
LEAST = {"model_name_or_path": "m", "reward_funcs": "a:b"}
HOSTILE = "[bold]x[/oops] \x1b[2J \x9b \u2028 <b>é"
METRICS = {"reward": 0.5, "kl": 0.25, "eval_reward": np.nan, "step_time": 30.0, "tokens_per_second": 12.0}
TOTAL = np.array([[np.nan, 1]])
REPORT = RolloutReport(
    1, METRICS, [tiny.text_group(HOSTILE, [HOSTILE, ""])], Scores(TOTAL, {"b": TOTAL}), np.zeros((1, 2))
)


def test_results_are_never_overwritten_but_a_start_that_took_no_step_may_be(tmp_path):
    config = load_config(RlooConfig, LEAST, {"output_dir": tmp_path})
    with claim_folder(config), pytest.raises(UserError, match="Another run is writing"), claim_folder(config):
        pass
    assert choose_folder(str(tmp_path), "rloo") == tmp_path
    with claim_folder(config) as folder:
        folder.on_step(REPORT)
    with pytest.raises(UserError, match=r"already holds metrics\.jsonl"):
        choose_folder(str(tmp_path), "rloo")


def test_a_users_own_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("beta: 0")
    with pytest.raises(UserError, match=r"already holds config\.yaml"):
        choose_folder(str(tmp_path), "rloo")


def test_logged_text_reads_back_unchanged_and_a_missing_score_is_null(tmp_path):
    with claim_folder(load_config(RlooConfig, LEAST, {"output_dir": tmp_path})) as folder:
        folder.on_step(REPORT)
    first, _ = tiny.read_jsonl(tmp_path / "completions.jsonl")
    assert (first["prompt"], first["completion"], first["reward"]) == (HOSTILE, HOSTILE, None)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_display_shows_progress_and_keeps_text_as_text(monkeypatch, is_terminal):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        terminal, "console", Console(file=screen, force_terminal=is_terminal, width=200, markup=False, highlight=False)
    )
    with terminal.ProgressDisplay(steps=3, samples=1) as display:
        display.on_evaluation(REPORT)
        display.on_step(REPORT)
    assert "step 1/3  reward 0.500  kl 0.2500  12 tokens/s  0:01:00 left" in screen.getvalue()
    assert r"[bold]x[/oops] \x1b[2J \x9b" in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == is_terminal


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(terminal, "console", Console(file=screen))
    terminal.say("café")
    assert screen.buffer.getvalue() == b"caf\\xe9\n"


@pytest.mark.parametrize(
    ("eval_steps", "due"), [(None, [0, 10]), (4, [0, 4, 8, 10]), (0.5, [0, 5, 10]), ("epoch", [0, 3, 5, 8, 10])]
)
def test_evaluations_come_first_last_and_as_often_as_asked(eval_steps, due):
    state = RLState(
        load_config(RlooConfig, LEAST, {"max_steps": 10, "eval_steps": eval_steps}), PromptSet(PROMPTS), True
    )
    assert [step for step in range(11) if state.evaluation_due(step)] == due


@pytest.mark.parametrize(("dtype", "warnings"), [("float32", 1), ("bfloat16", 0)])
def test_a_sampler_that_strays_from_the_trainer_by_more_than_rounding_is_reported_once(caplog, dtype, warnings):
    state = RLState(load_config(RlooConfig, LEAST, {"max_steps": 2, "dtype": dtype}), PromptSet(PROMPTS), False)
    output = TrainStepOutput(REPORT.advantages, {"sampling/sampling_logp_difference/mean": 0.05})
    for step in (1, 2):
        groups = [replace(group, version=step - 1) for group in REPORT.groups]
        state.step_report(step, [ScoredGroups(groups, REPORT.scores)], output)
    assert caplog.text.count("do not follow the policy") == warnings


def test_only_so_many_groups_are_logged():
    state = RLState(load_config(RlooConfig, LEAST, {"max_steps": 1, "num_logged_groups": 1}), PromptSet(PROMPTS), False)
    groups = [tiny.text_group(prompt, ["a", "b"], position) for position, prompt in enumerate("xy")]
    output = TrainStepOutput(np.zeros((2, 2)), {"sampling/sampling_logp_difference/mean": 0.0})
    report = state.step_report(1, [ScoredGroups(groups, Scores(np.ones((2, 2)), {}))], output)
    assert [row["prompt"] for row in report.logged_rows()["completions.jsonl"]] == ["x", "x"]
