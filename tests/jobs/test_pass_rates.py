"""Pass rates and named rewards in training: in the metrics, on the terminal and in the report."""

import numpy as np
import pytest

from jobs.commands import REPORTS
from rloom.algorithms.rl.setup import prepare
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.report.pages import page_of
from rloom.report.run import Run
from tests import tiny


@pytest.fixture
def settings(tmp_path):
    def even(completions):
        return [len(text) % 2 == 0 for text in completions]

    def short(completions):
        return [-len(text) / 100 for text in completions]

    rows = tiny.prompt_rows(9)
    sets = {"easy": rows[:6], "hard": rows[6:]}
    return {
        "eval_dataset_name": {
            name: str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", own)) for name, own in sets.items()
        },
        "reward_model_name_or_path": None,
        "reward_funcs": [even, short],
        "eval_steps": 1,
        "beta": 0,
    }


def charts_of(folder):
    page = page_of(Run(folder), REPORTS)
    return page, {chart.title: chart for chart in page.charts()}


@pytest.mark.ray
def test_each_held_out_set_has_its_pass_rates_and_each_reward_leads_by_name(train, settings, capsys):
    best = {"metric_for_best_model": "hard_rewards/even/pass@4"}
    run = train(schema=GrpoConfig, num_generations_eval=4, **settings, **best)
    rows, last = tiny.read_jsonl(run.folder / "eval_completions.jsonl"), run.steps[-1].metrics
    for prefix, sets, prompts in (("easy_", ["easy"], 6), ("hard_", ["hard"], 3), ("", ["easy", "hard"], 9)):
        own = [row for row in rows if row["step"] == 2 and row["set"] in sets]
        right = np.array([len(row["completion"]) % 2 == 0 for row in own]).reshape(prompts, 4)
        expected = {"mean": right.mean(), "pass@4": right.any(axis=1).mean(), "solved/always": right.all(axis=1).mean()}
        assert {name: last[f"eval_{prefix}rewards/even/{name}"] for name in expected} == pytest.approx(expected)
        assert last[f"eval_{prefix}reward"] == pytest.approx(np.mean([row["reward"] for row in own]))
    assert last["rewards/even/solved/never"] == np.mean(~run.steps[-1].scores.by_reward["even"].any(axis=1))
    assert "best_eval_hard_rewards/even/pass@4" in run.summary
    printed = capsys.readouterr().out
    assert f"step 2/2  even {last['rewards/even/mean']:.3f}  short -0." in printed
    assert "even pass@4" in printed

    page, charts = charts_of(run.folder)
    first, final = run.summary["initial_eval_rewards/even/mean"], last["eval_rewards/even/mean"]
    assert page.sections[0].findings[0].detail.startswith(f"`even` went from {first:.1%} to {final:.1%} on held-out")
    assert (page.sections[0].figures[0].label, next(iter(charts))) == ("even", "Reward: even")
    solved = charts["Held-out prompts solved: even"].series
    assert [series.name for series in solved] == ["always", "sometimes", "never"]
    assert sum(series.y for series in solved) == pytest.approx([1, 1, 1])
    assert not [title for title in charts if "pass@" in title and "even" not in title]

    (run.folder / "summary.json").unlink()  # a live run's first evaluation is only in its completions
    for ours, theirs in zip(
        *(own["even pass@4 by set"].series for own in (charts_of(run.folder)[1], charts)), strict=True
    ):
        assert np.array([ours.y, *ours.interval]) == pytest.approx(np.array([theirs.y, *theirs.interval]))


@pytest.mark.ray
def test_one_sample_shows_nothing_that_needs_several(train, settings, capsys):
    run = train(**settings | {"reward_funcs": settings["reward_funcs"][:1]})
    names = run.evaluations[-1].metrics
    assert {"eval_pass@1_low", "eval_frac_reward_zero_std"} <= set(names)
    assert "solved" not in capsys.readouterr().out + str(list(names))
    titles = [title for title in charts_of(run.folder)[1] if "solved" in title or "pass@" in title]
    assert titles == ["Training prompts solved", "Held-out pass@k", "pass@1 by set"]


@pytest.mark.parametrize(("schema", "sizes", "warns"), [(GrpoConfig, [4, 3], False), (RlooConfig, [6, 1], True)])
def test_the_limit_on_held_out_prompts_crowds_out_no_set_unsaid(base, settings, caplog, schema, sizes, warns):
    _, data = prepare(load_config(schema, base, settings, {"max_eval_prompts": 7}))
    assert list(map(len, data.held_out.by_source().values())) == sizes
    assert ("1 of the 3 prompts of `hard`" in caplog.text) == warns
