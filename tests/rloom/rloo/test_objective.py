import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rloom.rloo import objective

NAN = np.nan


def test_an_unscored_sample_stays_out_of_the_baseline():
    np.testing.assert_array_equal(objective.leave_one_out(np.array([[-1.0, -3.0, NAN]])), [[2, -2, NAN]])


def test_a_lone_scored_sample_has_no_advantage():
    assert np.isnan(objective.leave_one_out(np.array([[5.0, NAN, NAN], [NAN, NAN, NAN]]))).all()


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=8))
def test_advantages_follow_their_definition(returns):
    expected = [r - np.mean(returns[:n] + returns[n + 1 :]) for n, r in enumerate(returns)]
    np.testing.assert_allclose(objective.leave_one_out(np.array([returns]))[0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.6, 0), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0), (0.5, 2, -1, -1)],
)
def test_the_loss_is_clipped_only_where_the_ratio_has_moved_in_the_advantages_direction(ratio, advantage, loss, slope):
    log_ratio = torch.tensor(ratio).log().requires_grad_()
    actual = objective.clipped_loss(log_ratio, torch.tensor(advantage), 0.2, 0.3)
    actual.backward()
    assert (actual.item(), log_ratio.grad.item()) == pytest.approx((loss, slope))


def test_mini_batches_hold_each_sample_once():
    parts = objective.mini_batches((2, 5), 3)
    assert [part.sum() for part in parts] == [4, 3, 3]
    assert (np.sum(parts, axis=0) == 1).all()
