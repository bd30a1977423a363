"""A job's settings as vLLM's arguments, the size of its KV cache, and the checks of what vLLM can do."""

import math
from collections.abc import Sequence
from typing import Any

from rloom.config.generation import GeneratingConfig
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.models.spec import ModelSpec
from rloom.rollout.vllm_setup import FIXED_ARGUMENTS, check_adapted

_SLACK_TOKENS, _LARGEST_BLOCK = 32, 128  # the cache comes in blocks, and each sequence wastes the ends of two
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_STATELESS_LAYERS = ("mlp", "moe")
_STATES_PER_SEQUENCE = 2  # with prefix caching, a state is copied to a new page at the end of each block

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM's arguments that rloom sets itself, each with the config key that controls it.
_RLOOM_KEY_OF = {
    "model": "model_name_or_path",
    "revision": "model_revision",
    "dtype": "dtype",
    "max_model_len": "max_length",
    "enable_lora": "use_peft",
    "enable_sleep_mode": "rollout.sleep",
    "tensor_parallel_size": "rollout.tensor_parallel_size",
    "gpu_memory_utilization": "rollout.gpu_memory_utilization",
}
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 2.0
_MAX_STOP_TOKENS = 128


def check_vllm(config: GeneratingConfig, policy: ModelSpec, stop_ids: Sequence[int]) -> None:
    """Refuse a job whose settings or `policy` vLLM would reject or silently change."""
    _check_engine_kwargs(config.rollout.engine_kwargs)
    if config.quantization:
        raise UserError("vLLM would not sample from the quantised weights. Use `rollout.engine: native`.")
    if policy.adapter_alters_base or _lora_rank(config, policy) > _LORA_RANKS[-1]:
        raise UserError(
            f"vLLM takes only plain LoRA matrices of rank {_LORA_RANKS[-1]} at most, over an unchanged base. "
            "Use `rollout.engine: native`."
        )
    if policy.adapter:
        check_adapted(policy.adapter_weights())
    elif _lora_rank(config, policy):
        check_adapted(getattr(config, "lora_target_modules", None) or ())
    if 0 < config.temperature < _LOWEST_TEMPERATURE:
        raise UserError(f"vLLM would sample at a `temperature` of {_LOWEST_TEMPERATURE}, its lowest. Raise it to that.")
    if config.temperature > _HIGHEST_TEMPERATURE:
        raise UserError(
            f"`temperature` is {config.temperature:g}, and vLLM takes {_HIGHEST_TEMPERATURE:g} at most. "
            "Lower it, or use `rollout.engine: native`."
        )
    if len(stop_ids) > _MAX_STOP_TOKENS:
        raise UserError(
            f"There are {len(stop_ids)} stop tokens, and vLLM takes {_MAX_STOP_TOKENS} at most. "
            "Shorten `stop_token` and `stop_token_id`, or use `rollout.engine: native`."
        )


def engine_arguments(
    config: GeneratingConfig, policy: ModelSpec, longest: int, cuda: bool, sleeps: bool = False
) -> dict[str, Any]:
    """Return the arguments of `vllm.EngineArgs`. `longest` is the longest prompt plus a whole completion, in tokens."""
    role = config.rollout
    arguments: dict[str, Any] = {
        "model": policy.base,
        "revision": policy.base_revision,
        "trust_remote_code": config.trust_remote_code,
        "dtype": config.dtype,
        "max_model_len": longest,
        "max_num_seqs": role.batch_size,
        "tensor_parallel_size": role.tensor_parallel_size,
        "enable_prefix_caching": True,
        "enable_sleep_mode": sleeps and cuda,
        # Otherwise a checkpoint with a vision tower needs its tokenizer and processor, and weights for the tower.
        "language_model_only": True,
        "use_tqdm_on_load": False,
        "disable_log_stats": True,
    }
    arguments |= _memory_arguments(config, policy, longest, cuda)
    if rank := _lora_rank(config, policy):
        if cuda and config.dtype == "float32":
            raise UserError("On GPUs, vLLM has no LoRA in float32. Set `dtype: bfloat16`, or `rollout.engine: native`.")
        arguments |= {"enable_lora": True, "max_lora_rank": next(size for size in _LORA_RANKS if size >= rank)}
    arguments |= role.engine_kwargs
    # The trainer's log-probs come from float32 logits too.
    arguments["hf_overrides"] = {"head_dtype": "float32"} | arguments.get("hf_overrides", {})
    # This pass has its own all-reduce over its peers' memory, and heeds none of the other switches.
    compilation = arguments.get("compilation_config", {})
    passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
    return arguments | {"compilation_config": compilation | {"pass_config": passes}} | FIXED_ARGUMENTS


