"""Keys that are not in the schema but that users bring from TRL, and their translation into rloom's own."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from rloom.config import trl_keys
from rloom.config.distill import DistillConfig
from rloom.config.dpo import DpoConfig
from rloom.config.files import parse_yaml
from rloom.config.grpo import GrpoConfig
from rloom.config.inference import EvaluateConfig, PrepareConfig, SampleConfig, ScoreConfig
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import CommandConfig
from rloom.config.sft import SftConfig
from rloom.errors import UserError

log = logging.getLogger(__name__)

Settings = dict[str, Any]
Rule = Callable[[Settings], None]

_BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
# TRL leaves these None, where rloom has a default.
_UNSET_IN_TRL = (
    *("vllm_importance_sampling_cap", "num_completions_to_print", "torch_dtype", "warmup_ratio"),
    *("activation_checkpointing", "chat_template_kwargs", "lr_scheduler_kwargs", "completion_only_loss", "top_k"),
)
_LOADING_KEYS = {"dtype": "dtype", "torch_dtype": "dtype", "revision": "model_revision"}
_LOADING_KEYS |= {key: key for key in ("attn_implementation", "trust_remote_code")}
_PLACING_KEYS = ("device_map", "use_cache", "low_cpu_mem_usage", "num_labels")  # rloom decides these
_GENERATION_KEYS = ("generation_batch_size", "steps_per_generation")
_SPLITS = ("dataset_train_split", "dataset_test_split")
_VLLM_KEYS = {
    "vllm_tensor_parallel_size": "rollout.tensor_parallel_size",
    "vllm_gpu_memory_utilization": "rollout.gpu_memory_utilization",
}


@dataclass(frozen=True)
class Aliases:
    """The keys outside its schema that one command accepts, and how each is translated, ignored or refused."""

    renamed: Mapping[str, str]
    computed: tuple[str, ...]  # their meaning depends on other settings, and `rules` replace them
    rules: tuple[Rule, ...]
    needless: trl_keys.Needless
    unavailable: trl_keys.Refused
    unshared: tuple[str, ...] = ()  # in a pipeline's defaults, they are meant for other jobs

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.renamed, *self.computed, *self.needless, *self.unavailable)

    def plus(self, renamed: Mapping[str, str], computed: tuple[str, ...], *rules: Rule) -> "Aliases":
        """Add keys, and rules that run before the present ones."""
        return replace(
            self, renamed={**self.renamed, **renamed}, computed=(*self.computed, *computed), rules=(*rules, *self.rules)
        )

    def rename(self, source: Settings) -> Settings:
        """Apply the plain renames to one source of settings, so that a flag overrides the file under either name."""
        values = {key: value for key, value in source.items() if value is not None or key not in _UNSET_IN_TRL}
        if "activation_checkpointing" in values and values.get("gradient_checkpointing", False) is None:
            del values["gradient_checkpointing"]
        _old_script_conventions(values)
        if "eval_dataset_name" in self.renamed and values.get("eval_dataset_name") is not None:
            values.pop("dataset_name", None)  # beside it, that is the training data
        for old, new in self.renamed.items():
            if old in values:
                _translate(values, old, new, values.pop(old))
        return values

    def compute(self, merged: Settings) -> Settings:
        """Translate the keys that depend on other settings, once all sources are merged. Drop or refuse the rest."""
        values, refusals = dict(merged), []
        for key, (feature, neutral) in self.unavailable.items():
            value = values.pop(key, None)
            if value is not None and str(value).lower() not in neutral:
                refusals.append(f"`{key}` is {value!r}, but this version of rloom has no {feature}. Remove the key.")
        if refusals:
            raise UserError("\n".join(refusals))
        for rule in self.rules:
            rule(values)
        by_reason = defaultdict(list)
        for key in (key for key in self.needless if values.pop(key, None) is not None):
            by_reason[self.needless[key]].append(key)
        if notes := [f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items()]:
            log.info("These keys have no effect here: %s.", "; ".join(notes))
        return values


def _is_true(value: Any) -> bool:
    return str(value).lower() == "true"


def _mapping(values: Settings, key: str) -> Mapping[str, Any]:
    """Take a key whose value is a mapping, which a flag gives as text."""
    value = values.pop(key, None) or {}
    value = parse_yaml(value, f"`{key}`") if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise UserError(f"`{key}` takes a mapping, such as `{{revision: main}}`.")
    return value


def _loading(values: Settings) -> None:
    """Translate the arguments of `from_pretrained`, and TRL's ways to name a precision."""
    for key, value in _mapping(values, "model_init_kwargs").items():
        if key not in (*_LOADING_KEYS, *_PLACING_KEYS) and value is not None:
            raise UserError(f"`model_init_kwargs` has `{key}`, and rloom takes only {', '.join(_LOADING_KEYS)}.")
        if key in _LOADING_KEYS and value is not None:
            _translate(values, f"model_init_kwargs.{key}", _LOADING_KEYS[key], str(value).removeprefix("torch."))
    if "dtype" in values:
        values["dtype"] = str(values["dtype"] or "auto").removeprefix("torch.")
    # TRL's mixed precision keeps float32 master weights, as rloom's bfloat16 does.
    if (mixed := values.pop("bf16", None)) is not None and (_is_true(mixed) or values.get("dtype", "auto") == "auto"):
        values.pop("dtype", None)
        _translate(values, f"bf16 {str(mixed).lower()}", "dtype", "bfloat16" if _is_true(mixed) else "float32")


