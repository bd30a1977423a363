"""Prompts to the policy's tokens, and the policy's tokens to text."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.data.rows import BadRow
from rloom.errors import first_line
from rloom.records import Content, Message, Prompt, TokenIds
from rloom.text.tokenizers import PLAIN_CHAT_TEMPLATE, special_frame, starting_with

_CONTEXT_FOR_DECODING = 4


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: list[Message], **variables: Any) -> str:
    template = None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)


class PromptEncoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str | None = None,
        chat_variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template or "{}"
        self._chat_variables = chat_variables or {}
        self._bos, _ = special_frame(tokenizer)  # an EOS that the tokenizer would append has no place in a prompt

    def render(self, content: Content, origin: str = "A prompt") -> str:
        """The text that the policy continues. A conversation that ends in an assistant turn goes on in that turn."""
        if isinstance(content, str):
            return self._template.replace("{}", content)
        turn = "continue_final_message" if content[-1]["role"] == "assistant" else "add_generation_prompt"
        return self._chat(content, origin, **{turn: True})

    def with_variables(self, variables: Mapping[str, Any]) -> "PromptEncoder":
        """For a row that brings its own to the chat template."""
        own = copy.copy(self)
        own._chat_variables = {**self._chat_variables, **variables}
        return own

    def render_new_turn(self, messages: list[Message], origin: str) -> str:
        return self._chat(messages, origin, add_generation_prompt=True)

    def render_whole(self, messages: list[Message], origin: str) -> str:
        """A conversation with its last turn closed."""
        return self._chat(messages, origin)

    def _chat(self, content: list[Message], origin: str, **how: bool) -> str:
        messages = list(content)
        if user_turns := [index for index, message in enumerate(messages) if message["role"] == "user"]:
            last = messages[user_turns[-1]]
            messages[user_turns[-1]] = last | {"content": self.render(last["content"])}
        try:
            return render_chat(self._tokenizer, messages, **{**how, **self._chat_variables})
        except Exception as error:  # templates raise what they like
            raise BadRow(origin, f"the chat template fails on this prompt: {first_line(error)}") from None

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [np.array(starting_with(self._bos, token_ids), dtype=np.int32) for token_ids in encoded]


def decode_completion(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, token_ids: TokenIds) -> str:
    def decode(ids: TokenIds) -> str:
        return tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    if isinstance(prompt.content, str) or prompt.content[-1]["role"] == "assistant":
        # Decoded alone, a SentencePiece completion loses its leading space and would fuse with the prompt's last word.
        context = prompt.token_ids[-_CONTEXT_FOR_DECODING:]
        before, together = decode(context), decode(np.concatenate([context, token_ids]))
        if together.startswith(before):
            return together[len(before) :]
    return decode(token_ids)
