"""Telling which of the columns that a layout does not read the model may need, and what it would get twice."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rloom.data.conversations import as_conversation, is_within, plain_text
from rloom.data.literals import parse_literal
from rloom.data.rows import plain_name
from rloom.records import Content, Example

_LIKE_CONTEXT = re.compile(
    r"input|context|history|post|article|passage|documents?|prompt|instruction|question|choices|options"
    r"|system(_?(prompt|message|instruction))?|(image|video|audio)s?|reasoning(_content)?|thinking"
    r"|tools|functions|function_calls"
)


def is_like_context(name: str) -> bool:
    """Whether the name of a column, or of a message's key, suggests something that the model should read."""
    return bool(_LIKE_CONTEXT.fullmatch(plain_name(name)))


def is_repeated(cell: Any, example: Example) -> bool:
    """Whether all of a cell's text is in the row's prompt or its responses, so that the model misses nothing."""
    whole = "".join(map(plain_text, (example.prompt, *example.responses)))
    return is_within([{"content": text} for text in _texts(parse_literal(cell))], whole)


def repeats_tools(prompt: Content, variables: Mapping[str, Any]) -> bool:
    """Whether a row's system message holds the schemas of its `tools` too, as in Hermes' data."""
    system = "".join(turn["content"] for turn in as_conversation(prompt) if turn["role"] == "system")
    functions = (tool.get("function") for tool in variables.get("tools", ()) if isinstance(tool, dict))
    names = [str(function.get("name")) for function in functions if isinstance(function, dict)]
    return bool(names) and all(re.search(rf"""name["']:\s*["']{re.escape(name)}["']""", system) for name in names)


def _texts(value: Any) -> Iterator[str]:
    """Yield the texts within a cell. Of a message, only its content counts."""
    if isinstance(value, dict):
        value = [value[key] for key in ("content", "value") if value.get(key) is not None] or list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
