"""From a prompt and its response to tokens, and to which of them are learned.

Each answer is learned after exactly the text that the policy will be given when it is sampled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import has_generation_markers

from rloom.data.rows import BadRow
from rloom.errors import first_line
from rloom.records import Content, Message, Passage, TokenIds
from rloom.text import dialogue
from rloom.text.codec import PromptEncoder
from rloom.text.tokenizers import PLAIN_CHAT_TEMPLATE, special_frame, starting_with


@dataclass(frozen=True)
class Demonstration:
    origin: str
    prompt: Content
    response: Content
    whole_conversation: bool = False  # the assistant's turns within the prompt are learned too
    ended: bool = True  # if not, the response was cut off, and the model must not learn to stop there
    variables: Mapping[str, Any] | None = None  # this row's own, for the chat template


@dataclass(frozen=True)
class Encoded:
    passages: list[Passage]
    fused: bool = False  # a prompt's last token merged with its response's first


@dataclass(frozen=True)
class _Turn:
    before: str
    whole: str  # with the answer
    needs_eos: bool


class DemonstrationEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str | None, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._template, self._variables = tokenizer, template, variables
        self._encoder = PromptEncoder(tokenizer, template, variables)
        self._plain = tokenizer.chat_template in (None, "", PLAIN_CHAT_TEMPLATE)
        self._marked = not self._plain and template is None and has_generation_markers(tokenizer.chat_template)

    def encode(self, row: Demonstration) -> Encoded:
        variables = {**self._variables, **(row.variables or {})}
        if self._marked and row.whole_conversation and row.ended:
            return Encoded(self._as_marked(row, variables))
        encoder = PromptEncoder(self._tokenizer, self._template, variables) if row.variables else self._encoder
        turns = self._turns(row, encoder)
        tokens = iter(encoder.encode([text for turn in turns for text in (turn.before, turn.whole)]))
        passages: list[Passage] = []
        fused = False
        for turn in turns:
            before, whole = next(tokens), next(tokens)
            if turn.needs_eos and (eos := self._tokenizer.eos_token_id) is not None and list(whole[-1:]) != [eos]:
                whole = np.append(whole, np.int32(eos))
            start = _shared_length(before, whole)
            fused |= start < len(before)
            learned = np.arange(len(whole)) >= start
            # One pass serves several turns, unless the template rewrites the earlier ones.
            if passages and _shared_length(passages[-1].token_ids, whole[:start]) == len(passages[-1].token_ids):
                earlier = passages.pop().learned
                learned[: len(earlier)] = earlier
            passages += trimmed(whole, learned)
        return Encoded(passages, fused)

    def _turns(self, row: Demonstration, encoder: PromptEncoder) -> list[_Turn]:
        if isinstance(row.prompt, str) and isinstance(row.response, str):
            before = encoder.render(row.prompt)
            return [_Turn(before, before + row.response, row.ended)]
        messages, given = dialogue.with_response(row.prompt, row.response), dialogue.as_conversation(row.prompt)
        first = 0 if row.whole_conversation else min(len(given), len(messages) - 1)
        # A greeting that opens the conversation follows no prompt, and is only context.
        answers = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant" and at > 0]
        turns = []
        for at in answers:
            continued = at < len(given) and not row.whole_conversation
            before = encoder.render(given if continued else messages[:at], row.origin)
            ended = row.ended or at < answers[-1]
            if self._plain:
                answer = dialogue.plain_text(row.response) if continued else messages[at]["content"]
                spaced = continued or before[-1:].isspace() or answer[:1].isspace()
                turns.append(_Turn(before, before + ("" if spaced else " ") + answer, ended))
            else:
                whole = (encoder.render_whole if ended else encoder.render)(messages[: at + 1], row.origin)
                turns.append(_Turn(before, _following(before, whole, messages[at - 1 : at + 1], row.origin), False))
        return turns

    def _as_marked(self, row: Demonstration, variables: Mapping[str, Any]) -> list[Passage]:
        """The template's `{% generation %}` blocks say what is learned."""
        messages: list[Message] = dialogue.with_response(row.prompt, row.response)
        try:
            encoded = self._tokenizer.apply_chat_template(
                messages, return_dict=True, return_assistant_tokens_mask=True, **variables
            )
        except Exception as error:  # templates raise what they like
            raise BadRow(row.origin, f"the chat template fails on this row: {first_line(error)}") from None
        tokens = starting_with(special_frame(self._tokenizer)[0], encoded["input_ids"])
        learned = [0] * (len(tokens) - len(encoded["input_ids"])) + encoded["assistant_masks"]
        return trimmed(np.array(tokens, np.int32), np.array(learned, bool))


def _following(before: str, whole: str, exchange: list[Message], origin: str) -> str:
    """Some templates rewrite the prompt once it has an answer, and the rewritten part would then be learned."""
    question, answer = (message["content"].strip() for message in exchange)
    if whole.startswith(before[: before.rfind(question) + len(question)] if question in before else before.rstrip()):
        return whole
    if not answer or (start := whole.rfind(answer)) < 0:
        raise BadRow(origin, "the chat template rewrites both prompt and answer. Set another `chat_template_path`.")
    return before + (" " if whole[start - 1] == " " and not before[-1:].isspace() else "") + whole[start:]


def trimmed(token_ids: TokenIds, learned: Sequence[bool] | np.ndarray) -> list[Passage]:
    """The passage up to its last learned token, or none if it has no such token."""
    learned = np.array(learned, bool) & (np.arange(len(token_ids)) > 0)
    ends = np.flatnonzero(learned)[-1:] + 1
    return [Passage(token_ids[:end], learned[:end]) for end in ends]


def _shared_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
