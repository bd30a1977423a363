"""Whether rloom's attention computes what a model's own does: what its config tells, and what its layers ask for."""

from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rloom.models.attention import PackedAttention
from rloom.models.recurrent import shared_layer_types

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Arguments that a layer may pass to its attention function without needing more than softmax(QK)V.
_HARMLESS_ARGUMENTS = {
    "layer",
    "recurrence",
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "is_causal",
    "position_embeddings",
    *_WINDOWS,
}


def attention_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Return why the model's config rules out rloom's attention for sequences of up to `longest` tokens, or None."""
    config = model.config.get_text_config()
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not (model.is_backend_compatible() or shared_layer_types(model)):  # Qwen's hybrids allow it without saying so
        return "its attention cannot be replaced"
    kinds = set(getattr(config, "layer_types", None) or ())
    windows = [window for key in _WINDOWS if isinstance(window := getattr(config, key, None), int) and window > 0]
    if windows and min(windows) < longest and kinds != {"full_attention"}:
        return f"its sliding window of {min(windows)} tokens is shorter than the longest sequence, {longest}"
    return None


class AttentionProbe:
    """A wrapper of packed attention that records which features the layers ask for.

    Comparing outputs is not enough: a short probe crosses no window, and a feature can change it by less than rounding
    does. Open it as a context around the pass, once the model is set to pack.
    """

    def __init__(self, model: PreTrainedModel, attention: PackedAttention, longest: int) -> None:
        self._model, self._attention, self._longest = model, attention, longest
        self.read, self.blank = attention.read, torch.nan
        self._calls = 0
        self._unsupported: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        self._calls += 1
        asked = {name for name, argument in extras.items() if argument is not None and not isinstance(argument, bool)}
        self._unsupported |= asked - _HARMLESS_ARGUMENTS
        self._unsupported |= {name for name in asked.intersection(_WINDOWS) if extras[name] < self._longest}
        return self._attention.attend(query, key, value, scale, extras)

    def objection(self, layers: int) -> str | None:
        """Return why the recorded calls rule out packing, or None. So many `layers` should have made one."""
        if self._unsupported:
            return f"its attention uses {', '.join(sorted(self._unsupported))}"
        if self._calls < layers:
            return "not all of its layers use the shared attention"
        return None
