"""A model's layers by kind, with the sizes that decide what each keeps in a cache and for the backward pass."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from rloom.models.recurrent import recurrent_layer_count

_GATE = re.compile(r"gate_(up_)?proj|\.w3\.")
_DOWN_PROJECTION = re.compile(r"\.(down_proj|w2)$")
_NORMS_IN_FP32 = ("Gemma", "GptOss", "Qwen3_5", "Qwen3Next")  # these also apply their weight before they round


@dataclass(frozen=True)
class AttentionLayers:
    """The layers that attend, with one token's sizes in each."""

    windows: tuple[tuple[int | None, int], ...]  # each sliding window, or None, with its number of layers
    heads: int
    key_value_heads: int
    width: int  # of a head
    has_norms: bool  # of its queries and keys
    has_gate: bool  # on its output
    has_soft_cap: bool

    @property
    def count(self) -> int:
        return sum(count for _, count in self.windows)

    @property
    def queries(self) -> int:
        return self.heads * self.width

    @property
    def keys(self) -> int:
        """They are as many as the values."""
        return self.key_value_heads * self.width

    def pairs(self, start: float, end: float) -> float:
        """Count the keys that a sequence's tokens from `start` to `end` attend to, in all layers together."""

        def before(position: float, window: float) -> float:
            return (position**2 - max(0, position - window) ** 2) / 2

        return sum(
            count * (before(end, window or end) - before(start, window or end)) for window, count in self.windows
        )

    def cached(self, tokens: float) -> float:
        """Count the keys that a sequence of this length keeps, in all layers together."""
        return sum(count * min(tokens, window or tokens) for window, count in self.windows)


@dataclass(frozen=True)
class RecurrentLayers:
    """The layers with a short convolution and, in Qwen's, the gated delta rule."""

    count: int = 0
    channels: int = 0  # of the convolution
    taps: int = 0
    heads: int = 0  # 0 without the delta rule
    key_heads: int = 0
    key_width: int = 0
    value_width: int = 0

    @property
    def state(self) -> int:
        """The values in one sequence's state of the delta rule, in one layer."""
        return self.heads * self.key_width * self.value_width


@dataclass(frozen=True)
class Norms:
    """The norms of a layer's hidden states."""

    count: int
    are_rms: bool
    round_last: bool

    def kept_bytes(self, width: int) -> int:
        """Return what one keeps of each value for the backward pass, in a model of `width` bytes per parameter."""
        return 4 + (4 if self.round_last else width) if self.are_rms else width


def first_setting(config: Any, *names: str) -> int:
    """Return the first of these settings that the architecture has, or 0. Of per-layer values, return the largest."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return max(value) if isinstance(value, list | tuple) else value


def attention_layers(model: Any) -> AttentionLayers:
    """Describe a model's attention. A layer of a kind that rloom does not know is taken to attend to all tokens."""
    config, modules = model.config.get_text_config(), _modules(model)
    heads, count = first_setting(config, "num_attention_heads"), config.num_hidden_layers - recurrent_layer_count(model)
    width = first_setting(config, "head_dim") or config.hidden_size // max(1, heads)
    window, kinds = first_setting(config, "sliding_window"), getattr(config, "layer_types", None)
    sliding = 0 if window <= 0 else kinds.count("sliding_attention") if kinds else count
    return AttentionLayers(
        windows=tuple((+Counter({None: count - sliding, window: sliding})).items()),
        heads=heads,
        key_value_heads=first_setting(config, "num_key_value_heads") or heads,
        width=width,
        has_norms=any(name.endswith((".q_norm", ".q_layernorm")) for name in modules),
        has_gate=any(
            name.endswith(".q_proj") and getattr(module, "out_features", 0) == 2 * heads * width
            for name, module in modules.items()
        ),
        has_soft_cap=bool(getattr(config, "attn_logit_softcapping", None)),
    )


def recurrent_layers(model: Any) -> RecurrentLayers:
    """Describe the recurrent and convolutional layers that can share a prompt."""
    config, count = model.config.get_text_config(), recurrent_layer_count(model)
    if not count:
        return RecurrentLayers()
    if not (heads := first_setting(config, "linear_num_value_heads")):
        return RecurrentLayers(count, config.hidden_size, config.conv_L_cache)
    key_heads, key_width, value_width = (
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    channels = 2 * key_heads * key_width + heads * value_width
    return RecurrentLayers(count, channels, config.linear_conv_kernel_dim, heads, key_heads, key_width, value_width)


def norms(model: Any) -> Norms:
    modules = _modules(model)
    rms = [type(module).__name__ for module in modules.values() if "RMSNorm" in type(module).__name__]
    also_after = any(name.endswith(".post_feedforward_layernorm") for name in modules)
    return Norms(4 if also_after else 2, bool(rms), any(name.startswith(_NORMS_IN_FP32) for name in rms))


def feed_forward_values(model: Any) -> int:
    """Count the intermediate values that a layer's MLP keeps of a token for the backward pass, as a mean."""
    config, modules = model.config.get_text_config(), _modules(model)
    each = 4 if any(_GATE.search(name) for name, _ in model.named_parameters()) else 2
    inner = first_setting(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
    # By the modules, since LFM2 adjusts its width, and a mixture of experts may have shared experts and dense layers.
    dense = each * sum(
        getattr(module, "in_features", 0)
        for name, module in modules.items()
        if _DOWN_PROJECTION.search(name) and ".experts." not in name
    )
    # Each chosen expert has a copy of the token, and two of its output. Gpt-oss's also clamp and shift their gates.
    expert = 3 * config.hidden_size + inner * (7 if config.model_type == "gpt_oss" else each)
    mixed = first_setting(config, "num_experts_per_tok") * expert * sum(name.endswith(".experts") for name in modules)
    return (dense + mixed) // config.num_hidden_layers or each * (inner or 4 * config.hidden_size)


def _modules(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the modules that text passes through."""
    return dict(getattr(model.base_model, "language_model", model.base_model).named_modules())
