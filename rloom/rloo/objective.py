"""The maths of RLOO (Ahmadian et al. 2024). Arrays are [groups, samples]; NaN marks an unscored sample."""

import numpy as np
import torch
from torch import Tensor

from rloom.records import PerSample, SampleMask


def leave_one_out(returns: PerSample) -> PerSample:
    """A = R - the mean R of the group's other scored samples. NaN where there is no R, or no other."""
    others = (~np.isnan(returns)).sum(axis=1, keepdims=True) - 1
    total = np.nansum(returns, axis=1, keepdims=True)
    return returns - (total - returns) / np.where(others > 0, others, np.nan)


def normalising_scale(advantages: PerSample) -> float:
    """1 / (std(A) + 1e-4) over the step. Leave-one-out advantages have mean 0, so this standardises them."""
    defined = advantages[~np.isnan(advantages)]
    return 1 / (float(defined.std(ddof=1)) + 1e-4) if len(defined) else 1.0


def clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """-min(rA, clip(r, 1 - low, 1 + high) A) for each sequence, with r = exp(log_ratio)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def clipped(log_ratio: PerSample, advantages: PerSample, low: float, high: float) -> tuple[SampleMask, SampleMask]:
    """The sequences that the lower and the upper bound leave without a gradient."""
    ratio = np.exp(log_ratio)
    return (ratio < 1 - low) & (advantages < 0), (ratio > 1 + high) & (advantages > 0)


def mini_batches(shape: tuple[int, ...], count: int) -> list[SampleMask]:
    """The step's samples, in order, cut into `count` nearly equal parts."""
    size = int(np.prod(shape))
    part = (np.arange(size) * count // size).reshape(shape)
    return [part == number for number in range(count)]
