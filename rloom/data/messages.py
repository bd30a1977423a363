"""The normal form of conversations and tools, and the dialects that are read into it.

A message has a `role` (system, developer, user, assistant or tool) and a `content` that is text. An assistant's may
also have `reasoning_content`, `tool_calls` whose `arguments` are a mapping, and `weight: 0` if it is not to be learned.
The dialects are OpenAI's, ShareGPT, LLaMA-Factory's, verl's, Gemini's and Anthropic's.

The functions here raise a `ValueError` that says what is wrong, to which the caller adds the place.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from rloom.data.literals import parse_literal
from rloom.data.rows import excerpt, is_false
from rloom.records import Message

_ROLE_NAMES = {
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bard bing",
    "tool_call": "tool_call function_call",  # a turn of the assistant's, whose text spells the calls
    "tool": "tool function observation ipython environment tool_response tool_result function_response",
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names.split()}

_SPEAKER_KEYS = ("role", "from")
_TEXT_KEYS = ("content", "value", "parts", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A false or 0 under any of these marks a turn as context.
LOSS_KEYS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "loss",
    "training",
    "train",
    "trainable",
)
_REPLACED_KEYS = {*_SPEAKER_KEYS, *_TEXT_KEYS, *_CALL_KEYS, *REASONING_KEYS}
KNOWN_KEYS = {*_REPLACED_KEYS, *LOSS_KEYS, "masked", "name", "tool_call_id"}

THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_STARTS_AS_MESSAGE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|parts|name|tool_calls)["']\s*:""")
_NAMES_A_SPEAKER = re.compile(r"""["'](role|from)\\?["']\s*:""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


def spells_messages(text: str) -> bool:
    """Whether a text spells out a message or a list of them, and is not just some JSON with a `role` in it.

    Messages that cannot be parsed or have unknown roles count, so that they are refused and not trained on.
    """
    if not (text.lstrip().startswith(("[", "{")) and _NAMES_A_SPEAKER.search(text)):
        return False
    value = parse_literal(text)
    if isinstance(value, str):
        return bool(_STARTS_AS_MESSAGE.match(text) and _NAMES_A_ROLE.search(text))
    items = list(map(parse_literal, value)) if isinstance(value, list) else [value]
    if not all(map(_is_message, items)):
        return False
    has_only_their_keys = isinstance(value, list) and all(item.keys() <= KNOWN_KEYS for item in items)
    return has_only_their_keys or any(_speaker(item) in _ROLES for item in items)


def normal_messages(items: Sequence[Any], padded: bool = False) -> list[Message]:
    """Bring a conversation into the normal form.

    Arrow gives each mapping the keys of all others in its column, as null. `padded` says that the data comes from it.
    """
    items = [parse_literal(item) for item in items]
    padded = padded or any(map(_shows_padding, items))
    messages: list[Message] = []
    for item in items:
        if not _is_message(item):
            raise ValueError(f"each message needs `role` and `content`: {excerpt(item)}")
        for message in _messages_of({key: value for key, value in item.items() if value is not None}, padded):
            if _ROLES[_speaker(item)] == "tool_call" and messages and _continues(messages[-1], message):
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def normal_tools(value: Any, padded: bool = False) -> list[dict[str, Any]]:
    """Bring the schemas of a row's tools into the form `{type: function, function: {name, parameters, ...}}`."""
    value = parse_literal(value)
    tools = []
    for tool in map(parse_literal, value if isinstance(value, list) else [value]):
        if not isinstance(tool, dict):
            raise ValueError(f"a tool must be a JSON schema, not {excerpt(tool)}")
        tool = _without_nulls(tool, () if padded else ("default", "const"))
        if declared := _first(tool, "functionDeclarations", "function_declarations"):
            tools += normal_tools(declared, padded)
        elif "function" in tool:
            typed = tool if "type" in tool else {"type": "function"} | tool
            tools.append(typed | {"function": _function_schema(parse_literal(tool["function"]))})
        elif tool.get("type", "function") == "function":
            tools.append({"type": "function", "function": _function_schema(tool)})
        else:  # a built-in tool
            tools.append(tool)
    return tools


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or value.keys().isdisjoint((*_TEXT_KEYS, *_CALL_KEYS)):
        return False
    return isinstance(_first(value, *_SPEAKER_KEYS), str) or isinstance(value.get("parts"), list)


def _shows_padding(item: Any) -> bool:
    """Whether a turn was exported from Arrow, which gave it `tool_calls: null`, or gave its parts such keys."""
    if not isinstance(item, dict):
        return False
    parts = body if isinstance(body := _first(item, *_TEXT_KEYS), list) and _speaker(item) != "tool" else []
    return item.get("tool_calls", ()) is None or any(isinstance(p, dict) and None in p.values() for p in parts)


def _speaker(item: dict[str, Any]) -> str:
    return re.sub(r"[\s-]+", "_", str(_first(item, *_SPEAKER_KEYS) or "user").strip().lower())


def _first(mapping: dict[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _continues(previous: Message, calls: Message) -> bool:
    """Whether calls that a dialect gives a turn of their own belong to the turn before."""
    same_mark = (previous.get("weight") == 0) == (calls.get("weight") == 0)
    return previous["role"] == "assistant" and same_mark and "reasoning_content" not in calls


def _messages_of(item: dict[str, Any], padded: bool) -> list[Message]:
    """Return the normal form of one turn. That is several messages if it holds the results of several tools."""
    if (role := _ROLES.get(_speaker(item))) is None:
        raise ValueError(
            f"the role {_first(item, *_SPEAKER_KEYS)!r} is unknown. Write `system`, `user`, `assistant` or `tool`"
        )
    body, turn = _first(item, *_TEXT_KEYS), _Turn(padded)
    if not body and isinstance(item.get("refusal"), str):  # OpenAI's stands in place of the content
        body = item["refusal"]
    turn.reasoning += [text for key in REASONING_KEYS if isinstance(text := item.get(key), str) and text][:1]
    if role == "tool_call":
        turn.add_calls(body)
    elif role == "tool" and body is not None and not _are_parts(body):
        turn.texts.append(_result_text(body, padded))
    elif isinstance(body, list | str):
        for part in [body] if isinstance(body, str) else body:
            turn.add_part(parse_literal(part) if "parts" in item and isinstance(body, str) else part)
    elif body is not None or not any(item.get(key) for key in _CALL_KEYS):
        raise ValueError(f"a message's `content` must be text, not {excerpt(body)}")
    for key in _CALL_KEYS:
        turn.add_calls(item.get(key) or [])

    role = "assistant" if role == "tool_call" else role
    if role != "assistant" and (turn.calls or turn.reasoning):
        raise ValueError(f"a turn of the {role} has tool calls or reasoning, which only the assistant's can have")
    # A chat template may read other keys of a message, but not of one that it could not read itself.
    kept = item.keys() - _REPLACED_KEYS if "role" in item else item.keys() & {"name", "tool_call_id"}
    message = {"role": role, "content": "".join(turn.texts)} | {key: item[key] for key in item if key in kept}
    if turn.reasoning:
        message["reasoning_content"] = "".join(turn.reasoning)
    if turn.calls:
        message["tool_calls"] = turn.calls
    if role == "assistant" and _is_marked_as_context(item):
        message["weight"] = 0
    return turn.results + [message] * bool(message["content"] or turn.calls or not turn.results)


def _is_marked_as_context(item: dict[str, Any]) -> bool:
    return any(is_false(item.get(key)) for key in LOSS_KEYS) or item.get("masked") is True


def _are_parts(value: Any) -> bool:
    """Whether a tool's result is a list of typed parts, and not just a list that the tool returned."""
    keys = ("functionResponse", "function_response")
    kinds = ("text", "input_text", "output_text", "tool_result", "image", "image_url")
    return bool(value) and (
        isinstance(value, list)
        and all(isinstance(part, dict) and (part.get("type") in kinds or _first(part, *keys)) for part in value)
    )


def _result_text(result: Any, padded: bool) -> str:
    if isinstance(result, str):
        return result
    return json.dumps(_without_nulls(result) if padded else result, ensure_ascii=False, default=str)


class _Turn:
    """What the typed parts of one turn add up to."""

    def __init__(self, padded: bool) -> None:
        self._padded = padded
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def add_part(self, part: Any) -> None:
        if isinstance(part, str):
            self.texts.append(part)
            return
        if not isinstance(part, dict):
            raise ValueError(f"a message's `content` must be text, not {excerpt(part)}")
        kind, text = part.get("type"), _first(part, "text", "value", "content", "thinking", "refusal")
        if call := _first(part, "functionCall", "function_call"):
            self.add_calls(call)
        elif kind in ("tool_call", "tool_use", "function_call"):
            self.add_calls(_first(part, "value", "text", "tool_call") or part)
        elif result := _first(part, "functionResponse", "function_response"):
            self._add_result(result.get("response"), name=result.get("name"), tool_call_id=result.get("id"))
        elif kind == "tool_result":
            self._add_result(text, tool_call_id=part.get("tool_use_id"))
        elif isinstance(text, str) and (kind in ("reasoning", "thinking") or part.get("thought") is True):
            self.reasoning.append(text)
        elif isinstance(text, str) and kind in (None, "text", "input_text", "output_text", "refusal"):
            self.texts.append(text)
        else:
            shown = excerpt(_without_nulls(part))
            raise ValueError(f"rloom trains on text, and a message has a part of another kind: {shown}")

    def add_calls(self, calls: Any) -> None:
        if isinstance(calls, str) and (thought := THINK_BLOCK.match(calls)):  # as LLaMA-Factory writes it
            self.reasoning += filter(None, [thought[1].strip()])
            calls = calls[thought.end() :]
        if isinstance(calls, str) and calls.lstrip().startswith("<tool_call>"):
            calls = re.findall(r"<tool_call>(.*?)</tool_call>", calls, re.DOTALL) or calls
        calls = parse_literal(calls)
        self.calls += [self._call(parse_literal(call)) for call in (calls if isinstance(calls, list) else [calls])]

    def _call(self, call: Any) -> dict[str, Any]:
        function = parse_literal(call.get("function") or call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError(f"a tool call must be JSON with `name` and `arguments`, not {excerpt(call)}")
        written = _first(function, "arguments", "args", "input", "parameters")
        arguments = parse_literal(written or {})
        if not isinstance(arguments, dict):
            raise ValueError(f"the arguments of `{function['name']}` must be a JSON object, not {excerpt(written)}")
        if self._padded and not isinstance(written, str):
            arguments = _without_nulls(arguments)
        named = {"id": call["id"]} if call.get("id") is not None else {}
        return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def _add_result(self, result: Any, **keys: Any) -> None:
        inner = _Turn(self._padded)
        for part in result if _are_parts(result) else [_result_text("" if result is None else result, self._padded)]:
            inner.add_part(part)
        self.results.append({"role": "tool", "content": "".join(inner.texts)} | _without_nulls(keys))


def _function_schema(schema: Any) -> dict[str, Any]:
    if not (isinstance(schema, dict) and isinstance(schema.get("name"), str)):
        raise ValueError(f"a tool's schema needs a `name`: {excerpt(schema)}")
    names = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
    return {
        "parameters" if key in names else key: _with_json_types(parse_literal(value)) if key in names else value
        for key, value in schema.items()
        if key != "type"
    }


def _with_json_types(schema: Any) -> Any:
    """Spell the names of types as JSON Schema does. Gemini writes them in capitals."""
    if not isinstance(schema, dict):
        return [_with_json_types(item) for item in schema] if isinstance(schema, list) else schema
    types = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
    return {
        key: value.lower() if key == "type" and value in types else _with_json_types(value)
        for key, value in schema.items()
    }


def _without_nulls(value: Any, but: Sequence[str] = ()) -> Any:
    """Drop the keys whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: _without_nulls(item, but) for key, item in value.items() if item is not None or key in but}
    return [_without_nulls(item, but) for item in value] if isinstance(value, list) else value
