"""Whether rloom's attention computes what a model's own does: what its config tells, and what its layers ask for."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import eager_mask

from rloom.models.attention import IMPLEMENTATION, AttentionOptions, PackedAttention, attention_forward
from rloom.models.recurrent import shared_layer_types

# The same attention under another name, which alone has a mask function. With one, transformers waits for the GPU.
_PROBED = f"{IMPLEMENTATION}_probe"
# Arguments of a layer's call that `AttentionOptions` covers, that the probe checks, or that change nothing.
_KNOWN_ARGUMENTS = {
    "sliding_window",
    "softcap",
    "s_aux",
    "attention_mask",
    "layer",
    "recurrence",
    "dropout",
    "position_ids",
    "cache_position",
    "position_embeddings",
}
_OTHER_WINDOWS = ("attention_chunk_size", "window_size")  # kinds of local attention that rloom's does not compute

AttentionInterface.register(_PROBED, attention_forward)


def attention_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Return why the model's config rules out rloom's attention for sequences of up to `longest` tokens, or None."""
    config = model.config.get_text_config()
    if getattr(config, "alibi", False):
        return "it uses ALiBi"
    if not (model.is_backend_compatible() or shared_layer_types(model)):  # Qwen's hybrids allow it without saying so
        return "its attention cannot be replaced"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is bidirectional"
    for key in _OTHER_WINDOWS:
        if window := _configured_window(config, key, longest):
            return f"its `{key}` of {window} tokens is shorter than the longest sequence, {longest}"
    return None


def keep_soft_cap(model: PreTrainedModel) -> None:
    """Give a model that caps its attention scores eager attention in place of `sdpa`.

    `sdpa` has no cap. Some releases of transformers choose it all the same, and drop the cap without a word.
    """
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")


class AttentionProbe:
    """A wrapper of packed attention that records which features the layers ask for.

    Comparing outputs is not enough: a short probe crosses no window, and a feature can change it by less than rounding
    does. Open it as a context around the pass, once the model is set to pack.

    Plain transformers takes a layer's window from its mask, and rloom from an argument. So during the pass transformers
    builds the masks of windows, and each layer must name the window of the mask that it is given.
    """

    def __init__(self, model: PreTrainedModel, attention: PackedAttention, longest: int) -> None:
        self._model, self._attention, self._longest = model, attention, longest
        self.read, self.blank = attention.read, torch.nan
        self._unsupported: set[str] = set()
        self._masks: list[tuple[Tensor, int]] = []  # each with its window
        self._windows: list[tuple[int | None, int | None]] = []  # of each call: by its mask, and by its argument

    def __enter__(self) -> Self:
        AttentionMaskInterface.register(_PROBED, partial(_window_mask, self._masks, self._longest))
        self._model.set_attn_implementation(_PROBED)
        return self

    def __exit__(self, *_: object) -> None:
        self._model.set_attn_implementation(IMPLEMENTATION)
        self._masks.clear()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, extras: dict[str, Any]) -> Tensor:
        options, mask = AttentionOptions.of(extras), extras["attention_mask"]
        masked = next((window for known, window in self._masks if mask is not None and known.is_set_to(mask)), None)
        self._windows.append((masked, _if_shorter(options.window, self._longest)))

        asked = {name for name, argument in extras.items() if argument is not None and not isinstance(argument, bool)}
        asked -= {name for name in asked.intersection(_OTHER_WINDOWS) if extras[name] >= self._longest}
        self._unsupported |= asked - _KNOWN_ARGUMENTS
        if mask is not None and masked is None:
            self._unsupported.add("a mask of its own")
        if not extras["is_causal"]:
            self._unsupported.add("later tokens")
        if key.shape[2] != query.shape[2]:
            self._unsupported.add("keys that are not its tokens'")
        if options.sinks is not None and options.sinks.numel() != query.shape[1]:
            self._unsupported.add("several sinks for a head")
        if self._unsupported:  # an exception would leave ZeRO-3 in the middle of a pass
            return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3])
        return self._attention.attend(query, key, value, scale, extras)

    def objection(self, layers: int) -> str | None:
        """Return why the recorded calls rule out packing, or None. So many `layers` should have made one."""
        if self._unsupported:
            return f"its attention uses {', '.join(sorted(self._unsupported))}"
        if len(self._windows) < layers:
            return "not all of its layers use the shared attention"
        unsure = [masked or named for masked, named in self._windows if masked != named]
        if not any(masked for masked, _ in self._windows):  # a model's own code may apply it in another way
            unsure.append(_configured_window(self._model.config.get_text_config(), "sliding_window", self._longest))
        if window := next(filter(None, unsure), None):
            return (
                f"its sliding window of {window} tokens is shorter than the longest sequence, {self._longest}, "
                "and its layers do not tell their attention where it applies"
            )
        return None


def _window_mask(
    masks: list[tuple[Tensor, int]], longest: int, *, local_size: int | None = None, **arguments: Any
) -> Tensor | None:
    """Build and record the mask of a window that a sequence can outgrow. Other masks are None, as in packed passes."""
    if (window := _if_shorter(local_size, longest)) is None:
        return None
    mask = eager_mask(**arguments)
    if not arguments.get("use_vmap"):  # which is set if the model has laid a pattern of its own over the window
        masks.append((mask, window))
    return mask


def _configured_window(config: PreTrainedConfig, key: str, longest: int) -> int | None:
    is_unused = set(getattr(config, "layer_types", None) or ()) == {"full_attention"}
    return None if is_unused else _if_shorter(getattr(config, key, None), longest)


def _if_shorter(window: object, longest: int) -> int | None:
    return window if isinstance(window, int) and 0 < window < longest else None
