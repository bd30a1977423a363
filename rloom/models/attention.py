"""Attention over rows in which several branches share one prompt, and a last layer that skips unread positions.

Transformers hands each layer's queries, keys and values to a registered function. Ours passes them on to the object
given to the model as `shared_attention`, so one registration serves training passes, prefill and decoding.

The last layer's feed-forward runs only at the positions whose result is read. The others get a `blank`. That is 0, but
NaN in the start-up trials, so that a model which does read one gives NaN.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, wraps
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rloom.engine.ranks import to_device
from rloom.models import varlen

IMPLEMENTATION = "rloom_shared_prompt"
_LONG_BRANCH = 64

Span = tuple[Tensor, ...]  # queries, keys and values of some tokens: [1, tokens, heads, width] each
Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass(frozen=True)
class AttentionOptions:
    """What one layer's call asks for beyond causal softmax(scale * QK)V. Layers of one model may differ."""

    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None  # each scaled score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax, uncapped, and has no value

    @classmethod
    def of(cls, extras: dict[str, Any]) -> "AttentionOptions":
        """Read the `extras` of `SharedAttention.attend`. The start-up probe checks that they tell the whole truth."""
        window = extras.get("sliding_window")
        return cls(window if window and window > 0 else None, extras.get("softcap") or None, extras.get("s_aux"))


class SharedAttention(Protocol):
    """The object, given to a model as `shared_attention`, that computes the attention of all its layers."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        """Map [batch, heads, tokens, width] inputs to [batch, tokens, heads, width].

        `extras` are the other arguments that the layer passed to its attention function. An implementation must obey
        their `AttentionOptions`.
        """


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
    """A row's branches, laid out as a right-padded [count, longest] block. Causality keeps the padding unseen."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths, dtype=np.int64)
        offsets = np.arange(sizes.max())
        real = offsets < sizes[:, None]
        cells = np.where(real, (np.cumsum(sizes) - sizes)[:, None] + offsets, 0)
        # Which token stands in each cell, and which cells are not padding.
        self._cells, self._real = (to_device(index, device) for index in (cells, np.flatnonzero(real)))

    def attend(self, branches: Span, prompt: Span, scale: float | None) -> Tensor:
        count, longest = self._cells.shape
        query, key, value = (
            x.squeeze(0).index_select(0, self._cells.flatten()).unflatten(0, (count, longest)) for x in branches
        )
        output = _every_position(query, *_after(prompt, key, value), scale)
        return output.flatten(0, 1).index_select(0, self._real)[None]


class PackedAttention:
    """Attention over one packed row: a prompt, its branches, the next prompt, and so on.

    No mask ever spans two branches.
    """

    def __init__(
        self, rows: varlen.Shapes, device: torch.device, last_layer: int | None = None, ends_only: bool = False
    ) -> None:
        """Give `last_layer` if only the end of each prompt is `read`; with `ends_only`, of each branch too."""
        self._rows = [(prompt, [length for length in branches if length]) for prompt, branches in rows]
        self._device, self._last_layer, self._ends_only = device, last_layer, ends_only
        self.read = None
        if last_layer is not None:
            read = []
            for prompt, branches in self._rows:
                read.append(np.arange(prompt) == prompt - 1)
                read += [np.arange(length) >= (length - 1 if ends_only else 0) for length in branches]
            self.read = to_device(np.flatnonzero(np.concatenate(read)), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        if varlen.suits(query, key, value):
            return self._varlen(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), scale)[None]
        if self.read is None or extras.get("layer") != self._last_layer:
            return self._by_group(query, key, value, scale, _every_position, _every_position)
        output = self._by_group(
            query, key, value, scale, _last_position, _last_position if self._ends_only else _every_position
        )
        return output.new_zeros(1, query.shape[2], *output.shape[2:]).index_copy_(1, self.read, output)

    @cached_property
    def _varlen(self) -> varlen.VarlenAttention:
        return varlen.VarlenAttention(self._rows, self._device)

    @cached_property
    def _blocks(self) -> list[_Block | None]:
        """Each row's block, if it has one: a single call for all its branches.

        On a CPU, long branches gain less by that than the block's copies cost.
        """
        return [
            _Block(branches, self._device)
            if branches and (self._device.type != "cpu" or max(branches) < _LONG_BRANCH)
            else None
            for _, branches in self._rows
        ]

    def _by_group(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        attend_prompt: Attend,
        attend_branch: Attend,
    ) -> Tensor:
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        blocks = self._blocks if attend_branch is _every_position else [None] * len(self._rows)
        sizes = [
            [prompt, sum(branches)] if block else [prompt, *branches]
            for (prompt, branches), block in zip(self._rows, blocks, strict=True)
        ]
        flat = [size for row in sizes for size in row]
        # One `split`, because the backward of each slice would fill a tensor as large as the whole row.
        spans = zip(*(x.transpose(1, 2).split(flat, dim=1) for x in (query, key, value)), strict=True)
        outputs = []
        for row, block in zip(sizes, blocks, strict=True):
            prompt, *branches = itertools.islice(spans, len(row))
            outputs.append(attend_prompt(prompt[0], prompt[1], prompt[2], scale))
            for branch in branches:
                outputs.append(
                    block.attend(branch, prompt, scale)
                    if block
                    else attend_branch(branch[0], *_after(prompt, *branch[1:]), scale)
                )
        return torch.cat(outputs, dim=1)


