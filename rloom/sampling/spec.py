"""What can be known of a policy without its weights: its tokenizer, its limits and its stop tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rloom.config.generating import GeneratingConfig
from rloom.config.schema import WeightSettings
from rloom.errors import UserError
from rloom.models.spec import ModelSpec, context_length, find_model
from rloom.text import tokenizers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicySpec:
    model: ModelSpec
    tokenizer_places: list[tuple[str, str | None]]


def find_causal(name: str, key: str, revision: str | None, trust_remote_code: bool) -> ModelSpec:
    spec = find_model(name, key, revision, trust_remote_code)
    architecture = spec.config()
    is_causal = architecture.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(architecture, "auto_map")
    # BERT and its kin have a causal class too, but it looks ahead unless the config says `is_decoder`.
    other_head = [name for name in architecture.architectures or [] if name.endswith(("Classification", "MaskedLM"))]
    if not is_causal or other_head:
        kind = other_head[0] if other_head else f"{architecture.model_type} model"
        raise UserError(f"`{key}`: {spec.name} is a {kind}, not a causal language model. Name one that writes text.")
    return spec


def find_tokenizer(
    config: WeightSettings, model: ModelSpec
) -> tuple[PreTrainedTokenizerBase, list[tuple[str, str | None]]]:
    """The tokenizer with the run's chat template, and where workers find it."""
    named = config.tokenizer_name_or_path
    places = (ModelSpec(named) if named else model).tokenizer_places
    tokenizer = tokenizers.load_tokenizer(places, config.trust_remote_code)
    if config.chat_template_path:
        tokenizer.chat_template = tokenizers.read_chat_template(config.chat_template_path, config.trust_remote_code)
    return tokenizer, places


def stop_ids_of(
    policy: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    conversational: bool,
    tokens: Sequence[str] = ("eos",),
    ids: Sequence[int] = (),
) -> tuple[int, ...]:
    try:
        declared = GenerationConfig.from_pretrained(policy.base, revision=policy.base_revision).eos_token_id
    except OSError:
        declared = getattr(policy.config().get_text_config(), "eos_token_id", None)
    return tuple(sorted({*tokenizers.stop_ids(tokenizer, tokens, declared, conversational), *ids}))


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """For a tokenizer that is saved with a model that learned from conversations."""
    if not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so conversations are written as plain text.")
        tokenizer.chat_template = tokenizers.PLAIN_CHAT_TEMPLATE


def prompt_limit(config: GeneratingConfig, models: list[ModelSpec]) -> int | None:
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


def vocabulary_size(model: ModelSpec) -> int:
    return model.config().get_text_config().vocab_size


def check_vocabulary(policy: ModelSpec, largest_prompt_id: int, stop_ids: tuple[int, ...]) -> None:
    size = vocabulary_size(policy)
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
