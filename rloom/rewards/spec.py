"""What can be known of a reward model without its weights: what it reads, and which of its outputs is the score."""

import logging
import math
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rloom.config.schema import Quantization
from rloom.config.scoring import ScoringConfig
from rloom.data.tokenization import load_tokenizer
from rloom.errors import UserError, suggest
from rloom.models.quantization import check_quantization
from rloom.models.spec import ModelSpec, PolicySpec, context_length, find_model, openrlhf_head
from rloom.rewards.formatting import (
    FILE_NAME,
    InputFormat,
    RewardFormatter,
    RewardRecord,
    ScoreSpread,
    Style,
    read_record,
)

log = logging.getLogger(__name__)

_NO_LIMIT = 10**9


@dataclass(frozen=True)
class RewardModelSpec:
    """A reward model without its weights: where it is, what it reads, and how its outputs become a score."""

    model: ModelSpec
    tokenizer_places: list[tuple[str, str | None]]
    format: InputFormat
    outputs: int = 1
    label: int | None = None  # the class whose probability is the score; None for the single raw output
    quantization: Quantization | None = None
    standardized_by: ScoreSpread | None = None
    role: str = "reward"  # for messages
    date: str | None = None  # for its chat template

    def formatter(self) -> RewardFormatter:
        tokenizer = load_tokenizer(self.tokenizer_places, self.model.trust_remote_code)
        return RewardFormatter(tokenizer, self.format, self.date)


def find_reward_model(config: ScoringConfig, conversational: bool, policy: PolicySpec | None) -> RewardModelSpec:
    """Find and check the config's reward model, without loading it."""
    assert config.reward_model_name_or_path is not None
    key = f"{config.role}_model_name_or_path"
    model = find_model(config.reward_model_name_or_path, key, None, config.trust_remote_code)
    architecture, policy_architecture = model.config(), policy.model.config() if policy else None
    # Reward models for TRL's earlier trainers were fed the policy's tokens, and many were saved without a tokenizer.
    same_family = all(
        getattr(architecture, k, 0) == getattr(policy_architecture, k, 1) for k in ("model_type", "vocab_size")
    )
    places = model.tokenizer_places + (policy.tokenizer_places if policy and same_family else [])
    tokenizer = load_tokenizer(places, config.trust_remote_code)
    check_embeddings(model, tokenizer)
    labels = head_labels(model)
    if labels is None:
        kind = "an adapter" if model.adapter else f"a {architecture.architectures[0]}"
        raise UserError(
            f"`{key}`: {model.name} is {kind} with no trained scoring head. Name a "
            "sequence-classification model, or an adapter of `task_type: SEQ_CLS`. `rloom reward` trains either."
        )
    record = read_record(model)
    if record is None:
        input_format = _assumed_format(config, model, tokenizer, conversational)
        if (
            getattr(architecture, "normalize_reward", False)
            and config.role == "reward"
            and not config.reward_standardize
        ):
            log.warning(
                "%s has `normalize_reward` in its config, which OpenRLHF too overrides when it loads a model. "
                "Its scores are raw: set `reward_standardize` to scale them by its mean and spread.",
                model.name,
            )
    else:
        input_format = _recorded_format(config, model, tokenizer, record)
        check_quantization(record.quantization, [config.reward])
    return RewardModelSpec(
        model,
        places,
        input_format,
        len(labels),
        _label_index(config.reward_label, labels, model.name, f"{config.role}_label"),
        record.quantization if record else None,
        _recorded_spread(config, model, record) if config.reward_standardize else None,
        config.role,
        config.chat_template_date,
    )


