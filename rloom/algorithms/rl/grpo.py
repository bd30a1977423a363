"""The GRPO family's losses, as pure functions on [sequences, tokens], and the objective that adds them up.

    loss = sum over tokens of c * (W * l + beta * kl) - entropy_coef * the mean entropy
        + router_aux_loss_coef * the mean load-balancing loss

r = pi / pi_old, A is the advantage, W the importance weight, and c one over the loss's divisor.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rloom.algorithms.rl import advantages as group_advantages
from rloom.algorithms.rl.batch import Batch
from rloom.algorithms.rl.objective import (
    DIVISORS,
    LOSSES,
    LossInputs,
    Objective,
    UpdateSize,
    checked_losses,
    clip_range,
    masked_sum,
    register_loss,
)
from rloom.config.grpo import GrpoConfig
from rloom.errors import RunError
from rloom.records import PerSample, SampleMask
from rloom.rewards.lookup import load_function, name_of, users_traceback


def ratio(inputs: LossInputs) -> Tensor:
    """Each token's r, or for GSPO the geometric mean over its completion."""
    log_ratio = inputs.logprobs - inputs.old_logprobs
    if inputs.config.importance_sampling_level == "sequence":
        log_ratio = (masked_sum(log_ratio, inputs.mask) / _lengths(inputs))[:, None].expand_as(log_ratio)
    return log_ratio.exp()


@register_loss("dapo", divisor="tokens")
@register_loss("grpo", divisor="own_length")
@register_loss("dr_grpo", divisor="max_length")
def clipped_loss(inputs: LossInputs) -> Tensor:
    """PPO's loss, -min(min(r, delta) A, clip(r) A)."""
    r, config = ratio(inputs), inputs.config
    capped = r if config.delta is None else r.clamp(max=config.delta)
    loss = -torch.minimum(capped * inputs.advantages, r.clamp(*clip_range(config)) * inputs.advantages)
    return inputs.importance_weights * loss


@register_loss("cispo", divisor="tokens")
def cispo_loss(inputs: LossInputs) -> Tensor:
    """-min(r, cap) A log pi, where the capped ratio is a constant, so that every token keeps a gradient."""
    weights = ratio(inputs).detach().clamp(max=inputs.config.cispo_cap)
    return inputs.importance_weights * -weights * inputs.advantages * inputs.logprobs


@register_loss("sapo", divisor="own_length")
def sapo_loss(inputs: LossInputs) -> Tensor:
    """-A (4 / t) sigmoid(t (r - 1)), a smooth gate whose temperature t depends on the sign of A."""
    config, advantages = inputs.config, inputs.advantages
    temperature = torch.full_like(advantages, config.sapo_temperature_neg)
    temperature = temperature.masked_fill(advantages > 0, config.sapo_temperature_pos)
    return inputs.importance_weights * -advantages * 4 / temperature * (temperature * (ratio(inputs) - 1)).sigmoid()


def kl_estimate(inputs: LossInputs) -> Tensor:
    """Schulman's estimate e^-d + d - 1 of each token's KL, with d = log pi - log pi_ref; times r if it is corrected."""
    assert inputs.ref_logprobs is not None
    difference = inputs.logprobs - inputs.ref_logprobs
    estimate = (-difference).expm1() + difference
    return (
        estimate * (inputs.logprobs - inputs.old_logprobs).exp() if inputs.config.use_bias_correction_kl else estimate
    )


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, config: GrpoConfig) -> Tensor:
    """W: pi_old / pi_sampler of each token or of its whole completion, cut to its limits or 0 beyond them."""
    level, _, treatment = config.vllm_importance_sampling_mode.partition("_")
    log_ratio = old_logprobs - sampler_logprobs
    weights = (masked_sum(log_ratio, mask)[:, None].expand_as(log_ratio) if level == "sequence" else log_ratio).exp()
    limited = weights.clamp(config.vllm_importance_sampling_clip_min, config.importance_cap)
    return limited if treatment == "truncate" else torch.where(limited == weights, weights, 0.0)


