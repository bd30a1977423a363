"""Keys that are not in the schema but that users bring along: older TRL flags, and features rloom lacks."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from rloom.config.distill import DistillConfig
from rloom.config.dpo import DpoConfig
from rloom.config.grpo import GrpoConfig
from rloom.config.inference import EvaluateConfig, PrepareConfig, SampleConfig, ScoreConfig
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import CommandConfig
from rloom.config.sft import SftConfig
from rloom.errors import UserError

log = logging.getLogger(__name__)

Settings = dict[str, Any]

_BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
_UNSET_IN_TRL = ("vllm_importance_sampling_cap", "num_completions_to_print")
_GENERATION_KEYS = ("generation_batch_size", "steps_per_generation")
_SPLITS = ("dataset_train_split", "dataset_test_split")
_NEEDLESS = {"dataset_num_proc": "the tokenizer already uses all cores"}
_NEEDLESS_ON_ROWS = _NEEDLESS | {
    "per_device_eval_batch_size": "`max_tokens_per_microbatch` sizes the passes",
    "logging_steps": "every step is logged",
}
_VLLM_KEYS = {
    "vllm_tensor_parallel_size": "rollout.tensor_parallel_size",
    "vllm_gpu_memory_utilization": "rollout.gpu_memory_utilization",
}


@dataclass(frozen=True)
class Aliases:
    """The keys outside its schema that one command accepts, and how each is translated, ignored or refused."""

    renamed: Mapping[str, str]
    computed: tuple[str, ...]  # their meaning depends on other settings, and `rules` replace them
    rules: tuple[Callable[[Settings], None], ...]
    needless: Mapping[str, str]  # key -> why it is not needed
    # Key -> the feature that it asks for, and the values that ask for nothing. Any other value is refused.
    unavailable: Mapping[str, tuple[str, tuple[str, ...]]]
    unshared: tuple[str, ...] = ()  # in a pipeline's defaults, they are meant for other jobs

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.renamed, *self.computed, *self.needless, *self.unavailable)

    def rename(self, source: Settings) -> Settings:
        """Apply the plain renames to one source of settings, so that a flag overrides the file under either name."""
        values = dict(source)
        _old_script_conventions(values)
        if "eval_dataset_name" in self.renamed and values.get("eval_dataset_name") is not None:
            values.pop("dataset_name", None)  # beside it, that is the training data
        for old, new in self.renamed.items():
            if old in values and values[old] is None and old in _UNSET_IN_TRL:
                del values[old]
            elif old in values:
                _translate(values, old, new, values.pop(old))
        return values

    def compute(self, merged: Settings) -> Settings:
        """Translate the keys that depend on other settings, once all sources are merged. Drop or refuse the rest."""
        values = dict(merged)
        for key, (feature, printable) in self.unavailable.items():
            value = values.pop(key, None)
            if value is not None and str(value).lower() not in printable:
                raise UserError(f"`{key}` is {value!r}, but this version of rloom has no {feature}. Remove the key.")
        for rule in self.rules:
            rule(values)
        for key, reason in self.needless.items():
            if values.pop(key, None) is not None:
                log.info("%s -> not needed: %s", key, reason)
        return values


def _engine(values: Settings) -> None:
    if str(values.pop("use_vllm", None)).lower() == "true":
        _translate(values, "use_vllm", "rollout.engine", "vllm")


def _old_script_conventions(values: Settings) -> None:
    if "sft_model_path" in values and "model_name_or_path" in values:
        # The old script took only the tokenizer from `model_name_or_path`.
        tokenizer = values.pop("model_name_or_path")
        if "tokenizer_name_or_path" not in values:
            _translate(values, "model_name_or_path, beside sft_model_path", "tokenizer_name_or_path", tokenizer)
    stops_at_eos = values.get("stop_token") in ("eos", ["eos"])
    if "reward_model_path" in values and stops_at_eos and "reward_append_eos" not in values:
        # The old script's reward models were trained to give their score at the EOS token.
        _translate(values, "reward_model_path with stop_token eos", "reward_append_eos", True)


def _translate(values: Settings, old: str, new: str, value: Any) -> None:
    if values.get(new) is not None and str(values[new]) != str(value):
        raise UserError(f"`{old}` means `{new}: {value}`, but `{new}` is set to {values[new]}. Keep one of them.")
    values[new] = value
    log.info("%s -> %s: %s", old, new, value)


def _count(values: Settings, key: str, default: int | None = None, kind: Any = PositiveInt) -> int:
    value = values.get(key)
    if value is None:
        return RlooConfig.model_fields[key].default if default is None else default
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(f"`{key}` is {value!r}: {error.errors()[0]['msg']}.") from None


def _global_batch(values: Settings, role: str, *more_factors: str) -> tuple[int, str] | None:
    """TRL's batch over all devices, and how it came about, if any of its factors is given."""
    if not any(key in values for key in _BATCH_FACTORS):
        return None
    factors = {
        _BATCH_FACTORS[0]: _count(values, _BATCH_FACTORS[0], 8),
        _BATCH_FACTORS[1]: _count(values, _BATCH_FACTORS[1], 1),
        **{key: _count(values, key) for key in more_factors},
        # The stated number only: what the cluster happens to hold must not change the batch.
        f"{role}.workers": _count(values, f"{role}.workers", 1),
    }
    for key in _BATCH_FACTORS:
        values.pop(key, None)
    return math.prod(factors.values()), " x ".join(f"{key} {factor}" for key, factor in factors.items())


