"""From a prompt and its response to tokens, and to which of them are learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import has_generation_markers

from rloom.classifiers.packing import shared_length
from rloom.data.rows import BadRow
from rloom.errors import first_line
from rloom.records import Message, Passage, TokenIds
from rloom.sft.turns import Demonstration, is_learned, turns_of
from rloom.text import dialogue
from rloom.text.codec import PromptEncoder
from rloom.text.tokenizers import PLAIN_CHAT_TEMPLATE, special_frame, starting_with


@dataclass(frozen=True)
class Encoded:
    passages: list[Passage]
    fused: bool = False  # a prompt's last token merged with its response's first


class DemonstrationEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str | None, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._encoder = PromptEncoder(tokenizer, template, variables)
        self._plain = tokenizer.chat_template in (None, "", PLAIN_CHAT_TEMPLATE)
        self._marked = not self._plain and template is None and has_generation_markers(tokenizer.chat_template)

    def encode(self, row: Demonstration) -> Encoded:
        if self._marked and row.whole_conversation and row.ended:
            messages = dialogue.with_response(row.prompt, row.response)
            if all(is_learned(message) for message in messages if message["role"] == "assistant"):
                return Encoded(self._as_marked(messages, row))
        encoder = self._encoder.with_variables(row.variables)
        turns = turns_of(row, encoder, not self._plain)
        tokens = iter(encoder.encode([text for turn in turns for text in (turn.before, turn.whole)]))
        passages: list[Passage] = []
        fused = False
        for turn in turns:
            before, whole = next(tokens), next(tokens)
            if turn.needs_eos and (eos := self._tokenizer.eos_token_id) is not None and list(whole[-1:]) != [eos]:
                whole = np.append(whole, np.int32(eos))
            start = shared_length([before, whole])
            fused |= start < len(before)
            learned = np.arange(len(whole)) >= start
            # One pass serves several turns, unless the template rewrites the earlier ones.
            if passages and shared_length([passages[-1].token_ids, whole[:start]]) == len(passages[-1].token_ids):
                earlier = passages.pop().learned
                learned[: len(earlier)] = earlier
            passages += trimmed(whole, learned)
        return Encoded(passages, fused)

    def _as_marked(self, messages: list[Message], row: Demonstration) -> list[Passage]:
        """The template's `{% generation %}` blocks say what is learned."""
        try:
            encoded = self._tokenizer.apply_chat_template(
                messages, return_dict=True, return_assistant_tokens_mask=True, **{**self._variables, **row.variables}
            )
        except Exception as error:  # templates raise what they like
            raise BadRow(row.origin, f"the chat template fails on this row: {first_line(error)}") from None
        tokens = starting_with(special_frame(self._tokenizer)[0], encoded["input_ids"])
        learned = [0] * (len(tokens) - len(encoded["input_ids"])) + encoded["assistant_masks"]
        return trimmed(np.array(tokens, np.int32), np.array(learned, bool))


def trimmed(token_ids: TokenIds, learned: Sequence[bool] | np.ndarray) -> list[Passage]:
    """The passage up to its last learned token, or none if it has no such token."""
    learned = np.array(learned, bool) & (np.arange(len(token_ids)) > 0)
    ends = np.flatnonzero(learned)[-1:] + 1
    return [Passage(token_ids[:end], learned[:end]) for end in ends]
