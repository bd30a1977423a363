"""The keys of TRL's configs and of transformers' TrainingArguments that have no effect here, or that are refused.

`aliases.py` translates those that have a counterpart. A test checks that no field of those classes is left out.
"""

from typing import NamedTuple


class Unavailable(NamedTuple):
    """What a key asks for, with the nearest thing; and its values, as lower-case text, that ask for nothing."""

    feature: str
    neutral: tuple[str, ...] = ("false",)


Needless = dict[str, str]  # key -> why it has no effect
Refused = dict[str, Unavailable]


def _each(reason: str, keys: str) -> Needless:
    return dict.fromkeys(keys.split(), reason)


def _all(feature: str, **defaults: object) -> Refused:
    """Refuse these keys unless they have their default. A whole number may be written with or without `.0`."""
    texts = {key: str(default).lower() for key, default in defaults.items()}
    return {key: Unavailable(feature, (text, text.removesuffix(".0"))) for key, text in texts.items()}


TRAINING_NEEDLESS = (
    _each(
        "`max_tokens_per_microbatch` sizes the passes",
        "per_device_eval_batch_size auto_find_batch_size eval_accumulation_steps",
    )
    | _each("rows are packed where that is exact", "pad_to_multiple_of length_column_name pad_token")
    | _each(
        "rloom reads and tokenises the data itself, into a cache on disk",
        "dataset_num_proc dataset_streaming remove_unused_columns label_names dataloader_num_workers "
        "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context dataloader_in_order",
    )
    | _each(
        "Ray starts the workers, and their number changes no result",
        "accelerator_config local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
        "ddp_static_graph ddp_backend ddp_timeout ignore_bias_buffers average_tokens_across_devices "
        "eval_use_gather_object save_on_each_node log_on_each_node",
    )
    | _each(
        "rloom chooses its own kernels and frees its own memory",
        "use_liger_kernel liger_kernel_config torch_compile torch_compile_backend torch_compile_mode tf32 use_cache "
        "torch_empty_cache_steps gradient_checkpointing_kwargs activation_checkpointing_kwargs",
    )
    | _each(
        "the run's `dtype` serves for all",
        "bf16_full_eval fp16_full_eval bnb_4bit_compute_dtype bnb_4bit_quant_storage",
    )
    | _each(
        "`metrics.jsonl` has every step, and the terminal every `logging_steps`",
        "logging_strategy logging_first_step logging_nan_inf_filter logging_dir include_num_input_tokens_seen "
        "log_level log_level_replica disable_tqdm skip_memory_metrics debug",
    )
    | _each(
        "evaluations follow `eval_steps`, start before training, and keep no logits",
        "do_train do_eval do_predict eval_on_start eval_delay prediction_loss_only eval_do_concat_batches "
        "include_for_metrics batch_eval_metrics",
    )
    | _each(
        "a checkpoint holds all that an exact resume needs, and SIGTERM saves one",
        "save_only_model enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    )
    | _each("the model is uploaded once, at the end", "hub_strategy hub_always_push")
    | _each("`seed` decides the order of the data and all else that is random", "data_seed full_determinism")
    | _each("Trackio logs to this machine, or to `trackio_space_id`", "trackio_bucket_id trackio_static_space_id")
    | {"lora_task_type": "the job decides it, and a scoring head is always trained and saved"}
)
TRAINING_REFUSED = (
    _all("float16 training; the nearest is `bf16`", fp16=False)
    | _all(
        "DeepSpeed, FSDP or Accelerate file; `zero_stage`, `offload` and `workers` are keys of each role",
        **dict.fromkeys(("deepspeed", "parallelism_config", "accelerate_config", "num_processes", "fsdp_config")),
    )
    | {"fsdp": Unavailable("FSDP; the nearest is `policy.zero_stage: 3`", ("", "[]", "false"))}
    | _all("optimizer but AdamW and SGD; `offload: optimizer` saves memory", optim_args=None, optim_target_modules=None)
    | _all("label smoothing of tokens", label_smoothing_factor=0.0)
    | _all("NEFTune", neftune_noise_alpha=None)
    | _all("way to drop an epoch's last rows; its last step is shorter instead", dataloader_drop_last=False)
    | _all("upload to a branch; upload `final/` with `hf upload --revision`", hub_revision="main")
    | _all("LoRA on bare parameters, such as fused experts; see `lora_target_modules`", lora_target_parameters=None)
    | _all("`datasets` mixture; `dataset_name` takes a list", datasets=None, streaming=False, test_split_size=None)
)

_MOVING_REFERENCE = _all(
    "moving reference; the nearest is a pipeline of several rounds",
    sync_ref_model=False,
    ref_model_mixup_alpha=0.6,
    ref_model_sync_steps=512,
)
_NO_ROUTER_LOSS = _all(
    "load-balancing loss in this job, but only in `grpo`, `distill` and `dpo`", router_aux_loss_coef=0.0
)
_OFFLOADED_ACTIVATIONS = _all(
    "offloading of activations; the nearest is `gradient_checkpointing`", activation_offloading=False
)
_KEEPS_START = _all("truncation of a row's start; the nearest is `overlong: skip`", truncation_mode="keep_start")

RL_NEEDLESS = (
    TRAINING_NEEDLESS
    | _each("dropout is off in RL, where it would make the ratios noisy", "disable_dropout lora_dropout")
    | _each("the samples are in `completions.jsonl`", "log_unique_prompts log_multimodal")
    | _each(
        "the sampler has its own cache and batching",
        "cache_implementation use_transformers_continuous_batching transformers_continuous_batching_config "
        "use_transformers_paged ds3_gather_for_generation",
    )
    | _each("rloom starts and sizes vLLM itself, and `placement` says where", "vllm_mode vllm_max_model_length")
    | {"cast_lm_head_to_fp32": "logits are always float32"}
)
_RL_REFUSED = (
    TRAINING_REFUSED
    | _MOVING_REFERENCE
    | _all("such key; see `temperature`, `top_p`, `top_k` and `stop_token`", generation_kwargs={})
    | _all("min-p sampling; the nearest is `top_p`", min_p=0.0)
    | _all(
        "penalty in the sampler; the nearest is the reward `trl.rewards:get_repetition_penalty_reward`",
        repetition_penalty=1.0,
    )
    | _all("upload of completions; they are in `completions.jsonl`", log_completions_hub_repo=None)
    | _all("such key; see `rollout.engine_kwargs`", vllm_model_impl="vllm")
    | _all("constrained decoding; the nearest is a reward for the format", vllm_structured_outputs_regex=None)
    | _all(
        "client for a vLLM server; `rollout.workers` gives vLLM GPUs of its own",
        vllm_server_base_url=None,
        vllm_server_host="0.0.0.0",
        vllm_server_port=8000,
        vllm_server_timeout=240.0,
        vllm_group_port=51216,
    )
)
RLOO_REFUSED = _RL_REFUSED | _NO_ROUTER_LOSS
GRPO_REFUSED = (
    _RL_REFUSED
    | _all("mask by an entropy quantile, which would depend on the micro-batch", top_entropy_quantile=1.0)
    | _all("off-policy sequence mask; it can be written as a `loss_func`", off_policy_mask_threshold=None)
    | _all(
        "adaptive entropy bonus; the nearest is a constant `entropy_coef`",
        use_adaptive_entropy=False,
        entropy_coef_min=0.0,
        entropy_coef_max=1.0,
        entropy_coef_delta=0.005,
        entropy_target=0.2,
    )
    | _all(
        "VESPO loss; it can be written as a `loss_func`",
        vespo_k_pos=2.0,
        vespo_lambda_pos=3.0,
        vespo_k_neg=3.0,
        vespo_lambda_neg=2.0,
    )
)
DISTILL_REFUSED = GRPO_REFUSED | {
    "reference.model_name_or_path": Unavailable("reference beside the teacher; see `teacher_model_name_or_path`", ())
}

REWARD_REFUSED = TRAINING_REFUSED | _OFFLOADED_ACTIVATIONS

SFT_NEEDLESS = TRAINING_NEEDLESS | _each(
    "rows are packed where that is exact, and a step keeps its number of rows",
    "packing packing_strategy eval_packing padding_free",
)
SFT_REFUSED = (
    REWARD_REFUSED
    | _NO_ROUTER_LOSS
    | _KEEPS_START
    | _all("way to skip its own tokenisation", dataset_kwargs={})
    | {"loss_type": Unavailable("SFT loss but the negative log-likelihood", ("nll", "chunked_nll"))}
)

DPO_NEEDLESS = TRAINING_NEEDLESS | {
    "padding_free": TRAINING_NEEDLESS["pad_token"],
    "precompute_ref_batch_size": TRAINING_NEEDLESS["per_device_eval_batch_size"],
}
DPO_REFUSED = (
    REWARD_REFUSED
    | _MOVING_REFERENCE
    | _KEEPS_START
    | _all("LD-DPO; the nearest is `loss_type: sigmoid_norm`", ld_alpha=1.0)
    | _all("other f-divergence", f_divergence_type="reverse_kl", f_alpha_divergence_coef=0.5)
    | _all("WPO weighting", use_weighting=False)
    | _all("DiscoPOP loss", discopop_tau=0.05)
)
