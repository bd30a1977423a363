"""Turning a completion's tokens back into text, and telling its reasoning from its reply."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rloom.records import Completion, Message, Prompt, TokenIds

if TYPE_CHECKING:  # the answer checkers import this module, and need no torch
    from transformers import PreTrainedTokenizerBase

_CONTEXT_FOR_DECODING = 4
_TOKENS_OF_AN_OPENING = 16  # enough for a tokenizer that spells `<think>` in bytes
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback

_THINK = ("<think>", "</think>")
_OPENING = re.compile(r"<think>\s*\Z")
_DELIMITERS = (
    _THINK,
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
)
# gpt-oss writes each message into a channel, and only `final` is meant for the user.
_CHANNEL = "<|channel|>"
_CHANNEL_MESSAGE = re.compile(
    r"<\|channel\|>(\w*).{0,200}?<\|message\|>(.*?)(?=<\|(?:end|return|call|start|channel)\|>|\Z)", re.DOTALL
)
_CONTROL_TOKEN = re.compile(r"<\|[\w|]+>|<\w+\|>|</s>|<eos>")


def sampled_completion(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, token_ids: TokenIds, ended: bool, logprobs: NDArray[np.float32]
) -> Completion:
    """Make the completion of sampled tokens. Its texts follow from the tokens alone, whichever engine drew them.

    A `<think>` that the chat template opened is part of the assistant's turn, so the text starts with it.
    """
    opening = _opening(_decode(tokenizer, prompt.token_ids[-_TOKENS_OF_AN_OPENING:], keeps_special=True))
    whole = decode_completion(tokenizer, prompt, token_ids, keeps_special=True)
    text = decode_completion(tokenizer, prompt, token_ids)
    if any(tag in whole and tag not in text for tag in _THINK):  # this tokenizer counts them as special tokens
        added = tokenizer.added_tokens_decoder.items()
        hidden = [token_id for token_id, token in added if token.special and token.content not in _THINK]
        text = decode_completion(tokenizer, prompt, token_ids[~np.isin(token_ids, hidden)], keeps_special=True)
    messages = None
    if not isinstance(prompt.content, str) and prompt.content[-1]["role"] != "assistant":
        if not _opening(str(prompt.content[-1]["content"])):
            text = opening + text
        if _hides_reasoning(text, whole):
            messages = _as_messages(whole)
    return Completion(token_ids, text, ended, logprobs, messages, opening + whole)


def decode_completion(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, token_ids: TokenIds, keeps_special: bool = False
) -> str:
    """Decode a completion's own tokens, so that its text joins the prompt's correctly."""
    if isinstance(prompt.content, str) or prompt.content[-1]["role"] == "assistant":
        # Decoded alone, a SentencePiece completion loses its leading space and would fuse with the prompt's last word.
        context = prompt.token_ids[-_CONTEXT_FOR_DECODING:]
        before = _decode(tokenizer, context, keeps_special)
        together = _decode(tokenizer, np.concatenate([context, token_ids]), keeps_special)
        if together.startswith(before):
            return together[len(before) :]
    return _decode(tokenizer, token_ids, keeps_special)


def token_bytes(tokenizer: PreTrainedTokenizerBase, token_id: int) -> bytes:
    """Return the UTF-8 bytes that a token adds to a text. A special token adds its name."""
    if (piece := tokenizer.convert_ids_to_tokens(token_id)) is None:  # a model may have more ids than its tokenizer
        return b""
    context = np.array(tokenizer.encode("a", add_special_tokens=False))  # or SentencePiece would drop a leading space
    before, together = (_decode(tokenizer, ids, keeps_special=True) for ids in (context, np.append(context, token_id)))
    text = together[len(before) :]
    if "\ufffd" not in text or "\ufffd" in piece:
        return text.encode()
    # The token holds part of a character. No tokenizer decodes to bytes, but its vocabulary spells them.
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: value for value, character in bytes_to_unicode().items()}
    return bytes(map(byte_of.__getitem__, piece)) if byte_of.keys() >= set(piece) else text.encode()


def reply_of(text: str, with_special_tokens: str | None = None) -> str:
    """Return a completion without its reasoning. Reasoning that never ends leaves no reply."""
    whole = with_special_tokens or text
    if _hides_reasoning(text, whole):
        return _split_reasoning(whole)[1]
    if re.match(r"analysis[A-Z]|analysis.*assistantfinal", text, re.DOTALL):  # gpt-oss, stripped of its special tokens
        return text.partition("assistantfinal")[2]
    if whole.startswith(_THINK[0]) and not text.startswith(_THINK[0]):  # the user's own prompt opened it
        text = _THINK[0] + text
    return _split_reasoning(text)[1]


def _decode(tokenizer: PreTrainedTokenizerBase, token_ids: TokenIds, keeps_special: bool) -> str:
    ids = token_ids.tolist()
    return tokenizer.decode(ids, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False)


def _opening(prompt: str) -> str:
    """Return the `<think>` that a prompt ends in, with the white space after it, or else nothing."""
    return match[0] if (match := _OPENING.search(prompt)) else ""


def _hides_reasoning(text: str, with_special_tokens: str) -> bool:
    """Whether special tokens mark the reasoning, so that it runs into the reply in the text without them."""
    marks = [_CHANNEL, *(start for start, end in _DELIMITERS if (start, end) != _THINK)]
    return any(mark in with_special_tokens and mark not in text for mark in marks)


def _split_reasoning(text: str) -> tuple[str, str]:
    """Return a completion's reasoning and its reply."""
    if _CHANNEL in text:
        messages = _CHANNEL_MESSAGE.findall(text)
        reasoning = [body for channel, body in messages if channel != "final"]
        return "\n\n".join(reasoning), "\n\n".join(body for channel, body in messages if channel == "final")
    reasoning = []
    for start, end in _DELIMITERS:
        pieces = re.split(rf"{re.escape(start)}(.*?)(?:{re.escape(end)}|\Z)", text, flags=re.DOTALL)
        # An end without a start closes what the prompt opened.
        opened, _, text = "\n".join(filter(None, pieces[::2])).rpartition(end)
        reasoning += filter(None, [opened, *pieces[1::2]])
    return "\n\n".join(reasoning), _CONTROL_TOKEN.sub("", text)


def _as_messages(with_special_tokens: str) -> list[Message] | None:
    """Return the assistant's turn, with its reasoning apart.

    Return None for a tool call, or for tokens that make no message.
    """
    reasoning, reply = _split_reasoning(with_special_tokens)
    if not (reasoning or reply) or "<|call|>" in with_special_tokens:
        return None
    return [
        {"role": "assistant", "content": reply}
        | ({"reasoning_content": reasoning.strip()} if reasoning.strip() else {})
    ]
