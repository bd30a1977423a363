import math

import pytest

from rloom.algorithms.rl.state import next_beta
from rloom.config.rloo import ObjectiveSettings

CONFIG = ObjectiveSettings(beta=0.05, target_kl=10)


@pytest.mark.parametrize(("kl", "factor"), [(10, 1), (11, 1.01), (9, 0.99), (50, 1.02), (-3, 0.98), (math.nan, 1)])
def test_beta_moves_in_proportion_to_the_clipped_error(kl, factor):
    assert next_beta(0.2, kl, CONFIG) == pytest.approx(0.2 * factor)
    assert next_beta(0.2, kl, ObjectiveSettings()) == 0.2


@pytest.mark.parametrize(("pull", "settled"), [(2, 0.2), (0.1, 0.01), (0, 0.0005), (1e9, 5)])
def test_beta_settles_where_kl_meets_the_target_or_at_a_bound(pull, settled):
    beta = CONFIG.beta
    for _ in range(500):
        beta = next_beta(beta, pull / beta, CONFIG)
    assert beta == pytest.approx(settled)
