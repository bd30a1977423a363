"""DPO's losses and metrics, as pure functions of each response's log-prob. Responses are numbered through all rows.

h = log pi - log pi_ref, summed over a response. A pair's margin is h(chosen) - h(rejected).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from rloom.algorithms.preferences.pairs import Pairs, Values
from rloom.config.dpo import DpoSettings


class Side(NamedTuple):
    """The chosen or the rejected response of each pair: [pairs] each."""

    logps: Tensor
    h: Tensor
    lengths: Tensor


def sigmoid_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """-log sigmoid(beta margin)."""
    return -logsigmoid(settings.beta * (chosen.h - rejected.h)).mean()


def sigmoid_norm_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """The same, with each h divided by its length."""
    return -logsigmoid(settings.beta * (chosen.h / chosen.lengths - rejected.h / rejected.lengths)).mean()


def ipo_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """(margin - 1 / (2 beta))^2, with each h divided by its length."""
    return (chosen.h / chosen.lengths - rejected.h / rejected.lengths - 1 / (2 * settings.beta)).square().mean()


def hinge_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """max(0, 1 - beta margin)."""
    return (1 - settings.beta * (chosen.h - rejected.h)).relu().mean()


def robust_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """The sigmoid loss, corrected for a share e of pairs in the wrong order: ((1 - e) loss - e reversed) / (1 - 2e)."""
    as_given, reverse = sigmoid_loss(chosen, rejected, settings), sigmoid_loss(rejected, chosen, settings)
    noise = settings.label_smoothing
    return ((1 - noise) * as_given - noise * reverse) / (1 - 2 * noise)


def sft_loss(chosen: Side, rejected: Side, settings: DpoSettings) -> Tensor:
    """The mean negative log-likelihood of all chosen tokens."""
    return -chosen.logps.sum() / chosen.lengths.sum()


LOSSES: dict[str, Callable[[Side, Side, DpoSettings], Tensor]] = {
    "sigmoid": sigmoid_loss,
    "sigmoid_norm": sigmoid_norm_loss,
    "ipo": ipo_loss,
    "hinge": hinge_loss,
    "robust": robust_loss,
    "sft": sft_loss,
}


def dpo_loss(logps: Tensor, ref_logps: Tensor, lengths: Tensor, pairs: Pairs, settings: DpoSettings) -> Tensor:
    """Add up the run's losses, each a mean over all pairs. The tensors are [responses]."""
    indices = (torch.tensor(index, device=logps.device) for index in (pairs.better, pairs.worse))
    chosen, rejected = (Side(logps[index], (logps - ref_logps)[index], lengths[index]) for index in indices)
    weights = settings.loss_weights or [1.0] * len(settings.loss_type)
    losses = [LOSSES[name](chosen, rejected, settings) for name in settings.loss_type]
    return logps.new_tensor(weights) @ torch.stack(losses)


@dataclass(frozen=True)
class ResponseSums:
    """Sums over the tokens of each response, [responses] each."""

    logps: Values
    tokens: Values
    entropy: Values
    likeliest: Values  # the tokens that were the policy's first choice
    mean_logits: Values
    ref_logps: Values

    def rewards(self, beta: float) -> Values:
        """Return the implicit rewards, beta h."""
        return beta * (self.logps - self.ref_logps)


def dpo_metrics(sums: ResponseSums, pairs: Pairs, settings: DpoSettings) -> dict[str, float]:
    """Compute the metrics of a step or of an evaluation, under TRL's names. A response counts once for each pair."""
    rewards, chosen, both = sums.rewards(settings.beta), pairs.better, np.append(pairs.better, pairs.worse)
    logps, ref_logps, lengths = map(torch.tensor, (sums.logps, sums.ref_logps, sums.tokens))
    margins = rewards[pairs.better] - rewards[pairs.worse]

    def per_token(values: Values, responses: NDArray[np.int64]) -> float:
        return float(values[responses].sum() / sums.tokens[responses].sum())

    metrics = {
        "loss": float(dpo_loss(logps, ref_logps, lengths, pairs, settings)),
        "pairs": len(margins),
        "rewards/accuracies": float((margins > 0).mean()),
        "rewards/margins": float(margins.mean()),
        "entropy": per_token(sums.entropy, both),
        "mean_token_accuracy": per_token(sums.likeliest, chosen),
        "nll/chosen": per_token(-sums.logps, chosen),
        "nll/reference": per_token(-sums.ref_logps, chosen),
    }
    for side, responses in (("chosen", pairs.better), ("rejected", pairs.worse)):
        metrics[f"rewards/{side}"] = float(rewards[responses].mean())
        metrics[f"logps/{side}"] = float(sums.logps[responses].mean())
        metrics[f"logits/{side}"] = per_token(sums.mean_logits, responses)
    return metrics
