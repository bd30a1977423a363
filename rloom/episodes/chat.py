"""An episode under a chat template: reading the policy's turns, and writing the replies as tokens.

Sampled tokens are never encoded again, and no history is rendered. A reply is rendered after a stand-in for the turn
that it answers, and only what follows that turn is kept. So a template that rewrites history gets no chance to.
"""

import bisect
import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.config.generation import GeneratingConfig
from rloom.data.chat_templates import render_chat, template_of
from rloom.data.tokenization import PromptEncoder, special_tokens_around, starting_with
from rloom.episodes.toolbox import Toolbox
from rloom.errors import UserError, first_line
from rloom.records import Completion, Message, Prompt, TokenIds, shared_length, to_json

log = logging.getLogger(__name__)

_TURN, _REPLY = "RLOOMTURN", "RLOOMREPLY"  # the last text of the stand-in, and that of a trial reply
_MOST_LEVELS = 32  # of a call's arguments, which must survive being copied and written
# Calls as the models write them, which TRL's patterns miss. Each goes by a mark in the pattern that it replaces.
_CALL_PATTERNS = {
    "to=functions": {  # gpt-oss names the tool before its channel or after it
        "open_pattern": r"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+)\s*(?:<\|channel\|>\w+\s*)?"
        r"(?:<\|constrain\|>)?\s*\w*<\|message\|>"
    },
    '"parameters":': {  # Llama 3.1 may frame a call by tokens of its own
        "open_pattern": r'(?:<\|python_tag\|>)?\{(?:"type":\s*"function",\s*)?'
        r'"name":\s*"(?P<name>[^"]+)",\s*"parameters":\s*',
        "close_pattern": r"\}<\|eo[tm]_id\|>\s*",
    },
}
_AS_TEXT = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}


class Turn(NamedTuple):
    """One of the policy's turns as a message. `fault` says why its tool call cannot be read."""

    message: Message
    fault: str | None = None


class _Seam(NamedTuple):
    """Where the stand-in's turn ends in a rendered conversation."""

    end: int  # the tokens up to here are the stand-in's, with its `closer`
    closer: int | None  # the control token at which a policy stops
    opens_reply: bool  # the closer belongs to the next message, as in GLM


