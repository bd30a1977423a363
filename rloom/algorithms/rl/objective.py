"""The maths of RL as pure functions: advantages from scores, and losses from per-token log-probs.

RLOO is from Ahmadian et al. 2024. Arrays are [groups, samples], where NaN marks an unscored sample. Tensors are
[sequences, tokens].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rloom.config.rloo import RlooConfig
from rloom.records import PerSample, SampleMask


def rloo_advantages(scores: PerSample, kl: PerSample, beta: float) -> PerSample:
    """Compute leave-one-out advantages: A = R - the mean R of the group's other scored samples.

    R = score - beta * KL. A is NaN where the sample has no R, or no other sample of its group has one.
    """
    returns = scores - beta * kl
    others = (~np.isnan(returns)).sum(axis=1, keepdims=True) - 1
    total = np.nansum(returns, axis=1, keepdims=True)
    return returns - (total - returns) / np.where(others > 0, others, np.nan)


def normalising_scale(advantages: PerSample) -> float:
    """Return 1 / (std(A) + 1e-4) over the step. Leave-one-out advantages have mean 0, so this standardises them."""
    defined = advantages[~np.isnan(advantages)]
    return 1 / (float(defined.std(ddof=1)) + 1e-4) if len(defined) else 1.0


@dataclass(frozen=True)
class LossInputs:
    """The per-token values of a micro-batch: [sequences, tokens] in float64. Only `logprobs` has a gradient."""

    logprobs: Tensor  # log pi, of the policy now
    old_logprobs: Tensor  # log pi_old, of the policy before the step's first update
    ref_logprobs: Tensor | None  # None without a reference
    sampler_logprobs: Tensor
    importance_weights: Tensor  # for completions that older weights or vLLM sampled, and otherwise 1
    advantages: Tensor
    entropy: Tensor | None  # None if a step has several updates
    mask: Tensor  # the loss mask


# A loss function returns each token's loss. `Learner` masks them, and takes the mean over sequences of their sums.
LossFunction = Callable[[LossInputs, RlooConfig], Tensor]
LOSSES: dict[str, LossFunction] = {}


def register_loss(name: str) -> Callable[[LossFunction], LossFunction]:
    """Return a decorator that registers a loss as a value of `loss_type`."""

    def register(function: LossFunction) -> LossFunction:
        LOSSES[name] = function
        return function

    return register


@register_loss("rloo")
def rloo_loss(inputs: LossInputs, config: RlooConfig) -> Tensor:
    """Compute the clipped loss -min(rA, clip(r) A).

    There is one ratio r = pi / pi_old for a whole sequence, and the loss is shared out evenly over its tokens.
    """
    current = inputs.logprobs
    logprobs = current.detach() + inputs.importance_weights * (
        current - current.detach()
    )  # the weights touch only the gradient
    ratio = masked_sum(logprobs - inputs.old_logprobs, inputs.mask).exp()[:, None]
    loss = -torch.minimum(ratio * inputs.advantages, ratio.clamp(*clip_range(config)) * inputs.advantages)
    return loss / inputs.mask.sum(dim=1, keepdim=True)


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Compute the truncated importance weight min(pi_old / pi_sampler, cap) of each token."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum over the masked tokens: [sequences, tokens] -> [sequences]. What the mask leaves out may be NaN."""
    return torch.where(mask, values, 0.0).sum(dim=-1)


def clip_range(config: RlooConfig) -> tuple[float, float]:
    return 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon)


def clip_metrics(log_ratio: PerSample, advantages: PerSample, config: RlooConfig) -> dict[str, float]:
    """Compute the shares of sequences that the lower and the upper bound leave without a gradient."""
    ratio, (lowest, highest) = np.exp(log_ratio), clip_range(config)
    low, high = (ratio < lowest) & (advantages < 0), (ratio > highest) & (advantages > 0)
    return {
        "clip_ratio/low_mean": float(low.mean()),
        "clip_ratio/high_mean": float(high.mean()),
        "clip_ratio/region_mean": float((low | high).mean()),
    }


def mini_batches(shape: tuple[int, ...], count: int) -> list[SampleMask]:
    """Split the step's samples, in order, into `count` nearly equal parts."""
    size = int(np.prod(shape))
    part = (np.arange(size) * count // size).reshape(shape)
    return [part == number for number in range(count)]
