import math
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import EarlyStoppingCallback

from rloom.config.outputs import SavingSettings
from rloom.errors import UserError
from rloom.runs.state import WITHOUT_GAIN, BestMetric


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("threshold", [0, 0.25])
def test_patience_runs_as_in_transformers(sign, threshold):
    values = sign * (np.arange(60) / 10 + np.random.default_rng(0).normal(0, 0.3, 60)).round(1)
    theirs, summary, pick = EarlyStoppingCallback(3, threshold), {}, max if sign > 0 else min
    for step, value in enumerate(values):
        state = SimpleNamespace(best_metric=pick(values[:step], default=None))
        theirs.check_metric_value(SimpleNamespace(greater_is_better=sign > 0), state, None, value)
        summary |= BestMetric("eval_x", sign).updated(summary, step, value, threshold)
        assert summary[WITHOUT_GAIN] == theirs.early_stopping_patience_counter
        assert summary["best_step"] == np.argmax(sign * values[: step + 1])


def test_a_figure_that_is_not_a_number_is_never_the_best():
    assert BestMetric("eval_x").updated({}, 1, math.nan, 0) == {WITHOUT_GAIN: 1}


@pytest.mark.parametrize(
    ("settings", "best_metric"),
    [
        ({}, BestMetric("eval_accuracy")),
        ({"metric_for_best_model": "loss"}, BestMetric("eval_loss", -1)),
        ({"metric_for_best_model": "eval_margin"}, BestMetric("eval_margin")),
        ({"metric_for_best_model": "ties", "greater_is_better": False}, BestMetric("eval_ties", -1)),
    ],
)
def test_the_user_may_name_another_goal(settings, best_metric):
    assert BestMetric("eval_accuracy").with_overrides(SavingSettings(**settings)) == best_metric


def test_a_mistyped_goal_is_offered_the_nearest_figure():
    with pytest.raises(UserError, match="Did you mean `eval_loss`"):
        BestMetric("eval_los").value_in({"eval_loss": 1.0, "eval_perplexity": 2.7})