def _training_conventions(roles: tuple[str, ...], values: Settings) -> None:
    if str(values.get("max_steps")) == "-1":
        values["max_steps"] = None
    for role in roles if _is_true(values.pop("use_cpu", None)) else ():
        _translate(values, "use_cpu", f"{role}.gpus_per_worker", 0)
    if (order := values.pop("train_sampling_strategy", None)) == "sequential":
        values.pop("shuffle_dataset", None)
        _translate(values, "train_sampling_strategy sequential", "shuffle_dataset", False)
    elif order not in (None, "random"):
        log.info("train_sampling_strategy %s -> random, since rows are not padded to each other's length", order)


def _dropout(values: Settings) -> None:
    if (disables := values.pop("disable_dropout", None)) is not None and not _is_true(disables):
        log.info("disable_dropout false -> only `lora_dropout` acts, and the model's own dropout stays off")
    elif disables is not None and float(values.pop("lora_dropout", None) or 0):
        _translate(values, "disable_dropout", "lora_dropout", 0.0)


def _text_column(values: Settings) -> None:
    if (column := values.pop("dataset_text_field", None)) not in (None, "text"):
        columns = {**(values.pop("columns", None) or {}), "text": column}
        _translate(values, "dataset_text_field", "columns", columns)


def _engine(values: Settings) -> None:
    if _is_true(values.pop("use_vllm", None)):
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


def _rl_conventions(values: Settings) -> None:
    if values.get("num_generations_eval", 1) is None:
        values["num_generations_eval"] = _count(values, "num_generations")
    if not _is_true(values.get("use_vllm")) and values.get("rollout.engine") != "vllm":
        for key in ("rollout.sleep", "rollout.gpu_memory_utilization") if "use_vllm" in values else ():
            values.pop(key, None)  # TRL's configs state them also where `use_vllm` is false


