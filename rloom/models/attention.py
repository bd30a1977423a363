"""Attention over rows in which several branches share one prompt.

Transformers hands each layer's queries, keys and values to a registered function. Ours passes them on to the object
given to the model as `shared_attention`, so one registration serves training passes, prefill and decoding.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "rloom_shared_prompt"
_LONG_BRANCH = 64

Span = tuple[Tensor, ...]  # queries, keys and values of some tokens: [1, tokens, heads, width] each


class SharedAttention(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        """[batch, heads, tokens, width] each -> [batch, tokens, heads, width]. `extras` are its other arguments."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    *,
    shared_attention: SharedAttention | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if shared_attention is None:
        # Some architectures drop keyword arguments on the way. NaN fails the start-up trial, whereas an exception
        # would leave ZeRO-3 in the middle of a pass.
        return query.new_full((len(query), query.shape[2], query.shape[1], value.shape[3]), torch.nan), None
    extras |= {"attention_mask": attention_mask, "layer": getattr(module, "layer_idx", None)}
    return shared_attention.attend(query, key, value, scaling, extras), None


AttentionInterface.register(IMPLEMENTATION, _attention)


class _Block:
    """Lays a row's branches out as a right-padded [count, longest] block. Causality keeps the padding unseen."""

    def __init__(self, prompt: int, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths, dtype=np.int64)
        offsets = np.arange(sizes.max())
        real = offsets < sizes[:, None]
        cells = np.where(real, (np.cumsum(sizes) - sizes)[:, None] + offsets, 0)
        # Which token stands in each cell, and which cells are not padding.
        self._cells, self._real = (torch.from_numpy(index).to(device) for index in (cells, np.flatnonzero(real)))
        self._causal = causal_lower_right(len(offsets), prompt + len(offsets))  # on CUDA a flag, never a stored mask

    def attend(self, own: Span, prompt: Span, scale: float | None) -> Tensor:
        count, longest = self._cells.shape
        query, key, value = (
            x.squeeze(0).index_select(0, self._cells.flatten()).unflatten(0, (count, longest)) for x in own
        )
        output = _fused(query, *_after(prompt, key, value), attn_mask=self._causal, scale=scale)
        return output.flatten(0, 1).index_select(0, self._real)[None]


class PackedAttention:
    """For one long row: a prompt, its branches, the next prompt, and so on. No mask ever spans two branches."""

    def __init__(
        self, rows: Sequence[tuple[int, Sequence[int]]], device: torch.device, last_layer: int | None = None
    ) -> None:
        """`rows` gives each prompt's length with the lengths of its branches.

        Give `last_layer` if only the last position of each prompt and branch is read: no other is computed there.
        """
        self._rows = [(prompt, [length for length in branches if length]) for prompt, branches in rows]
        self._last_layer, self.ends = last_layer, None
        if last_layer is not None:
            spans = [size for prompt, branches in self._rows for size in (prompt, *branches)]
            self.ends = torch.from_numpy(np.cumsum(spans) - 1).to(device)
        # A block is one call for all branches. On a CPU, long ones gain less by that than its copies and padding cost.
        self._blocks = [
            _Block(prompt, branches, device)
            if branches and (device.type != "cpu" or max(branches) < _LONG_BRANCH)
            else None
            for prompt, branches in self._rows
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        ends_only = self._last_layer is not None and extras.get("layer") == self._last_layer
        blocks = [None] * len(self._rows) if ends_only else self._blocks
        sizes = [
            [prompt, sum(branches)] if block else [prompt, *branches]
            for (prompt, branches), block in zip(self._rows, blocks, strict=True)
        ]
        flat = [size for row in sizes for size in row]
        # One `split`, because the backward of each slice would fill a tensor as large as the whole row.
        spans = zip(*(x.transpose(1, 2).split(flat, dim=1) for x in (query, key, value)), strict=True)
        alone = _last_position if ends_only else _every_position
        outputs = []
        for row, block in zip(sizes, blocks, strict=True):
            prompt, *branches = itertools.islice(spans, len(row))
            outputs.append(alone(prompt[0], prompt[1], prompt[2], scale))
            for own in branches:
                outputs.append(
                    block.attend(own, prompt, scale) if block else alone(own[0], *_after(prompt, own[1], own[2]), scale)
                )
        output = torch.cat(outputs, dim=1)
        if self.ends is None or not ends_only:
            return output
        return output.new_zeros(1, query.shape[2], *output.shape[2:]).index_copy(1, self.ends, output)


def _after(prompt: Span, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Each branch's keys and values, with the prompt's in front."""
    shared_key, shared_value = (x.expand(len(key), -1, -1, -1) for x in prompt[1:])
    return torch.cat([shared_key, key], dim=1), torch.cat([shared_value, value], dim=1)


def _every_position(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The queries are the last of the keys' positions."""
    queries, keys = query.shape[1], key.shape[1]
    if queries == keys:
        return _fused(query, key, value, is_causal=True, scale=scale)
    mask = _staircase(1 << (queries - 1).bit_length(), 1 << (keys - 1).bit_length(), query.dtype)[-queries:, -keys:]
    return _fused(query, key, value, attn_mask=mask, scale=scale)


@lru_cache(maxsize=32)
def _staircase(height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Every lower right corner of it is a causal mask. Only CPUs take long branches one by one, and need that."""
    with torch.inference_mode(False):
        return torch.full((height, width), -torch.inf, dtype=dtype).triu_(width - height + 1)


def _last_position(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return _fused(query[:, -1:], key, value, scale=scale)


def _fused(*query_key_value: Tensor, **arguments: Any) -> Tensor:
    """Attention on [batch, tokens, heads, width]."""
    query, key, value = (part.transpose(1, 2) for part in query_key_value)
    return scaled_dot_product_attention(query, key, value, **arguments).transpose(1, 2)
