"""Attention over rows in which several branches share one prompt, and a last layer that skips unread positions.

Transformers hands each layer's queries, keys and values to a registered function. Ours passes them on to the object
given to the model as `shared_attention`, so one registration serves training passes, prefill and decoding.

The last layer's feed-forward runs only at the positions whose result is read. The others get a `blank`. That is 0, but
NaN in the start-up trials, so that a model which does read one gives NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rloom.engine.ranks import to_device
from rloom.models import attention_kernels, varlen
from rloom.models.tiles import Shapes, TiledKernel, Tiling

IMPLEMENTATION = "rloom_shared_prompt"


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


def attention_forward(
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
    """The attention function that transformers calls."""
    if shared_attention is None:
        # Some architectures drop keyword arguments on the way. NaN fails the start-up trial, whereas an exception
        # would leave ZeRO-3 in the middle of a pass.
        return query.new_full((len(query), query.shape[2], query.shape[1], value.shape[3]), torch.nan), None
    extras |= {"attention_mask": attention_mask, "layer": getattr(module, "layer_idx", None)}
    if extras.get("is_causal") is None:
        extras["is_causal"] = getattr(module, "is_causal", True)
    return shared_attention.attend(query, key, value, scaling, extras), None


AttentionInterface.register(IMPLEMENTATION, attention_forward)


class PackedAttention:
    """Attention over one packed row: a prompt, its branches, the next prompt, and so on.

    No mask ever spans two branches.
    """

    def __init__(
        self, rows: Shapes, device: torch.device, last_layer: int | None = None, ends_only: bool = False
    ) -> None:
        """Give `last_layer` if only the end of each prompt is `read`; with `ends_only`, of each branch too."""
        self._rows = [(prompt, [length for length in branches if length]) for prompt, branches in rows]
        self._device, self._last_layer, self._ends_only = device, last_layer, ends_only
        self._longest = max(prompt + max(branches, default=0) for prompt, branches in self._rows)
        # Layers of one kind share their indices.
        self._sequences: dict[int | None, varlen.VarlenAttention] = {}
        self._tilings: dict[tuple[int | None, bool], Tiling] = {}
        self.read = None
        if last_layer is not None:
            read = []
            for prompt, branches in self._rows:
                read.append(np.arange(prompt) == prompt - 1)
                read += [np.arange(length) >= (length - 1 if ends_only else 0) for length in branches]
            self.read = to_device(np.flatnonzero(np.concatenate(read)), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        options = AttentionOptions.of(extras)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        window = options.window if options.window is not None and options.window < self._longest else None
        # Fused kernels take for granted that a head's elements are adjacent.
        query, key, value = (
            (x if x.stride(-1) == 1 else x.contiguous()).squeeze(0).transpose(0, 1) for x in (query, key, value)
        )
        if options.softcap is None and varlen.suits(query, key, value, options.window, options.sinks):
            if window not in self._sequences:
                self._sequences[window] = varlen.VarlenAttention(self._rows, self._device, window)
            return self._sequences[window](query, key, value, scale, options.sinks)[None]

        is_last = self.read is not None and extras.get("layer") == self._last_layer
        if (window, is_last) not in self._tilings:
            ends = is_last, is_last and self._ends_only
            self._tilings[window, is_last] = Tiling(self._rows, self._device, window, *ends)
        dense = attention_kernels.fastest_kernel(query, key, value, options.softcap)
        kernel = TiledKernel(self._tilings[window, is_last], dense, scale, options.softcap)
        return attention_kernels.attend(kernel, query, key, value, options.sinks)[None]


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
