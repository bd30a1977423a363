from functools import partial

import numpy as np
import pytest
from scipy import stats

from jobs.commands import REPORTS
from rloom.config.inference import ScoreConfig
from rloom.config.loading import load_config, public_settings
from rloom.report import cards, curves, pages
from rloom.report.pages import flat_settings
from rloom.report.run import Run
from rloom.runs.timeline import Span, workload
from tests import run_folders

NOISE = np.random.default_rng(0).normal(0, 0.05, 60)
RISE = np.linspace(0, 1, 60) + NOISE
page_of, overlay = (partial(function, kinds=REPORTS) for function in (pages.page_of, pages.overlay))


def block(page, section):
    return next(own for own in page.sections if own.title == section).blocks[0]


def chart(page, title):
    return next(own for own in page.charts() if own.title == title)


def answers(path):
    return [finding.answer for finding in page_of(Run(path)).sections[0].findings]


@pytest.mark.parametrize(
    ("rewards", "answer"),
    [
        (RISE, "Yes"),
        (-RISE, "No"),
        (NOISE, "Not clearly"),
        (np.ones(60), "Not clearly"),
        (np.minimum(RISE, RISE[::-1]), "It was, and fell back"),
        (RISE[:5], "Too early to tell"),
        (RISE[:0], "Too early to tell"),
    ],
)
def test_a_run_is_learning_if_its_reward_rises_beyond_noise(tmp_path, rewards, answer):
    assert answers(run_folders.rloo(tmp_path, rewards)) == [answer, "Cannot tell without a second reward"]


