import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rloom.algorithms.rl import objective
from rloom.algorithms.rl.batch import mini_batches
from rloom.config.rloo import RlooConfig

NAN = np.nan
CONFIG = RlooConfig.model_construct(epsilon=0.2, epsilon_high=0.3)


def leave_one_out(scores):
    return objective.rloo_advantages(scores, np.zeros_like(scores), beta=0.1)


def test_the_kl_penalty_is_part_of_the_return():
    advantages = objective.rloo_advantages(np.array([[1.0, 1.0]]), np.array([[4.0, 0.0]]), beta=0.5)
    np.testing.assert_array_equal(advantages, [[-2, 2]])


def test_an_unscored_sample_stays_out_of_the_baseline():
    np.testing.assert_array_equal(leave_one_out(np.array([[-1.0, -3.0, NAN]])), [[2, -2, NAN]])


def test_a_lone_scored_sample_has_no_advantage():
    assert np.isnan(leave_one_out(np.array([[5.0, NAN, NAN], [NAN, NAN, NAN]]))).all()


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=8))
def test_advantages_follow_their_definition(returns):
    expected = [r - np.mean(returns[:n] + returns[n + 1 :]) for n, r in enumerate(returns)]
    np.testing.assert_allclose(leave_one_out(np.array([returns]))[0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.6, 0), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0), (0.5, 2, -1, -1)],
)
def test_the_loss_is_clipped_only_where_the_ratio_has_moved_in_the_advantages_direction(ratio, advantage, loss, slope):
    """The sequence has two tokens, of which the second has half the importance weight, and one that is masked."""
    old, mask = torch.tensor([[-1.0, -2.0, -3.0]]), torch.tensor([[True, True, False]])
    now = (old + torch.tensor([[0.25, 0.75, 5.0]]) * torch.tensor(ratio).log()).requires_grad_()
    weights, advantages = torch.tensor([[1.0, 0.5, 1.0]]), torch.full((1, 3), float(advantage))
    per_token = objective.rloo_loss(objective.LossInputs(now, old, None, old, weights, advantages, None, mask, CONFIG))
    [actual] = objective.masked_sum(per_token, mask)
    actual.backward()
    assert [actual.item(), *now.grad[0].tolist()] == pytest.approx([loss, slope, slope / 2, 0], rel=1e-5)


def test_mini_batches_hold_each_sample_once():
    parts = mini_batches(np.ones((2, 5), bool), 3)
    assert [part.sum() for part in parts] == [4, 3, 3]
    assert (np.sum(parts, axis=0) == 1).all()
