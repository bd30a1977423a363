"""The output layer: fp32 logits, a chunk of the vocabulary at a time so that no [tokens, vocabulary] tensor exists."""

import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from rloom import fast_paths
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


class HeadColumns(Protocol):
    """More values for each target. They follow its log-prob, which makes the log-probs [targets, 1 + columns].

    They are no output of their own, since ZeRO-3 hooks each, and ranks with nothing to do ask for none.
    """

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the columns alone, from [targets, vocabulary] logits."""

    def chunked(self, head: "ChunkedHead", hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        """Return the log-probs with the columns, and the entropies."""


class ChunkedHead(nn.Module):
    """An output layer that computes log-probs in chunks. It shares its parameters with the model's own.

    As a module of its own, it has ZeRO-3 gather them once per pass, however many chunks each rank has.
    """

    def __init__(self, output: nn.Linear, rule: LogitRule) -> None:
        super().__init__()
        self.weight, self.bias = output.weight, output.bias
        self.rule = rule

    def forward(
        self, hidden: Tensor, targets: Tensor, *, entropy: bool, columns: HeadColumns | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(self.weight.dtype)
        if columns is not None:
            return columns.chunked(self, hidden, targets, entropy)
        return self.run(hidden, self.softmax(targets, entropy))

    def softmax(self, targets: Tensor, entropy: bool) -> "RunningSoftmax":
        plain = kernel_obstacle(targets.device, self.weight.dtype, self.rule.cap is not None)
        return (RunningSoftmax if plain else _FusedSoftmax)(self.rule, targets, entropy)

    def run(self, hidden: Tensor, softmax: "RunningSoftmax", keeps_logits: bool = True) -> tuple[Tensor, Tensor]:
        """Give the softmax all logits, and return its results. Only within `forward` are the weights gathered."""
        keeps = keeps_logits and torch.is_grad_enabled()
        return _ChunkedLogprobs.apply(hidden, self.weight, self.bias, softmax, keeps)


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


class RunningSoftmax:
    """A softmax over chunks of the vocabulary, for the log-probs of `targets` and the entropies.

    With z = a logit - the `top` one so far: mass = sum(e^z), and moment = sum(z e^z).
    """

    def __init__(self, rule: LogitRule, targets: Tensor, entropy: bool) -> None:
        self.rule, self._targets, self._entropy = rule, targets.contiguous(), entropy
        self.entropy_gradient = entropy and rule.entropy_gradient
        self._picked, self._mass, self._moment = (torch.zeros_like(targets, dtype=torch.float32) for _ in range(3))
        self._top = torch.full_like(self._mass, torch.finfo(torch.float32).min)
        self._tops: dict[int, Tensor] = {}  # of each kept chunk, by which its logits were shifted

    @property
    def log_normaliser(self) -> Tensor:
        return self._top + self._mass.log()

    @property
    def is_likeliest(self) -> Tensor:
        return self._picked >= self._top

    def add(self, output: Tensor, chunk: slice, kept: bool) -> None:
        """Take in a chunk of the linear layer's output. If it is `kept`, give `gradient` what this has made of it."""
        logits = self.rule.logits(output)
        column, in_chunk = _target_columns(self._targets, chunk)
        self._picked = torch.where(in_chunk, logits.gather(1, column).squeeze(1), self._picked)
        top = torch.maximum(self._top, logits.amax(dim=1))
        shift, shifted = self._top - top, logits.sub_(top[:, None])
        decay, weights = shift.exp(), shifted.exp()
        self._moment = (self._moment + shift * self._mass) * decay
        self._top, self._mass = top, self._mass * decay + weights.sum(dim=1)
        if self._entropy:
            self._moment += weights.mul_(shifted).nansum(dim=1)
        if kept:
            self._tops[chunk.start] = top

    def results(self) -> tuple[Tensor, Tensor]:
        """Return the log-probs and the entropies, which are 0 unless they were asked for."""
        entropies = self._mass.log() - self._moment / self._mass if self._entropy else torch.zeros_like(self._mass)
        return self._picked - self._top - self._mass.log(), entropies

    def gradient(
        self, output: Tensor, chunk: slice, upstream: Tensor, entropy_upstream: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Return the gradient of a chunk's output, which this overwrites. The upstreams hold the rule's factor."""
        if (top := self._tops.pop(chunk.start, None)) is None:
            top, shifted = self._top, self.rule.logits(output).sub_(self._top[:, None])
        else:
            shifted = output
        flattening = None if self.rule.cap is None else self.rule.flattening(shifted + top[:, None])
        # With p = softmax(z): d log p(target) / dz = one_hot(target) - p, and d entropy / dz = -p (z - the mean z).
        factor = upstream[:, None]
        if self.entropy_gradient:
            deviation = (shifted + (top - self._top - self._moment / self._mass)[:, None]).nan_to_num_(neginf=0)
            factor = deviation.mul_(entropy_upstream[:, None]).add_(factor)
        gradient = shifted.exp_().mul_(-factor * (top - self._top).exp()[:, None] / self._mass[:, None])
        column, in_chunk = _target_columns(self._targets, chunk)
        gradient.scatter_add_(1, column, (upstream * in_chunk)[:, None])
        return (gradient if flattening is None else gradient.mul_(flattening)).to(dtype)


class _FusedSoftmax(RunningSoftmax):
    """The same softmax in one Triton kernel for each chunk and direction."""

    def add(self, output: Tensor, chunk: slice, kept: bool) -> None:
        from rloom.models import head_kernels

        state = self._targets, self._top, self._mass, self._moment, self._picked
        head_kernels.accumulate[(len(output),)](output, *state, **self._arguments(chunk))

    def gradient(
        self, output: Tensor, chunk: slice, upstream: Tensor, entropy_upstream: Tensor, dtype: torch.dtype
    ) -> Tensor:
        from rloom.models import head_kernels

        gradient, state = output.new_empty(output.shape, dtype=dtype), (self._top, self._mass, self._moment)
        head_kernels.gradient[len(output), -(-output.shape[1] // head_kernels.BLOCK)](
            output, gradient, self._targets, *state, upstream, entropy_upstream, **self._arguments(chunk)
        )
        return gradient

    def _arguments(self, chunk: slice) -> dict[str, Any]:
        from rloom.models import head_kernels

        rule = self.rule
        return {
            "start": chunk.start,
            "columns": chunk.stop - chunk.start,
            "inner": rule.scale / (rule.temperature if rule.cap is None else rule.cap),
            "outer": (rule.cap or 1.0) / rule.temperature,
            "CAPPED": rule.cap is not None,
            "BLOCK": head_kernels.BLOCK,
            "num_warps": head_kernels.WARPS,
        }


def kernel_obstacle(device: torch.device, dtype: torch.dtype, capped: bool) -> str | None:
    """Return why the Triton kernels are not used for an output layer of this `dtype`, or None if they are used."""
    if not fast_paths.is_enabled("head_kernels"):
        return "`disabled_fast_paths` names them."
    if device.type != "cuda":
        return "They need a GPU."
    return _kernel_fault(device, dtype, capped)


@cache
def _kernel_fault(device: torch.device, dtype: torch.dtype, capped: bool) -> str | None:
    """Compare the kernels' log-probs, entropies and gradients with plain torch's, and return what is wrong, or None."""
    generator = torch.Generator().manual_seed(0)
    rule = LogitRule(0.7, 0.9, 8.0 if capped else None, entropy_gradient=True)
    output, *upstreams = (3 * torch.randn(shape, generator=generator).to(device) for shape in ((6, 6635), 6, 6))
    targets = torch.tensor([0, 2048, 4223, 4224, 6000, 6634]).to(device)
    chunks = slice(0, 4224), slice(4224, 6635)  # one that is aligned and one that is not, as they compile apart

    def results(kind: type[RunningSoftmax], precision: torch.dtype) -> list[Tensor]:
        softmax = kind(rule, targets, entropy=True)
        for chunk in chunks:
            softmax.add(output[:, chunk].contiguous(), chunk, kept=False)
        parts = [softmax.gradient(output[:, c].contiguous(), c, upstreams[0], upstreams[1], precision) for c in chunks]
        return [*softmax.results(), torch.cat(parts, dim=1).float()]

    def agrees(precision: torch.dtype) -> bool:
        limits = _TRIAL_TOLERANCE, _TRIAL_TOLERANCE, max(_TRIAL_TOLERANCE, torch.finfo(precision).eps)
        cases = zip(results(_FusedSoftmax, precision), results(RunningSoftmax, torch.float32), limits, strict=True)
        return all((fused - plain).norm() <= limit * plain.norm() for fused, plain, limit in cases)

    try:
        if all(map(agrees, {dtype, torch.float32})):
            return None
        fault = "Their results differ from plain torch's."
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU
        fault = first_line(error)
    log.warning("Log-probs are computed in plain torch, since the Triton kernels failed their trial. %s", fault)
    return fault


class _ChunkedLogprobs(torch.autograd.Function):
    """A linear layer whose output goes to a running softmax, a chunk of the vocabulary at a time."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, softmax: RunningSoftmax, keeps: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.softmax, ctx.kept = softmax, {}
        for chunk in _chunks(hidden, weight):
            output = fp32_linear(hidden, weight[chunk], None if bias is None else bias[chunk])
            if kept := keeps and chunk.stop * len(hidden) <= LOGITS_PER_CHUNK:
                ctx.kept[chunk.start] = output
            softmax.add(output, chunk, kept)
            del output

        ctx.save_for_backward(hidden, weight, bias)
        logprobs, entropies = softmax.results()
        if not softmax.entropy_gradient:
            ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, entropy_upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), softmax = ctx.saved_tensors, ctx.softmax
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = softmax.rule.scale / softmax.rule.temperature
        # Autograd gives zeros for entropies that are not differentiable.
        upstreams = [(x * factor).contiguous() for x in (upstream, entropy_upstream)]
        precision = weight.dtype if grad_bias is None else torch.float32  # a bias sums its gradient before rounding
        for chunk in _chunks(hidden, weight):
            if (output := ctx.kept.pop(chunk.start, None)) is None:
                output = fp32_linear(hidden, weight[chunk], None if bias is None else bias[chunk])
            gradient = softmax.gradient(output, chunk, *upstreams, precision)
            if grad_bias is not None:
                grad_bias[chunk] = gradient.sum(dim=0)
            gradient = gradient.to(weight.dtype)
            grad_hidden += gradient @ weight[chunk]
            if grad_weight is not None:
                torch.mm(gradient.T, hidden, out=grad_weight[chunk])
            del output, gradient
        return grad_hidden, grad_weight, grad_bias, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, LOGITS_PER_CHUNK // (_CPU_SHARE if hidden.is_cpu else 1) // len(hidden))
    size -= size % 128 if size > 128 else 0  # the fast matrix kernels want aligned rows
    return [slice(start, min(start + size, len(weight))) for start in range(0, len(weight), size)]


def _target_columns(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Return each target's column in the chunk, [tokens, 1], and whether the target is in the chunk at all."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return (nearest - chunk.start)[:, None], nearest == targets