def skip_unread_positions(backbone: nn.Module, layers: int) -> None:
    """Make the last layer's feed-forward run, in packed passes, only at the positions that the attention has as `read`.

    Apply this before gradient checkpointing, so that a recomputation does the same.
    """
    if (layer := _last_layer(backbone, layers, "mlp")) and isinstance(layer.mlp, nn.Module):
        layer.forward = partial(_packed_layer, layer.forward, layer.mlp)


def skip_all_but_first(backbone: nn.Module, layers: int, agrees: Callable[[], bool]) -> None:
    """Make the last layer's feed-forward run only at the first position, by which most encoders classify.

    `agrees` runs the model and says whether its result is as before. If it is not, the layer is left unchanged.
    """
    for name in ("ffn", "mlp", "feed_forward_chunk"):
        if layer := _last_layer(backbone, layers, name):
            part = getattr(layer, name)
            owner, method = (part, "forward") if isinstance(part, nn.Module) else (layer, name)
            original = getattr(owner, method)
            setattr(owner, method, _forward_at_first(original, torch.nan))
            setattr(owner, method, _forward_at_first(original, 0.0) if agrees() else original)
            return


def _after(prompt: Span, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return each branch's keys and values with the prompt's in front."""
    shared_key, shared_value = (x.expand(len(key), -1, -1, -1) for x in prompt[1:])
    return torch.cat([shared_key, key], dim=1), torch.cat([shared_value, value], dim=1)


def _every_position(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Compute causal attention for queries that are the last of the keys' positions."""
    queries, keys = query.shape[1], key.shape[1]
    if queries == keys:
        return _fused(query, key, value, is_causal=True, scale=scale)
    if not query.is_cpu:  # CUDA's kernels take this mask as a flag
        return _fused(query, key, value, attn_mask=causal_lower_right(queries, keys), scale=scale)
    mask = _staircase(1 << (queries - 1).bit_length(), 1 << (keys - 1).bit_length(), query.dtype)[-queries:, -keys:]
    return _fused(query, key, value, attn_mask=mask, scale=scale)


@lru_cache(maxsize=32)
def _staircase(height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Make an additive mask of which every lower right corner is a causal mask."""
    with torch.inference_mode(False):
        return torch.full((height, width), -torch.inf, dtype=dtype).triu_(width - height + 1)


def _last_position(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return _fused(query[:, -1:], key, value, scale=scale)


def _fused(*query_key_value: Tensor, **arguments: Any) -> Tensor:
    """Compute attention on [batch, tokens, heads, width] inputs."""
    query, key, value = (part.transpose(1, 2) for part in query_key_value)
    return scaled_dot_product_attention(query, key, value, **arguments).transpose(1, 2)


def _last_layer(backbone: nn.Module, layers: int, part: str) -> Any:
    stacks = [module for module in backbone.modules() if isinstance(module, nn.ModuleList) and len(module) == layers]
    candidates = [stack[-1] for stack in stacks if layers and hasattr(stack[-1], part)]
    return candidates[0] if len(candidates) == 1 else None


def _packed_layer(forward: Any, mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    attention: Any = kwargs.get("shared_attention")
    if getattr(attention, "read", None) is None:
        return forward(*args, **kwargs)
    original = mlp.forward
    mlp.forward = partial(_forward_at, original, attention.read, getattr(attention, "blank", 0.0))
    try:
        return forward(*args, **kwargs)
    finally:
        mlp.forward = original


def _forward_at_first(forward: Any, blank: float) -> Any:
    @wraps(forward)  # BERT looks at the signature
    def at_first(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _forward_at(forward, hidden.new_zeros(1, dtype=torch.int64), blank, hidden, *args, **kwargs)

    return at_first


def _forward_at(forward: Any, read: Tensor, blank: float, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or hidden.ndim != 3:  # other arguments may have an entry for each position too
        return forward(hidden, *args, **kwargs)
    result = forward(hidden.index_select(1, read))
    output, *rest = result if isinstance(result, tuple) else (result,)
    output = output.reshape(len(hidden), len(read), -1)
    output = output.new_full((*hidden.shape[:2], output.shape[-1]), blank).index_copy_(1, read, output)
    return (output, *rest) if isinstance(result, tuple) else output
