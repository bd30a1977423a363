"""Everything about a run that can be checked and settled before a worker starts or a weight loads."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet, load_prompts
from rloom.errors import UserError
from rloom.models.spec import ModelSpec, absolute_if_local, context_length, find_model
from rloom.rewards.lookup import pin
from rloom.rewards.spec import RewardModelSpec, find_reward_model
from rloom.text import tokenizers
from rloom.text.codec import PromptEncoder
from rloom.training.preparation import check_trainable, find_tokenizer, following_adapter, with_absolute_paths

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What workers are told. It is small, and holds no data."""

    config: RlooConfig
    policy: ModelSpec
    reference: ModelSpec | None  # None if there is none, or if the policy stands in
    reward_model: RewardModelSpec | None
    tokenizer_places: list[tuple[str, str | None]]
    stop_ids: tuple[int, ...]
    longest_sequence: int  # prompt and completion, in tokens
    columns: dict[str, bool]  # the data's other columns, and whether training and held-out data both have each

    @property
    def shares_reference(self) -> bool:
        return self.config.beta > 0 and self.reference is None

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizers.load_tokenizer(self.tokenizer_places, self.config.trust_remote_code)

    def with_config(self, config: RlooConfig) -> "Setup":
        return replace(self, config=config)


@dataclass(frozen=True)
class Data:
    """What stays with the coordinator."""

    train: PromptSet
    held_out: PromptSet
    tokenizer: PreTrainedTokenizerBase  # with the chat template that the run uses


def prepare(
    config: RlooConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Iterable[Any] | None = None
) -> tuple[Setup, Data]:
    config = with_absolute_paths(config)
    role = config.reference
    named = role.model_name_or_path and absolute_if_local(role.model_name_or_path)
    pinned = [pin(entry) for entry in config.reward_funcs]
    config = config.model_copy(
        update={"reward_funcs": pinned, "reference": role.model_copy(update={"model_name_or_path": named})}
    )
    policy = _find_causal(config.model_name_or_path, "model_name_or_path", config.model_revision, config)
    config = following_adapter(config, policy)
    check_trainable(config, [config.policy, config.reference])
    tokenizer, places = find_tokenizer(config, policy)
    reference = _find_reference(config, policy, tokenizer)

    encoder = PromptEncoder(tokenizer, config.prompt_template, config.chat_template_kwargs)
    limit = _prompt_limit(config, [policy, reference or policy])
    train, held_out = load_prompts(config, encoder, limit, train_dataset, eval_dataset)
    prompts = train.prompts + held_out.prompts
    conversational = any(not isinstance(prompt.content, str) for prompt in prompts)
    stop_ids = _stop_ids(config, policy, tokenizer, conversational)
    _check_vocabulary(policy, max(int(prompt.token_ids.max()) for prompt in prompts), stop_ids)
    if conversational and not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so conversations are written as plain text.")
        tokenizer.chat_template = tokenizers.PLAIN_CHAT_TEMPLATE

    epochs_in_steps = math.ceil(config.num_train_epochs * len(train.prompts) / config.prompts_per_step)
    config = config.model_copy(update={"max_steps": config.max_steps or epochs_in_steps})
    longest = max(len(prompt.token_ids) for prompt in prompts) + config.max_completion_length
    reward = find_reward_model(config, conversational, policy, places) if config.reward_model_name_or_path else None
    _announce(config, train, held_out, limit, stop_ids, reward)
    parts = [{name for prompt in part.prompts for name in prompt.columns} for part in (train, held_out) if part.prompts]
    columns = {name: all(name in part for part in parts) for name in sorted(set().union(*parts))}
    setup = Setup(config, policy, reference, reward, places, stop_ids, longest, columns)
    return setup, Data(train, held_out, tokenizer)


def _find_causal(name: str, key: str, revision: str | None, config: RlooConfig) -> ModelSpec:
    spec = find_model(name, key, revision, config.trust_remote_code)
    architecture = spec.config()
    is_causal = architecture.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(architecture, "auto_map")
    # BERT and its kin have a causal class too, but it looks ahead unless the config says `is_decoder`.
    other_head = [name for name in architecture.architectures or [] if name.endswith(("Classification", "MaskedLM"))]
    if not is_causal or other_head:
        kind = other_head[0] if other_head else f"{architecture.model_type} model"
        raise UserError(f"`{key}`: {spec.name} is a {kind}, not a causal language model.")
    return spec


