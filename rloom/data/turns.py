"""Writing a given response as the text that a policy would have sampled, turn by turn. SFT and DPO share this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rloom.data import conversations
from rloom.data.chat_templates import PLAIN_CHAT_TEMPLATE, ChatTemplate
from rloom.data.conversations import as_conversation, is_blank
from rloom.data.messages import REASONING_KEYS
from rloom.data.rows import BadRow
from rloom.data.tokenization import PromptEncoder
from rloom.records import Content, Message, TokenIds

_PLACEHOLDER = "RLOOMANSWER"
_THINK = "<think>"


@dataclass(frozen=True)
class Demonstration:
    """A row to imitate: a prompt and its response."""

    origin: str
    prompt: Content
    response: Content
    whole_conversation: bool = False  # the assistant's turns within the prompt are trained on too
    ended: bool = True  # if not, the response was cut off, and the model must not learn to stop there
    variables: Mapping[str, Any] = field(default_factory=dict)  # this row's variables for the chat template


@dataclass(frozen=True)
class Turn:
    """One answer as text, after the text that the policy is given when it is sampled."""

    before: str
    whole: str  # with the answer
    needs_eos: bool = False

    def closed(self, token_ids: TokenIds, eos: int | None) -> TokenIds:
        """Add EOS to the tokens of `whole`, if they need one."""
        if not self.needs_eos or eos is None or list(token_ids[-1:]) == [eos]:
            return token_ids
        return np.append(token_ids, np.int32(eos))


def is_learned(message: Message) -> bool:
    """Whether a message is trained on. One with `weight: 0` is only context."""
    return message["role"] == "assistant" and not is_blank([message]) and message.get("weight") != 0


def learned_turns(row: Demonstration) -> list[Message]:
    earlier = as_conversation(row.prompt) if row.whole_conversation else []
    return [] if isinstance(row.response, str) else list(filter(is_learned, earlier + row.response))


def render_turns(row: Demonstration, encoder: PromptEncoder, template: ChatTemplate) -> list[Turn]:
    """Render each answer of a row that is trained on, with the chat template or as plain text."""
    if isinstance(row.prompt, str) and isinstance(row.response, str):
        before = encoder.render(row.prompt)
        return [Turn(before, before + row.response, row.ended)]
    messages, given = conversations.with_response(row.prompt, row.response), conversations.as_conversation(row.prompt)
    answers = []
    if isinstance(row.response, str):  # as a sampler wrote it, perhaps within a turn that the prompt began
        answers.append(_Answer(encoder, row.origin, given, messages, row.response, is_text=True))
    else:
        # A greeting that opens the conversation follows no prompt, and is only context.
        for index in range(1 if row.whole_conversation else max(1, len(given)), len(messages)):
            if is_learned(answer := messages[index]):
                text = template.with_reasoning(answer)["content"]
                answers.append(_Answer(encoder, row.origin, messages[:index], messages[: index + 1], text, False))
    ends = [row.ended or answer is not answers[-1] for answer in answers]
    if template.source == PLAIN_CHAT_TEMPLATE:
        return [answer.plain(ended) for answer, ended in zip(answers, ends, strict=True)]
    return [answer.templated(template, ended) for answer, ended in zip(answers, ends, strict=True)]


@dataclass(frozen=True)
class _Answer:
    """One assistant message with its context, which can be rendered as a `Turn`."""

    encoder: PromptEncoder
    origin: str
    prompt: list[Message]
    messages: list[Message]  # up to and with the answer
    text: str
    is_text: bool  # the data gave it as text, and not as a message

    def plain(self, ended: bool) -> Turn:
        before = self._before()
        spaced = self.is_text or before[-1:].isspace() or self.text[:1].isspace()
        return Turn(before, before + ("" if spaced else " ") + self.text, ended)

    def templated(self, template: ChatTemplate, ended: bool) -> Turn:
        """Render the turn as the chat template writes it.

        If that rewrites the prompt or loses part of the answer, such as reasoning, append the answer to the prompt
        instead.
        """
        before, whole = self._before(), self.encoder.render_whole(self.messages, self.origin)
        kept = whole.startswith(before if self.is_text else self._up_to_the_question(before))
        last = template.with_reasoning(self.messages[-1])
        if not kept and (turn := self._turn_alone()):
            whole, kept = before + turn, True
        if last.get("tool_calls") or any(last.get(key) for key in REASONING_KEYS):
            if not kept:
                raise BadRow(self.origin, "the chat template rewrites the prompt. Set another `chat_template_path`.")
            text = last["content"].strip()
            is_cut_off = not (ended or last.get("tool_calls")) and text and text in whole
            return Turn(before, whole[: whole.rindex(text) + len(text)] if is_cut_off else whole)
        is_open = self.text.lstrip().startswith(_THINK) and "</think>" not in self.text  # a template would close it
        if (
            kept
            and ended
            and not is_open
            and self.text.strip() in whole[len(conversations.shared_start([before, whole])) :]
        ):
            return Turn(before, whole)

        opening, placeholder, closing = self._render_with_answer(_PLACEHOLDER).rpartition(_PLACEHOLDER)
        if not placeholder:
            raise BadRow(self.origin, "the chat template leaves the answer out. Set another `chat_template_path`.")
        text = self.text
        if before.rstrip().endswith(_THINK) and text.lstrip().startswith(_THINK):
            text = text.lstrip().removeprefix(_THINK).removeprefix(before.rpartition(_THINK)[2])
        new_turn = len(self.messages) > len(self.prompt)
        spaced = new_turn and opening.endswith(" ") and not (before[-1:].isspace() or text[:1].isspace())
        return Turn(before, before + " " * spaced + text + closing * ended)

    def _turn_alone(self) -> str:
        """Return what the template adds for this turn, given a prompt with nothing in it to rewrite.

        gpt-oss's drops the reasoning before tool calls once the answer is there, though the policy samples with it.
        """
        if len(self.messages) == len(self.prompt):
            return ""
        prompt = [
            {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
            if message.get("tool_calls")
            else message
            for message in self.prompt
        ]
        before = self.encoder.render_new_turn(prompt, self.origin)
        whole = self.encoder.render_whole([*prompt, self.messages[-1]], self.origin)
        return whole[len(before) :] if whole.startswith(before) else ""

    def _before(self) -> str:
        if not self.prompt:
            raise BadRow(self.origin, "the prompt is a conversation without messages.")
        if self.is_text:
            return self.encoder.render(self.prompt, self.origin)
        return self.encoder.render_new_turn(self.prompt, self.origin)

    def _up_to_the_question(self, before: str) -> str:
        """Cut the text after the last question.

        What follows it may differ: some templates open the reasoning only when they sample.
        """
        question = self.prompt[-1]["content"].strip()
        return before[: before.rfind(question) + len(question)] if question and question in before else before

    def _render_with_answer(self, content: str) -> str:
        return self.encoder.render_whole([*self.messages[:-1], {"role": "assistant", "content": content}], self.origin)
