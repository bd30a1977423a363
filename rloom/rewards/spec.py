"""What can be known of a reward model without its weights: what it reads, and which of its outputs is the score."""

from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rloom.config.schema import Quantization
from rloom.config.scoring import ScoringConfig
from rloom.data.tokenization import load_tokenizer
from rloom.errors import UserError, suggest
from rloom.models.quantization import check_quantization
from rloom.models.spec import ModelSpec, PolicySpec, context_length, find_model
from rloom.rewards.formatting import (
    FILE_NAME,
    InputFormat,
    RewardFormatter,
    RewardRecord,
    ScoreSpread,
    Style,
    read_record,
)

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

    def formatter(self) -> RewardFormatter:
        return RewardFormatter(load_tokenizer(self.tokenizer_places, self.model.trust_remote_code), self.format)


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


def head_labels(model: ModelSpec) -> list[str] | None:
    """Return the names of the head's outputs, or None if the model was saved without a head."""
    architecture = model.config()
    names = [str(architecture.id2label[index]) for index in range(architecture.num_labels)]
    if not model.adapter:
        saved_as = architecture.architectures or []
        return names if not saved_as or any("Classif" in name or "Reward" in name for name in saved_as) else None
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
    if style == "chat" and not tokenizer.chat_template:
        raise UserError(
            f"`{config.role}_input` is chat, but {model.name} has no chat template. Use `concat` or `pair`."
        )
    return InputFormat(
        style=style,
        max_length=min(config.reward_max_length or _NO_LIMIT, longest_input(model, tokenizer)),
        eos="if_ended" if config.reward_append_eos and style == "concat" else "never",
        chat_template_kwargs=config.chat_template_kwargs,
    )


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
    if record is None or record.scores is None or not record.scores.std:
        raise UserError(
            f"`reward_standardize` needs the mean and a spread above 0 in the {FILE_NAME} that `rloom reward` "
            f"writes, and {model.name} has none. Remove the key, or scale the scores with `reward_weights`."
        )
    if config.reward_label is not None:
        raise UserError("The recorded mean and spread are those of raw scores. Remove `reward_label`.")
    return record.scores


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
