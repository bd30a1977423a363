import itertools

import numpy as np
import pytest
from scipy import special, stats

from rloom import intervals
from rloom.rewards import pass_rates
from rloom.rewards.functions import Scores

NAN = np.nan


def scores_of(total, **by_reward):
    return Scores(np.array(total, float), {name: np.array(own, float) for name, own in by_reward.items()})


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_pass_at_k_is_the_share_of_all_choices_of_k_samples_that_hold_a_right_one(k):
    right = np.random.default_rng(0).random((30, 6)) < np.linspace(0, 1, 30)[:, None]
    counted = np.mean([any(choice) for row in right for choice in itertools.combinations(row, k)])
    assert pass_rates.score_metrics(scores_of(right), 1)[f"pass@{k}"] == pytest.approx(counted)


def test_many_samples_overflow_nothing():
    assert pass_rates.pass_at_k(np.array([0, 1, 2048]), 2048, 1024).tolist() == [0, 0.5, 1]


def test_an_unscored_sample_is_not_right_and_an_unscored_prompt_is_left_out():
    metrics = pass_rates.score_metrics(scores_of([[1, 1], [1, NAN], [0, 0.9], [0, NAN], [NAN, NAN]]), 1)
    assert (metrics["pass@1"], metrics["pass@2"], metrics["reward"]) == pytest.approx((3 / 8, 1 / 2, 3.9 / 6))
    assert [metrics[f"solved/{how}"] for how in pass_rates.SOLVED] == [0.25, 0.25, 0.5]
    nothing = pass_rates.score_metrics(scores_of([[NAN, NAN]]), 1)
    assert np.isnan([value for name, value in nothing.items() if name != "prompts"]).all()


def test_rounding_keeps_no_score_from_its_threshold():
    assert pass_rates.is_right(np.array([0.7 + 0.2 + 0.1, 0.999]), 1).tolist() == [True, False]
    assert pass_rates.is_right(np.array([float(np.float32(0.9))]), 0.9).all()


def test_one_sample_gives_pass_at_1_with_wilsons_interval_and_nothing_that_needs_more():
    metrics = pass_rates.score_metrics(scores_of([[1]] * 3 + [[0]] * 17), 1)
    assert [name for name in metrics if name.startswith(("pass", "solved"))] == ["pass@1", "pass@1_low", "pass@1_high"]
    wilson = stats.binomtest(3, 20).proportion_ci(method="wilson")
    assert (metrics["pass@1_low"], metrics["pass@1_high"]) == pytest.approx(wilson)


@pytest.mark.parametrize("prompts", [30, 200])
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.05, 1.5), (2, 2), (3, 0.3)])
def test_the_interval_of_pass_at_k_covers_when_prompts_differ_in_difficulty(a, b, k, prompts):
    random, truth = np.random.default_rng(0), 1 - special.beta(a, b + k) / special.beta(a, b)
    runs = random.binomial(8, random.beta(a, b, (1000, prompts)))
    assert np.mean([not intervals.share(pass_rates.pass_at_k(own, 8, k)).excludes(truth) for own in runs]) > 0.93


@pytest.mark.parametrize("values", [[0, 1, 1, 0, 1], [0.3, 2, -1, 5, 0.1]])
def test_copies_of_a_sample_make_no_interval_narrower(values):
    once = np.array(values, float)[:, None]
    assert intervals.mean_over_prompts(once.repeat(8, axis=1)) == pytest.approx(intervals.mean_over_prompts(once))


def test_each_set_and_each_of_several_rewards_has_its_own_pass_rates():
    right, tidy = np.array([[1, 0], [0, 0], [1, 1]]), np.ones((3, 2))
    metrics = pass_rates.evaluation_metrics(scores_of(right + tidy, right=right, tidy=tidy), 1, ["a", "a", "b"])
    assert [metrics[f"eval_{name}rewards/right/pass@2"] for name in ("a_", "b_", "")] == pytest.approx([0.5, 1, 2 / 3])
    assert (metrics["eval_pass@1"], metrics["eval_a_prompts"]) == (1, 2)


@pytest.mark.parametrize(
    ("rewards", "threshold", "prefixes"),
    [
        ({"checker": [0, 0]}, 1, [""]),
        ({"partial": [0.5, 1]}, 1, [""]),
        ({"model": [0.3, 2.5]}, 1, []),
        ({"model": [0.3, 2.5]}, 2, [""]),
        ({"checker": [0, 1], "model": [0.3, 2.5]}, 1, ["rewards/checker/"]),
    ],
)
def test_pass_rates_are_shown_only_where_the_threshold_means_something(rewards, threshold, prefixes):
    scores = scores_of([np.sum(list(rewards.values()), axis=0)], **{name: [own] for name, own in rewards.items()})
    assert list(pass_rates.verifiable(scores, threshold)) == prefixes
