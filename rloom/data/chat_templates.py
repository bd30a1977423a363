"""Applying a chat template to the normal form of a conversation, and finding out what it leaves out.

Templates differ in where they look for reasoning and in the form that they expect of a tool call. Few complain of
another: they write nothing, or write it wrongly. So each template is tried once, and then given the form that it reads.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from rloom.data.messages import REASONING_KEYS, THINK_BLOCK
from rloom.errors import UserError
from rloom.records import Content, Message

# For models that have no template. A lone user turn is left as it is, because prompts written for base models
# (TL;DR posts, say) already end in their own cue.
PLAIN_CHAT_TEMPLATE = (
    "{%- if messages | length == 1 and messages[0].role == 'user' -%}{{ messages[0].content }}"
    "{%- else -%}"
    "{%- for message in messages -%}"
    "{{ ('' if loop.first else '\\n\\n') + message.role | capitalize + ': ' + message.content }}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}{{ '\\n\\nAssistant:' }}{%- endif -%}"
    "{%- endif -%}"
)

_MARK = "RLOOMMARK"
_KINDS = {"system": "system_message", "developer": "system_message", "user": "user_text", "tool": "tool_result"}
_MOST_SHAPES = 4096


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    chat_template: str | None = None,
    chat_template_date: str | None = None,
    **variables: Any,
) -> Any:
    """Apply `chat_template`, or else the tokenizer's, or else `PLAIN_CHAT_TEMPLATE`. The result is text by default."""
    template = template_of(tokenizer, chat_template, variables.get("tools"))
    source = _on_date(template.source, chat_template_date) if chat_template_date else template.source
    options = {"tokenize": False} | variables
    if variables.get("tools") and template.reads_bare_tools:
        options["tools"] = [tool.get("function", tool) for tool in variables["tools"]]
    return tokenizer.apply_chat_template(template.adapt(messages), chat_template=source, **options)


def template_of(tokenizer: PreTrainedTokenizerBase, given: str | None = None, tools: Any = None) -> "ChatTemplate":
    """Return the template that `render_chat` applies. A tokenizer may have one of its own for rows with `tools`."""
    source = given or (tokenizer.get_chat_template(tools=tools) if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE)
    return _template(source)


