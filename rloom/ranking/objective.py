"""The reward model's loss, as a function of scores. Texts are numbered through all rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rloom.config.reward import LossSettings
from rloom.ranking.pairs import Pairs


def ranking_loss(scores: Tensor, pairs: Pairs, settings: LossSettings) -> Tensor:
    """mean(-weight * log sigmoid(better - worse - margin)) + centring * mean((better + worse)^2), over all pairs."""
    better, worse = (scores[torch.tensor(index, device=scores.device)] for index in (pairs.better, pairs.worse))
    weight = np.where(pairs.apo, settings.apo_loss_coeff / settings.apo_sample_num, settings.rm_kl_coeff)
    ranking = -scores.new_tensor(weight) * logsigmoid(better - worse - scores.new_tensor(pairs.margin))
    return ranking.mean() + (settings.center_rewards_coefficient or 0.0) * (better + worse).square().mean()