def check_embeddings(model: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> int:
    """Check that the model has an embedding for each token, and return how many it has."""
    embeddings = getattr(model.config().get_text_config(), "vocab_size", len(tokenizer))
    # A pad token that was added later does no harm: the classifier picks its own.
    if max(id_ for id_ in tokenizer.get_vocab().values() if id_ != tokenizer.pad_token_id) >= embeddings:
        raise UserError(
            f"The tokenizer of {model.name} has {len(tokenizer)} tokens, but the model has only {embeddings} "
            "embeddings. Use the tokenizer that it was trained with."
        )
    return embeddings


def longest_input(model: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the most tokens that both the model and its tokenizer allow."""
    architecture = model.config()
    context = context_length(architecture)
    if context and "roberta" in architecture.model_type:
        context -= 2  # its positions start after its pad id
    return min(int(limit or _NO_LIMIT) for limit in (context, tokenizer.model_max_length, _NO_LIMIT))


def default_style(architecture: PreTrainedConfig, can_chat: bool) -> Style:
    """Return the input style to assume for a reward model that has no `reward_model.json`."""
    if architecture.model_type.startswith("deberta") and architecture.num_labels == 1:
        return "pair"  # the OpenAssistant reward models
    return "chat" if can_chat else "concat"


def as_in_its_own_code(input_format: InputFormat, model: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> InputFormat:
    """Add to the format how a reward model that rloom did not train is read by the code that did.

    Transformers reads a causal model at the last token that is not its pad token. Where that is EOS, as TRL makes it
    for want of another, the head has never been trained on the EOS that ends a text.
    """
    architecture = model.config()
    if openrlhf_head(architecture) and not model.adapter:
        return input_format.model_copy(update={"openrlhf": input_format.style != "pair"})
    architecture = architecture.get_text_config()
    pad_id = getattr(architecture, "pad_token_id", None)
    if model.adapter and tokenizer.pad_token_id is not None:  # the config is its base's, which its run did not save
        pad_id = tokenizer.pad_token_id
    exists = pad_id in range(getattr(architecture, "vocab_size", 0))
    return input_format.model_copy(update={"skipped_token_id": pad_id if exists else None})


def head_labels(model: ModelSpec) -> list[str] | None:
    """Return the names of the head's outputs, or None if the model was saved without a head."""
    architecture = model.config()
    names = [str(architecture.id2label[index]) for index in range(architecture.num_labels)]
    if not model.adapter:
        saved_as = architecture.architectures or []
        has_head = any(part in name for name in saved_as for part in ("Classif", "Reward", "SequenceRegression"))
        return names if has_head or not saved_as else None
    weights = model.adapter_weights()
    for ending in (".score.weight", ".classifier.weight", ".classifier.out_proj.weight"):
        if heads := [tensor for name, tensor in weights.items() if name.endswith(ending)]:
            return names if len(heads[0]) == len(names) else [f"LABEL_{index}" for index in range(len(heads[0]))]
    return None


def _assumed_format(
    config: ScoringConfig, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, conversational: bool
) -> InputFormat:
    style = config.reward_input
    if style == "auto":
        style = default_style(model.config(), conversational and bool(tokenizer.chat_template))
        if style == "concat" and tokenizer.chat_template:
            log.warning(
                "%s has a chat template, but is fed plain text, since the prompts are not conversations. "
                "Set `%s_input: chat` to use the template, or `concat` if plain text is meant.",
                *(model.name, config.role),
            )
    if style == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"`{config.role}_input` is chat, but {model.name} has no chat template. Use `concat` or `pair`."
        )
    input_format = InputFormat(
        style=style,
        max_length=min(config.reward_max_length or _NO_LIMIT, longest_input(model, tokenizer)),
        eos="if_ended" if config.reward_append_eos and style == "concat" else "never",
        chat_template_kwargs=config.chat_template_kwargs,
        row_variables=True,
    )
    return as_in_its_own_code(input_format, model, tokenizer)


def _recorded_format(
    config: ScoringConfig, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, record: RewardRecord
) -> InputFormat:
    if config.reward_input not in ("auto", record.input.style):
        raise UserError(
            f"`{config.role}_input` is {config.reward_input}, but {model.name} was trained on {record.input.style}. "
            "Remove the key."
        )
    limit = min(config.reward_max_length or record.input.max_length, longest_input(model, tokenizer))
    return record.input.model_copy(update={"max_length": limit})


def _recorded_spread(config: ScoringConfig, model: ModelSpec, record: RewardRecord | None) -> ScoreSpread:
    spread = record.scores if record else _openrlhf_spread(model)
    if spread is None or not spread.std:
        raise UserError(
            f"`reward_standardize` needs the mean and a spread above 0 in the {FILE_NAME} that `rloom reward` "
            f"writes, or in the config that OpenRLHF writes, and {model.name} has none. Remove the key, or scale the "
            "scores with `reward_weights`."
        )
    if config.reward_label is not None:
        raise UserError("The recorded mean and spread are those of raw scores. Remove `reward_label`.")
    return spread


def _openrlhf_spread(model: ModelSpec) -> ScoreSpread | None:
    architecture = model.config()
    mean, std = (getattr(architecture, key, math.nan) for key in ("mean", "std"))
    if model.adapter or not openrlhf_head(architecture) or not (math.isfinite(mean) and 0 < std < math.inf):
        return None
    return ScoreSpread(mean=mean, std=std, responses=0, measured_on="held_out")  # it does not say on how many


def _label_index(wanted: str | None, labels: list[str], name: str, key: str) -> int | None:
    if wanted is None:
        if len(labels) > 1:
            raise UserError(f"{name} has the classes {', '.join(labels)}. Set `{key}` to the one to reward.")
        return None
    for names in (labels, [label.lower() for label in labels], [str(index) for index in range(len(labels))]):
        for spelling in (wanted, wanted.lower()):
            if spelling in names:
                return names.index(spelling)
    raise UserError(f"`{key}` is {wanted!r}, but {name} has {', '.join(labels)}.{suggest(wanted, labels)}")
