"""The size of vLLM's KV cache: what a worker needs for a batch of sequences at full length."""

import math
from typing import Any

from rloom.config.generating import GeneratingConfig

_SLACK_TOKENS, _LARGEST_BLOCK = 32, 128  # the cache comes in blocks, and each sequence wastes the ends of two
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_STATELESS_LAYERS = ("mlp", "moe")
_STATES_PER_SEQUENCE = 2  # with prefix caching, a state is copied to a new page at the end of each block


def cache_tokens(config: GeneratingConfig, longest: int) -> int:
    """The tokens in one engine's cache. Each group has its prompt once."""
    completion, (groups, samples) = config.max_completion_length, _batch(config)
    return groups * (longest - completion + samples * (completion + _SLACK_TOKENS)) + 2 * _LARGEST_BLOCK


def cache_bytes(config: GeneratingConfig, model_config: Any, longest: int) -> int:
    """The bytes in one worker's cache. `model_config` is the policy's, from transformers."""
    layers = _Layers(config, model_config)
    if not layers.recurrent:
        return cache_tokens(config, longest) * layers.attention * layers.token_bytes
    # A block is hundreds of tokens long here, so few prompts are shared. One block of the cache is never used.
    return (math.prod(_batch(config)) + 1) * layers.sequence_bytes(longest)


def max_sequences(config: GeneratingConfig, model_config: Any, cache_size: int) -> int:
    """How many sequences an engine may decode together, if each worker's cache has `cache_size` bytes.

    vLLM refuses to capture CUDA graphs for more sequences than it has room for recurrent states.
    """
    layers, wanted = _Layers(config, model_config), config.rollout.batch_size
    return max(1, min(wanted, cache_size // layers.sequence_bytes(1))) if layers.recurrent else wanted


def _batch(config: GeneratingConfig) -> tuple[int, int]:
    """The groups that an engine holds at once, and their size: a full batch, or its share of a step if that is less."""
    role, samples = config.rollout, getattr(config, "num_generations", 1)
    groups = max(1, role.batch_size // samples)
    if step := getattr(config, "prompts_per_step", None):
        engines = max(1, (getattr(role, "workers", None) or 0) // role.tensor_parallel_size)
        groups = min(groups, math.ceil(step / engines))
    return groups, samples


class _Layers:
    """What a model's layers keep in one worker's cache."""

    def __init__(self, config: GeneratingConfig, model_config: Any) -> None:
        model, workers = model_config.get_text_config(), config.rollout.tensor_parallel_size
        heads, width = _first(model, "num_attention_heads") or 1, 4 if config.dtype == "float32" else 2
        own_heads = math.ceil((_first(model, "num_key_value_heads") or heads) / workers)
        self.token_bytes = 2 * own_heads * (_first(model, "head_dim") or model.hidden_size // heads) * width
        self._state_bytes = math.ceil(4 * _state_values(model) / workers)  # vLLM may keep states in float32

        kinds = getattr(model, "layer_types", None) if self._state_bytes else None
        kinds = kinds or ["full_attention"] * model.num_hidden_layers
        self.recurrent = sum(kind in (*_RECURRENT_LAYERS, "hybrid") for kind in kinds)
        self.attention = sum(kind not in (*_RECURRENT_LAYERS, *_STATELESS_LAYERS) for kind in kinds)

    def sequence_bytes(self, tokens: int) -> int:
        """In a model with recurrent layers, all pages are as large as a state, and layers come in equal groups."""
        block = _round_up(self._state_bytes / self.token_bytes, _LARGEST_BLOCK)
        group = min(self.attention, self.recurrent) or 1
        pages = _round_up(self.attention, group) * math.ceil(tokens / block)
        return (pages + _round_up(self.recurrent, group) * _STATES_PER_SEQUENCE) * block * self.token_bytes


def _state_values(model: Any) -> int:
    """The values in one recurrent layer's state for one sequence, with its convolution's. 0 if the kind is unknown."""
    if heads := _first(model, "linear_num_value_heads", "linear_num_heads"):  # the delta rule, as in Qwen3.5
        key, value = (_first(model, f"linear_{side}_head_dim", "linear_head_dim") for side in ("key", "value"))
        channels = 2 * key * (_first(model, "linear_num_key_heads") or heads) + value * heads
        return heads * key * value + channels * _first(model, "linear_conv_kernel_dim")
    if size := _first(model, "mamba_d_state", "ssm_state_size", "state_size"):
        inner = _first(model, "mamba_d_ssm") or _first(model, "mamba_num_heads") * _first(model, "mamba_head_dim")
        inner = inner or int(_first(model, "mamba_expand", "expand") * model.hidden_size)
        channels = inner + 2 * size * _first(model, "mamba_n_groups", "mamba_ngroups", "n_groups")
        return inner * size + channels * _first(model, "mamba_d_conv", "conv_kernel")
    return model.hidden_size * _first(model, "conv_L_cache")


def _first(model: Any, *names: str) -> int:
    """The first of these settings that the architecture has, or 0."""
    return next(filter(None, (getattr(model, name, None) for name in names)), 0)


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
