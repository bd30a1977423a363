"""The output layer: fp32 logits, a chunk of the vocabulary at a time so that no [tokens, vocabulary] tensor exists."""

import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from rloom.errors import first_line

log = logging.getLogger(__name__)

LOGITS_PER_CHUNK = 2**25  # this many are also kept for the backward pass, which computes the rest again
_CPU_SHARE = 16  # a CPU's chunks are this many times smaller, so that they stay in its cache
_UPCAST_ELEMENTS = 2**22  # elements of a weight that are cast to fp32 at a time
_TRIAL_TOLERANCE = 1e-4  # of the norm; rounding to bfloat16 gives 2e-3


@dataclass(frozen=True)
class LogitRule:
    """The scale, soft cap and temperature that turn the output layer's result into logits.

    logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap) / temperature, in fp32.
    """

    temperature: float
    scale: float = 1.0
    cap: float | None = None
    entropy_gradient: bool = False  # whether the entropy of the logits is differentiable

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float, entropy_gradient: bool = False) -> "LogitRule":
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(temperature, scale, getattr(text, "final_logit_softcapping", None), entropy_gradient)

    def logits(self, output: Tensor) -> Tensor:
        """Compute the logits from the linear layer's fp32 output, which this overwrites."""
        if self.cap is not None:
            return output.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return output if self.scale == self.temperature else output.mul_(self.scale / self.temperature)

    def flattening(self, logits: Tensor) -> Tensor:
        """Return the soft cap's derivative. Times scale / temperature, it is d logits / d the linear layer's output."""
        assert self.cap is not None
        return 1 - (logits * (self.temperature / self.cap)).square()


class ChunkedHead(nn.Module):
    """An output layer that computes log-probs in chunks. It shares its parameters with the model's own.

    As a module of its own, it has ZeRO-3 gather them once per pass, however many chunks each rank has.
    """

    def __init__(self, output: nn.Linear, rule: LogitRule) -> None:
        super().__init__()
        self.weight, self.bias = output.weight, output.bias
        self.rule = rule

    def forward(self, hidden: Tensor, targets: Tensor, *, entropy: bool) -> tuple[Tensor, Tensor]:
        return _ChunkedLogprobs.apply(
            hidden.to(self.weight.dtype), self.weight, self.bias, targets, self.rule, entropy, torch.is_grad_enabled()
        )


def pick(logits: Tensor, targets: Tensor, entropy: bool, entropy_gradient: bool = False) -> tuple[Tensor, Tensor]:
    """Return each target's log-prob, and the entropy there (0 unless asked for), from [tokens, vocabulary] logits."""
    logprobs = logits.log_softmax(dim=-1)
    picked = logprobs.gather(1, targets[:, None]).squeeze(1)
    if entropy and entropy_gradient:
        return picked, -(logprobs.exp() * logprobs.nan_to_num()).sum(dim=-1)
    with torch.no_grad():
        return picked, -logprobs.exp().mul_(logprobs).nansum(dim=-1) if entropy else torch.zeros_like(picked)


def fp32_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute [tokens, width] @ weight.T + bias without rounding to the inputs' precision. It has no backward pass.

    A logit of 100 has steps of 0.5 in bfloat16, and a cast afterwards would not bring back what is lost.
    """
    if weight.dtype == torch.float32:
        return linear(hidden, weight, bias)
    if fp32_product_obstacle(hidden.device, weight.dtype) is None:
        output = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    else:
        hidden, rows = hidden.float(), max(1, _UPCAST_ELEMENTS // weight.shape[1])
        output = torch.cat([linear(hidden, chunk.float()) for chunk in weight.split(rows)], dim=1)
    return output if bias is None else output.add_(bias)


@cache
def fp32_product_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the device cannot multiply `dtype` matrices into an fp32 one, or None if it can.

    Where it cannot, the matrices are upcast first.
    """
    if device.type != "cuda":
        return "only GPUs have such a product"
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, generator=generator).to(dtype) for rows in (24, 200))
    expected = linear(hidden.float(), weight.float())
    try:
        actual = torch.mm(hidden.to(device), weight.to(device).T, out_dtype=torch.float32).cpu()
    except Exception as error:  # fall back to upcasting, whatever this release of torch raises
        fault = first_line(error)
    else:
        if (actual - expected).norm() <= _TRIAL_TOLERANCE * expected.norm():
            return None
        fault = "its results differ from a float32 product's"
    log.warning("Logits take a slower float32 product, since the mixed-precision one failed its trial: %s", fault)
    return fault