def sampling_arguments(config: GeneratingConfig, stop_ids: Sequence[int]) -> dict[str, Any]:
    """Return the arguments of `vllm.SamplingParams` that follow from the settings."""
    return {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "max_tokens": config.max_completion_length,
        "stop_token_ids": list(stop_ids),
    }


def _check_engine_kwargs(engine_kwargs: dict[str, Any]) -> None:
    for name in engine_kwargs:
        if name in _RLOOM_KEY_OF or name in FIXED_ARGUMENTS:
            fix = f"Use the key `{_RLOOM_KEY_OF[name]}`." if name in _RLOOM_KEY_OF else "Leave it out."
            raise UserError(f"`rollout.engine_kwargs` holds `{name}`, which rloom sets itself. {fix}")
    for name, example in (("compilation_config", "{mode: 0}"), ("hf_overrides", "{head_dtype: model}")):
        if not isinstance(engine_kwargs.get(name, {}), dict):
            raise UserError(f"In `rollout.engine_kwargs`, give `{name}` as a mapping, such as `{example}`.")


def _memory_arguments(config: GeneratingConfig, policy: ModelSpec, longest: int, cuda: bool) -> dict[str, Any]:
    role = config.rollout
    if role.gpu_memory_utilization is not None:
        # The extensible cache caps torch's memory at what decoding needs, which leaves none for weights in transit.
        fixed_cache = {"enable_extensible_kv_cache": False} if cuda else {}
        return {"gpu_memory_utilization": role.gpu_memory_utilization} | fixed_cache
    model_config = policy.config()
    size = int(role.kv_cache_gib * 2**30) if role.kv_cache_gib else cache_bytes(config, model_config, longest)
    return {
        "kv_cache_memory_bytes": size,
        "max_num_seqs": max_sequences(config, model_config, size),
        "gpu_memory_utilization": 0.05,  # with a cache of a given size, vLLM only checks that this share is free
    }


def _lora_rank(config: GeneratingConfig, policy: ModelSpec) -> int:
    """Return the largest rank in the policy's adapter, or in the one that training adds. 0 if there is neither."""
    if settings := policy.adapter_settings():
        return max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
    return getattr(config, "lora_r", 0) if getattr(config, "use_peft", False) else 0


def cache_tokens(config: GeneratingConfig, longest: int) -> int:
    """Return the tokens in one engine's KV cache: a batch at full length, with each group's prompt once."""
    completion, (groups, samples) = config.max_completion_length, _batch_shape(config)
    return groups * (longest - completion + samples * (completion + _SLACK_TOKENS)) + 2 * _LARGEST_BLOCK


def cache_bytes(config: GeneratingConfig, model_config: Any, longest: int) -> int:
    """Return the bytes in one worker's KV cache. `model_config` is the policy's, from transformers."""
    layers = _Layers(config, model_config)
    if not layers.recurrent:
        return cache_tokens(config, longest) * layers.attention * layers.token_bytes
    # A block is hundreds of tokens long here, so few prompts are shared. One block of the cache is never used.
    return (math.prod(_batch_shape(config)) + 1) * layers.sequence_bytes(longest)