def test_a_gain_that_held_out_prompts_do_not_share_is_said_to_be_so(tmp_path):
    rows = [{"step": step, "row": row, "reward": (row + step // 60) % 2} for step in (0, 60) for row in range(10)]
    assert answers(run_folders.rloo(tmp_path, RISE, [0, 1], eval_completions=rows))[0] == "On the training prompts"


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("judged", "answer"),
    [([0, 0.6, 0.5], "No sign of it"), ([0, 0.6, 0.1], "Possibly"), ([1, 0], "Possibly"), ([0.5, 0.48], "Unclear")],
)
def test_a_judge_that_falls_while_the_reward_rises_is_a_sign_of_gaming(tmp_path, judged, answer, finished):
    assert answers(run_folders.rloo(tmp_path, RISE, judged, finished=finished)) == ["Yes", answer]


def test_the_runs_own_warning_decides_and_events_are_marked_on_the_reward(tmp_path):
    events = {
        "warnings": [{"step": 30, "kind": "reward_gamed", "message": "Raise `beta`."}],
        "recoveries": [{"step": 7}],
    }
    page = page_of(Run(run_folders.rloo(tmp_path, RISE, [0, 1], **events)))
    assert (page.sections[0].findings[1].answer, page.sections[0].findings[1].detail) == ("Probably", "Raise `beta`.")
    assert [mark.step for mark in chart(page, "Reward").marks] == [7, 30]


def test_the_margin_of_a_change_is_students():
    moved, interval = curves.change(RISE), stats.ttest_ind(RISE[-12:], RISE[:12]).confidence_interval()
    assert moved.margin == pytest.approx((interval.high - interval.low) / 2)


def test_a_long_run_keeps_its_spikes_and_says_how_many_groups_it_shows(tmp_path):
    rewards = np.sin(np.arange(3000) / 300)
    rewards[[1234, 1235]] = 50, -50
    page = page_of(Run(run_folders.rloo(tmp_path, rewards, [*range(100)])))
    assert [series.style for series in chart(page, "Held-out rewards").series] == ["faint", "line"]
    measured = chart(page, "Reward").series[0]
    assert {(1, 0), (1235, 50), (1236, -50), (3000, rewards[-1])} <= set(zip(measured.x, measured.y, strict=True))
    assert max(len(series.x) for own in page.charts() for series in own.series) <= 2 * curves.BUCKETS + 2
    assert "400 of 3,000 logged groups" in block(page, "Groups").caption


def test_long_texts_are_cut_in_the_middle_and_leave_room_for_fewer_cards(tmp_path):
    gallery = block(page_of(Run(run_folders.rloo(tmp_path, np.zeros(300), word="s" * 5000))), "Groups")
    assert 100 < len(gallery.cards) < 130
    assert "characters left out" in gallery.cards[0].prompt
    assert gallery.cards[0].prompt.endswith("of day 1")
    assert cards.text_of([{"role": "user", "content": "Hi"}]) == "user: Hi"


def test_the_time_of_the_phases_adds_up_to_that_of_the_steps(tmp_path):
    [time] = [own for own in page_of(Run(run_folders.rloo(tmp_path))).sections if own.title == "Time"]
    assert [row[:2] for row in time.blocks[1].rows] == [["sample", "50.0%"], ["train", "25.0%"], ["other", "25.0%"]]


def test_the_work_of_each_role_is_shown_with_the_time_and_not_among_other_metrics(tmp_path):
    spans = [Span("policy", 0, "sample", 0.0, 1.0), Span("reward", 0, "score", 1.0, 1.5)]
    line = {"step_time": 2.0} | workload(spans, 0.0, 2.0, {"policy": 1, "reward": 1})
    page = page_of(Run(run_folders.write(tmp_path, {"optim": "sgd"}, metrics=[{"step": at} | line for at in (1, 2)])))
    [time] = [own for own in page.sections if own.title == "Time"]
    assert time.blocks[3].rows == [["policy/sample", "50.0%", "1.000"], ["reward/score", "25.0%", "0.500"]]
    assert [own.name for own in chart(page, "Idle workers").series] == ["policy", "reward", "all at once"]
    assert block(page, "Other metrics").rows == [["step_time", "2.00"]]


def test_start_and_end_come_from_held_out_prompts_or_else_from_any_that_were_answered_twice(tmp_path):
    def texts(name, **changes):
        gallery = block(page_of(Run(run_folders.rloo(tmp_path / name, **changes))), "Start and end")
        return [[passage.text for passage in card.passages] for card in gallery.cards]

    again = {"step": 20, "row": 1, "prompt": "The soup of day 1", "completion": "again"}
    assert texts("held", judged=[0, 1, 2]) == [[" soup 0.0", " soup 20.0"]] * 10
    assert texts("final", final_completions=[again]) == [[" soup 1.0", "again"]]
    assert texts("epochs", completions=[again | {"step": 2, "completion": "first"}, again]) == [["first", "again"]]
    assert texts("none") == []


def test_a_reward_models_page_has_its_calibration_and_its_worst_mistake_first(tmp_path):
    page = page_of(Run(run_folders.reward(tmp_path)))
    worst, other = block(page, "Worst mistakes").cards
    assert (worst.heading, other.heading) == ("Wrong by 3.00 · soup, line 3", "Wrong by 1.00 · soup, line 2")
    assert [(own.label, own.text) for own in worst.passages] == [("chosen", "good soup"), ("rejected", "bad soup")]
    assert chart(page, "Calibration").series[1].y == [1, 0, 1, 0, 1, 0]
    assert chart(page, "Score against length").series[0].x.tolist() == [0, 1, 2, 3]
    assert "Always preferring the shorter response gets 100.0%." in page.sections[0].findings[1].detail


def test_a_reward_models_page_describes_the_weights_that_were_kept(tmp_path):
    metrics = [{"step": step, "mean_reward": 0, "eval_accuracy": step / 10} for step in (4, 8)]
    page = page_of(
        Run(run_folders.write(tmp_path, {"max_steps": 9}, {"final_step": 4, "stopped_early": True}, metrics=metrics))
    )
    assert (page.status.text, page.status.note) == ("Stopped early", "8 of 9 steps; final/ holds step 4")
    assert page.sections[0].figures[0].value == "40.0%"


def test_the_matrix_has_every_two_policies_both_ways(tmp_path):
    rows = block(page_of(Run(run_folders.evaluation(tmp_path))), "Overview").rows
    assert [[getattr(cell, "text", cell) for cell in row] for row in rows] == [
        ["base", "-", "10.0%", "10.0%"],
        ["good", "90.0%", "-", "10.0%"],
        ["best", "90.0%", "90.0%", "-"],
    ]
    assert (rows[2][2].note, rows[1][3].note) == ("72.0% to 100.0%", "0.0% to 28.0%")


def test_an_overlay_tells_runs_of_one_name_apart_and_lists_what_differs(tmp_path):
    folders = [run_folders.rloo(tmp_path / f"{beta}/run", config={"beta": beta, "seed": 1}) for beta in (0.1, 0.2)]
    page = overlay([*map(Run, folders), Run(run_folders.reward(tmp_path / "other"))])
    assert {(own.name, own.colour) for own in chart(page, "Reward").series} == {("0.1/run", 0), ("0.2/run", 1)}
    assert block(page, "Settings that differ: RLOO").rows == [["beta", "0.1", "0.2"]]
    assert chart(page, "Calibration: observed").series[-1].colour == 2


def test_the_settings_hide_the_arguments_that_a_tracker_is_not_sent(tmp_path):
    private = {"headers": {"X-Api": "hush"}, "credentials": "hush", "api_key_2": "hush", "password": 1234}
    settings = flat_settings(Run(run_folders.write(tmp_path, {"kwargs": private | {"max_tokens": 7}})))
    assert settings == {f"kwargs.{name}": "(hidden)" for name in private} | {"kwargs.max_tokens": "7"}
    factory = {"name": "a:b", "kwargs": private | {"max_tokens": 7}}
    [sent] = public_settings(load_config(ScoreConfig, {"reward_funcs": [factory]}))["reward_funcs"]
    assert sent["kwargs"] == dict.fromkeys(private, "...") | {"max_tokens": 7}


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        ([], None),
        (["a:b", "c:d"], "a:b, c:d"),
        (["a:b", {"name": "c:d", "kwargs": {"name": "x"}}, {"url": "http://judge/"}], "a:b, c:d, http://judge/"),
    ],
)
def test_the_heading_names_every_kind_of_reward_function(tmp_path, entries, named):
    page = page_of(Run(run_folders.rloo(tmp_path, config={"reward_funcs": entries})))
    assert dict(page.facts).get("Reward functions") == named


@pytest.mark.parametrize(("entropies", "tone"), [(4 - 3.9 * RISE, "caution"), (4 - RISE, "plain")])
def test_without_a_judge_a_collapse_of_entropy_is_a_reason_to_read_the_answers(tmp_path, entropies, tone):
    metrics = [{"step": step, "reward": 0, "entropy": own} for step, own in enumerate(entropies, 1)]
    _, gaming = page_of(Run(run_folders.rloo(tmp_path, metrics=metrics))).sections[0].findings
    assert (gaming.tone, "The entropy went from" in gaming.detail) == (tone, tone == "caution")