def keep_logits_in_fp32(output: nn.Module) -> None:
    """Make a model's own output layer, inside any wrapper, return `fp32_linear`'s result."""
    for name, layer in output.named_modules():
        if type(layer) is nn.Linear and layer.weight.dtype != torch.float32 and "lora_" not in name:
            layer.forward = partial(_fp32_forward, layer)  # type: ignore[method-assign]


def _fp32_forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    return _Fp32Linear.apply(hidden.flatten(0, -2), layer.weight, layer.bias).unflatten(0, hidden.shape[:-1])


class _Fp32Linear(torch.autograd.Function):
    """`fp32_linear`, with the backward pass of a plain linear layer."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return fp32_linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        rounded, (_, for_weight, for_bias) = upstream.to(weight.dtype), ctx.needs_input_grad
        return rounded @ weight, rounded.T @ hidden if for_weight else None, upstream.sum(dim=0) if for_bias else None


class _ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropies by an online softmax over chunks of the vocabulary.

    With z = a logit - the `top` one so far: mass = sum(e^z), and moment = sum(z e^z).
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        entropy: bool,
        keeps: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.rule, ctx.kept = rule, {}
        picked, mass, moment = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        top = torch.full_like(mass, torch.finfo(torch.float32).min)
        for chunk in _chunks(hidden, weight):
            logits = rule.logits(fp32_linear(hidden, weight[chunk], None if bias is None else bias[chunk]))
            column, in_chunk = _target_columns(targets, chunk)
            picked = torch.where(in_chunk, logits.gather(1, column).squeeze(1), picked)
            previous_top, top = top, torch.maximum(top, logits.amax(dim=1))
            shift, shifted = previous_top - top, logits.sub_(top[:, None])
            mass, moment, weights = mass * shift.exp(), (moment + shift * mass) * shift.exp(), shifted.exp()
            mass += weights.sum(dim=1)
            if entropy:
                moment += weights.mul_(shifted).nansum(dim=1)
            if keeps and chunk.stop * len(hidden) <= LOGITS_PER_CHUNK:
                ctx.kept[chunk.start] = shifted, top
            del logits, shifted, weights

        entropies = mass.log() - moment / mass if entropy else torch.zeros_like(mass)
        ctx.save_for_backward(hidden, weight, bias, targets, top, mass, moment / mass)
        ctx.entropy_gradient = entropy and rule.entropy_gradient
        if not ctx.entropy_gradient:
            ctx.mark_non_differentiable(entropies)
        return picked - top - mass.log(), entropies

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, entropy_upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, targets, highest, mass, mean), rule = ctx.saved_tensors, ctx.rule
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        upstream = upstream * (rule.scale / rule.temperature)
        for chunk in _chunks(hidden, weight):
            shifted, top = ctx.kept.pop(chunk.start, (None, highest))
            if shifted is None:
                output = fp32_linear(hidden, weight[chunk], None if bias is None else bias[chunk])
                shifted = rule.logits(output).sub_(top[:, None])
            flattening = None if rule.cap is None else rule.flattening(shifted + top[:, None])
            # With p = softmax(z): d log p(target) / dz = one_hot(target) - p, and d entropy / dz = -p (z - the mean z).
            factor = upstream[:, None]
            if ctx.entropy_gradient:
                deviation = (shifted + (top - highest - mean)[:, None]).nan_to_num_(neginf=0)
                factor = deviation.mul_((entropy_upstream * (rule.scale / rule.temperature))[:, None]).add_(factor)
            grad_logits = shifted.exp_().mul_(-factor * (top - highest).exp()[:, None] / mass[:, None])
            column, in_chunk = _target_columns(targets, chunk)
            grad_logits.scatter_add_(1, column, (upstream * in_chunk)[:, None])
            if flattening is not None:
                grad_logits *= flattening
            if grad_bias is not None:
                grad_bias[chunk] = grad_logits.sum(dim=0)
            grad_logits = grad_logits.to(weight.dtype)
            grad_hidden += grad_logits @ weight[chunk]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, LOGITS_PER_CHUNK // (_CPU_SHARE if hidden.is_cpu else 1) // len(hidden))
    size -= size % 128 if size > 128 else 0  # the fast matrix kernels want aligned rows
    return [slice(start, min(start + size, len(weight))) for start in range(0, len(weight), size)]


def _target_columns(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in the chunk, [tokens, 1], and whether the target is in the chunk at all."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return (nearest - chunk.start)[:, None], nearest == targets
