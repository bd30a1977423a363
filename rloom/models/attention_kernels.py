"""Attention kernels that also return each query's log-sum-exp, and the autograd function that runs them.

Queries, keys and values are [tokens, heads, width], with fewer heads for keys and values if the model groups them. The
log-sum-exp is [tokens, heads].

It lets attention be computed in parts. Given the output and the log-sum-exp of the whole softmax, a kernel's backward
pass over some of the keys returns exactly their share of the gradient. A sink is one more such part.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from rloom import fast_paths
from rloom.errors import first_line

log = logging.getLogger(__name__)

TRIAL_TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 explains a tenth of it, and a wrong pattern gives about 1.
SCORES_PER_CHUNK = 2**26  # that the plain kernel holds at a time
_CPU_SHARE = 128  # a CPU's chunks are this many times smaller, so that they stay in its cache
_FEWEST_QUERIES = 16  # in a chunk, however many keys there are
_MASK_ALIGNMENT, _LSE_ALIGNMENT = 16, 32  # of the rows that the memory-efficient kernel reads


class Kernel(Protocol):
    """The forward and backward pass of some pattern of attention."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the gradients of the query, the key and the value."""


def attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """Run the kernel as a differentiable function. Each head's sink is one more logit in its softmax, with no value."""
    # A copy, because ZeRO-3 may release the parameter's storage before the backward pass reads it.
    return _Attention.apply(query, key, value, None if sinks is None else sinks.flatten().clone(), kernel)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kernel: Kernel) -> Tensor:
        output, lse = kernel.forward(query, key, value)
        if sinks is not None:
            output, lse = output * (lse - sinks).sigmoid_()[..., None], torch.logaddexp(lse, sinks)
        output = output.to(value.dtype)
        ctx.kernel = kernel
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:  # d output / d sink = -(the sink's probability) * output
            grad_sinks = -((sinks - lse).exp_() * (at_least_fp32(upstream) * output).sum(dim=-1)).sum(dim=0)
        return *ctx.kernel.backward(upstream.contiguous(), query, key, value, output, lse), grad_sinks, None


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class DenseKernel:
    """Attention of some queries to some keys in plain torch, in fp32 and a chunk of queries at a time.

    It suits every device and shape, and it alone applies a soft cap. The fused kernels derive from it.
    """

    scale: float
    causal: bool  # for as many queries as keys
    mask: Tensor | None = None  # additive, [queries, keys]. It must leave each query a key.
    softcap: float | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (_by_key_head(x, key.shape[1]) for x in (query, key, value))
        output, lse = query.new_empty(*query.shape[:3], value.shape[-1]), query.new_empty(*query.shape[:3], 1)
        for rows, columns in self._chunks(query, key):
            scores = self._masked(self._scores(query[:, rows], key[:, columns]), rows)
            top = scores.amax(dim=-1, keepdim=True)
            mass = scores.sub_(top).exp_().sum(dim=-1, keepdim=True)
            output[:, rows] = _product(scores, value[:, columns, 0]).div_(mass)
            lse[:, rows] = mass.log_().add_(top)
        return _by_token(output), _by_token(lse).squeeze(-1)

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        mean = (at_least_fp32(upstream) * output).sum(dim=-1, keepdim=True)  # of d loss / d probability
        upstream, query, key, value, mean, lse = (
            _by_key_head(x, key.shape[1]) for x in (upstream, query, key, value, mean, lse[..., None])
        )
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for rows, columns in self._chunks(query, key):
            scores = self._scores(query[:, rows], key[:, columns])
            grad_scores = _product(upstream[:, rows], value[:, columns, 0].mT).sub_(mean[:, rows])
            if self.softcap is not None:
                grad_scores.addcmul_(grad_scores * scores, scores, value=-(self.softcap**-2))
            probabilities = self._masked(scores, rows).sub_(lse[:, rows]).exp_()
            grad_scores *= probabilities
            grad_query[:, rows] = _product(grad_scores, key[:, columns, 0])
            grad_key[:, columns, 0] += grad_scores.flatten(1, 2).mT @ query[:, rows].flatten(1, 2)
            grad_value[:, columns, 0] += probabilities.flatten(1, 2).mT @ upstream[:, rows].flatten(1, 2)
        return _by_token(grad_query.mul_(self.scale)), _by_token(grad_key.mul_(self.scale)), _by_token(grad_value)

    def _chunks(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
        """Yield ranges of queries, each with the range of keys that they may see."""
        (key_heads, queries, group, _), keys = query.shape, key.shape[1]
        scores = SCORES_PER_CHUNK // (_CPU_SHARE if query.is_cpu else 1)
        size = max(_FEWEST_QUERIES, scores // (key_heads * group * keys))
        for start in range(0, queries, size):
            yield slice(start, start + size), slice(start + size if self.causal else None)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = _product(query * (self.scale / (self.softcap or 1.0)), key[:, :, 0].mT)
        return scores if self.softcap is None else scores.tanh_().mul_(self.softcap)

    def _masked(self, scores: Tensor, rows: slice) -> Tensor:
        if self.causal:
            size = scores.shape[1]
            scores[..., -size:] += scores.new_full((size, size), -torch.inf).triu_(1)[:, None]
        return scores if self.mask is None else scores.add_(self.mask[rows, None])


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """Copy [tokens, heads, width] to [key heads, tokens, heads of each, width]."""
    return at_least_fp32(tensor.unflatten(1, (key_heads, -1)).transpose(0, 1)).contiguous()


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _product(grouped: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [key heads, tokens, heads of each, n] by [key heads, n, m]."""
    return (grouped.flatten(1, 2) @ matrices).unflatten(1, grouped.shape[1:3])


class CpuFlashKernel(DenseKernel):
    """Torch's FlashAttention for CPUs."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(query, key, value), 0.0, self.causal, attn_mask=self.mask, scale=self.scale
        )
        return _unbatched(output), _unbatched(lse)

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        # The kernel gives each thread whole key heads. If those do not divide evenly, it gets query heads to share out.
        view = _batched if key.shape[1] % torch.get_num_threads() else _heads_first
        *inputs, upstream, output, lse = view(query, key, value, upstream, output, lse)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            upstream, *inputs, output, lse, 0.0, self.causal, attn_mask=self.mask, scale=self.scale
        )
        return _unbatched_gradients(*gradients)


class EfficientKernel(DenseKernel):
    """Torch's memory-efficient attention for GPUs."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = _batched(*(x.contiguous() for x in (query, key, value)))
        output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *inputs, self._bias(inputs[0]), True, 0.0, self.causal, scale=self.scale
        )
        return _unbatched(output), _unbatched(lse[..., : len(query)])

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        *inputs, upstream, output, lse = _batched(*(x.contiguous() for x in (query, key, value)), upstream, output, lse)
        # The kernel takes the layout of these for granted.
        upstream, output = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (upstream, output))
        lse = pad(lse, (0, -len(query) % _LSE_ALIGNMENT), value=torch.inf).contiguous()
        seed = torch.zeros((), dtype=torch.int64)  # of the dropout, which is off
        *gradients, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            upstream,
            *inputs,
            self._bias(inputs[0]),
            output,
            lse,
            seed,
            seed,
            0.0,
            [True, True, True, False],
            self.causal,
            scale=self.scale,
        )
        return _unbatched_gradients(*gradients)

    def _bias(self, query: Tensor) -> Tensor | None:
        if self.mask is None:
            return None
        keys = self.mask.shape[1]
        return pad(self.mask, (0, -keys % _MASK_ALIGNMENT))[:, :keys].expand(*query.shape[:2], -1, -1)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def _batched(query: Tensor, key: Tensor, *others: Tensor) -> list[Tensor]:
    """View each [tokens, heads, ...] as [query heads of each key head, key heads, tokens, ...].

    Query heads that share a key head become a batch, over which it is expanded without a copy. A kernel then need
    not know of grouped heads.
    """
    key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
    views = (x.unflatten(1, (key_heads, -1)).transpose(0, 2) for x in (query, key, *others))
    return [view.expand(group, *view.shape[1:]) for view in views]


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 2).flatten(1, 2)


def _unbatched_gradients(query: Tensor, *key_and_value: Tensor) -> tuple[Tensor, ...]:
    sums = (x[0] if len(x) == 1 else at_least_fp32(x).sum(dim=0) for x in key_and_value)
    return _unbatched(query), *(x.transpose(0, 1) for x in sums)


def fastest_kernel(query: Tensor, key: Tensor, value: Tensor, softcap: float | None) -> type[DenseKernel]:
    """Return the fastest kernel that suits these inputs."""
    if softcap is not None or not query.dtype == key.dtype == value.dtype:
        return DenseKernel
    if query.is_cpu:
        return CpuFlashKernel if query.shape[-1] == value.shape[-1] else DenseKernel
    shape = query.shape[1], *key.shape[1:], value.shape[-1]
    return DenseKernel if efficient_obstacle(query.device, query.dtype, *shape) else EfficientKernel


def efficient_obstacle(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, value_width: int
) -> str | None:
    """Return why the memory-efficient kernel is not used for such heads, or None if it is used."""
    if not fast_paths.is_enabled("efficient_attention"):
        return "`disabled_fast_paths` names it."
    if device.type != "cuda":
        return "It needs a GPU."
    return _trial_fault(EfficientKernel, device, dtype, heads, key_heads, width, value_width)


@cache
def _trial_fault(
    kind: type[DenseKernel], device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, *widths: int
) -> str | None:
    """Compare a fused kernel's results with the plain one's, and return what is wrong, or None."""
    generator, (width, value_width) = torch.Generator().manual_seed(0), widths
    band = torch.ones(70, 139).triu_().tril_(69).log_().to(device, dtype)

    def agrees(queries: int, keys: int, causal: bool, mask: Tensor | None) -> bool:
        upstream, query, key, value = (
            torch.randn(shape, generator=generator).to(device, dtype)
            for shape in (
                (queries, heads, value_width),
                (queries, heads, width),
                (keys, key_heads, width),
                (keys, key_heads, value_width),
            )
        )
        results = []
        for kernel in (kind(width**-0.5, causal, mask), DenseKernel(width**-0.5, causal, mask)):
            output, lse = kernel.forward(query, key, value)
            # As if other keys held some of the softmax's mass.
            gradients = kernel.backward(upstream, query, key, value, (output / 2).to(dtype), lse + 0.5)
            results.append([output, lse, *gradients])
        return all((x - plain).norm() <= TRIAL_TOLERANCE * plain.norm() for x, plain in zip(*results, strict=True))

    try:
        cases = (129, 129, True, None), (65, 40, False, None), (1, 77, False, None), (*band.shape, False, band)
        if all(agrees(*case) for case in cases):
            return None
        fault = "Its results differ from plain attention's."
    except Exception as error:  # fall back to the plain kernel, whatever this release of torch raises
        fault = first_line(error)
    log.warning("Attention runs in plain torch, since the memory-efficient kernel failed its trial. %s", fault)
    return fault