def _grpo_conventions(values: Settings) -> None:
    values.setdefault("num_generations", GrpoConfig.model_fields["num_generations"].default)
    values.setdefault("num_generations_eval", None)
    if values.get("importance_cap", 1) is None:
        raise UserError("Importance weights need a limit. Set a large `vllm_importance_sampling_clip_max`.")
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
    for key, value in _mapping(values, "teacher_model_init_kwargs").items():
        if key == "revision":
            _translate(values, "teacher_model_init_kwargs.revision", "teacher_model_revision", value)
        elif key in _LOADING_KEYS and value is not None:
            log.info("teacher_model_init_kwargs.%s -> the teacher has the student's", key)
        elif key not in _PLACING_KEYS and value is not None:
            raise UserError(f"`teacher_model_init_kwargs` has `{key}`. To quantise it, set `reference.load_in_4bit`.")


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
    completions = max(update, rollout := size or update // accumulation * (steps or 1))
    if rollout < update and _count(values, "num_iterations") > 1:
        raise UserError(
            f"With {given[0]} and `num_iterations`, TRL repeats a rollout of {rollout} completions within one update "
            f"of {update}, which rloom does not do. Set `prompts_per_step` and `num_mini_batches` instead."
        )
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


def _of_one_split(preferred: str, renamed: Mapping[str, str], unavailable: trl_keys.Refused) -> Aliases:
    unshared = (*(key for key in _SPLITS if key != preferred), "max_eval_prompts", "rollout.workers")
    return Aliases(renamed, _SPLITS, (partial(_one_split, preferred),), {}, unavailable, unshared)


def _of_a_sampling_job(preferred: str, renamed: Mapping[str, str]) -> Aliases:
    no_samplers = {"rollout.workers": trl_keys.Unavailable("dedicated samplers in this job", ("0",))}
    aliases = _of_one_split(preferred, {**renamed, **_VLLM_KEYS}, no_samplers)
    return aliases.plus({}, ("use_vllm",), _engine)


def _of_training(roles: tuple[str, ...], needless: trl_keys.Needless, unavailable: trl_keys.Refused) -> Aliases:
    renamed = {"activation_checkpointing": "gradient_checkpointing", "torch_dtype": "dtype"}
    renamed |= {"warmup_ratio": "warmup_steps", "bnb_4bit_use_double_quant": "use_bnb_nested_quant"}
    computed = (*_BATCH_FACTORS, "eval_strategy", "model_init_kwargs", "bf16", "use_cpu", "train_sampling_strategy")
    return Aliases(
        renamed, computed, (_loading, partial(_training_conventions, roles), _evaluation), needless, unavailable
    )


def _of_supervised(roles: tuple[str, ...], needless: trl_keys.Needless, unavailable: trl_keys.Refused) -> Aliases:
    aliases = _of_training(roles, needless, unavailable)
    return aliases.plus({}, ("disable_dropout",), partial(_batch_size, roles[0]), _dropout)


_RLOO = _of_training(
    ("policy", "reference", "reward", "eval_reward", "rollout"), trl_keys.RL_NEEDLESS, trl_keys.RLOO_REFUSED
).plus(
    {
        **_VLLM_KEYS,
        "vllm_enable_sleep_mode": "rollout.sleep",
        "num_completions_to_print": "num_print_samples",
        # The flags of TRL's earlier `rloo_tldr.py`.
        "sft_model_path": "model_name_or_path",
        "reward_model_path": "reward_model_name_or_path",
        "rloo_k": "num_generations",
        "kl_coef": "beta",
        "cliprange": "epsilon",
        "num_ppo_epochs": "num_iterations",
        "response_length": "max_completion_length",
        "local_rollout_forward_batch_size": "rollout.max_batch_size",
    },
    (*_GENERATION_KEYS, "use_vllm", "total_episodes", "num_sample_generations"),
    *(_rl_conventions, _generation_batch, _prompts_per_step, _episodes, _engine),
)
_GRPO = replace(_RLOO, unavailable=trl_keys.GRPO_REFUSED).plus(
    dict.fromkeys(("vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"), "importance_cap"),
    (),
    _grpo_conventions,
)
ALIASES: dict[type[CommandConfig], Aliases] = {
    RlooConfig: _RLOO,
    RewardConfig: _of_supervised(("reward",), trl_keys.TRAINING_NEEDLESS, trl_keys.REWARD_REFUSED),
    SftConfig: _of_supervised(("policy",), trl_keys.SFT_NEEDLESS, trl_keys.SFT_REFUSED).plus(
        {"max_seq_length": "max_length"}, ("dataset_text_field",), _text_column
    ),
    ScoreConfig: _of_one_split("dataset_test_split", {}, {}),
    SampleConfig: _of_a_sampling_job("dataset_train_split", {}),
    EvaluateConfig: _of_a_sampling_job(
        "dataset_test_split", {"eval_dataset_name": "dataset_name", "max_eval_prompts": "max_rows"}
    ),
    PrepareConfig: _of_one_split("dataset_train_split", {}, {}),
    GrpoConfig: _GRPO,
    DistillConfig: replace(
        _GRPO,
        renamed={key: name for key, name in _GRPO.renamed.items() if name != "beta"},
        unavailable=trl_keys.DISTILL_REFUSED,
    ).plus({}, ("teacher_model_init_kwargs",), _distill_conventions),
    DpoConfig: _of_supervised(("policy", "reference"), trl_keys.DPO_NEEDLESS, trl_keys.DPO_REFUSED),
}


def aliases_of(schema: type[CommandConfig]) -> Aliases:
    """The aliases of the schema, or of its nearest base class that has some."""
    return next((ALIASES[base] for base in schema.__mro__ if base in ALIASES), Aliases({}, (), (), {}, {}))
