"""`rloom evaluate` with several answers to each prompt."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

from jobs.commands import REPORTS
from rloom.config.inference import EvaluateConfig
from rloom.config.loading import load_config
from rloom.errors import UserError
from rloom.report.pages import page_of
from rloom.report.run import Run
from tests import servers, tiny
from tests.jobs.inference.test_resuming import Counting, Stopped, assert_same_folders


@pytest.fixture
def settings(files, other):
    def even(completions):
        return [len(text) % 2 == 0 for text in completions]

    def short(completions):
        return [-len(text) / 100 for text in completions]

    rewards = {"reward_model_name_or_path": None, "reward_funcs": [even, short]}
    return rewards | {"policies": {"a": files.policy, "b": other}, "num_generations": 3}


@pytest.mark.ray
def test_each_set_has_the_pass_rates_of_its_own_answers(run, settings, tmp_path, capsys):
    rows = tiny.prompt_rows(12)
    easy = tiny.write_jsonl(
        tmp_path / "easy.jsonl", [*(row | {"answer": " was good"} for row in rows[:5]), {"prompt": ""}]
    )
    result = run("evaluate", dataset_name=[easy, tiny.write_jsonl(tmp_path / "hard.jsonl", rows[5:])], **settings)
    assert [row["set"] for row in result.rows] == ["easy"] * 5 + ["hard"] * 7
    for name, summary in (result.summary["sets"] | {None: result.summary}).items():
        own = [row for row in result.rows if name in (None, row["set"])]
        right = np.array([[len(text) % 2 == 0 for text in row["b_outputs"]] for row in own])
        metrics = summary["systems"]["b"]
        for k in (1, 2, 3):
            counted = np.mean([any(choice) for row in right for choice in itertools.combinations(row, k)])
            assert metrics[f"rewards/even/pass@{k}"] == pytest.approx(counted)
        assert metrics["rewards/even/solved/never"] == np.mean(~right.any(axis=1))
        gains = [np.mean(row["b_scores"]) - np.mean(row["a_scores"]) for row in own]
        assert summary["comparisons"][0]["reward_difference"] == pytest.approx(np.mean(gains))
        assert ("answer" in summary["systems"]) == (name != "hard")
    printed = capsys.readouterr().out
    assert printed.index(" even ") < printed.index("total reward") < printed.index("even pass@3")
    assert "short pass@" not in printed

    page = page_of(Run(result.folder), REPORTS)
    assert page.sections[0].figures[0].label == "even: a"
    chart = next(page.charts())
    assert (chart.title, [series.name for series in chart.series]) == ("even pass@k", ["a", "b"])
    assert chart.series[1].y == [metrics[f"rewards/even/pass@{k}"] for k in (1, 2, 3)]


@pytest.mark.ray
def test_the_first_answers_are_those_of_a_run_with_one_and_the_judge_sees_only_them(run, settings):
    with servers.serving(servers.longer_wins) as server:
        settings |= {"judge": {"url": server.url, "model": "m"}, "pass_threshold": 0.5}
        one, three = (run("evaluate", tiny.prompt_rows(6), **settings | {"num_generations": n}) for n in (1, 3))
    assert one.rows == [{key: row[key] for key in one.rows[0]} for row in three.rows]
    assert "a_outputs" not in one.rows[0]
    assert one.summary["comparisons"][1] == three.summary["comparisons"][1]
    metrics = one.summary["systems"]["a"]
    assert metrics["pass@1"] == np.mean([row["a_score"] >= 0.5 for row in one.rows])
    assert not [name for name in metrics if "solved" in name or "pass@2" in name]


@pytest.mark.ray
def test_a_run_that_stops_after_every_batch_and_changes_its_layout_equals_an_unbroken_one(run, settings, tmp_path):
    rows = tiny.prompt_rows(5)
    for attempt in range(4):
        with suppress(Stopped):
            run("evaluate", rows, 2 - attempt % 2, [Counting(1)], batch_size=3, output_dir=tmp_path, **settings)
    run("evaluate", rows, output_dir=tmp_path, **settings)
    assert_same_folders(tmp_path, run("evaluate", rows, **settings).folder)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"temperature": 0}, "Greedy decoding gives `m`"),
        ({"policies": {"cold": {"model_name_or_path": "m", "temperature": 0}}}, "Greedy decoding gives `cold`"),
        ({"policies": []}, "Set `policies`"),
        ({"reward_funcs": [], "judge": {"url": "http://localhost:8000/v1", "model": "m"}}, "Add a reward"),
    ],
)
def test_several_answers_are_refused_where_they_tell_nothing(changes, problem):
    with pytest.raises(UserError, match=problem):
        load_config(EvaluateConfig, {"policies": "m", "reward_funcs": "a:b", "num_generations": 4} | changes)
