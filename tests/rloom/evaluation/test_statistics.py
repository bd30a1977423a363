"""Coverage is checked by simulation. With 1,000 runs, a true 95% shows as more than 93% nearly always."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special, stats

from rloom.evaluation import statistics
from rloom.evaluation.comparison import Answer, Systems
from rloom.evaluation.display import conclusion
from rloom.evaluation.statistics import summarise
from rloom.intervals import mean_over_prompts


def coverage(truth, estimate, runs=1000):
    random = np.random.default_rng(0)
    return np.mean([not estimate(random).excludes(truth) for _ in range(runs)])


@pytest.mark.parametrize(
    ("truth", "draw"),
    [
        (1.0, lambda random: random.normal(1, 3, 10)),
        (0.6, lambda random: random.beta(0.3, 0.2, 100)),  # as a classifier's probabilities are
        (0.5, lambda random: (random.random(40) < 0.5) * 1.0),
        (0.03, lambda random: (random.random(40) < 0.03) * 1.0),
    ],
)
def test_the_interval_of_a_mean_covers(truth, draw):
    assert 0.93 < coverage(truth, lambda random: mean_over_prompts(draw(random)[:, None])) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [20, 200])
@pytest.mark.parametrize(
    "chances", [(0.5, 0, 0.5), (0.3, 0.4, 0.3), (0.6, 0.2, 0.2), (0.95, 0, 0.05), (0.04, 0.95, 0.01)]
)
def test_the_interval_of_a_win_rate_covers(prompts, chances):
    truth = chances[0] + chances[1] / 2
    covered = coverage(truth, lambda random: statistics.win_rate(random.choice([1, 0.5, 0], prompts, p=chances)), 4000)
    assert 0.94 < covered < (0.98 if prompts == 200 and chances[1] < 0.9 else 1.01)


def test_pairing_removes_what_the_prompts_share():
    def estimate(random):
        difficulty = random.normal(0, 10, 50)
        found = statistics.mean_difference(difficulty + random.normal(0.5, 1, 50), difficulty + random.normal(0, 1, 50))
        assert found.high - found.low < 1.2  # unpaired, it would be about 8
        return found

    assert 0.93 < coverage(0.5, estimate) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize(("quality", "bias"), [(0, 2), (0.8, 0), (-0.5, 1)])
def test_the_length_controlled_win_rate_covers_the_rate_at_equal_lengths(quality, bias):
    def estimate(random):
        gaps = random.normal(30, 40, 200)
        wins = random.random(200) < special.expit(quality + bias * np.tanh(gaps / 50))
        return statistics.length_controlled_win_rate(wins * 1.0, gaps)

    assert 0.93 < coverage(special.expit(quality), estimate) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("prompts", "lead", "noise"), [(100, 1, 2), (100, 1, 0), (1000, 2, 0), (1000, 2, 0.3)])
@pytest.mark.parametrize("form", [np.positive, np.exp], ids=["normal", "log-normal"])
def test_a_judge_of_length_alone_finds_no_gain_at_equal_lengths(prompts, lead, noise, form):
    def estimate(random):
        gaps = form(random.normal(lead, 1, prompts)) - form(random.normal(0, 1, prompts))
        return statistics.length_controlled_win_rate((gaps + random.normal(0, noise, prompts) > 0) * 1.0, gaps)

    assert coverage(0.5, estimate, 300) > 0.92


def test_length_control_is_symmetric_and_gives_up_where_one_side_is_always_longer():
    random = np.random.default_rng(0)
    outcomes, gaps = random.choice([1, 0.5, 0], 50), random.normal(5, 10, 50)
    ours, theirs = (statistics.length_controlled_win_rate(*side) for side in ((outcomes, gaps), (1 - outcomes, -gaps)))
    assert (ours.value, ours.low) == pytest.approx((1 - theirs.value, 1 - theirs.high))
    assert math.isnan(statistics.length_controlled_win_rate(outcomes, np.abs(gaps)).value)


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), st.integers(-3, 50) | st.integers(-999, -900)), max_size=40))
@example([(1, 1)] * 9 + [(0, -900)] * 3)
@example([(1, 900)] * 9 + [(0, -1)] * 3)
def test_any_outcomes_give_an_interval_around_the_estimate_or_none(rows):
    outcomes, gaps = np.array(rows, dtype=float).reshape(-1, 2).T
    for value, low, high in (statistics.win_rate(outcomes), statistics.length_controlled_win_rate(outcomes, gaps)):
        assert math.isnan(value) or 0 <= low <= value <= high <= 1


def test_a_mean_has_scipys_interval():
    values = np.array([0.3, 2, -1, 5, 0.1])
    assert mean_over_prompts(values[:, None])[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("wins", "decided"), [(1, False), (4, False), (5, False), (6, True)])
def test_a_handful_of_wins_decides_nothing(wins, decided):
    assert statistics.win_rate(np.ones(wins)).excludes(0.5) == decided


def test_distinct_2_counts_pairs_of_words_within_texts():
    assert statistics.distinct_2(["Good film, good film", "good soup"]) == 3 / 4


def compared(ours, theirs):
    rows = [{"base": [b], "new": [a]} for a, b in zip(ours, theirs, strict=True)]
    return summarise(Systems(["base", "new"], []), rows, None, True)["comparisons"][0]


def test_rates_leave_out_the_unscored_and_the_same_text_ties():
    ours = [Answer("a", score=2), Answer("b", score=0), Answer("same", score=1.001), Answer("c"), Answer("d", score=5)]
    figures = compared(ours, [Answer("same", score=1)] * 5)
    assert [figures[name] for name in ("prompts", "undecided", "win", "tie", "loss")] == [4, 1, 0.5, 0.25, 0.25]
    assert (figures["win_rate"], figures["reward_difference"]) == (0.625, 1)
    assert (
        conclusion(figures)
        == "By the reward, the difference between new and base is within noise. Prompts without a verdict: 1."
    )


def test_winning_by_length_alone_is_said():
    random = np.random.default_rng(0)
    ours, theirs = (
        [Answer("x" * n, score=n + random.normal(0, 15)) for n in random.integers(low, 100, 300)] for low in (30, 1)
    )
    assert (
        conclusion(compared(ours, theirs))
        == "By the reward, new is better than base. At equal lengths that cannot be shown."
    )


def test_each_system_meets_the_baseline_and_each_reference_once():
    pairs = Systems(["base", "a", "b"], ["x", "y"]).pairs
    policies = {(policy, reference) for policy in ("base", "a", "b") for reference in "xy"}
    assert sorted(pairs) == sorted({("a", "base"), ("b", "base"), ("y", "x")} | policies)
