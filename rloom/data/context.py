"""Putting together a row's prompt, which may stand in several columns, within the responses, or in both."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rloom.data.cells import Cells
from rloom.records import Content, Message
from rloom.text.dialogue import as_conversation, is_transcript, split_prompt

PROMPT_COLUMNS = ("prompt", "query", "instruction", "question", "conversations", "messages", "input")


@dataclass(frozen=True)
class Context:
    column: str | None
    others: Collection[str]  # all of the file's columns

    @property
    def columns(self) -> list[str | None]:
        if self.column is None:
            return []
        return ["system", "history", self.column, self._material]

    @property
    def _material(self) -> str | None:
        """What an instruction is about: Alpaca's `input`, or Dolly's `context`."""
        return ("input" if "input" in self.others else "context") if self.column == "instruction" else None

    def prompt(self, cells: Cells) -> Content:
        name = self.column or ("prompt" if cells.filled("prompt") else None)  # perhaps the first rows had none
        if name is None:
            return ""
        prompt = (
            before_the_answer(cells.conversation(name))
            if name in ("conversations", "messages")
            else cells.content(name)
        )
        if name == "instruction" and isinstance(prompt, str):
            material = self._material or ""
            prompt = as_conversation(prompt + "\n\n" + cells.text(material) if cells.filled(material) else prompt)
        return self.introduced(cells, prompt)

    def introduced(self, cells: Cells, prompt: Content) -> Content:
        """After the row's system message and its history."""
        if not ("system" in self.others or "history" in self.others):
            return prompt
        # Rows in which these are empty are conversations too, so that all of a file gets the same template.
        turns = as_conversation(prompt)
        has_system = any(turn["role"] == "system" for turn in turns)
        system = [{"role": "system", "content": cells.text("system")}] if cells.filled("system") else []
        return ([] if has_system else system) + _history(cells) + turns

    def with_responses(self, cells: Cells, responses: Sequence[Any]) -> tuple[Content, Sequence[Content]]:
        """Responses that are whole conversations or transcripts bring their own prompt."""
        if len({isinstance(response, str) for response in responses}) > 1:
            raise cells.bad("one response is text and another is a conversation.")
        if any(response == [] for response in responses):
            raise cells.bad("a response is a conversation without messages.")
        prompt = self.prompt(cells)
        if not responses or (prompt and not all(_is_whole(response, prompt) for response in responses)):
            return prompt, responses
        shared, responses = split_prompt(responses)
        if isinstance(shared, list) and not any(turn["role"] == "system" for turn in shared):
            shared = [turn for turn in as_conversation(prompt) if turn["role"] == "system"] + shared
        return shared, responses


def template_variables(cells: Cells) -> dict[str, Any]:
    """What a row gives the chat template beside its messages, in TRL's columns."""
    variables, tools = cells.structure("chat_template_kwargs") or {}, cells.structure("tools")
    if not isinstance(variables, dict) or not isinstance(tools, list | None):
        raise cells.bad("`tools` must be a list, and `chat_template_kwargs` a mapping.")
    return {name: value for name, value in (variables | {"tools": tools or None}).items() if value is not None}


def before_the_answer(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def _history(cells: Cells) -> list[Message]:
    turns = []
    for exchange in cells.items("history") if cells.filled("history") else []:
        if not (isinstance(exchange, list | tuple) and [type(turn) for turn in exchange] == [str, str]):
            raise cells.bad("`history` must list pairs of texts: a user's turn and the answer to it.")
        turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return turns


def _is_whole(response: Content, prompt: Content) -> bool:
    if isinstance(response, str):
        return is_transcript(response)
    if response[0]["role"] != "user":
        return response[0]["role"] == "system"
    # After an assistant's turn, a user's may also be the next one.
    turns = as_conversation(prompt)
    return turns[-1]["role"] != "assistant" or response[0] == next((t for t in turns if t["role"] == "user"), None)
