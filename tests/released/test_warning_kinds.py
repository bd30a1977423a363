"""The values of `kind` in warnings.jsonl and in `report.warnings`."""

import numpy as np
import pytest

from rloom.config.loading import load_config
from tests.released import cases, internals

LENGTH, CUT, FLAT = "completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"
HEALTHY = {"reward": 1.0, "kl": 0.1, "kl_per_sequence": 5.0, "entropy": 2.0, LENGTH: 50.0, CUT: 0.1, FLAT: 0.1}
SIGNS = {
    "kl_runaway": {"kl": 2.0, "kl_per_sequence": 100.0},
    "kl_negative": {"kl": -0.1, "kl_per_sequence": -5.0},
    "entropy_collapse": {"entropy": 0.1},
    "length_drift": {LENGTH: 100.0},
    "never_ending": {CUT: 1.0},
    "no_reward_spread": {FLAT: 1.0},
}
CONFIG = load_config(*cases.SCHEMAS["rloo"])


@pytest.mark.parametrize("kind", SIGNS)
def test_a_warning_about_steps_keeps_its_kind(kind):
    assert internals.warnings_of_steps(CONFIG, [HEALTHY] * 20 + [HEALTHY | SIGNS[kind]] * 20) == [kind]


def test_the_warning_about_a_falling_judge_keeps_its_kind():
    ones = np.ones((64, 1))
    evaluations = [(step * ones, {"taste": -step * ones}) for step in range(3)]
    assert internals.warnings_of_evaluations(CONFIG, evaluations) == ["reward_gamed"]