def _find_reference(config: RlooConfig, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSpec | None:
    role = config.reference
    if config.beta == 0:
        return None
    can_share = config.use_peft and role.model_name_or_path is None and not policy.adapter_alters_base
    if role.workers == 0 and not can_share:
        raise UserError(
            "`reference.workers` is 0, but only a LoRA policy that leaves its base weights alone can be its own "
            "reference. Give the reference a worker, or set `beta: 0`."
        )
    if role.model_name_or_path is None:
        wants_workers = role.workers or (role.workers is None and (role.zero_stage == 3 or role.offloads_parameters))
        return None if can_share and not wants_workers else policy

    reference = _find_causal(role.model_name_or_path, "reference.model_name_or_path", None, config)
    places = reference.tokenizer_places + policy.tokenizer_places
    same_tokens = tokenizers.load_tokenizer(places, config.trust_remote_code).get_vocab() == tokenizer.get_vocab()
    if not same_tokens or _vocabulary(reference) < _vocabulary(policy):
        raise UserError(f"The reference {reference.name} lacks the policy's vocabulary, so no KL can be computed.")
    return reference


def _prompt_limit(config: RlooConfig, models: list[ModelSpec]) -> int | None:
    totals = [limit for limit in (config.max_length, *(context_length(m.config()) for m in models)) if limit]
    if not totals:
        return config.max_prompt_length
    room = min(totals) - config.max_completion_length
    if room < 1:
        raise UserError(
            f"`max_completion_length` is {config.max_completion_length}, which leaves no room for a prompt within "
            f"{min(totals)} tokens (the model's context, or `max_length`). Lower it."
        )
    return min(room, config.max_prompt_length or room)


def _stop_ids(
    config: RlooConfig, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase, conversational: bool
) -> tuple[int, ...]:
    try:
        declared = GenerationConfig.from_pretrained(policy.base, revision=policy.base_revision).eos_token_id
    except OSError:
        declared = getattr(policy.config().get_text_config(), "eos_token_id", None)
    named = tokenizers.stop_ids(tokenizer, config.stop_token, declared, conversational)
    return tuple(sorted({*named, *config.stop_token_id}))


def _vocabulary(model: ModelSpec) -> int:
    return model.config().get_text_config().vocab_size


def _check_vocabulary(policy: ModelSpec, largest_prompt_id: int, stop_ids: tuple[int, ...]) -> None:
    size = _vocabulary(policy)
    if largest_prompt_id >= size:
        raise UserError(
            f"The tokenizer gives the id {largest_prompt_id}, but {policy.base} has only {size} embeddings. "
            "Set `tokenizer_name_or_path` to the model's own tokenizer."
        )
    if outside := [token_id for token_id in stop_ids if not 0 <= token_id < size]:
        raise UserError(
            f"The stop token {outside[0]} can never come: the model's ids run from 0 to {size - 1}. "
            "Check `stop_token`, `stop_token_id` and the tokenizer."
        )


def _announce(
    config: RlooConfig,
    train: PromptSet,
    held_out: PromptSet,
    limit: int | None,
    stop_ids: tuple[int, ...],
    reward: RewardModelSpec | None,
) -> None:
    log.info(
        "%d prompts to train on, %d held out; %s steps.", len(train.prompts), len(held_out.prompts), config.max_steps
    )
    skipped = train.tally.skipped + held_out.tally.skipped
    if skipped["prompt_too_long"]:
        log.warning("Skipped %d prompts of more than %s tokens.", skipped["prompt_too_long"], limit)
    if skipped["empty_prompt"]:
        log.warning("Skipped %d rows with an empty prompt.", skipped["empty_prompt"])
    if skipped["bad_row"]:
        log.warning("Skipped %d bad rows.", skipped["bad_row"])
    if config.top_k or config.top_p < 1:
        log.warning(
            "With `top_k` or `top_p`, samples no longer follow the policy: the gradient is biased, and KL can go "
            "negative. Prefer a lower `temperature`."
        )
    if not stop_ids:
        log.warning("There is no stop token, so every completion runs to `max_completion_length`.")
    if reward is not None:
        log.info("The reward model reads its input as `%s`.", reward.format.style)
