"""A job's settings as vLLM's arguments, and the checks that refuse what vLLM would reject or silently change."""

from collections.abc import Sequence
from typing import Any

from rloom.config.generating import GeneratingConfig
from rloom.errors import UserError
from rloom.models.spec import ModelSpec
from rloom.sampling.vllm_cache import cache_bytes, max_sequences
from rloom.sampling.vllm_setup import FIXED_ARGUMENTS, check_adapted

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_OWN_KEYS = {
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
_MOST_STOP_TOKENS = 128


def check_vllm(config: GeneratingConfig, policy: ModelSpec, stop_ids: Sequence[int]) -> None:
    """Refuse a job in which vLLM would not sample from `policy` as the settings say."""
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
    if len(stop_ids) > _MOST_STOP_TOKENS:
        raise UserError(
            f"There are {len(stop_ids)} stop tokens, and vLLM takes {_MOST_STOP_TOKENS} at most. "
            "Shorten `stop_token` and `stop_token_id`, or use `rollout.engine: native`."
        )


def engine_arguments(
    config: GeneratingConfig, policy: ModelSpec, longest: int, cuda: bool, sleeps: bool = False
) -> dict[str, Any]:
    """The arguments of `vllm.EngineArgs`. `longest` is the longest prompt with a whole completion, in tokens."""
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
    """The arguments of `vllm.SamplingParams` that follow from the settings."""
    return {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "max_tokens": config.max_completion_length,
        "stop_token_ids": list(stop_ids),
    }


def _check_engine_kwargs(engine_kwargs: dict[str, Any]) -> None:
    for name in engine_kwargs:
        if name in _OWN_KEYS or name in FIXED_ARGUMENTS:
            fix = f"Use the key `{_OWN_KEYS[name]}`." if name in _OWN_KEYS else "Leave it out."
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
    """The largest rank in the policy's adapter, or in the one that training adds. 0 if there is neither."""
    if settings := policy.adapter_settings():
        return max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
    return getattr(config, "lora_r", 0) if getattr(config, "use_peft", False) else 0
