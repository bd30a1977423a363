"""A row's answers as text, each after the text that the policy is given when it is sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rloom.data.rows import BadRow
from rloom.records import Content, Message
from rloom.text import dialogue
from rloom.text.codec import PromptEncoder

_STAND_IN = "RLOOMANSWER"
_THINK = "<think>"


@dataclass(frozen=True)
class Demonstration:
    origin: str
    prompt: Content
    response: Content
    whole_conversation: bool = False  # the assistant's turns within the prompt are learned too
    ended: bool = True  # if not, the response was cut off, and the model must not learn to stop there
    variables: Mapping[str, Any] = field(default_factory=dict)  # this row's own, for the chat template


@dataclass(frozen=True)
class Turn:
    before: str
    whole: str  # with the answer
    needs_eos: bool = False


def is_learned(message: Message) -> bool:
    """OpenAI's format marks a turn that is only context with `weight: 0`."""
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def turns_of(row: Demonstration, encoder: PromptEncoder, templated: bool) -> list[Turn]:
    if isinstance(row.prompt, str) and isinstance(row.response, str):
        before = encoder.render(row.prompt)
        return [Turn(before, before + row.response, row.ended)]
    messages, given = dialogue.with_response(row.prompt, row.response), dialogue.as_conversation(row.prompt)
    if isinstance(row.response, str):  # as a sampler wrote it, perhaps within a turn that the prompt began
        answers = [_Answer(encoder, row.origin, given, messages, row.response, is_text=True)]
    else:
        # A greeting that opens the conversation follows no prompt, and is only context.
        places = range(1 if row.whole_conversation else max(1, len(given)), len(messages))
        answers = [
            _Answer(encoder, row.origin, messages[:at], messages[: at + 1], messages[at]["content"], is_text=False)
            for at in places
            if is_learned(messages[at])
        ]
    ends = [row.ended or answer is not answers[-1] for answer in answers]
    return [a.templated(ended) if templated else a.plain(ended) for a, ended in zip(answers, ends, strict=True)]


@dataclass(frozen=True)
class _Answer:
    encoder: PromptEncoder
    origin: str
    prompt: list[Message]
    messages: list[Message]  # up to and with the answer
    text: str
    is_text: bool  # the data gave it as text, and not as a message

    def plain(self, ended: bool) -> Turn:
        if self.messages[-1].get("tool_calls"):
            raise self._lost_tool_calls()
        before = self._before()
        spaced = self.is_text or before[-1:].isspace() or self.text[:1].isspace()
        return Turn(before, before + ("" if spaced else " ") + self.text, ended)

    def templated(self, ended: bool) -> Turn:
        """As the template writes it, unless that rewrites the prompt or loses part of the answer, such as reasoning."""
        before, whole = self._before(), self.encoder.render_whole(self.messages, self.origin)
        kept = whole.startswith(before if self.is_text else self._up_to_the_question(before))
        last = self.messages[-1]
        if last.get("tool_calls") and whole == self._with(self.text):
            raise self._lost_tool_calls()
        if last.get("tool_calls") or any(last.get(key) for key in ("reasoning_content", "thinking")):
            if not kept:
                raise BadRow(self.origin, "the chat template rewrites the prompt. Set another `chat_template_path`.")
            return Turn(before, whole)
        if kept and ended and self.text.strip() in whole[len(dialogue.shared_start([before, whole])) :]:
            return Turn(before, whole)

        opening, found, closing = self._with(_STAND_IN).rpartition(_STAND_IN)
        if not found:
            raise BadRow(self.origin, "the chat template leaves the answer out. Set another `chat_template_path`.")
        text = self.text
        if before.rstrip().endswith(_THINK) and text.lstrip().startswith(_THINK):
            text = text.lstrip().removeprefix(_THINK).removeprefix(before.rpartition(_THINK)[2])
        new_turn = len(self.messages) > len(self.prompt)
        spaced = new_turn and opening.endswith(" ") and not (before[-1:].isspace() or text[:1].isspace())
        return Turn(before, before + " " * spaced + text + closing * ended)

    def _before(self) -> str:
        if not self.prompt:
            raise BadRow(self.origin, "the prompt is a conversation without messages.")
        if self.is_text:
            return self.encoder.render(self.prompt, self.origin)
        return self.encoder.render_new_turn(self.prompt, self.origin)

    def _up_to_the_question(self, before: str) -> str:
        """What follows it may differ: some templates open the reasoning only when they sample."""
        question = self.prompt[-1]["content"].strip()
        return before[: before.rfind(question) + len(question)] if question and question in before else before

    def _with(self, content: str) -> str:
        return self.encoder.render_whole([*self.messages[:-1], {"role": "assistant", "content": content}], self.origin)

    def _lost_tool_calls(self) -> BadRow:
        return BadRow(self.origin, "the chat template does not write `tool_calls`. Set another `chat_template_path`.")
