"""The reward model's loss and metrics, as functions of scores. Texts are numbered through all rows."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rloom.algorithms.preferences.pairs import Pairs, Values, accuracy_interval, calibration_error, credit
from rloom.config.reward import LossSettings


def ranking_loss(scores: Tensor, pairs: Pairs, settings: LossSettings) -> Tensor:
    """Compute the Bradley-Terry loss over all pairs, with a term that centres the scores.

    It is mean(-weight * log sigmoid(better - worse - margin)) + centring * mean((better + worse)^2).
    """
    better, worse = (scores[torch.tensor(index, device=scores.device)] for index in (pairs.better, pairs.worse))
    weight = np.where(pairs.apo, settings.apo_loss_coeff / settings.apo_sample_num, settings.rm_kl_coeff)
    ranking = -scores.new_tensor(weight) * logsigmoid(better - worse - scores.new_tensor(pairs.margin))
    return ranking.mean() + (settings.center_rewards_coefficient or 0.0) * (better + worse).square().mean()


def step_metrics(scores: Values, pairs: Pairs, settings: LossSettings) -> dict[str, float]:
    """Compute a training step's metrics, under TRL's names."""
    gaps = scores[pairs.better] - scores[pairs.worse]
    return {
        "loss": float(ranking_loss(torch.tensor(scores), pairs, settings)),
        "accuracy": float(credit(gaps).mean()),
        "pairs": len(gaps),
        "ties": int((gaps == 0).sum()),
        "margin": float(gaps.mean()),
        "mean_reward": float(scores.mean()),
        "min_reward": float(scores.min()),
        "max_reward": float(scores.max()),
    }


def evaluation_metrics(scores: Values, lengths: Values, pairs: Pairs, settings: LossSettings) -> dict[str, float]:
    """Compute a step's metrics, plus the accuracy's interval, the calibration error and the bias for length."""
    gaps = scores[pairs.better] - scores[pairs.worse]
    low, high = accuracy_interval(credit(gaps), pairs.row)
    return step_metrics(scores, pairs, settings) | {
        "accuracy_low": low,
        "accuracy_high": high,
        "ece": calibration_error(gaps),
        "length_correlation": correlation(scores, lengths),
        "longer_wins_accuracy": float(credit(lengths[pairs.better] - lengths[pairs.worse]).mean()),
    }


def correlation(first: Values, second: Values) -> float:
    """Return Pearson's correlation, or NaN if either input is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else math.nan