class GrpoObjective(Objective):
    """The objective of `rloom grpo`. Its advantages come with the scores, and its KL is a term of the loss."""

    config: GrpoConfig
    has_kl_in_the_reward = False
    statistics = ("kl", "low", "high", "aux_loss")

    def __init__(self, config: GrpoConfig, sources: Mapping[str, bytes] | None = None) -> None:
        """`sources` hold the text of the user's `loss_func`, as the coordinator read it."""
        super().__init__(config)
        self._divisor = DIVISORS[config.loss_type]
        self._users_loss = config.loss_func and load_function(config.loss_func, sources, "loss_func")
        self.is_off_policy &= config.vllm_importance_sampling_correction
        self.is_proportional = config.is_proportional_to_advantages
        self.streams &= config.group_by_group()
        self.needs_entropy = bool(config.entropy_coef or config.loss_func)
        self.needs_router_losses = bool(config.router_aux_loss_coef)

    def needing_a_pass(self, batch: Batch) -> SampleMask:
        if not (self.is_proportional and self.config.skip_flat_groups):
            return batch.trained
        return batch.trained & (np.nan_to_num(self.advantages(batch)) != 0)

    def advantages(self, batch: Batch, kl: PerSample | None = None) -> PerSample:
        assert batch.advantages is not None
        return batch.advantages

    def scale(self, batch: Batch, advantages: PerSample) -> float:
        return group_advantages.step_scale(batch.scores[batch.kept], advantages[batch.kept], self.config)

    def importance_weights(self, old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor) -> Tensor:
        return sampler_correction(old_logprobs, sampler_logprobs, mask, self.config)

    def divisor(self, size: UpdateSize) -> int:
        sequences, tokens, length = size.sequences, size.tokens, self.config.max_completion_length
        return max(1, {"tokens": tokens, "own_length": sequences, "max_length": sequences * length}[self._divisor])

    def token_losses(self, inputs: LossInputs, beta: float, size: UpdateSize) -> Tensor:
        losses = self.policy_losses(inputs)
        if beta and inputs.ref_logprobs is not None:
            losses = losses + beta * kl_estimate(inputs)
        if self._divisor == "own_length":
            losses = losses / _lengths(inputs)[:, None]
        if self.config.entropy_coef:
            assert inputs.entropy is not None
            losses = losses - self.config.entropy_coef * self.divisor(size) / max(1, size.tokens) * inputs.entropy
        if coefficient := self.config.router_aux_loss_coef:
            losses = losses + coefficient * self.divisor(size) / max(1, size.sequences) * _router_losses(inputs)
        return losses

    @torch.no_grad()
    def token_statistics(self, inputs: LossInputs) -> list[Tensor]:
        r, advantages = ratio(inputs), inputs.advantages
        low, high = (0.0, self.config.cispo_cap) if self.config.loss_type == "cispo" else clip_range(self.config)
        kl = torch.zeros_like(r) if inputs.ref_logprobs is None else kl_estimate(inputs)
        clipped = (r < low) & (advantages < 0), (r > high) & (advantages > 0)
        return [kl, *(tokens.double() for tokens in clipped), _router_losses(inputs)]

    def update_metrics(
        self, batch: Batch, part: SampleMask, log_ratio: PerSample, advantages: PerSample, sums: Mapping[str, PerSample]
    ) -> dict[str, float]:
        lengths = np.where(batch.trained, batch.lengths, 0)[part]
        kl, low, high, aux_loss = (sums[name][part] for name in self.statistics)
        shares = [count / np.maximum(1, lengths) for count in (low, high)]
        if self.config.importance_sampling_level == "sequence":
            low_mean, high_mean = (share.sum() / max(1, len(share)) for share in shares)
        else:
            low_mean, high_mean = (count.sum() / max(1, lengths.sum()) for count in (low, high))
        metrics = {"kl": kl.sum() / max(1, lengths.sum())} if batch.has_reference else {}
        if self.needs_router_losses:
            metrics["aux_loss"] = aux_loss.sum() / max(1, np.count_nonzero(lengths))
        if self._users_loss or self.config.loss_type == "sapo":
            return metrics
        if self.config.loss_type == "cispo":
            return metrics | {"cispo_clip_ratio": high_mean}
        return metrics | {
            "clip_ratio/low_mean": low_mean,
            "clip_ratio/low_min": min(shares[0][lengths > 0], default=0.0),
            "clip_ratio/high_mean": high_mean,
            "clip_ratio/high_max": max(shares[1], default=0.0),
            "clip_ratio/region_mean": low_mean + high_mean,
        }

    def masked_loss(self, batch: Batch, part: SampleMask, advantages: PerSample) -> float:
        return 0.0

    def policy_losses(self, inputs: LossInputs) -> Tensor:
        """Return W * l for each token."""
        return checked_losses(self._unchecked_losses(inputs), inputs)

    def _unchecked_losses(self, inputs: LossInputs) -> Tensor:
        if not self._users_loss:
            return LOSSES[self.config.loss_type](inputs)
        if not len(inputs.mask):  # a rank with nothing to do keeps in step with the others
            return inputs.logprobs
        try:
            return self._users_loss(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(
                f"The loss function `{name_of(self._users_loss)}` raised:\n{users_traceback(error)}"
            ) from None


def _router_losses(inputs: LossInputs) -> Tensor:
    """Each sequence's load-balancing loss, shared out evenly over its tokens."""
    if inputs.router_losses is None:
        return torch.zeros_like(inputs.logprobs)
    return (inputs.router_losses / _lengths(inputs))[:, None].expand_as(inputs.logprobs)


def _lengths(inputs: LossInputs) -> Tensor:
    return inputs.mask.sum(dim=1).clamp(min=1)
