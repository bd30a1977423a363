"""The reward model's loss and metrics, as functions of scores. Texts are numbered through all rows."""

import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from rloom.algorithms.reward_model.pairs import Pairs, Values, calibration_error
from rloom.config.reward import LossSettings

_Z = NormalDist().inv_cdf(0.975)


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


def credit(gaps: Values) -> Values:
    """Return 1 for a pair in the right order and 0 for one in the wrong order. A tie is a coin toss, and gets half."""
    return (np.sign(gaps) + 1) / 2


def accuracy_interval(credits: Values, rows: NDArray[np.int64]) -> tuple[float, float]:
    """Compute Wilson's 95% interval of the accuracy.

    The pairs of a list are not independent, so they count for as many as their variance says. That number lies between
    the count of rows and the count of pairs.
    """
    share, count = float(credits.mean()), len(credits)
    variance = float(np.square(np.bincount(rows, credits - share)).sum()) / count**2
    n = min(count, max(len(np.unique(rows)), share * (1 - share) / variance if variance else 0))
    centre, reach = share + _Z**2 / (2 * n), _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + _Z**2 / n)), min(1.0, (centre + reach) / (1 + _Z**2 / n))


def correlation(first: Values, second: Values) -> float:
    """Return Pearson's correlation, or NaN if either input is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else math.nan
