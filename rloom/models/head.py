"""The output layer, computed a chunk of tokens at a time so that no [tokens, vocabulary] tensor exists."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

LOGITS_PER_CHUNK = 2**25


@dataclass(frozen=True)
class LogitRule:
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap) / temperature, in fp32."""

    temperature: float
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float) -> "LogitRule":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(temperature, scale, getattr(text, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = hidden.to(weight.dtype) @ weight.T
        logits = (logits if bias is None else logits.add_(bias)).float()
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the logits by the linear layer's output."""
        flattening = 1.0 if self.cap is None else 1 - (logits * (self.temperature / self.cap)).square()
        return flattening * (self.scale / self.temperature)


def pick(logits: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary], [tokens] -> each target's log-prob, and the entropy there (0 unless asked for)."""
    logprobs = logits.log_softmax(dim=-1)
    picked = logprobs.gather(1, targets[:, None]).squeeze(1)
    with torch.no_grad():
        return picked, -logprobs.exp().mul_(logprobs).nansum(dim=-1) if entropy else torch.zeros_like(picked)


class _ChunkedLogprobs(torch.autograd.Function):
    """Keeps only the hidden states, and computes each chunk's logits again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        chunks = [pick(rule.logits(hidden[at], weight, bias), targets[at], entropy) for at in _chunks(hidden, weight)]
        logprobs, entropies = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule = rule
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for at in _chunks(hidden, weight):
            logits = ctx.rule.logits(hidden[at], weight, bias)
            # d log p(target) / d logits = one_hot(target) - softmax(logits)
            by_logits = logits.softmax(dim=-1)
            by_logits[torch.arange(len(logits), device=logits.device), targets[at]] -= 1
            by_logits *= -upstream[at, None] * ctx.rule.slope(logits)
            if by_bias is not None:
                by_bias += by_logits.sum(dim=0)
            by_logits = by_logits.to(weight.dtype)
            by_hidden[at] = by_logits @ weight
            if by_weight is not None and weight.dtype == torch.float32:
                by_weight.addmm_(by_logits.T, hidden[at].float())
            elif by_weight is not None:
                by_weight += by_logits.T @ hidden[at].to(weight.dtype)
        return by_hidden, by_weight, by_bias, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, LOGITS_PER_CHUNK // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class ChunkedHead(nn.Module):
    """Shares its parameters with the model's output layer.

    As a module of its own, it has ZeRO-3 gather them once per pass, however many chunks each rank has.
    """

    def __init__(self, linear: nn.Linear, rule: LogitRule) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.rule = rule

    def forward(self, hidden: Tensor, targets: Tensor, *, entropy: bool) -> tuple[Tensor, Tensor]:
        return _ChunkedLogprobs.apply(hidden, self.weight, self.bias, targets, self.rule, entropy)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.rule.logits(hidden, self.weight, self.bias)
