"""What a reward model reads, and which of its outputs is the score."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rloom.config.rloo import RlooConfig
from rloom.errors import UserError, first_line, suggest
from rloom.models.spec import ModelSpec, context_length, find_model
from rloom.records import Content, Message
from rloom.text.codec import render_chat
from rloom.text.tokenizers import load_tokenizer, special_frame

Style = Literal["chat", "concat", "pair"]

_NO_LIMIT = 10**9


@dataclass(frozen=True)
class RewardInput:
    token_ids: list[int]
    token_types: list[int] | None
    truncated: bool


@dataclass(frozen=True)
class RewardModelSpec:
    model: ModelSpec
    tokenizer_places: list[tuple[str, str | None]]
    style: Style
    outputs: int
    label: int | None  # the class whose probability is the score; None for the single raw output
    max_length: int
    append_eos: bool = False
    chat_variables: Mapping[str, Any] = field(default_factory=dict)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.tokenizer_places, self.model.trust_remote_code)


def find_reward_model(
    config: RlooConfig, conversational: bool, policy: ModelSpec, policy_tokenizer: list[tuple[str, str | None]]
) -> RewardModelSpec:
    assert config.reward_model_name_or_path is not None
    model = find_model(config.reward_model_name_or_path, "reward_model_name_or_path", None, config.trust_remote_code)
    architecture, theirs = model.config(), policy.config()
    # Reward models for TRL's earlier trainers were fed the policy's tokens, and many were saved without a tokenizer.
    same_family = all(getattr(architecture, k, 0) == getattr(theirs, k, 1) for k in ("model_type", "vocab_size"))
    places = model.tokenizer_places + (policy_tokenizer if same_family else [])
    tokenizer = load_tokenizer(places, config.trust_remote_code)
    embeddings = getattr(architecture.get_text_config(), "vocab_size", len(tokenizer))
    # A pad token that was added later does no harm: the scorer picks its own.
    if max(id_ for id_ in tokenizer.get_vocab().values() if id_ != tokenizer.pad_token_id) >= embeddings:
        raise UserError(
            f"The tokenizer of {model.name} has {len(tokenizer)} tokens, but the model has only {embeddings} "
            "embeddings. Save it with the tokenizer that it was trained with."
        )

    style = config.reward_input
    if style == "auto":
        style = _usual_style(architecture, conversational and bool(tokenizer.chat_template))
    if style == "chat" and not tokenizer.chat_template:
        raise UserError(f"`reward_input` is chat, but {model.name} has no chat template. Use `concat` or `pair`.")

    labels = _labels(model, architecture)
    limits = (config.reward_max_length, _usable_context(architecture), tokenizer.model_max_length)
    return RewardModelSpec(
        model,
        places,
        style,
        len(labels),
        _label_index(config.reward_label, labels, model.name),
        min(int(limit or _NO_LIMIT) for limit in (*limits, _NO_LIMIT)),
        config.reward_append_eos,
        config.chat_template_kwargs,
    )


def _usual_style(architecture: PreTrainedConfig, can_chat: bool) -> Style:
    if architecture.model_type.startswith("deberta") and architecture.num_labels == 1:
        return "pair"  # the OpenAssistant reward models
    return "chat" if can_chat else "concat"


def _usable_context(architecture: PreTrainedConfig) -> int | None:
    context = context_length(architecture)
    # RoBERTa's positions start after its pad id.
    return context - 2 if context and "roberta" in architecture.model_type else context


def _labels(model: ModelSpec, architecture: PreTrainedConfig) -> list[str]:
    names = [str(architecture.id2label[index]) for index in range(architecture.num_labels)]
    if model.adapter:
        outputs = _adapter_outputs(model)
        return names if outputs == len(names) else [f"LABEL_{index}" for index in range(outputs)]
    saved_as = architecture.architectures or []
    if saved_as and not any("Classif" in name or "Reward" in name for name in saved_as):
        raise UserError(
            f"`reward_model_name_or_path`: {model.name} is a {saved_as[0]}, which has no trained scoring head. "
            "Name a sequence-classification model."
        )
    return names


def _adapter_outputs(model: ModelSpec) -> int:
    weights = model.adapter_weights()
    for ending in (".score.weight", ".classifier.weight", ".classifier.out_proj.weight"):
        if heads := [tensor for name, tensor in weights.items() if name.endswith(ending)]:
            return len(heads[0])
    raise UserError(
        f"`reward_model_name_or_path`: the adapter {model.name} holds no trained scoring head. "
        "Train it with `task_type: SEQ_CLS`, which saves one."
    )


def _label_index(wanted: str | None, labels: list[str], name: str) -> int | None:
    if wanted is None:
        if len(labels) > 1:
            raise UserError(f"{name} has the classes {', '.join(labels)}. Set `reward_label` to the one to reward.")
        return None
    for names in (labels, [label.lower() for label in labels], [str(index) for index in range(len(labels))]):
        for spelling in (wanted, wanted.lower()):
            if spelling in names:
                return names.index(spelling)
    raise UserError(f"`reward_label` is {wanted!r}, but {name} has {', '.join(labels)}.{suggest(wanted, labels)}")


class RewardFormatter:
    """Text to the reward model's own tokens. Over the limit, the oldest context goes and special tokens stay."""

    def __init__(self, spec: RewardModelSpec) -> None:
        self._spec = spec
        self.tokenizer = spec.tokenizer()
        self.tokenizer.truncation_side = "left"
        self._before, self._after = special_frame(self.tokenizer)

    def encode(self, prompt: Content, completion: str, ended: bool) -> RewardInput:
        spec = self._spec
        if spec.style == "pair":
            return self._pair(_plain_text(prompt), completion)
        if spec.style == "chat":
            try:
                text = render_chat(self.tokenizer, _conversation(prompt, completion), **spec.chat_variables)
            except Exception as error:  # templates raise what they like
                raise UserError(f"The reward model's chat template fails: {first_line(error)}") from None
            return self._framed(text, after=[])
        text = prompt + completion if isinstance(prompt, str) else _transcript(prompt, completion)
        closes = spec.append_eos and ended and self.tokenizer.eos_token_id is not None
        return self._framed(text, self._after or ([self.tokenizer.eos_token_id] if closes else []))

    def _framed(self, text: str, after: list[int]) -> RewardInput:
        body = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        before = self._before
        if not before and body and body[0] == self.tokenizer.bos_token_id:
            before = body[:1]  # a template's BOS also survives truncation
        if body[: len(before)] == before:
            body = body[len(before) :]
        room = self._spec.max_length - len(before) - len(after)
        return RewardInput(before + body[-room:] + after, None, len(body) > room)

    def _pair(self, question: str, answer: str) -> RewardInput:
        # As batches of one: a lone call takes an empty answer for no pair at all.
        encoded = self.tokenizer([question], [answer], verbose=False)
        truncated = len(encoded["input_ids"][0]) > self._spec.max_length
        if truncated:
            answer_fits = len(self.tokenizer([""], [answer], verbose=False)["input_ids"][0]) < self._spec.max_length
            strategy = "only_first" if answer_fits else "longest_first"
            encoded = self.tokenizer([question], [answer], truncation=strategy, max_length=self._spec.max_length)
        return RewardInput(encoded["input_ids"][0], encoded.get("token_type_ids", [None])[0], truncated)


def _conversation(prompt: Content, completion: str) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + completion}]
    return [*messages, {"role": "assistant", "content": completion}]


def _plain_text(prompt: Content) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)


def _transcript(prompt: list[Message], completion: str) -> str:
    text = _plain_text(prompt)
    joins_itself = prompt[-1]["role"] == "assistant" or text[-1:].isspace() or not completion[:1].strip()
    return text + ("" if joins_itself else " ") + completion
