"""How a reward model reads a prompt and a response, and `reward_model.json`, which records that beside its weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import PreTrainedTokenizerBase

from rloom.config.schema import Quantization
from rloom.data import conversations
from rloom.data.files import read_json
from rloom.data.tokenization import render_chat, special_tokens_around
from rloom.errors import UserError, first_line
from rloom.models.spec import ModelSpec
from rloom.records import Content, RewardInput

FILE_NAME = "reward_model.json"
FORMAT_VERSION = 2
_ADDED_IN_VERSION_2 = {"skipped_token_id", "openrlhf", "row_variables"}

Style = Literal["chat", "concat", "pair"]

Rendered = str | tuple[str, str]  # two texts in the `pair` style


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class InputFormat(_Stored):
    """The format in which a reward model reads a prompt and a response."""

    style: Style
    max_length: int = Field(ge=1)
    truncation_side: Literal["left"] = "left"
    # Which texts are closed with EOS. A head that was trained to read it needs it after a cut-off completion too.
    eos: Literal["never", "if_ended", "always"] = "never"
    separator: str = ""
    transcripts: bool = False  # other prompts are written as Human/Assistant transcripts
    last_turn_only: bool = False
    chat_template: str | None = None  # None: the tokenizer's
    chat_template_kwargs: dict[str, Any] = {}
    row_variables: bool = False  # the chat template also gets a row's own variables, such as its `tools`
    # The score is read at the last token that is not this one. None: at the last token, whichever it is.
    skipped_token_id: int | None = None
    # Texts are framed as OpenRLHF trains on them: no BOS is added, and the end is EOS, after a space if it is added.
    openrlhf: bool = False


class ScoreSpread(_Stored):
    """The mean and standard deviation of a trained reward model's scores."""

    mean: float
    std: float = Field(ge=0)
    responses: int
    measured_on: Literal["held_out", "train"]


class RewardRecord(_Stored):
    """The contents of `reward_model.json`, by which every later job feeds a reward model as it was trained."""

    format_version: int = 1
    input: InputFormat
    quantization: Quantization | None = None  # of the base under an adapter
    scores: ScoreSpread | None = None

    def save(self, folder: Path) -> None:
        """Write the record in the oldest format version that can hold it, so that earlier releases read it too."""
        is_newer = bool(self.input.model_dump(include=_ADDED_IN_VERSION_2, exclude_defaults=True))
        record = self.model_copy(update={"format_version": 2 if is_newer else 1})
        text = record.model_dump_json(indent=2, exclude=None if is_newer else {"input": _ADDED_IN_VERSION_2})
        (folder / FILE_NAME).write_text(text + "\n", encoding="utf-8")


def read_record(model: ModelSpec) -> RewardRecord | None:
    """Read a model's `reward_model.json`. None for a model that rloom did not train."""
    if (file := model.file(FILE_NAME)) is None:
        return None
    values = read_json(file)
    if isinstance(version := values.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {version}, and this rloom reads up to {FORMAT_VERSION}. Upgrade it."
        )
    try:
        return RewardRecord.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"{file} is damaged at `{'.'.join(map(str, detail['loc']))}`: {detail['msg']}.") from None


