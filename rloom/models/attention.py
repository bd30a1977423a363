"""Attention over rows in which several branches share one prompt.

Transformers hands each layer's queries, keys and values to a registered function. Ours passes them on to the object
given to the model as `shared_attention`, so one registration serves training passes, prefill and decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "rloom_shared_prompt"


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
    return shared_attention.attend(query, key, value, scaling, extras | {"attention_mask": attention_mask}), None


AttentionInterface.register(IMPLEMENTATION, _attention)


@dataclass(frozen=True)
class _Branches:
    """Lays a row's branches out as a right-padded [count, longest] block. Causality keeps the padding unseen."""

    block: Tensor  # [count, longest]: which token stands in each cell
    real_cells: Tensor  # [tokens]: the cells that are not padding
    causal: Tensor  # [longest, prompt + longest]; on CUDA a flag of the fused kernels, never a stored mask

    @classmethod
    def of(cls, prompt: int, lengths: Sequence[int], device: torch.device) -> "_Branches | None":
        sizes = np.array([length for length in lengths if length], dtype=np.int64)
        if not len(sizes):
            return None
        offsets = np.arange(sizes.max())
        real = offsets < sizes[:, None]
        cells = np.where(real, (np.cumsum(sizes) - sizes)[:, None] + offsets, 0)
        block, real_cells = (torch.from_numpy(index).to(device) for index in (cells, np.flatnonzero(real)))
        return cls(block, real_cells, causal_lower_right(len(offsets), prompt + len(offsets)))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, prompt: Sequence[Tensor], scale: float | None
    ) -> Tensor:
        """[tokens, heads, width] each, with the prompt's keys and values -> [tokens, heads, width]."""
        count, longest = self.block.shape
        query, key, value = (
            part.index_select(0, self.block.flatten()).unflatten(0, (count, longest)) for part in (query, key, value)
        )
        key, value = (
            torch.cat([shared.expand(count, -1, -1, -1), own], dim=1)
            for shared, own in zip(prompt, (key, value), strict=True)
        )
        output = _fused(query, key, value, attn_mask=self.causal, scale=scale)
        return output.flatten(0, 1).index_select(0, self.real_cells)


class PackedAttention:
    """For one long row: a prompt, its branches, the next prompt, and so on. No mask ever spans two branches."""

    def __init__(self, rows: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        """`rows` gives each prompt's length with the lengths of its branches."""
        self._sizes = [size for prompt, branches in rows for size in (prompt, sum(branches))]
        self._branches = [_Branches.of(prompt, branches, device) for prompt, branches in rows]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        # One `split`, because the backward of each slice would fill a tensor as large as the whole row.
        spans = list(zip(*(x.squeeze(0).transpose(0, 1).split(self._sizes) for x in (query, key, value)), strict=True))
        outputs = []
        for prompt, own, branches in zip(spans[0::2], spans[1::2], self._branches, strict=True):
            outputs.append(_fused(*(part[None] for part in prompt), is_causal=True, scale=scale).squeeze(0))
            if branches is not None:
                outputs.append(branches.attend(own[0], own[1], own[2], prompt[1:], scale))
        return torch.cat(outputs)[None]


def _fused(*query_key_value: Tensor, **arguments: Any) -> Tensor:
    """Attention on [batch, tokens, heads, width]."""
    query, key, value = (part.transpose(1, 2) for part in query_key_value)
    return scaled_dot_product_attention(query, key, value, **arguments).transpose(1, 2)
