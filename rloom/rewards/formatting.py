"""From a prompt and a response to a reward model's tokens. Training and scoring both come through here."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.errors import UserError, first_line
from rloom.records import Content, RewardInput
from rloom.rewards.record import InputFormat
from rloom.text import dialogue
from rloom.text.tokenizers import special_frame

Rendered = str | tuple[str, str]  # two texts in the `pair` style


class RewardFormatter:
    """Over the limit, the oldest context goes and special tokens stay.

    Each text is cut by itself, so that a response's score never depends on the responses beside it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, input_format: InputFormat) -> None:
        self.tokenizer, self.format = tokenizer, input_format
        self._before, self._after = special_frame(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id

    def encode(self, prompt: Content, response: Content, ended: bool = True) -> RewardInput:
        return self.tokenize([self.render(prompt, response)], [ended])[0]

    def render(self, prompt: Content, response: Content) -> Rendered:
        if self.format.last_turn_only:
            prompt = dialogue.last_turn(prompt)
        if self.format.style == "chat":
            return self._chat(prompt, response)
        question, answer = dialogue.plain_text(prompt), dialogue.plain_text(response)
        new_turn = not isinstance(prompt, str) and bool(prompt) and prompt[-1]["role"] != "assistant"
        if self.format.transcripts and prompt and not dialogue.opens_transcript(prompt):
            turns = dialogue.as_conversation(prompt)
            new_turn = turns[-1]["role"] != "assistant"
            question = dialogue.as_transcript(turns) + ("\n\nAssistant:" if new_turn else "")
        if self.format.style == "pair":
            return question, answer
        needs_space = new_turn and not question[-1:].isspace() and answer[:1].strip()
        return question + self.format.separator + (" " if needs_space else "") + answer

    def tokenize(self, texts: Sequence[Rendered], ended: Sequence[bool] | None = None) -> list[RewardInput]:
        if not texts:
            return []
        if self.format.style == "pair":
            return [self._pair(text[0], text[1]) for text in texts]
        bodies = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        endings = ended or [True] * len(texts)
        return [self._framed(body, self._closing(body, end)) for body, end in zip(bodies, endings, strict=True)]

    def _framed(self, body: list[int], after: list[int]) -> RewardInput:
        """Exactly one BOS, whether or not a template or the text itself brought one."""
        before = self._before or ([self._bos] if body[:1] == [self._bos] else [])
        if body[: len(before)] == before:
            body = body[len(before) :]
        room = self.format.max_length - len(before) - len(after)
        return RewardInput(np.array(before + body[-room:] + after, dtype=np.int32), None, len(body) > room)

    def cut(self, token_ids: list[int]) -> RewardInput:
        """Tokens that the user made stay as they are, but for the limit."""
        kept = int(token_ids[0] in (self._bos, *self._before))
        tail = token_ids[kept:][kept - self.format.max_length :]
        return RewardInput(np.array(token_ids[:kept] + tail, np.int32), None, len(token_ids) > self.format.max_length)

    def _closing(self, body: list[int], ended: bool) -> list[int]:
        if self._after and self.format.style == "concat":
            return self._after
        closes = self.format.eos == "always" or (self.format.eos == "if_ended" and ended)
        if not closes or (len(body) > 1 and body[-1] == self._eos):
            return []
        return self._after or ([] if self._eos is None else [self._eos])

    def _chat(self, prompt: Content, response: Content) -> str:
        if isinstance(prompt, str) and isinstance(response, str) and dialogue.is_transcript(prompt):
            prompt = dialogue.from_transcript(prompt)
        try:
            return self.tokenizer.apply_chat_template(
                dialogue.with_response(prompt, response),
                chat_template=self.format.chat_template,
                tokenize=False,
                **self.format.chat_template_kwargs,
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