class RewardFormatter:
    """An encoder of a prompt and a response into a reward model's tokens, for both training and scoring.

    Over the limit, the oldest context goes and special tokens stay.

    Each text is cut by itself, so that a response's score never depends on the responses beside it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, input_format: InputFormat, date: str | None = None) -> None:
        self.tokenizer, self.format, self._date = tokenizer, input_format, date
        self._before, self._after = ([], []) if input_format.openrlhf else special_tokens_around(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id

    def encode(self, prompt: Content, response: Content, ended: bool = True) -> RewardInput:
        return self.tokenize([self.render(prompt, response)], [ended])[0]

    def render(self, prompt: Content, response: Content, variables: Mapping[str, Any] | None = None) -> Rendered:
        """Return the text that the model reads, or its two texts in the `pair` style.

        `variables` are the row's own for the chat template, such as `tools`.
        """
        if self.format.last_turn_only:
            prompt = conversations.last_turn(prompt)
        if self.format.style == "chat":
            return self._chat(prompt, response, variables if variables and self.format.row_variables else {})
        question, answer = conversations.plain_text(prompt), conversations.plain_text(response)
        new_turn = not isinstance(prompt, str) and bool(prompt) and prompt[-1]["role"] != "assistant"
        if self.format.transcripts and prompt and not conversations.opens_transcript(prompt):
            turns = conversations.as_conversation(prompt)
            new_turn = turns[-1]["role"] != "assistant"
            question = conversations.as_transcript(turns) + ("\n\nAssistant:" if new_turn else "")
        if self.format.style == "pair":
            return question, answer
        needs_space = new_turn and not question[-1:].isspace() and answer[:1].strip()
        return question + self.format.separator + (" " if needs_space else "") + answer

    def tokenize(self, texts: Sequence[Rendered], ended: Sequence[bool] | None = None) -> list[RewardInput]:
        """Tokenise rendered texts within the limit. `ended` says which of their responses were not cut off."""
        if not texts:
            return []
        if self.format.style == "pair":
            return [self._pair(text[0], text[1]) for text in texts]
        if self.format.openrlhf:
            texts = [self._closed_as_in_openrlhf(str(text)) for text in texts]
        bodies = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        endings = ended or [True] * len(texts)
        return [self._framed(body, self._closing(body, end)) for body, end in zip(bodies, endings, strict=True)]

    def _closed_as_in_openrlhf(self, text: str) -> str:
        text, eos = text.rstrip("\n"), self.tokenizer.eos_token or ""
        return text if text.endswith(eos) else f"{text} {eos}"

    def _framed(self, body: list[int], after: list[int]) -> RewardInput:
        """Truncate `body` and add the special tokens: exactly one BOS, even if a template or the text brought one."""
        before = self._before or ([self._bos] if body[:1] == [self._bos] else [])
        if body[: len(before)] == before:
            body = body[len(before) :]
        room = self.format.max_length - len(before) - len(after)
        return RewardInput(np.array(before + body[-room:] + after, dtype=np.int32), None, len(body) > room)

    def cut(self, token_ids: list[int]) -> RewardInput:
        """Truncate tokens that the user made to the limit, and leave them otherwise as they are."""
        kept = int(token_ids[0] in (self._bos, *self._before))
        tail = token_ids[kept:][kept - self.format.max_length :]
        return RewardInput(np.array(token_ids[:kept] + tail, np.int32), None, len(token_ids) > self.format.max_length)

    def _closing(self, body: list[int], ended: bool) -> list[int]:
        """Return the special tokens that follow `body`."""
        if self._after and self.format.style == "concat":
            return self._after
        closes = self.format.eos == "always" or (self.format.eos == "if_ended" and ended)
        if not closes or (len(body) > 1 and body[-1] == self._eos):
            return []
        return self._after or ([] if self._eos is None else [self._eos])

    def _chat(self, prompt: Content, response: Content, variables: Mapping[str, Any]) -> str:
        if isinstance(prompt, str) and isinstance(response, str) and conversations.is_transcript(prompt):
            prompt = conversations.from_transcript(prompt)
        try:
            return render_chat(
                self.tokenizer,
                conversations.with_response(prompt, response),
                self.format.chat_template,
                self._date,
                **{**self.format.chat_template_kwargs, **variables},
            )
        except Exception as error:  # templates raise what they like
            raise UserError(f"The reward model's chat template fails: {first_line(error)}") from None

    def _pair(self, question: str, answer: str) -> RewardInput:
        limit, self.tokenizer.truncation_side = self.format.max_length, "left"
        # As batches of one: a lone call takes an empty answer for no pair at all.
        encoded = self.tokenizer([question], [answer], verbose=False)
        truncated = len(encoded["input_ids"][0]) > limit
        if truncated:
            answer_fits = len(self.tokenizer([""], [answer], verbose=False)["input_ids"][0]) < limit
            strategy = "only_first" if answer_fits else "longest_first"
            encoded = self.tokenizer([question], [answer], truncation=strategy, max_length=limit)
        types = np.array(encoded["token_type_ids"][0], np.int32) if "token_type_ids" in encoded else None
        return RewardInput(np.array(encoded["input_ids"][0], np.int32), types, truncated)
