"""The reward model's loss, as a function of scores. Texts are numbered through all rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from rloom.config.reward import LossSettings
from rloom.records import Ranking


@dataclass(frozen=True)
class Pairs:
    """Every two texts of a row whose scores differ. Each field has one entry per pair."""

    better: NDArray[np.int64]
    worse: NDArray[np.int64]
    row: NDArray[np.int64]
    margin: NDArray[np.float64]
    apo: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: Iterable[Ranking]) -> "Pairs":
        indices, margins, apo, first = [], [], [], 0
        for row in rows:
            indices.append(first + np.argwhere(np.greater.outer(row.scores, row.scores)))
            margins.append(row.margin)
            apo.append(row.apo)
            first += len(row.scores)
        owner = np.repeat(np.arange(len(indices)), [len(pairs) for pairs in indices])
        better, worse = np.concatenate(indices).T
        return cls(better, worse, owner, np.array(margins, dtype=float)[owner], np.array(apo)[owner])


def ranking_loss(scores: Tensor, pairs: Pairs, settings: LossSettings) -> Tensor:
    """mean(-weight * log sigmoid(better - worse - margin)) + centring * mean((better + worse)^2), over all pairs."""
    better, worse = (scores[torch.tensor(index, device=scores.device)] for index in (pairs.better, pairs.worse))
    weight = np.where(pairs.apo, settings.apo_loss_coeff / settings.apo_sample_num, settings.rm_kl_coeff)
    ranking = -scores.new_tensor(weight) * logsigmoid(better - worse - scores.new_tensor(pairs.margin))
    return ranking.mean() + (settings.center_rewards_coefficient or 0.0) * (better + worse).square().mean()
