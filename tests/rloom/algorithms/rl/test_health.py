"""The warnings, on made-up histories."""

import json
import re

import numpy as np
import pytest
import yaml

from rloom.algorithms.rl.health import HealthMonitor
from rloom.config.grpo import GrpoConfig
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.records import to_json

LENGTH, CUT, FLAT = "completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"
LEAST = {"model_name_or_path": "m", "reward_funcs": "a:b", "eval_steps": 1}


def config_of(**changes):
    return load_config(RlooConfig, LEAST, changes)


def history(steps=80, seed=0, groups=8, noise=0.1, **curves):
    """A healthy run, except for the `curves`, which are functions of the step."""
    random, step = np.random.default_rng(seed), np.arange(steps)
    healthy = {
        "reward": lambda t: 1 - np.exp(-t / 30),
        "kl": lambda t: 0.4 * (1 - np.exp(-t / 25)) ** 2,
        "entropy": lambda t: 2 + np.exp(-t / 50),
        "length": lambda t: 50,
        "cut": lambda t: 0.2,
        "flat": lambda t: 0.5,
    }
    true = {name: np.broadcast_to(curve(step), steps) for name, curve in (healthy | curves).items()}
    length = true["length"] * np.exp(random.normal(0, noise, steps))
    kl = true["kl"] + random.normal(0, np.sqrt(2 * np.abs(true["kl"]) / (2 * groups * length)))
    figures = {
        "reward": true["reward"] + random.normal(0, 2 * noise, steps),
        "kl": kl,
        "kl_per_sequence": kl * length,
        "entropy": true["entropy"] * np.exp(random.normal(0, noise, steps)),
        LENGTH: length,
        CUT: random.binomial(groups, true["cut"]) / groups,
        FLAT: random.binomial(groups, true["flat"]) / groups,
    }
    return [{name: float(values[at]) for name, values in figures.items()} for at in step]


def alarms(rows, conversational=False, **changes):
    watch = HealthMonitor(config_of(**changes), conversational)
    return [alarm for step, row in enumerate(rows, 1) for alarm in watch.after_step(step, row)]


def kinds(*arguments, **changes):
    return [alarm.kind for alarm in alarms(*arguments, **changes)]


def assert_suggests_a_valid_setting(message):
    settings = re.findall(r"`(\w+: [^`]+)`", message)
    assert settings
    for setting in settings:
        config_of(**yaml.safe_load(setting))


@pytest.mark.parametrize(("groups", "noise"), [(8, 0.1), (1, 0.5)])
@pytest.mark.parametrize("curves", [{}, {"kl": lambda t: 0.003, "reward": lambda t: 0}], ids=["learns", "idles"])
def test_noise_raises_nothing(groups, noise, curves):
    for seed in range(5):
        assert kinds(history(300, seed, groups, noise, **curves), prompts_per_step=groups) == []


@pytest.mark.parametrize(
    ("kind", "curves", "changes"),
    [
        ("kl_runaway", {"kl": lambda t: 0.03 * t}, {}),
        ("kl_runaway", {"kl": lambda t: np.where(t < 50, 0.1, 0.6), "reward": lambda t: -t / 50}, {}),
        ("kl_runaway", {"kl": lambda t: np.where(t < 50, 0.1, 0.6)}, {"target_kl": 5}),
        ("kl_negative", {"kl": lambda t: -0.002 * t}, {"top_k": 5}),
        ("entropy_collapse", {"entropy": lambda t: 3 * np.exp(-t / 20)}, {"beta": 0}),
        ("entropy_collapse", {"entropy": lambda t: np.where(t < 6, 3, 0.01)}, {}),
        ("length_drift", {"length": lambda t: 50 + t}, {}),
        ("length_drift", {"length": lambda t: 50 - t / 2}, {"target_kl": 20}),
        ("never_ending", {"cut": lambda t: 0.9}, {}),
        ("never_ending", {"cut": lambda t: 0.9}, {"max_completion_length": 16, "missing_eos_penalty": 1}),
        ("never_ending", {"cut": lambda t: np.minimum(t / 50, 1)}, {"max_completion_length": 16}),
        ("no_reward_spread", {"flat": lambda t: 0.97}, {}),
    ],
)
def test_each_ailment_is_named_once_with_a_setting(kind, curves, changes):
    [alarm] = alarms(history(**curves), **changes)
    assert alarm.kind == kind
    assert_suggests_a_valid_setting(alarm.message)


