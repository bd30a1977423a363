"""A run's settings in vLLM's terms, and the runs that vLLM could not follow."""

import math
from typing import TYPE_CHECKING, Any

from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.models.spec import ModelSpec
from rloom.sampling.vllm_setup import FIXED_ARGUMENTS, VllmSetup, check_adapted

if TYPE_CHECKING:
    from rloom.rloo.setup import Setup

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
_LOWEST_TEMPERATURE = 0.01
_SLACK_TOKENS, _LARGEST_BLOCK = 32, 128  # the cache comes in blocks, and each sequence wastes the ends of two


def check_vllm(config: RlooConfig, policy: ModelSpec) -> None:
    role = config.rollout
    for name in role.engine_kwargs:
        if name in _OWN_KEYS or name in FIXED_ARGUMENTS:
            fix = f"Use the key `{_OWN_KEYS[name]}`." if name in _OWN_KEYS else "Leave it out."
            raise UserError(f"`rollout.engine_kwargs` holds `{name}`, which rloom sets itself. {fix}")
    if policy.adapter_alters_base or (config.use_peft and config.lora_r > _LORA_RANKS[-1]):
        raise UserError(
            f"vLLM takes only plain LoRA matrices of rank {_LORA_RANKS[-1]} at most, over an unchanged base. "
            "Use `rollout.engine: native`."
        )
    if not isinstance(role.engine_kwargs.get("compilation_config", {}), dict):
        raise UserError("In `rollout.engine_kwargs`, give `compilation_config` as a mapping, such as `{mode: 0}`.")
    if config.use_peft:
        check_adapted(config.lora_target_modules or ())
    if config.temperature < _LOWEST_TEMPERATURE:
        raise UserError(f"vLLM would sample at a `temperature` of {_LOWEST_TEMPERATURE}, its lowest. Raise it to that.")


def vllm_setup(setup: "Setup", cuda: bool, sleeps: bool) -> VllmSetup:
    config, role = setup.config, setup.config.rollout
    arguments: dict[str, Any] = {
        "model": setup.policy.base,
        "revision": setup.policy.base_revision,
        "trust_remote_code": config.trust_remote_code,
        "dtype": config.dtype,
        "max_model_len": setup.longest_sequence,
        "max_num_seqs": role.batch_size,
        "tensor_parallel_size": role.tensor_parallel_size,
        "enable_prefix_caching": True,
        "enable_sleep_mode": sleeps and cuda,
        "use_tqdm_on_load": False,
    }
    if role.gpu_memory_utilization is None:
        # With a cache of a given size, vLLM only checks that this share is free.
        arguments |= {"kv_cache_memory_bytes": _cache_bytes(setup), "gpu_memory_utilization": 0.05}
    else:
        arguments["gpu_memory_utilization"] = role.gpu_memory_utilization
    if config.use_peft:
        if cuda and config.dtype == "float32":
            raise UserError("On GPUs, vLLM has no LoRA in float32. Set `dtype: bfloat16`, or `rollout.engine: native`.")
        rank = max([config.lora_r, *(setup.policy.adapter_settings().get("rank_pattern") or {}).values()])
        arguments |= {"enable_lora": True, "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), rank)}
    sampling = {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "max_tokens": config.max_completion_length,
        "stop_token_ids": list(setup.stop_ids),
    }
    # This pass has its own all-reduce over its peers' memory, and heeds none of the other switches.
    compilation = role.engine_kwargs.get("compilation_config") or {}
    passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
    arguments |= role.engine_kwargs | {"compilation_config": compilation | {"pass_config": passes}}
    return VllmSetup(arguments | FIXED_ARGUMENTS, sampling, setup.tokenizer_places, sleeps)


def cache_tokens(config: RlooConfig, longest: int) -> int:
    """Of one engine: a full batch, or its share of a step if that is less. Each group has its prompt once."""
    role, completion, samples = config.rollout, config.max_completion_length, config.num_generations
    share = math.ceil(config.prompts_per_step * role.tensor_parallel_size / role.workers)
    groups = min(max(1, role.batch_size // samples), share)
    return groups * (longest - completion + samples * (completion + _SLACK_TOKENS)) + 2 * _LARGEST_BLOCK


def _cache_bytes(setup: "Setup") -> int:
    """Of one worker."""
    config, model = setup.config, setup.policy.config().get_text_config()
    heads, workers = model.num_attention_heads, config.rollout.tensor_parallel_size
    own_heads = math.ceil((getattr(model, "num_key_value_heads", None) or heads) / workers)
    width = (getattr(model, "head_dim", None) or model.hidden_size // heads) * (4 if config.dtype == "float32" else 2)
    return cache_tokens(config, setup.longest_sequence) * model.num_hidden_layers * 2 * own_heads * width