class EpisodeChat:
    """The reader of turns and writer of replies for one tokenizer and chat template. It is not thread-safe."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: GeneratingConfig, stop_ids: Sequence[int]) -> None:
        self.tokenizer, self._stop_ids, self._variables = tokenizer, set(stop_ids), config.template_variables
        self._encoder = PromptEncoder(tokenizer, config.prompt_template, self._variables)
        self._added = tokenizer.added_tokens_decoder
        self._closing_ids = self._stop_ids & self._added.keys()
        self._seam_after = lru_cache(maxsize=256)(self._find_seam)

    def prompt_ids(self, prompt: Prompt, content: list[Message], observation: str) -> TokenIds:
        """Tokenise a prompt whose `content` ends in an environment's `observation`, in which no token is special."""
        if not any(token.content in observation for token in self._added.values() if token.content.strip()):
            return self._encoder.encode([self._encoder.with_variables(prompt.variables).render(content)])[0]
        ids: Any = self._encoder.with_variables(prompt.variables | _AS_TEXT).render(content)
        return np.array(starting_with(special_tokens_around(self.tokenizer)[0], ids), np.int32)

    def read(self, turn: Completion, context: TokenIds, tools: Any, parses_calls: bool) -> Turn:
        """Read a turn that follows the `context`. One that was cut off makes no call, and is no parse error."""
        plain: Message = turn.messages[0] if turn.messages else {"role": "assistant", "content": turn.text}
        if not (parses_calls and turn.ended):
            return Turn(plain)
        try:
            message = self.tokenizer.parse_response(turn.token_ids.tolist(), prefix=context.tolist(), tools=tools)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = list(map(_checked, calls))
            elif self._ends_only_calls(int(turn.token_ids[-1])):
                raise ValueError("it is not in the format of the chat template.")
        except Exception as error:  # the policy may write anything, and the parser raise anything
            return Turn(plain, f"The tool call cannot be read: {first_line(error)[:200]}")
        closer = self._added.get(int(turn.token_ids[-1]))
        return Turn(
            message | {"content": (message.get("content") or "").removesuffix(closer.content if closer else "")}
        )

    def reply_ids(self, replies: Sequence[Message], last_token: int, variables: Mapping[str, Any]) -> TokenIds:
        """Return the tokens between a turn that ends in `last_token` and the policy's next one."""
        variables = self._without_tools(variables)
        names = tuple(reply["name"] for reply in replies if reply["role"] == "tool")
        seam = self._seam_after(names, _Hashable(variables))
        ids = self._render([*_stand_in(names), *replies], variables, add_generation_prompt=True)
        # A turn that a stop string or an ordinary token has ended is still to be closed.
        is_closed = last_token == seam.closer or (last_token in self._closing_ids and not seam.opens_reply)
        return np.array(ids[seam.end - (seam.closer is not None and not is_closed) :], np.int32)

    def closer(self, after_a_call: bool) -> int | None:
        """Return the token at which a policy must stop to get a tool's reply, or a user's, if only that shows it."""
        seam = self._seam_after(("f",) * after_a_call, _Hashable({}))
        return seam.closer if after_a_call or seam.opens_reply else None

    def scripted_turn(self, message: Message, prompt: Prompt, reply: Message | None) -> TokenIds:
        """Return the tokens that a policy would draw to write this message after the prompt, up to its stop token."""
        variables, question = dict(prompt.variables), [{"role": "user", "content": "q"}]
        opened = np.array(self._render(question, variables, add_generation_prompt=True))
        for messages in ([message], [message, *filter(None, [reply])]):  # the stop token may open the reply
            ids = self._render([*question, *messages], variables)
            ids = ids[shared_length([opened, np.array(ids)]) :]
            if stops := [number for number, token in enumerate(ids) if token in self._closing_ids]:
                return np.array(ids[: stops[0] + 1], np.int32)
        return np.array([*ids, *sorted(self._stop_ids)[:1]], np.int32)

    def check_parser(self) -> None:
        """Refuse a parser or stop tokens under which a call, as the template writes it, is not read back."""
        question, message = _stand_in(["f"])
        prompt = Prompt(0, [question], np.array(self._render([question], {}, add_generation_prompt=True), np.int32))
        tokens = self.scripted_turn(message, prompt, _trial_replies(["f"])[0])
        turn = self.read(Completion(tokens, "", True, np.zeros(len(tokens), np.float32)), prompt.token_ids, None, True)
        if turn.message.get("tool_calls") != message["tool_calls"]:
            raise UserError(
                f"A tool call that the chat template writes as {self.tokenizer.decode(tokens)!r} is not read back. If "
                "that is cut short or too long, set `stop_token`. Otherwise the tokenizer's `response_template` is "
                "that of another chat template."
            )

    def rewrites_history(self, after_a_call: bool) -> bool:
        """Whether the template writes a turn otherwise once a tool's reply, or a user's, follows it."""
        names = ("f",) * after_a_call
        question, answer = _stand_in(names)
        for turn in (answer, answer | {"reasoning_content": "r"}):
            alone, whole = (self._render([question, turn, *rest], {}) for rest in ([], _trial_replies(names)))
            if not self.tokenizer.decode(whole).startswith(self.tokenizer.decode(alone).rstrip()):
                return True
        return False

    def _ends_only_calls(self, token: int) -> bool:
        if token != self.closer(after_a_call=True):
            return False
        return token not in self._render([*_stand_in(()), *_trial_replies(())], {})

    def _find_seam(self, names: tuple[str, ...], variables: Mapping[str, Any]) -> _Seam:
        alone = self._render(_stand_in(names), variables)
        ids = self._render([*_stand_in(names), *_trial_replies(names)], variables, add_generation_prompt=True)
        marks = max(1, len(names))
        start, end = self._end_of(_TURN, marks, ids), self._end_of(_REPLY, 1, ids)
        if (place := self._closer_in(ids[:end], start)) is None:
            return _Seam(start, None, False)
        return _Seam(place + 1, ids[place], self._closer_in(alone, self._end_of(_TURN, marks, alone)) is None)

    def _end_of(self, mark: str, count: int, ids: list[int]) -> int:
        """Return the number of tokens that hold the mark `count` times, or as often as the template writes it."""
        if not (count := min(count, self.tokenizer.decode(ids).count(mark))):
            raise ValueError("it leaves a message out")
        return bisect.bisect_left(range(len(ids)), count, key=lambda n: self.tokenizer.decode(ids[:n]).count(mark))

    def _closer_in(self, ids: list[int], start: int) -> int | None:
        """Return the place of the first stop token from `start` on, or else of the first special one."""
        special = [n for n in range(start, len(ids)) if ids[n] in self._added and self._added[ids[n]].special]
        return next((n for n in range(start, len(ids)) if ids[n] in self._closing_ids), next(iter(special), None))

    def _without_tools(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return a row's variables without the schemas, which only a prompt shows, but with the template for them."""
        source = template_of(self.tokenizer, tools=variables.get("tools")).source
        return {name: value for name, value in variables.items() if name != "tools"} | {"chat_template": source}

    def _render(self, messages: list[Message], variables: Mapping[str, Any], **options: Any) -> list[int]:
        return render_chat(self.tokenizer, messages, **{**self._variables, **variables, **options, **_AS_TEXT})


class _Hashable(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def prepare_template(
    tokenizer: PreTrainedTokenizerBase, config: GeneratingConfig, toolbox: Toolbox, stop_ids: Sequence[int]
) -> tuple[int, ...]:
    """Check that the chat template can hold the episodes, and teach the tokenizer to parse its tool calls.

    Returns the stop ids, with those at which a turn waits for its reply.
    """
    if "sanitize_control_tokens" not in inspect.signature(tokenizer.apply_chat_template).parameters:
        raise UserError("This release of transformers cannot keep control tokens out of a tool's result. Upgrade it.")
    if toolbox.has_tools:
        _add_parser(tokenizer)
    chat, stops = EpisodeChat(tokenizer, config, stop_ids), set(stop_ids)
    for after_a_call in [True] * toolbox.has_tools + [False] * toolbox.responds:
        whose = "a tool's" if after_a_call else "a user's"
        try:
            closer, rewrites = chat.closer(after_a_call), chat.rewrites_history(after_a_call)
        except Exception as error:  # templates raise what they like
            raise UserError(f"The chat template cannot write {whose} reply to a turn: {first_line(error)}") from None
        if closer is not None and closer not in stops:
            log.info("A turn also ends at %s, which comes before %s reply.", tokenizer.decode([closer]), whose)
            stops.add(closer)
        if rewrites:
            log.warning(
                "The chat template rewrites a turn once %s reply follows it. Here every turn stays as it was sampled, "
                "for the sampler and the trainer alike. A server that applies the template at each turn will show the "
                "model another history.",
                whose,
            )
    if toolbox.has_tools:
        EpisodeChat(tokenizer, config, list(stops)).check_parser()
    return tuple(sorted(stops))


def _add_parser(tokenizer: PreTrainedTokenizerBase) -> None:
    from trl.chat_template_utils import add_response_schema, supports_tool_calling

    if not supports_tool_calling(tokenizer) and not isinstance(tokenizer.chat_template, dict):
        raise UserError(
            "The chat template cannot call tools: it does not write a call or its result. Use a model that was trained "
            "for tools, or give it such a template with `chat_template_path` and teach it the format by `rloom sft`."
        )
    if getattr(tokenizer, "response_template", None) is not None:
        return
    try:
        tokenizer.response_template = copy.deepcopy(add_response_schema(tokenizer).response_template)
    except ValueError:
        raise UserError(
            "The tool calls of this chat template cannot be parsed, since TRL does not know it. Save the tokenizer "
            "with a `response_template`, or set `chat_template_path` to a model whose template TRL knows."
        ) from None
    calls = tokenizer.response_template["fields"]["tool_calls"]
    calls |= next((patterns for mark, patterns in _CALL_PATTERNS.items() if mark in calls.get("open_pattern", "")), {})


def _stand_in(names: Sequence[str]) -> list[Message]:
    """Return a short conversation whose last turn calls these tools, or none."""
    calls = [{"type": "function", "function": {"name": name, "arguments": {"k": _TURN}}} for name in names]
    turn: Message = {"content": "", "tool_calls": calls} if calls else {"content": _TURN}
    return [{"role": "user", "content": "q"}, {"role": "assistant"} | turn]


def _trial_replies(names: Sequence[str]) -> list[Message]:
    return [{"role": "tool", "name": name, "content": _REPLY} for name in names] or [
        {"role": "user", "content": _REPLY}
    ]


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function.get("name"), str):
        raise ValueError("it names no tool.")
    arguments = {} if function.get("arguments") is None else function["arguments"]
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are no mapping from names to values.")
    if _is_deeper(arguments, _MOST_LEVELS):
        raise ValueError("its arguments are nested too deeply.")
    to_json(function).encode()  # JSON can spell a lone surrogate, which no file or tokenizer takes
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_deeper(value: Any, levels: int) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 0 or _is_deeper(member, levels - 1) for member in members)
