"""Attention over a whole packed row in one call of FlashAttention's variable-length kernel, on GPUs that have it."""

import inspect
import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from rloom import fast_paths
from rloom.engine.ranks import to_device
from rloom.errors import first_line

log = logging.getLogger(__name__)

Shapes = Sequence[tuple[int, Sequence[int]]]  # each prompt's length, with the lengths of its branches

_CAUSAL = (-1, 0)  # the kernel aligns the last query with the last key
_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11
_TRIAL_SHAPES = [(9, [7, 1, 10]), (1, []), (140, [3, 70])]
_TRIAL_TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 explains a tenth of it, and a wrong pattern gives about 1.


class VarlenAttention:
    """Attention over a packed row in one call of the variable-length kernel.

    Each prompt and each branch is one sequence of queries. A branch's keys are its prompt's and then its own.
    """

    def __init__(self, rows: Shapes, device: torch.device) -> None:
        queries, keys, start = [], [], 0
        for prompt, branches in rows:
            shared, *tails = np.split(start + np.arange(prompt + sum(branches)), np.cumsum([prompt, *branches])[:-1])
            start += prompt + sum(branches)
            queries += [prompt, *branches]
            keys += [shared, *(np.concatenate([shared, positions]) for positions in tails)]
        sizes = queries, [len(positions) for positions in keys]
        self._bounds = [to_device(np.cumsum([0, *lengths], dtype=np.int32), device) for lengths in sizes]
        self._longest = [max(lengths) for lengths in sizes]
        self._keys = to_device(np.concatenate(keys), device) if len(keys) > len(rows) else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend. The inputs and the result are [tokens, heads, width]; keys and values may have fewer heads."""
        if self._keys is not None:
            # Gather in fp32, so that the backward pass sums the branches' gradients for their prompt in fp32.
            key, value = (x.float().index_select(0, self._keys).to(x.dtype) for x in (key, value))
        options: dict[str, Any] = {"scale": scale, "window_size": _CAUSAL}
        if _TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        elif (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        query, key, value = (x.contiguous() for x in (query, key, value))
        return varlen_attn(query, key, value, *self._bounds, *self._longest, **options)  # type: ignore


def suits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel can be used for these inputs, which are [batch, heads, tokens, width] each."""
    width, same_dtype = query.shape[-1], query.dtype == key.dtype == value.dtype
    return (
        same_dtype
        and width == value.shape[-1]
        and obstacle(query.device, query.dtype, query.shape[1], key.shape[1], width) is None
    )


def obstacle(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> str | None:
    """Return why the kernel is not used for such heads, or None if it is used."""
    if not fast_paths.is_enabled("varlen_attention"):
        return "`disabled_fast_paths` names it."
    if not has_kernel(device, dtype):
        return "It needs bfloat16, on a GPU of compute capability 8 or more."
    return _trial_fault(device, dtype, heads, key_heads, width)


@cache
def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _trial_fault(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> str | None:
    """Compare the kernel's outputs and gradients with masked attention's, and return what is wrong, or None.

    The head widths that the kernel accepts depend on the GPU and the build.
    """
    generator, tokens = torch.Generator().manual_seed(0), sum(p + sum(b) for p, b in _TRIAL_SHAPES)
    *inputs, upstream = (
        torch.randn(tokens, count, width, generator=generator).to(device, dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    @torch.enable_grad()
    def results(attend: "VarlenAttention | _Masked", kind: torch.dtype) -> list[Tensor]:
        query, key, value = (x.to(kind, copy=True).requires_grad_() for x in inputs)
        output = attend(query, key, value, None)
        return [x.detach().float() for x in (output, *torch.autograd.grad(output, (query, key, value), upstream))]

    try:
        actual = results(VarlenAttention(_TRIAL_SHAPES, device), dtype)
    except Exception as error:  # fall back to plain attention, whatever this release of torch raises
        fault = first_line(error)
    else:
        pairs = zip(actual, results(_Masked(_TRIAL_SHAPES, device), torch.float32), strict=True)
        if all((value - plain).norm() <= _TRIAL_TOLERANCE * plain.norm() for value, plain in pairs):
            return None
        fault = "Its results differ from plain attention's."
    log.warning("Attention takes two calls a group, since the variable-length kernel failed its trial. %s", fault)
    return fault


class _Masked:
    """The same attention with an explicit mask, against which the kernel is tested."""

    def __init__(self, rows: Shapes, device: torch.device) -> None:
        spans = [(row, n, size) for row, (p, b) in enumerate(rows) for n, size in enumerate((p, *b))]
        row, branch = np.array([(row, n) for row, n, size in spans for _ in range(size)]).T
        seen = (row[:, None] == row) & ((branch[:, None] == branch) | (branch == 0))
        self._mask = to_device(np.tril(seen), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        output = scaled_dot_product_attention(query, key, value, self._mask, scale=scale, enable_gqa=True)
        return output[0].transpose(0, 1)
