"""Deciding whether a model may take the fast route: first from its config, then by trying it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rloom import fast_paths
from rloom.models.attention import PackedAttention
from rloom.models.causal import CausalLM, Route
from rloom.models.packing import Row, TokenBatch, pack, pad

# Mean difference per token that rounding explains. A wrong attention pattern moves a trained model by 1 or more.
_EXACT_TOLERANCE = 5e-3
_ROUNDED_HEAD_TOLERANCE = 0.05
_ROUNDED_PACKING_TOLERANCE = 0.3

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# What a layer may hand to its attention function without asking for more than softmax(QK)V.
_HARMLESS = {
    "layer",
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "is_causal",
    "position_embeddings",
    *_WINDOWS,
}

Forward = Callable[..., tuple[Tensor, Tensor]]


def packing_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Why the model's config rules out packing sequences of up to `longest` tokens, if it does."""
    config = model.config.get_text_config()
    if not fast_paths.is_enabled("packing"):
        return "`disabled_fast_paths` names `packing`"
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _ATTENTION_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    windows = [window for key in _WINDOWS if isinstance(window := getattr(config, key, None), int) and window > 0]
    if windows and min(windows) < longest and kinds != {"full_attention"}:
        return f"its sliding window of {min(windows)} tokens is shorter than the longest sequence, {longest}"
    return None


@torch.no_grad()
def choose_route(model: CausalLM, forward: Forward, longest: int, device: torch.device) -> str | None:
    """Put the model on the fastest route that matches its own forward pass. If that is not packing, say why.

    `forward` calls the model through its engine, so sharded ranks must all be here together.
    """
    rows = _probe_rows(model.pretrained.config.get_text_config().vocab_size, longest)
    rounded = model.pretrained.dtype != torch.float32

    def logprobs(route: Route, batch: TokenBatch) -> Tensor:
        model.take(route)
        return forward(batch=batch)[0] * model.temperature  # a low temperature magnifies rounding

    def settle(route: Route, reason: str | None) -> str | None:
        model.take(route)
        return reason and f"uses {route.value}, because {reason}"

    if model.head is None:
        return settle(Route.PLAIN, "its output layer is not a plain linear one")
    if not fast_paths.is_enabled("fused_head"):
        return settle(Route.PLAIN, "`disabled_fast_paths` names `fused_head`")
    plain = logprobs(Route.PLAIN, pad(rows, device))
    gap = (logprobs(Route.PADDED, pad(rows, device)) - plain).abs().mean()
    if not gap <= (_ROUNDED_HEAD_TOLERANCE if rounded else _EXACT_TOLERANCE):
        return settle(Route.PLAIN, f"chunked log-probs differ from its own by {gap:.2g} per token")
    if obstacle := packing_obstacle(model.pretrained, longest):
        return settle(Route.PADDED, obstacle)

    rounded = rounded or getattr(model.pretrained, "is_loaded_in_8bit", False)  # int8 rounds activations too
    for last_layer in (model.last_layer, None):  # a model may read all of its last layer, and still pack
        batch = pack(rows, device, last_layer)
        spy = Spy(batch.inputs["shared_attention"], longest)
        packed = logprobs(Route.PACKED, replace(batch, inputs=batch.inputs | {"shared_attention": spy}))
        if objection := spy.objection(model.pretrained):
            return settle(Route.PADDED, objection)
        gap = (packed - plain).abs().mean()
        if gap <= (_ROUNDED_PACKING_TOLERANCE if rounded else _EXACT_TOLERANCE):
            model.last_layer = last_layer
            return settle(Route.PACKED, None)
    return settle(Route.PADDED, f"packed log-probs differ from plain ones by {gap:.2g} per token")


def _probe_rows(vocabulary: int, longest: int) -> list[Row]:
    """Two groups of uneven lengths, none longer than the run's own sequences."""
    random, half = np.random.default_rng(0), max(1, longest // 2)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=min(length, half), dtype=np.int32)

    return [Row(tokens(9), [tokens(7), tokens(1), tokens(10)]), Row(tokens(4), [tokens(8), tokens(6)])]


class Spy:
    """Notes what the layers ask of attention. A soft cap or a sink can change a short probe by less than rounding."""

    def __init__(self, attention: PackedAttention, longest: int) -> None:
        self._attention, self._longest = attention, longest
        self.read, self.blank = attention.read, torch.nan
        self.calls = 0
        self.unmet: set[str] = set()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        self.calls += 1
        asked = {name for name, wish in extras.items() if wish is not None and not isinstance(wish, bool)}
        self.unmet |= asked - _HARMLESS
        self.unmet |= {name for name in asked.intersection(_WINDOWS) if extras[name] < self._longest}
        return self._attention.attend(query, key, value, scale, extras)

    def objection(self, model: PreTrainedModel) -> str | None:
        if self.unmet:
            return f"its attention uses {', '.join(sorted(self.unmet))}"
        if self.calls < getattr(model.config.get_text_config(), "num_hidden_layers", 1):
            return "not all of its layers use the shared attention"
        return None