def test_what_the_user_has_asked_for_is_no_ailment():
    cut_short = history(cut=lambda t: 1.0)
    assert kinds(cut_short, max_completion_length=16) == kinds(cut_short, stop_token=[]) == []
    assert kinds(cut_short, conversational=True, max_completion_length=16) == ["never_ending"]
    learns_to_end = history(cut=lambda t: 0.8 * (t < 10), length=lambda t: np.where(t < 10, 50, 20))
    assert (kinds(learns_to_end, missing_eos_penalty=1), kinds(learns_to_end)) == ([], ["length_drift"])
    far = history(kl=lambda t: 2)
    assert kinds(far, target_kl=100) == kinds(far, **{"reference.model_name_or_path": "other"}) == []
    assert kinds(far) == ["kl_runaway"]


def test_a_watch_that_is_stored_after_every_step_says_the_same():
    rows = history(45, kl=lambda t: 0.05 * t, length=lambda t: 50 + 2 * t, entropy=lambda t: np.where(t < 9, 3, 0.1))
    rows[0] |= {"entropy": np.nan}
    config, state, raised = config_of(), None, []
    for step, row in enumerate(rows, 1):
        watch = HealthMonitor(config, state=state)
        raised += watch.after_step(step, row)
        state = json.loads(to_json(watch.state()))
    assert raised == alarms(rows)
    assert len(raised) == 3


def judged(reward, judge, seed=0, evaluations=12, prompts=64, score=lambda values: values):
    """Prompts differ far more than an evaluation does from the next."""
    random, config, state, raised = np.random.default_rng(seed), config_of(), None, []
    difficulty = random.normal(0, 3, (prompts, 1))
    for step in range(evaluations):
        rewards, scores = (difficulty + curve(step) + random.normal(size=(prompts, 1)) for curve in (reward, judge))
        scores = np.where(random.random(scores.shape) < 0.05, np.nan, score(scores))
        watch = HealthMonitor(config, state=state)
        raised += watch.after_evaluation(step, rewards, {"silent": np.full_like(scores, np.nan), "taste": scores})
        state = watch.state()
    return raised


def test_a_judge_that_falls_from_its_peak_while_the_reward_rises_is_named_even_above_its_start():
    [alarm] = judged(lambda t: t / 2, lambda t: min(t, 5 - t / 4))
    assert (alarm.kind, alarm.step > 4, "`taste`" in alarm.message) == ("reward_gamed", True, True)
    assert_suggests_a_valid_setting(alarm.message)


def test_a_judge_that_is_level_or_falls_with_the_reward_raises_nothing():
    assert judged(lambda t: -t, lambda t: -t) == []
    for seed in range(10):
        assert judged(lambda t: t, lambda t: 0, seed, evaluations=30) == []
        assert judged(lambda t: t, lambda t: 0, seed, prompts=2, score=lambda values: values > 0) == []


MISMATCH, CLIPPED = "sampling/sampling_logp_difference/mean", "clip_ratio/region_mean"
STEADY = {"reward": 0.5, "entropy": 1.0, LENGTH: 50.0, CUT: 0.1, FLAT: 0.5, MISMATCH: 0.01, CLIPPED: 0.01}
STEADY |= {"solved/always": 0.25, "solved/never": 0.25}
ALL_FLAT = {"entropy": np.nan, MISMATCH: np.nan, FLAT: 1.0, CLIPPED: 0.0}
STALE = {"max_staleness": 2, "rollout.workers": 1}


def grpo_alarms(rows, **changes):
    """Also checks that each suggested setting is a change, and is valid beside the run's own."""
    config = load_config(GrpoConfig, LEAST, changes)
    watch = HealthMonitor(config)
    raised = [alarm for step, row in enumerate(rows, 1) for alarm in watch.after_step(step, STEADY | row)]
    for setting in (own for alarm in raised for own in re.findall(r"`([\w.]+: [^`]+)`", alarm.message)):
        assert load_config(GrpoConfig, LEAST, changes, yaml.safe_load(setting)) != config
    return raised