def _prompts_per_step(values: Settings) -> None:
    if (batch := _global_batch(values, "policy", "num_mini_batches")) is None:
        return
    (completions, product), generations = batch, _count(values, "num_generations")
    if completions % generations:
        raise UserError(
            f"{product} makes {completions} completions a step, which is no multiple of num_generations "
            f"{generations}. Set `prompts_per_step` instead."
        )
    _translate(values, f"{product} / num_generations {generations}", "prompts_per_step", completions // generations)


def _grpo_conventions(values: Settings) -> None:
    values.setdefault("num_generations", GrpoConfig.model_fields["num_generations"].default)
    if values.get("num_generations_eval") is None:
        values["num_generations_eval"] = _count(values, "num_generations")
    if values.get("importance_cap", 1) is None:
        raise UserError("Importance weights need a limit. Set a large `vllm_importance_sampling_clip_max`.")
    values["chat_template_kwargs"] = values.get("chat_template_kwargs") or {}
    if str(values.get("use_vllm")).lower() != "true" and values.get("rollout.engine") != "vllm":
        for key in ("rollout.sleep", "rollout.gpu_memory_utilization") if "use_vllm" in values else ():
            values.pop(key, None)  # TRL's configs state them also where `use_vllm` is false
    if values.get("loss_type") == "bnpo":
        values["loss_type"] = "dapo"
        log.info("loss_type bnpo -> dapo, which divides by the update's tokens where bnpo takes a micro-batch's")


def _distill_conventions(values: Settings) -> None:
    if values.get("num_generations") is None:
        has_rewards = values.get("reward_funcs") or values.get("reward_model_name_or_path")
        values["num_generations"] = (
            (GrpoConfig if has_rewards else DistillConfig).model_fields["num_generations"].default
        )
    if isinstance(values.get("teacher_model_name_or_path"), Mapping):
        raise UserError("`teacher_model_name_or_path` takes one teacher. For several, distil from each in turn.")


def _generation_batch(values: Settings) -> None:
    """Turn TRL's size of a rollout into prompts, and into the updates that its batch keys make of it."""
    size, steps = (_count(values, key) if values.get(key) is not None else None for key in _GENERATION_KEYS)
    given = [f"{key} {value}" for key in _GENERATION_KEYS if (value := values.pop(key, None)) is not None]
    if len(given) > 1:
        raise UserError("`generation_batch_size` and `steps_per_generation` both size a rollout. Keep one of them.")
    if not given:
        return
    accumulation, generations = _count(values, _BATCH_FACTORS[1], 1), _count(values, "num_generations")
    stated = _global_batch(values, "policy")
    update = stated[0] if stated else 8 * _count(values, "policy.workers", 1)
    # Rollouts within one update are all sampled by the same weights, and so amount to one.
    completions = max(update, size or update // accumulation * (steps or 1))
    if completions % generations or completions % update:
        raise UserError(
            f"{given[0]} makes {completions} completions a rollout, which must be a multiple of num_generations "
            f"{generations} and of an update's {update}. Set `prompts_per_step` and `num_mini_batches` instead."
        )
    _translate(values, given[0], "prompts_per_step", completions // generations)
    if completions > update:
        _translate(values, given[0], "num_mini_batches", completions // update)


def _batch_size(role: str, values: Settings) -> None:
    if (batch := _global_batch(values, role)) is not None:
        _translate(values, batch[1], "batch_size", batch[0])


def _episodes(values: Settings) -> None:
    if values.get("total_episodes") is not None:
        episodes = _count(values, "total_episodes")
        per_step = _count(values, "prompts_per_step") * _count(values, "num_generations")
        _translate(values, f"total_episodes {episodes} / {per_step} a step", "max_steps", -(-episodes // per_step))
    values.pop("total_episodes", None)


def _evaluation(values: Settings) -> None:
    strategy = values.pop("eval_strategy", None)
    strategy = "no" if strategy is False else strategy  # YAML reads a bare `no` as false
    if strategy not in (None, "no", "steps", "epoch"):
        raise UserError(f"`eval_strategy` is {strategy!r}. Use `no`, `steps` or `epoch`.")
    times = _count(values, "num_sample_generations", 0, NonNegativeInt)
    asked_for_samples = values.pop("num_sample_generations", None) is not None

    given = [f"eval_strategy {strategy}"] * bool(strategy) + [f"num_sample_generations {times}"] * asked_for_samples
    if not given:
        return
    stated = values.pop("eval_steps", None)
    every: Any
    if strategy == "epoch":
        every = "epoch"
    elif strategy == "no" and not times:
        every = 0
    elif stated is not None:
        every = stated
    elif times:
        every = min(1 / times, 0.999999)  # a share of exactly 1 would read as "every step"
    else:
        every = 0.1 if strategy == "steps" else 0
    _translate(values, " and ".join(given), "eval_steps", every)


def _one_split(preferred: str, values: Settings) -> None:
    """Set `dataset_split` from either split key of the training jobs, for a job that reads one split."""
    given = {key: split for key in _SPLITS if (split := values.pop(key, None)) is not None}
    if given and values.get("dataset_split") is None:
        key = preferred if preferred in given else next(iter(given))
        _translate(values, key, "dataset_split", given[key])


def _of_one_split(preferred: str, renamed: Mapping[str, str], unavailable: Mapping[str, Any]) -> Aliases:
    unshared = (*(key for key in _SPLITS if key != preferred), "max_eval_prompts", "rollout.workers")
    return Aliases(renamed, _SPLITS, (partial(_one_split, preferred),), {}, unavailable, unshared)


def _of_a_sampling_job(preferred: str, renamed: Mapping[str, str]) -> Aliases:
    no_samplers = {"rollout.workers": ("dedicated samplers in this job", ("0",))}
    aliases = _of_one_split(preferred, {**renamed, **_VLLM_KEYS}, no_samplers)
    return replace(aliases, computed=(*aliases.computed, "use_vllm"), rules=(*aliases.rules, _engine))


ALIASES: dict[type[CommandConfig], Aliases] = {
    RlooConfig: Aliases(
        renamed={
            "sft_model_path": "model_name_or_path",
            "reward_model_path": "reward_model_name_or_path",
            **_VLLM_KEYS,
            "vllm_enable_sleep_mode": "rollout.sleep",
            "rloo_k": "num_generations",
            "kl_coef": "beta",
            "cliprange": "epsilon",
            "num_ppo_epochs": "num_iterations",
            "response_length": "max_completion_length",
            "local_rollout_forward_batch_size": "rollout.max_batch_size",
            "activation_checkpointing": "gradient_checkpointing",
        },
        computed=(*_BATCH_FACTORS, "use_vllm", "total_episodes", "eval_strategy", "num_sample_generations"),
        rules=(_prompts_per_step, _episodes, _evaluation, _engine),
        needless=_NEEDLESS,
        unavailable={},
    ),
    RewardConfig: Aliases(
        renamed={"activation_checkpointing": "gradient_checkpointing"},
        computed=(*_BATCH_FACTORS, "eval_strategy"),
        rules=(partial(_batch_size, "reward"), _evaluation),
        needless=_NEEDLESS_ON_ROWS | {"lora_task_type": "the scoring head is always trained and saved"},
        unavailable={},
    ),
    SftConfig: Aliases(
        renamed={"activation_checkpointing": "gradient_checkpointing", "max_seq_length": "max_length"},
        computed=(*_BATCH_FACTORS, "eval_strategy"),
        rules=(partial(_batch_size, "policy"), _evaluation),
        needless=_NEEDLESS_ON_ROWS | dict.fromkeys(("packing", "padding_free"), "rows are packed where that is exact"),
        unavailable=dict.fromkeys(("assistant_only_loss", "completion_only_loss"), ("loss on prompts", ("true",))),
    ),
    ScoreConfig: _of_one_split("dataset_test_split", {}, {}),
    SampleConfig: _of_a_sampling_job("dataset_train_split", {}),
    EvaluateConfig: _of_a_sampling_job(
        "dataset_test_split", {"eval_dataset_name": "dataset_name", "max_eval_prompts": "max_rows"}
    ),
    PrepareConfig: _of_one_split("dataset_train_split", {}, {}),
}

_RLOO = ALIASES[RlooConfig]
_ADAPTIVE_ENTROPY = "adaptive entropy bonus; the nearest is a constant `entropy_coef`"
_OWN_LOSS = "; it can be written as a `loss_func`"
ALIASES[GrpoConfig] = Aliases(
    renamed={
        **_RLOO.renamed,
        "vllm_importance_sampling_clip_max": "importance_cap",
        "vllm_importance_sampling_cap": "importance_cap",
        "num_completions_to_print": "num_print_samples",
    },
    computed=(*_RLOO.computed, *_GENERATION_KEYS),
    rules=(_grpo_conventions, _generation_batch, *_RLOO.rules),
    needless=_NEEDLESS_ON_ROWS
    | dict.fromkeys(("log_completions", "log_unique_prompts", "log_multimodal"), "they are in `completions.jsonl`")
    | dict.fromkeys(
        ("cache_implementation", "use_transformers_continuous_batching", "transformers_continuous_batching_config"),
        "the sampler has its own cache and batching",
    )
    | {
        "use_transformers_paged": "the sampler has its own cache and batching",
        "disable_dropout": "dropout is always off",
        "cast_lm_head_to_fp32": "logits are always float32",
        "remove_unused_columns": "reward functions get every column",
        "ds3_gather_for_generation": "the weights are gathered once for each rollout",
        "pad_to_multiple_of": "passes are packed",
        "vllm_mode": "rloom starts vLLM itself, and `placement` says where",
        "vllm_max_model_length": "it follows from the longest prompt",
    },
    unavailable={
        "model_init_kwargs": ("such key; see `dtype`, `attn_implementation` and `model_revision`", ("{}",)),
        "generation_kwargs": ("such key; see `temperature`, `top_p`, `top_k` and `stop_token`", ("{}",)),
        "min_p": ("min-p sampling; the nearest is `top_p`", ("0", "0.0")),
        "repetition_penalty": (
            "penalty in the sampler; the nearest is the reward `trl.rewards:get_repetition_penalty_reward`",
            ("1", "1.0"),
        ),
        "sync_ref_model": ("moving reference; the nearest is `target_kl`, or `beta: 0`", ("false",)),
        "ref_model_mixup_alpha": ("moving reference", ("0.6",)),
        "ref_model_sync_steps": ("moving reference", ("512",)),
        "top_entropy_quantile": ("mask by an entropy quantile, which would depend on the micro-batch", ("1", "1.0")),
        "off_policy_mask_threshold": (f"off-policy sequence mask{_OWN_LOSS}", ()),
        "use_adaptive_entropy": (_ADAPTIVE_ENTROPY, ("false",)),
        "entropy_coef_min": (_ADAPTIVE_ENTROPY, ("0", "0.0")),
        "entropy_coef_max": (_ADAPTIVE_ENTROPY, ("1", "1.0")),
        "entropy_coef_delta": (_ADAPTIVE_ENTROPY, ("0.005",)),
        "entropy_target": (_ADAPTIVE_ENTROPY, ("0.2",)),
        "vespo_k_pos": (f"VESPO loss{_OWN_LOSS}", ("2", "2.0")),
        "vespo_lambda_pos": (f"VESPO loss{_OWN_LOSS}", ("3", "3.0")),
        "vespo_k_neg": (f"VESPO loss{_OWN_LOSS}", ("3", "3.0")),
        "vespo_lambda_neg": (f"VESPO loss{_OWN_LOSS}", ("2", "2.0")),
        "log_completions_hub_repo": ("upload of completions; they are in `completions.jsonl`", ()),
        "vllm_model_impl": ("such key; see `rollout.engine_kwargs`", ("vllm",)),
        "vllm_structured_outputs_regex": ("constrained decoding; the nearest is a reward for the format", ()),
        **{
            f"vllm_{key}": ("client for a vLLM server; `rollout.workers` gives vLLM GPUs of its own", (default,))
            for key, default in (
                ("server_base_url", "none"),
                ("server_host", "0.0.0.0"),
                ("server_port", "8000"),
                ("server_timeout", "240.0"),
                ("group_port", "51216"),
            )
        },
    },
)
_GRPO = ALIASES[GrpoConfig]
ALIASES[DistillConfig] = replace(
    _GRPO,
    renamed={key: name for key, name in _GRPO.renamed.items() if name != "beta"},
    rules=(_distill_conventions, *_GRPO.rules),
    unavailable={
        **_GRPO.unavailable,
        "teacher_model_init_kwargs": ("such key; see `teacher_model_revision` and `reference.load_in_4bit`", ("{}",)),
        "reference.model_name_or_path": ("reference beside the teacher; see `teacher_model_name_or_path`", ()),
    },
)
ALIASES[DpoConfig] = Aliases(
    renamed={"activation_checkpointing": "gradient_checkpointing"},
    computed=(*_BATCH_FACTORS, "eval_strategy"),
    rules=(partial(_batch_size, "policy"), _evaluation),
    needless=_NEEDLESS_ON_ROWS
    | dict.fromkeys(("padding_free", "pad_to_multiple_of", "pad_token"), "rows are packed where that is exact")
    | {
        "precompute_ref_batch_size": "`max_tokens_per_microbatch` sizes the passes",
        "disable_dropout": "dropout is always off",
    },
    unavailable={
        **{
            key: _GRPO.unavailable[key]
            for key in ("model_init_kwargs", "ref_model_mixup_alpha", "ref_model_sync_steps")
        },
        "sync_ref_model": ("moving reference; the nearest is a pipeline of several rounds", ("false",)),
        "truncation_mode": ("truncation of a row's start; the nearest is `overlong: skip`", ("keep_start",)),
        "ld_alpha": ("LD-DPO; the nearest is `loss_type: sigmoid_norm`", ("1", "1.0")),
        "f_divergence_type": ("other f-divergence", ("reverse_kl",)),
        "f_alpha_divergence_coef": ("other f-divergence", ("0.5",)),
        "use_weighting": ("WPO weighting", ("false",)),
        "discopop_tau": ("DiscoPOP loss", ("0.05",)),
        "activation_offloading": ("offloading of activations; the nearest is `gradient_checkpointing`", ("false",)),
    },
)


def aliases_of(schema: type[CommandConfig]) -> Aliases:
    """The aliases of the schema, or of its nearest base class that has some."""
    return next((ALIASES[base] for base in schema.__mro__ if base in ALIASES), Aliases({}, (), (), {}, {}))
