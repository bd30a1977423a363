"""The maths of RL as pure functions: advantages from scores, and losses from per-token log-probs.

This holds RLOO (Ahmadian et al. 2024) and what it shares with the GRPO family of `grpo.py`. Arrays are
[groups, samples], where NaN marks an unscored sample. Tensors are [sequences, tokens].
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rloom.algorithms.rl.batch import Batch
from rloom.config.rloo import RlooConfig
from rloom.engine.dispatch import Microbatch
from rloom.errors import RunError
from rloom.models.head import HeadColumns
from rloom.models.logprobs import LogprobOutput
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
    """The per-token values of a micro-batch: [sequences, tokens] in float64. `logprobs` has the gradient."""

    logprobs: Tensor  # log pi, of the policy now
    old_logprobs: Tensor  # log pi_old, of the policy before the step's first update
    ref_logprobs: Tensor | None  # None without a reference
    sampler_logprobs: Tensor
    importance_weights: Tensor  # for completions that older weights or vLLM sampled, and otherwise 1
    advantages: Tensor
    entropy: Tensor | None  # it has a gradient, and is never None, with `entropy_coef` or `loss_func`
    mask: Tensor  # the loss mask
    config: Any  # the run's
    router_losses: Tensor | None = None  # [sequences]: the load-balancing losses of a mixture of experts
    divergence: Tensor | None = None  # from the teacher's distribution, with `distill_top_k`


# A loss function returns each token's loss. `Learner` masks them, adds them up and divides by the loss's divisor:
# RLOO's by the update's sequences; the others by its tokens, or by its sequences times their own or the longest length.
LossFunction = Callable[[LossInputs], Tensor]
Divisor = Literal["sequences", "tokens", "own_length", "max_length"]
LOSSES: dict[str, LossFunction] = {}
DIVISORS: dict[str, Divisor] = {}


def register_loss(name: str, divisor: Divisor = "sequences") -> Callable[[LossFunction], LossFunction]:
    """Return a decorator that registers a loss as a value of `loss_type`: of `rloo` by default, and else of `grpo`."""

    def register(function: LossFunction) -> LossFunction:
        LOSSES[name], DIVISORS[name] = function, divisor
        return function

    return register


@register_loss("rloo")
def rloo_loss(inputs: LossInputs) -> Tensor:
    """Compute the clipped loss -min(rA, clip(r) A).

    There is one ratio r = pi / pi_old for a whole sequence, and the loss is shared out evenly over its tokens.
    """
    constant = inputs.logprobs.detach()
    logprobs = constant + inputs.importance_weights * (inputs.logprobs - constant)  # they weight only the gradient
    ratio = masked_sum(logprobs - inputs.old_logprobs, inputs.mask).exp()[:, None]
    loss = -torch.minimum(ratio * inputs.advantages, ratio.clamp(*clip_range(inputs.config)) * inputs.advantages)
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
    shares = {"low": low, "high": high, "region": low | high}
    return {f"clip_ratio/{name}_mean": clipped.sum() / max(1, len(ratio)) for name, clipped in shares.items()}


def checked_losses(losses: Any, inputs: LossInputs) -> Tensor:
    """Refuse losses of another shape, whose broadcasting would count a sequence's loss once for each token."""
    if not isinstance(losses, Tensor) or losses.shape != inputs.mask.shape:
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise RunError(f"A loss must have the shape {tuple(inputs.mask.shape)}, one value for each token: {found}")
    if not losses.requires_grad:
        raise RunError("The loss has no gradient. Compute it from `inputs.logprobs`, and do not detach it.")
    return losses


@dataclass(frozen=True)
class UpdateSize:
    """The sequences and the trained tokens of an update, over all ranks."""

    sequences: int
    tokens: int


class Objective:
    """RLOO's objective, as the choices that `Learner` asks for. `GrpoObjective` makes others."""

    has_kl_in_the_reward = True  # so a group's advantages need the log-probs of all of its samples
    is_proportional = True  # to the advantages, so that a factor on those can be applied to the finished gradient
    needs_entropy = False  # in every pass, and with its gradient
    needs_router_losses = False
    statistics: Sequence[str] = ()  # the names of `token_statistics`

    def __init__(self, config: RlooConfig) -> None:
        self.config = config
        self.is_off_policy = config.has_stale_samples or config.rollout.engine == "vllm"
        self.streams = config.updates_per_step == 1  # a group's gradient can be taken before the step is whole

    def needing_a_pass(self, batch: Batch) -> SampleMask:
        return batch.trained

    def advantages(self, batch: Batch, kl: PerSample | None = None) -> PerSample:
        """Return the advantages before `scale`, given each completion's KL to the reference."""
        assert kl is not None
        return rloo_advantages(np.where(batch.kept, batch.scores, np.nan), kl, batch.beta)

    def scale(self, batch: Batch, advantages: PerSample) -> float:
        """Return the factor on the advantages of a whole step."""
        return normalising_scale(advantages) if self.config.normalize_advantages else 1.0

    def importance_weights(self, old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor) -> Tensor:
        return importance_weights(old_logprobs, sampler_logprobs, self.config.importance_cap)

    def divisor(self, size: UpdateSize) -> int:
        """Return what the summed loss of an update is divided by."""
        return max(1, size.sequences)

    def columns(self, microbatch: Microbatch, device: torch.device) -> HeadColumns | None:
        """Say what a training pass is to return beside the log-probs."""
        return None

    def with_teacher(self, inputs: LossInputs, output: LogprobOutput, microbatch: Microbatch) -> LossInputs:
        """Add what the loss takes from a teacher."""
        return inputs

    def token_losses(self, inputs: LossInputs, beta: float, size: UpdateSize) -> Tensor:
        return checked_losses(LOSSES[self.config.loss_type](inputs), inputs)

    def token_statistics(self, inputs: LossInputs) -> list[Tensor]:
        """Return the per-token values whose sums over each completion `update_metrics` needs."""
        return []

    def update_metrics(
        self, batch: Batch, part: SampleMask, log_ratio: PerSample, advantages: PerSample, sums: Mapping[str, PerSample]
    ) -> dict[str, float]:
        return clip_metrics(log_ratio[part], advantages[part], self.config)

    def masked_loss(self, batch: Batch, part: SampleMask, advantages: PerSample) -> float:
        """Return the loss that is reported for the completions that are masked. TRL counts them at a ratio of 1."""
        return -advantages[part & ~batch.trained].sum() / max(1, part.sum())