@dataclass(frozen=True)
class ChatTemplate:
    """A chat template, and the form of messages that it reads."""

    source: str

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages in the form that this template reads."""
        adapted: list[Message] = []
        knows_developer = "developer" in self.source
        merges = not knows_developer and any(message["role"] == "developer" for message in messages)
        for message in map(self.with_reasoning, _with_call_ids(messages)):
            if merges and message["role"] == "developer":  # OpenAI's later name for a system message
                message = message | {"role": "system"}
            if merges and adapted and message["role"] == adapted[-1]["role"] == "system":
                message = message | {"content": adapted.pop()["content"] + "\n\n" + message["content"]}
            spells = message.get("tool_calls") and self._wants_arguments_as_text
            adapted.append(_with_arguments_as_text(message) if spells else message)
        return adapted

    def with_reasoning(self, message: Message) -> Message:
        """Move an assistant's reasoning to where this template reads it: under its key, or into a `<think>` block."""
        if message["role"] != "assistant":
            return message
        reasoning, content, uses_tags = message.get("reasoning_content"), message["content"], "think>" in self.source
        if not (reasoning or "<think>" in content):
            return message
        key = self._reasoning_key
        if not reasoning and key and not uses_tags and (block := THINK_BLOCK.match(content)):
            reasoning, content = block[1].strip(), content[block.end() :]
        elif not reasoning or not (key or uses_tags):
            return message
        rest = {name: value for name, value in message.items() if name != "reasoning_content"}
        if key is None:
            return rest | {"content": f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"}
        return rest | {"content": content} | ({key: reasoning} if reasoning else {})

    @cached_property
    def reads_bare_tools(self) -> bool:
        """Whether the template looks for a tool's name in the tool itself, and not under its `function`."""
        tool = _trial_tool(_MARK)
        wrapped, bare = (_MARK in self._try({"content": "a"}, tools=[each]) for each in (tool, tool["function"]))
        return bare and not wrapped

    @cached_property
    def _reasoning_key(self) -> str | None:
        # Some write reasoning only beside a call, or only when thinking is switched on.
        trials = [({"content": "a"}, {}), (_trial_call(), {}), ({"content": "a"}, {"enable_thinking": True})]
        for key in REASONING_KEYS:
            if any(_MARK in self._try(turn | {key: _MARK}, **variables) for turn, variables in trials):
                return key
        return None

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether the template fails on a call's arguments as a mapping, or writes them as Python does."""
        as_mapping, as_text = (self._try(spell(_trial_call(_MARK))) for spell in (dict, _with_arguments_as_text))
        return _MARK in as_text and (_MARK not in as_mapping or f"': '{_MARK}" in as_mapping)

    def _try(self, answer: Message, **variables: Any) -> str:
        messages = [{"role": "user", "content": "q"}, {"role": "assistant"} | answer]
        variables |= {"chat_template": self.source, "bos_token": "", "eos_token": ""}
        try:
            return render_jinja_template([messages], **variables)[0][0]
        except Exception:  # templates raise what they like
            return ""


_template = lru_cache(maxsize=16)(ChatTemplate)


@lru_cache(maxsize=16)
def _on_date(source: str, day: str) -> str:
    """Put a date in place of a template's clock, or a run that resumed a day later would get other prompts."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(date.fromisoformat(day).strftime(match[2])), source)


def _trial_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


def _has_bare_parameters(tool: Any) -> bool:
    """Whether a tool lists its parameters with no JSON schema around them, as xLAM's data does."""
    parameters = tool.get("function", tool).get("parameters") if isinstance(tool, dict) else None
    members = parameters if isinstance(parameters, dict) and "properties" not in parameters else {}
    return bool(members) and all(isinstance(member, dict) for member in members.values())


def _trial_call(argument: str = "v") -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": argument}}}
    return {"content": "", "tool_calls": [call]}


def _with_arguments_as_text(message: Message) -> Message:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    return message | {"tool_calls": [call | {"function": spelled(call["function"])} for call in message["tool_calls"]]}


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Give each call an id, and each result its call's id and name, which some templates need and dialects omit."""
    linked: list[Message] = []
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            # Mistral's templates take ids of nine characters only.
            waiting = [{"id": f"call{count + place:05}"} | call for place, call in enumerate(calls, 1)]
            message, count = message | {"tool_calls": list(waiting)}, count + len(calls)
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked


Render = Callable[
    [Content, Content, Mapping[str, Any]], str
]  # a prompt, a response and variables, as a model reads them


class DropFinder:
    """The finder of the parts of a row that never reach the model, such as reasoning that its template leaves out.

    It renders the row with a mark in place of each text, and looks for the marks. Rows of one shape share the result.
    """

    def __init__(self, checks_rows: bool = False) -> None:
        """With `checks_rows`, a row that cannot be rendered is an error here, since nothing else will try it soon."""
        self._by_shape: dict[str, list[str]] = {}
        self._checks_rows = checks_rows

    def dropped(
        self, render: Render, prompt: Content, response: Content, variables: Mapping[str, Any], case: Any = None
    ) -> list[str]:
        """Name the kinds of parts that `render` leaves out. `case` stands for whatever else decides what it does."""
        if isinstance(prompt, str) and isinstance(response, str) and not variables and "</think>" not in response:
            return []
        marks = _Marks()
        row = marks.content(prompt, "user"), marks.content(response, "assistant"), marks.variables(variables)
        if (shape := repr((row, case))) not in self._by_shape:
            if len(self._by_shape) == _MOST_SHAPES:
                self._by_shape.clear()
            try:
                text = render(*row)
            except UserError:
                if self._checks_rows:
                    render(prompt, response, variables)
                return []
            self._by_shape[shape] = sorted({kind for mark, kind in marks.kinds.items() if mark not in text})
        return self._by_shape[shape]


class _Marks:
    """The maker of a row's copy in which each text is a mark of its own."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}

    def content(self, content: Content, role: str) -> Content:
        return self._text(content, role) if isinstance(content, str) else [self._message(each) for each in content]

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if not variables.get("tools"):
            return dict(variables)
        tool = _trial_tool(self._mark("tools"))
        if any(map(_has_bare_parameters, variables["tools"])):
            tool["function"]["parameters"] = {self._mark("tools"): {"type": "string", "description": "d"}}
        return dict(variables) | {"tools": [tool]}

    def _message(self, message: Message) -> Message:
        marked = {"role": message["role"], "content": self._text(message["content"], message["role"])}
        if message.get("reasoning_content", "").strip():
            marked["reasoning_content"] = self._mark("reasoning")
        if message.get("weight") == 0:
            marked["weight"] = 0
        if calls := message.get("tool_calls"):
            functions = [{"name": self._mark("tool_call"), "arguments": {}} for _ in calls]
            marked["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return marked

    def _text(self, text: str, role: str) -> str:
        start = ""
        if role == "assistant" and "</think>" in text:
            reasoning, _, text = text.partition("</think>")
            opening = "<think>\n" if "<think>" in reasoning else ""
            mark = self._mark("reasoning") if reasoning.replace("<think>", "").strip() else ""
            start = f"{opening}{mark}\n</think>\n\n"
        return start + (self._mark(_KINDS.get(role, "assistant_text")) if text.strip() else "")

    def _mark(self, kind: str) -> str:
        self.kinds[mark := f"{_MARK}{len(self.kinds)}X"] = kind
        return mark
