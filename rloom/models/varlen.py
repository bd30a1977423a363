"""Attention over a whole packed row in one call of FlashAttention's variable-length kernel, on GPUs that have it."""

import inspect
import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from rloom import fast_paths
from rloom.engine.ranks import to_device
from rloom.errors import first_line
from rloom.models import attention_kernels
from rloom.models.tiles import Shapes, spans

log = logging.getLogger(__name__)

_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11
_TRIAL_SHAPES = [(9, [7, 1, 10]), (1, []), (140, [3, 70])]
_TRIAL_WINDOW = 5  # so short that one key more or less is far from a rounding error

_varlen_backward = torch.ops.torch_attn._varlen_attn_backward


class VarlenAttention:
    """Attention over a packed row in one call of the variable-length kernel.

    Each prompt and each branch is one sequence of queries. A branch's keys are those of its prompt that are within the
    window, and then its own.
    """

    def __init__(self, rows: Shapes, device: torch.device, window: int | None = None) -> None:
        queries, keys = [], []
        for prompt, *branches in spans(rows):
            seen = prompt if window is None else prompt[max(0, len(prompt) - window + 1) :]
            queries += [prompt, *branches]
            keys += [prompt, *(np.concatenate([seen, branch]) for branch in branches)]
        sizes = [[len(tokens) for tokens in sequences] for sequences in (queries, keys)]
        bounds = [to_device(np.cumsum([0, *lengths], dtype=np.int32), device) for lengths in sizes]
        self._sequences = (*bounds, *map(max, sizes))
        self._keys = to_device(np.concatenate(keys), device) if len(keys) > len(rows) else None
        # The keys to the left and right of a query's own. The kernel aligns the last query with the last key.
        self._reach = -1 if window is None else window - 1, 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        """Attend. The inputs and the result are [tokens, heads, width]; keys and values may have fewer heads."""
        if self._keys is not None:
            # Gather in fp32, so that the backward pass sums the branches' gradients for their prompt in fp32.
            key, value = (x.float().index_select(0, self._keys).to(x.dtype) for x in (key, value))
        options: dict[str, Any] = {"scale": scale, "window_size": self._reach}
        if _TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        elif (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        query, key, value = (x.contiguous() for x in (query, key, value))
        if sinks is None:
            return varlen_attn(query, key, value, *self._sequences, **options)  # type: ignore
        return attention_kernels.attend(_Kernel(self._sequences, options), query, key, value, sinks)


@dataclass(frozen=True)
class _Kernel:
    """The kernel's two passes, which sinks need apart: torch's own autograd drops the log-sum-exp's gradient."""

    sequences: tuple[Any, ...]  # the bounds of the queries and of the keys, and the longest of each
    options: dict[str, Any]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = varlen_attn(query, key, value, *self.sequences, return_aux=AuxRequest(lse=True), **self.options)
        return output, lse.T

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        reach = self.options["window_size"]
        seed = torch.zeros(2, dtype=torch.uint64, device=query.device)  # of the dropout, which is off
        tensors = upstream, query, key, value, output.contiguous(), lse.T.contiguous()
        return _varlen_backward(*tensors, *self.sequences, reach == (-1, 0), seed, self.options["scale"], list(reach))


def suits(query: Tensor, key: Tensor, value: Tensor, window: int | None, sinks: Tensor | None) -> bool:
    """Whether the kernel can be used for these inputs, which are [tokens, heads, width] each."""
    if not query.dtype == key.dtype == value.dtype or query.shape[-1] != value.shape[-1]:
        return False
    features = window is not None, sinks is not None
    return obstacle(query.device, query.dtype, query.shape[1], key.shape[1], key.shape[2], *features) is None


def obstacle(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
    window: bool = False,
    sinks: bool = False,
) -> str | None:
    """Return why the kernel is not used for such heads, with or without a window and sinks, or None if it is used."""
    if not fast_paths.is_enabled("varlen_attention"):
        return "`disabled_fast_paths` names it."
    if not has_kernel(device, dtype):
        return "It needs bfloat16, on a GPU of compute capability 8 or more."
    return _trial_fault(device, dtype, heads, key_heads, width, _TRIAL_WINDOW if window else None, sinks)


@cache
def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _trial_fault(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, window: int | None, sinks: bool
) -> str | None:
    """Compare the kernel's outputs and gradients with masked attention's, and return what is wrong, or None.

    The head widths that the kernel accepts depend on the GPU and the build.
    """
    generator, tokens = torch.Generator().manual_seed(0), sum(p + sum(b) for p, b in _TRIAL_SHAPES)
    shapes = [(tokens, count, width) for count in (heads, heads, key_heads, key_heads)] + [(heads,)] * sinks
    upstream, *inputs = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)

    @torch.enable_grad()
    def results(attend: "VarlenAttention | _Masked", kind: torch.dtype) -> list[Tensor]:
        leaves = [x.to(kind, copy=True).requires_grad_() for x in inputs]
        output = attend(leaves[0], leaves[1], leaves[2], width**-0.5, *leaves[3:])
        return [x.detach().float() for x in (output, *torch.autograd.grad(output, leaves, upstream))]

    try:
        actual = results(VarlenAttention(_TRIAL_SHAPES, device, window), dtype)
    except Exception as error:  # fall back to plain attention, whatever this release of torch raises
        fault = first_line(error)
    else:
        pairs = zip(actual, results(_Masked(_TRIAL_SHAPES, device, window), torch.float32), strict=True)
        if all((x - plain).norm() <= attention_kernels.TRIAL_TOLERANCE * plain.norm() for x, plain in pairs):
            return None
        fault = "Its results differ from plain attention's."
    log.warning("Attention takes several calls a layer, since the variable-length kernel failed its trial. %s", fault)
    return fault


class _Masked:
    """The same attention with an explicit mask, against which the kernel is tested."""

    def __init__(self, rows: Shapes, device: torch.device, window: int | None) -> None:
        row, branch, position = np.array(
            [
                (row, branch, step + (prompt if branch else 0))
                for row, (prompt, branches) in enumerate(rows)
                for branch, size in enumerate((prompt, *branches))
                for step in range(size)
            ]
        ).T
        seen = (row[:, None] == row) & ((branch[:, None] == branch) | (branch == 0))
        self._hidden = to_device(~np.tril(seen & (position[:, None] - position < (window or np.inf))), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        scores = (scale * torch.einsum("qhw,khw->hqk", query, key)).masked_fill(self._hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=-1)
        return torch.einsum("hqk,khw->qhw", scores.softmax(dim=-1)[..., : len(key)], value)