@pytest.mark.parametrize(
    ("kind", "signs", "changes", "says", "avoids"),
    [
        ("entropy_collapse", {"entropy": 0.1}, {}, "`entropy_coef: 0.001`", "epsilon_high"),
        ("entropy_collapse", {"entropy": 0.1}, {"num_iterations": 2}, "`epsilon_high: 0.28`", "beta"),
        ("entropy_collapse", {"entropy": 0.1}, {"num_iterations": 2, "loss_type": "cispo"}, "entropy_coef", "epsilon"),
        ("length_drift", {LENGTH: 100}, {"loss_type": "grpo"}, "dr_grpo", "beta"),
        ("never_ending", {CUT: 0.9}, {"multi_objective_aggregation": "normalize_then_sum"}, "reward function", "eos"),
        ("no_reward_spread", {FLAT: 0.8, "solved/never": 0.8}, {}, "`dynamic_sampling: true`", "too easy"),
        ("no_reward_spread", {FLAT: 0.8, "solved/always": 0.7}, STALE, "retire_pass_rate", "too hard"),
        ("no_reward_spread", {FLAT: 0.8, "solved/always": 0.8}, {"reward_funcs": ["a:b", "a:c"]}, "too hard", "retire"),
        ("no_reward_spread", {FLAT: 0.95}, {"dynamic_sampling": True}, "`num_generations: 16`", "dynamic"),
        ("mostly_clipped", {CLIPPED: 0.2}, {"num_iterations": 2}, "80% of the tokens", "epsilon"),
        (
            "mostly_clipped",
            {CLIPPED: 0.225},
            {"num_mini_batches": 4, "importance_sampling_level": "sequence", "epsilon": 3e-4},
            "60% of the completions",
            "num_iterations",
        ),
        (
            "mostly_clipped",
            {"cispo_clip_ratio": 0.2},
            {"num_iterations": 2, "loss_type": "cispo"},
            "capped",
            "gradient",
        ),
        ("sampler_drift", {MISMATCH: 0.08}, STALE, "`max_staleness: 1`", "engine"),
        (
            "sampler_drift",
            {MISMATCH: 0.08},
            {"vllm_importance_sampling_correction": False} | STALE,
            "correction: true",
            "engine",
        ),
        ("sampler_drift", {MISMATCH: 0.08}, {"rollout.engine": "vllm"}, "0.08 a token, from 0.01", "staleness"),
    ],
)
def test_grpo_gets_advice_that_suits_its_settings(kind, signs, changes, says, avoids):
    [alarm] = grpo_alarms([{}] * 10 + [signs] * 20, **changes)
    assert (alarm.kind, says in alarm.message, avoids in alarm.message) == (kind, True, False)


def test_steps_with_only_flat_groups_hide_no_collapse_and_no_drift():
    rows = [ALL_FLAT] * 12 + [{}] * 10 + [{"entropy": 0.1, MISMATCH: 0.1}, ALL_FLAT] * 15
    assert {"entropy_collapse", "sampler_drift"} <= {alarm.kind for alarm in grpo_alarms(rows)}


def test_a_steady_gap_a_spike_and_vllms_truncated_log_probs_are_no_drift():
    assert grpo_alarms([{MISMATCH: 0.08}] * 40) == grpo_alarms([{}] * 10 + [{MISMATCH: 1}] * 14 + [{}] * 9) == []
    assert grpo_alarms([{MISMATCH: 0.3}] * 20, top_k=5, **{"rollout.engine": "vllm"}) == []
    assert [alarm.kind for alarm in grpo_alarms([{MISMATCH: 0.3}] * 20)] == ["sampler_drift"]


def test_flat_groups_that_dynamic_sampling_replaces_raise_nothing():
    assert grpo_alarms([{FLAT: 0.8, CLIPPED: 0.1}] * 30, dynamic_sampling=True, num_iterations=2) == []


def test_a_stored_watch_that_lacks_a_metric_waits_until_it_has_enough_of_it():
    older = {name: [STEADY.get(name, 0.0)] * 100 for name in ("reward", "kl", "kl_per_sequence", "entropy", LENGTH)}
    watch = HealthMonitor(config_of(), state={"steps": 100, "first": older, "last": older})
    raised = [alarm for step in range(101, 120) for alarm in watch.after_step(step, STEADY | {MISMATCH: 0.3})]
    assert [(alarm.step, alarm.kind) for alarm in raised] == [(115, "sampler_drift")]
