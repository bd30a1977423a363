"""Running episodes on a tool worker: from a turn's tokens, through its calls, to the tokens of the reply.

A request holds its whole episode, and a worker only keeps each episode's process. Where that process is missing or is
at another point, as after a kill, a new one replays the environment's calls. Any worker can thus answer any request.
"""

import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rloom.data.conversations import is_blank
from rloom.data.detokenization import reply_of, sampled_completion
from rloom.episodes.chat import EpisodeChat, Turn
from rloom.episodes.forkserver import Command, Outcome, ServerSetup
from rloom.episodes.processes import EpisodeProcess, ForkServer, ends_process
from rloom.episodes.setup import EpisodeSetup
from rloom.errors import RunError, UserError, first_line
from rloom.records import UNKNOWN_TOOL, Call, Completion, Episode, Message, StopReason
from rloom.rollout.tool_client import EpisodeRequest

_LONGEST_NAME = 64
_MOST_THREADS = 4096  # one for each request in progress


class _EnvironmentFailure(Exception):
    """An episode cannot go on, and has no score."""


@dataclass
class _Slot:
    """What a worker keeps of an episode between its requests."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    process: EpisodeProcess | None = None
    calls: list[Call] = field(default_factory=list)  # that the process's environment has had

    def close(self) -> None:
        process, self.process, self.calls = self.process, None, []
        if process is not None:
            process.close()


class EpisodeRunner:
    """A tool worker, without Ray. It has a setup for each of the job's policies, which share their tools."""

    def __init__(self, setups: Sequence[EpisodeSetup], dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        config, toolbox = setups[0].config, setups[0].toolbox
        copies = bool(config.reward_funcs or getattr(config, "eval_reward_funcs", None))
        server = ServerSetup(toolbox, config.tool_timeout, config.max_tool_response_length, dumps, copies)
        self._setups, self._server = setups, ForkServer(server, config.tool_memory_gib * 2**30)
        self._chats, self._chat_lock = [setup.chat() for setup in setups], threading.Lock()
        self._slots: dict[tuple[int, ...], _Slot] = {}
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(_MOST_THREADS)

    def submit(self, request: EpisodeRequest, policy: int = 0) -> Future[Completion]:
        """Start an episode, reply to its last turn or, if it has stopped, get its environment's state again."""
        return self._threads.submit(self._answer, request, policy)

    def close(self) -> None:
        """End all episodes, and wait until their environments have cleaned up."""
        self._server.close()
        with self._lock:
            slots = dict(self._slots)
        for key, slot in slots.items():
            if process := slot.process:
                process.interrupt()
            self._threads.submit(self._drop, key)
        self._threads.shutdown()

    def _drop(self, key: tuple[int, ...]) -> None:
        with self._slot(key) as slot:
            slot.close()

    def _answer(self, request: EpisodeRequest, policy: int) -> Completion:
        @contextmanager
        def chat() -> Iterator[EpisodeChat]:
            with self._chat_lock:
                yield self._chats[policy]

        with self._slot(request.key) as slot:
            return _Exchange(request, self._setups[policy], chat, slot, self._server).answer()

    @contextmanager
    def _slot(self, key: tuple[int, ...]) -> Iterator[_Slot]:
        """Hold an episode's slot. A sampler that has died may still have a request in it."""
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            slot.users += 1
        try:
            with slot.lock:
                yield slot
        finally:
            with self._lock:
                slot.users -= 1
                if not slot.users and slot.process is None:
                    del self._slots[key]


class _Exchange:
    """The work on one request."""

    def __init__(
        self, request: EpisodeRequest, setup: EpisodeSetup, chat: Callable[[], Any], slot: _Slot, server: ForkServer
    ) -> None:
        self._request, self._setup, self._chat, self._slot, self._server = request, setup, chat, slot, server
        self._prompt, self._config = request.prompt, setup.config
        self._environment = setup.toolbox.environment_of(request.prompt.columns)
        self._completion = request.completion or Completion.unstarted(Episode(request.key, np.empty(0, bool)))
        self._calls, self._messages = list(self._episode.calls), list(self._completion.messages or ())

    def answer(self) -> Completion:
        try:
            if self._request.completion is None:
                self._start()
            elif reason := self._episode.stop_reason or self._reply():
                self._finish(reason)
        except _EnvironmentFailure as failure:
            self._slot.close()
            self._stop(StopReason.ENVIRONMENT_FAILED, error=str(failure))
            if self._request.completion is None:  # every completion has a token
                self._completion = self._completion.extended(np.zeros(1, np.int32))
        return self._current

    @property
    def _episode(self) -> Episode:
        assert self._completion.episode is not None
        return self._completion.episode

    @property
    def _current(self) -> Completion:
        return replace(
            self._completion, messages=self._messages, episode=replace(self._episode, calls=tuple(self._calls))
        )

    def _start(self) -> None:
        self._slot.close()
        token_ids = self._prompt.token_ids
        if self._environment and (observation := self._call_environment("reset", None)):
            try:
                with self._chat() as chat:
                    token_ids = chat.prompt_ids(self._prompt, self._current.prompt_content(self._prompt), observation)
            except UserError as error:
                raise _EnvironmentFailure(str(error)) from None
        if is_blank(self._current.prompt_content(self._prompt)):
            raise _EnvironmentFailure("The row has no `prompt`, and `reset` returned no text.")
        if len(token_ids) > self._setup.longest_prompt:
            raise _EnvironmentFailure(
                f"With the text of `reset`, the prompt has {len(token_ids)} tokens, and the limit is "
                f"{self._setup.longest_prompt}. Raise `max_prompt_length`."
            )
        self._completion = self._completion.extended(token_ids)

    def _reply(self) -> StopReason | None:
        """Make the last turn's calls and add the reply. Returns why the episode stops instead, if it does."""
        config, completion = self._config, self._completion
        turn = self._read_turn()
        self._messages.append(turn.message)
        if not completion.ended:
            return StopReason.MAX_LENGTH
        if not (replies := self._replies_to(turn)):
            return StopReason.FINISHED
        self._messages += replies
        if self._is_out_of_time:
            return StopReason.TIMEOUT
        turns = sum(message["role"] == "assistant" for message in self._messages)
        if config.max_tool_calling_iterations is not None and turns > config.max_tool_calling_iterations:
            return StopReason.MAX_TURNS
        try:
            with self._chat() as chat:
                token_ids = chat.reply_ids(replies, int(completion.token_ids[-1]), self._prompt.variables)
        except Exception as error:  # templates raise what they like
            raise _EnvironmentFailure(f"The chat template fails on a reply: {first_line(error)}") from None
        if len(completion.token_ids) - self._episode.start + len(token_ids) >= config.max_completion_length:
            return StopReason.MAX_LENGTH
        self._completion = self._completion.extended(token_ids)
        return None

    def _read_turn(self) -> Turn:
        """Decode the last turn, and give the completion its texts."""
        completion, prompt, start = self._completion, self._prompt, self._episode.turn_start
        earlier = np.flatnonzero(self._episode.mask[:start])
        context = completion.token_ids[earlier[-1] : start] if len(earlier) else completion.token_ids[:start]
        if len(earlier):  # to the decoder, the last reply is the prompt
            prompt = replace(prompt, content=[{"role": "user", "content": ""}], token_ids=context)
        else:
            prompt = replace(prompt, token_ids=np.concatenate([prompt.token_ids, context]))
        tokens, logprobs = completion.token_ids[start:], completion.sampler_logprobs[start:]
        with self._chat() as chat:
            turn = sampled_completion(chat.tokenizer, prompt, tokens, completion.ended, logprobs)
            self._completion = replace(completion, text=turn.text, with_special_tokens=turn.with_special_tokens)
            return chat.read(turn, prompt.token_ids, prompt.variables.get("tools"), self._setup.toolbox.has_tools)

    def _replies_to(self, turn: Turn) -> list[Message]:
        first = len(self._calls)
        if turn.fault:
            self._calls.append(Call(UNKNOWN_TOOL, None, _as_error(turn.fault), "malformed"))
        for call in turn.message.get("tool_calls") or ():
            self._call_tool(**call["function"])
        if calls := self._calls[first:]:
            return [{"role": "tool", "name": call.name, "content": call.result} for call in calls]
        if self._environment and self._environment.responds:
            text = self._call_environment("respond", len(self._messages))
            return [] if text is None else [{"role": "user", "content": text}]
        return []

    def _finish(self, reason: StopReason) -> None:
        outcome = self._run(Call("finish", None, is_tool=False)) if self._environment else Outcome((None, None))
        if outcome.failure:
            raise _EnvironmentFailure(f"Its `get_reward` or its copy failed. {self._message_of(outcome)}")
        self._slot.close()
        reward = self._episode.reward if self._episode.stop_reason else outcome.value[0]
        self._stop(reason, reward=reward, environment=outcome.value[1])

    def _stop(self, reason: StopReason, **fields: Any) -> None:
        episode = replace(self._episode, stop_reason=reason, **fields)
        ended = reason in (StopReason.FINISHED, StopReason.MAX_TURNS)
        self._completion = replace(self._completion, ended=ended, episode=episode)

    # Calls

    @property
    def _is_out_of_time(self) -> bool:
        return sum(call.seconds for call in self._calls) >= self._config.episode_timeout

    def _call_tool(self, name: str, arguments: dict[str, Any]) -> None:
        names = [schema["function"]["name"] for schema in self._prompt.variables.get("tools", ())]
        if name not in names:
            name = name if 0 < len(name) <= _LONGEST_NAME else UNKNOWN_TOOL
            error = f"Tool {name} not found. The tools are: {', '.join(names) or 'none'}."
            self._calls.append(Call(name, arguments, _as_error(error), "unknown_tool"))
        elif self._is_out_of_time:
            self._calls.append(Call(name, arguments, _as_error("The episode is out of time."), "timeout"))
        else:
            self._call(Call(name, arguments))

    def _call_environment(self, name: str, arguments: int | None) -> str | None:
        """Call `reset`, or `respond` with so many messages of the transcript."""
        if (call := self._call(Call(name, arguments, is_tool=False))).failure:
            raise _EnvironmentFailure(f"`{name}` failed. {call.result}")
        return call.result

    def _call(self, call: Call) -> Call:
        self._catch_up()
        start = time.monotonic()
        call = replace(self._answered(call, self._run(call)), seconds=time.monotonic() - start)
        self._calls.append(call)
        self._slot.calls += [call] * self._is_replayed(call)
        return call

    def _run(self, call: Call) -> Outcome:
        """Run the next call. If its process dies, it gets one more try, since something else may have killed that."""
        for _ in range(2):
            outcome = self._catch_up().run(self._command(call, len(self._calls)))
            if ends_process(outcome.failure):
                self._slot.close()
            if outcome.failure != "crash":
                break
        return outcome

    def _catch_up(self) -> EpisodeProcess:
        """Return a process whose environment has had the episode's calls, without those that ended a process."""
        slot, history = self._slot, {n: call for n, call in enumerate(self._calls) if self._is_replayed(call)}
        if slot.process is None or slot.calls != list(history.values()):
            slot.close()
            try:
                slot.process = self._server.fork()
            except RunError as error:
                raise _EnvironmentFailure(str(error)) from None
            for number, call in history.items():
                if self._answered(call, slot.process.run(self._command(call, number))).result != call.result:
                    raise _EnvironmentFailure(
                        f"Its process was lost, and in a new one `{call.name}` gave another result."
                    )
            slot.calls = list(history.values())
        return slot.process

    def _is_replayed(self, call: Call) -> bool:
        """Whether a call may have changed the environment. Plain tools keep no state."""
        return call.failure in (None, "error") and not (call.is_tool and call.name in self._setup.toolbox.tools)

    def _command(self, call: Call, number: int) -> Command:
        """The random numbers of `reset` are the group's, so that its episodes start alike, and share their prompt."""
        key, prompt = self._request.key, self._prompt
        seed = zlib.crc32(repr((*key, number)).encode())
        if call.is_tool:
            return Command("tool", call.name, call.arguments, seed)
        if call.name == "reset":
            name = self._setup.toolbox.name_of_environment(prompt.columns)
            row = {column: value for column, value in prompt.columns.items() if column != "environment" or name is None}
            return Command("reset", name, row | {"prompt": prompt.content}, zlib.crc32(repr(key[:-1]).encode()))
        messages = [*self._current.prompt_content(prompt), *map(_as_heard, self._messages[: call.arguments])]
        return Command(call.name, None, messages if call.name == "respond" else None, seed)

    def _answered(self, call: Call, outcome: Outcome) -> Call:
        result = self._message_of(outcome)
        result = _as_error(result) if outcome.failure and call.is_tool else result
        return replace(call, result=result, failure=outcome.failure, is_shortened=outcome.is_shortened)

    def _message_of(self, outcome: Outcome) -> Any:
        """The limits are not named, since they may change when a run resumes."""
        return {
            "timeout": "The call took too long.",
            "crash": "The call ended its process.",
            "memory": "The call took too much memory.",
        }.get(outcome.failure or "", outcome.value)


def _as_heard(message: Message) -> Message:
    """Return a message as `respond` gets it. A user does not read the policy's reasoning."""
    return message | {"content": reply_of(message["content"])} if message["role"] == "assistant" else message


def _as_error(message: str) -> str:
    """Write an error as TRL's trainer shows it to a policy."""
    return str({"error": message})
