"""Recognising the prompt in a row."""

import json
from collections.abc import Mapping
from typing import Any

from rloom.data.files import Row, plain_name
from rloom.errors import UserError
from rloom.records import Content, Message

PROMPT_COLUMNS = ("prompt", "messages")


def split_row(row: Row, columns: Mapping[str, str]) -> tuple[Content, dict[str, Any]]:
    """The row's prompt, and its other columns."""
    values = _renamed(row, columns)
    # A column that the user named wins; after that, `prompt` wins over `messages`.
    wanted = [name for name in PROMPT_COLUMNS if name in columns] or PROMPT_COLUMNS
    found = [(name, key) for name in wanted for key in values if plain_name(key) == name]
    if not found:
        raise UserError(
            f"{row.origin}: no `prompt` or `messages` column among {list(row.values)}. "
            "Name the column that holds the prompts: `columns: {prompt: NAME}`."
        )
    name, key = next((pair for pair in found if values[pair[1]] is not None), found[0])
    value = values[key]
    if name == "prompt":
        del values[key]
        return _text(value, row) if isinstance(value, str) else _conversation(value, name, row), values

    messages = _conversation(_from_cell(value), name, row)
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages, values


def is_blank(content: Content) -> bool:
    return not content.strip() if isinstance(content, str) else all(is_blank(m["content"]) for m in content)


def _renamed(row: Row, columns: Mapping[str, str]) -> dict[str, Any]:
    values = dict(row.values)
    for ours, theirs in columns.items():
        matches = [theirs] if theirs in row.values else [k for k in row.values if plain_name(k) == plain_name(theirs)]
        if not matches:
            raise UserError(
                f"{row.origin}: `columns` takes `{ours}` from `{theirs}`, but the row has only {list(row.values)}. "
                "Write rloom's name first and the data's second."
            )
        values[ours] = row.values[matches[0]]
    return values


def _from_cell(value: Any) -> Any:
    """A table can hold a conversation only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _conversation(value: Any, column: str, row: Row) -> list[Message]:
    if value is None:
        return []
    if not isinstance(value, list):
        allowed = "text or a list of messages" if column == "prompt" else "a list of messages"
        raise UserError(f"{row.origin}: `{column}` must be {allowed}, not {str(value)[:60]!r}.")
    return [_message(message, column, row) for message in value]


def _message(message: Any, column: str, row: Row) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError(f"{row.origin}: each message of `{column}` needs `role` and `content`: {str(message)[:60]!r}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{row.origin}: a message's `content` must be text, not {str(content)[:60]!r}.")
    # Arrow gives each message the keys of all others, as None, and templates test for a key's presence.
    return {key: value for key, value in message.items() if value is not None} | {"content": _text(content, row)}


def _text(text: str, row: Row) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{row.origin}: the text holds half a surrogate pair, often a cut emoji. Remove it.") from None
    return text
