"""Converting and splitting prompts: conversations, transcripts in the Human/Assistant style, and plain text."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from rloom.records import Content, Message, to_json

Turns = TypeVar("Turns", str, list[Message])

_HUMAN = re.compile(r"(\A\s*|\n\n?)Human:")
_ASSISTANT = re.compile(r"\nAssistant:")
_SPEAKERS = {"user": "Human", "assistant": "Assistant"}


def opens_transcript(content: Content) -> bool:
    """Whether the content is text that starts with `Human:`."""
    return isinstance(content, str) and bool(_HUMAN.match(content))


def is_transcript(content: Content) -> bool:
    """Whether the content is text that starts with `Human:` and has an `Assistant:` turn."""
    return isinstance(content, str) and bool(_HUMAN.match(content) and _ASSISTANT.search(content))


def is_blank(content: Content) -> bool:
    """Whether the content has neither text nor a tool call."""
    if isinstance(content, str):
        return not content.strip()
    return all(is_blank(message["content"]) and not message.get("tool_calls") for message in content)


def plain_text(content: Content) -> str:
    return content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)


def episode_text(messages: Sequence[Message]) -> str:
    """Write the turns and replies of an episode as one text, for a reader that has no template for them."""

    def written(message: Message) -> str:
        calls = [f"Call: {to_json(call['function'])}" for call in message.get("tool_calls") or ()]
        return "\n".join(filter(None, [message["content"], *calls]))

    first, *others = messages
    return "\n\n".join([written(first), *(f"{turn['role'].capitalize()}: {written(turn)}" for turn in others)])


def with_replies_as_text(messages: Sequence[Message], control_tokens: Iterable[str]) -> list[Message]:
    """Break up the control tokens that an episode's replies spell, so that a page cannot forge a turn."""
    pattern = _any_of(frozenset(control_tokens))

    def broken(message: Message) -> Message:
        return message | {"content": pattern.sub(lambda token: f"{token[0][0]} {token[0][1:]}", message["content"])}

    return [message if message["role"] == "assistant" else broken(message) for message in messages]


@lru_cache(maxsize=8)
def _any_of(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in sorted(tokens) if len(token.strip()) > 1) or "(?!)")


def is_within(part: Content, whole: Content) -> bool:
    """Whether the text of each of `part`'s turns stands somewhere in `whole`, whatever the spacing."""
    text = "".join(plain_text(whole).split())
    turns = from_transcript(part) if isinstance(part, str) and is_transcript(part) else as_conversation(part)
    return all("".join(turn["content"].split()) in text for turn in turns)


def as_conversation(prompt: Content) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    return prompt


def with_response(prompt: Content, response: Content) -> list[Message]:
    """Join a prompt and its response into one conversation.

    Text after an assistant's turn continues that turn. A new turn drops the space that follows a cue.
    """
    messages = as_conversation(prompt)
    if not isinstance(response, str):
        return messages + response
    if messages and messages[-1]["role"] == "assistant":
        return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + response}]
    return [*messages, {"role": "assistant", "content": response.removeprefix(" ")}]


def as_transcript(messages: list[Message]) -> str:
    return "".join(f"\n\n{_SPEAKERS.get(m['role'], m['role'].capitalize())}: {m['content']}" for m in messages)


def from_transcript(prompt: str) -> list[Message]:
    """Parse a transcript into the turns before the assistant's cue at its end."""
    _, *pieces = re.split(r"(?:\A\s*|\n\n?)(Human|Assistant): ?", prompt)
    roles = {speaker: role for role, speaker in _SPEAKERS.items()}
    turns = [{"role": roles[speaker], "content": text} for speaker, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return turns[:-1] if turns[-1] == {"role": "assistant", "content": ""} else turns


def split_prompt(wholes: Sequence[Turns]) -> tuple[Turns, list[Turns]]:
    """Return the prompt that several texts share, and the rest of each. Prompt + rest is exactly the text."""
    first = wholes[0]
    if isinstance(first, str):
        end = _end_of_shared_text([str(whole) for whole in wholes])
    else:
        shortest = min(map(len, wholes))
        end = next(
            (index for index in range(shortest) if any(whole[index] != first[index] for whole in wholes)), shortest
        )
        end = max(0, min(end, shortest - 1))  # each keeps a turn of its own
    return first[:end], [whole[end:] for whole in wholes]


def shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (by characters is what is meant)


def last_turn(prompt: Content) -> Content:
    """Cut a prompt down to the last user's turn and what follows it. A system message stays."""
    if isinstance(prompt, str):
        turns = list(_HUMAN.finditer(prompt))
        return prompt[turns[-1].start() :] if turns else prompt
    start = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
    return [turn for index, turn in enumerate(prompt) if index >= start or turn["role"] in ("system", "developer")]


def _end_of_shared_text(texts: list[str]) -> int:
    shared = shared_start(texts)
    if cues := list(_ASSISTANT.finditer(shared)):
        return cues[-1].end()
    end = len(shared)
    while end and not all(text[end : end + 1].isspace() or len(text) == end for text in texts):
        end -= 1  # back to the end of a word
    return end