def max_sequences(config: GeneratingConfig, model_config: Any, cache_size: int) -> int:
    """Return how many sequences an engine may decode together, if each worker's cache has `cache_size` bytes.

    vLLM refuses to capture CUDA graphs for more sequences than it has room for recurrent states.
    """
    layers, wanted = _Layers(config, model_config), config.rollout.batch_size
    return max(1, min(wanted, cache_size // layers.sequence_bytes(1))) if layers.recurrent else wanted


def _batch_shape(config: GeneratingConfig) -> tuple[int, int]:
    """Return how many groups an engine holds at once, and their size.

    That is a full batch, or the engine's share of a step if that is less. A step also holds the groups carried into it.
    """
    role, samples = config.rollout, getattr(config, "num_generations", 1)
    groups = max(1, role.batch_size // samples)
    if isinstance(config, RlooConfig):
        engines = max(1, config.rollout.workers // role.tensor_parallel_size)
        groups = min(groups, math.ceil(config.max_groups_sampled / engines))
    return groups, samples


class _Layers:
    """What a model's layers keep in one worker's cache."""

    def __init__(self, config: GeneratingConfig, model_config: Any) -> None:
        model, workers = model_config.get_text_config(), config.rollout.tensor_parallel_size
        heads, width = _first_setting(model, "num_attention_heads") or 1, 4 if config.dtype == "float32" else 2
        local_heads = math.ceil((_first_setting(model, "num_key_value_heads") or heads) / workers)
        self.token_bytes = 2 * local_heads * (_first_setting(model, "head_dim") or model.hidden_size // heads) * width
        self._state_bytes = math.ceil(4 * _state_values(model) / workers)  # vLLM may keep states in float32

        kinds = getattr(model, "layer_types", None) if self._state_bytes else None
        kinds = kinds or ["full_attention"] * model.num_hidden_layers
        self.recurrent = sum(kind in (*_RECURRENT_LAYERS, "hybrid") for kind in kinds)
        self.attention = sum(kind not in (*_RECURRENT_LAYERS, *_STATELESS_LAYERS) for kind in kinds)

    def sequence_bytes(self, tokens: int) -> int:
        """Return the bytes that a sequence takes in a model with recurrent layers.

        There all pages are as large as a state, and layers come in equal groups.
        """
        block = _round_up(self._state_bytes / self.token_bytes, _LARGEST_BLOCK)
        group = min(self.attention, self.recurrent) or 1
        pages = _round_up(self.attention, group) * math.ceil(tokens / block)
        return (pages + _round_up(self.recurrent, group) * _STATES_PER_SEQUENCE) * block * self.token_bytes


def _state_values(model: Any) -> int:
    """Count the values in a recurrent layer's state for one sequence, with its convolution's. 0 for unknown kinds."""
    if heads := _first_setting(model, "linear_num_value_heads", "linear_num_heads"):  # the delta rule, as in Qwen3.5
        key, value = (_first_setting(model, f"linear_{side}_head_dim", "linear_head_dim") for side in ("key", "value"))
        channels = 2 * key * (_first_setting(model, "linear_num_key_heads") or heads) + value * heads
        return heads * key * value + channels * _first_setting(model, "linear_conv_kernel_dim")
    if size := _first_setting(model, "mamba_d_state", "ssm_state_size", "state_size"):
        inner = _first_setting(model, "mamba_d_ssm") or _first_setting(model, "mamba_num_heads") * _first_setting(
            model, "mamba_head_dim"
        )
        inner = inner or int(_first_setting(model, "mamba_expand", "expand") * model.hidden_size)
        channels = inner + 2 * size * _first_setting(model, "mamba_n_groups", "mamba_ngroups", "n_groups")
        return inner * size + channels * _first_setting(model, "mamba_d_conv", "conv_kernel")
    return model.hidden_size * _first_setting(model, "conv_L_cache")


def _first_setting(model: Any, *names: str) -> int:
    """Return the first of these settings that the architecture has, or 0."""
    return next(filter(None, (getattr(model, name, None) for name in names)), 0)


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
