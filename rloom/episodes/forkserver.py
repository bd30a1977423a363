"""The program that runs users' tools. It imports them once, and forks a process for each episode.

A fork costs milliseconds, and whatever an episode's code does then ends with that process: a hang, an exit, a leak, or
a change to a global. The standard library's fork server can preload only modules that have an importable name.
"""

import asyncio
import faulthandler
import gc
import inspect
import math
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import numpy as np

from rloom.config.secrets import redacted
from rloom.episodes.toolbox import Toolbox, cleans_up
from rloom.errors import UserError
from rloom.records import EnvironmentState
from rloom.rewards.lookup import load_function, users_traceback

GRACE_SECONDS = 1.0  # for a call to give way once its time is up
_MOST_PRINTED = 2**14  # bytes that an episode may write to the job's log
# In bytes. An attribute that `reset` leaves so large is a table or a model, and is not copied.
_LARGEST_AT_RESET, _LARGEST_ATTRIBUTE = 2**20, 2**24


@dataclass(frozen=True)
class ServerSetup:
    """What the fork server is given."""

    toolbox: Toolbox
    timeout: float
    max_length: int  # of a result, in characters
    dumps: Callable[[Any], bytes]
    copies_environments: bool  # for reward functions


class Command(NamedTuple):
    """A call for an episode's process to make."""

    kind: str  # `tool`, `reset`, `respond` or `finish`
    name: str | None  # of the tool; or for `reset`, of the environment
    arguments: Any
    seed: int


class Outcome(NamedTuple):
    """What came of a command. With a `failure`, the value is its message."""

    value: Any
    failure: str | None = None
    is_shortened: bool = False


class _Copy:
    """The class of an environment's copy, if its own cannot be pickled."""


class _TimeIsUp(BaseException):
    """Raised inside a call. It passes through the `except Exception` of a tool that retries."""


class _Episode:
    """The process of one episode, with its environment."""

    def __init__(self, setup: ServerSetup, tools: dict[str, Any], factories: dict[str | None, Any]) -> None:
        self._setup, self._tools, self._factories = setup, tools, factories
        self._environment: Any = None
        self._left_out: set[str] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self, connection: Connection) -> None:
        """Answer commands, and clean up once the worker says so or has died."""
        with suppress(EOFError, OSError):
            connection.send(os.getpid())
            while command := connection.recv():
                connection.send(self._run(command))
        try:
            with self._time_limit():
                if cleans_up(type(self._environment)):
                    self._finished(self._environment.close())
                self._environment = None
                gc.collect()
        except BaseException as error:
            print(f"An environment's `close` failed:\n{users_traceback(error)}", file=sys.stderr)

    def _run(self, command: Command) -> Outcome:
        random.seed(command.seed)
        np.random.seed(command.seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(command.seed)
        try:
            with self._time_limit():
                return getattr(self, f"_{command.kind}")(command.name, command.arguments)
        except _TimeIsUp:
            return Outcome(None, "timeout")
        except BaseException as error:  # `sys.exit` too
            message = redacted(str(error)) or type(error).__name__
            return self._shortened(message if command.kind == "tool" else users_traceback(error), "error")

    def _tool(self, name: str, arguments: Any) -> Outcome:
        function = self._tools.get(name) or getattr(self._environment, name)
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            reason = str(error) if isinstance(arguments, dict) else "they must be a mapping from names to values"
            return self._shortened(f"The arguments do not suit {name}: {reason}.", "bad_arguments")
        return self._shortened(_as_text(self._finished(function(**arguments))))

    def _reset(self, name: str | None, row: dict[str, Any]) -> Outcome:
        self._environment = self._factories[name]()
        _seed_generators(self._environment)
        parameters = inspect.signature(self._environment.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {column: value for column, value in row.items() if column in parameters}
        text = self._finished(self._environment.reset(**row))
        if self._setup.copies_environments:
            self._left_out = {name for name, value in self._copies().items() if len(value or b"") > _LARGEST_AT_RESET}
        return Outcome(None if text is None else _valid(_only_text(text, "reset")))

    def _respond(self, _: None, messages: list[Any]) -> Outcome:
        text = self._finished(self._environment.respond(messages))
        return Outcome(None) if text is None else self._shortened(_only_text(text, "respond"))

    def _finish(self, *_: None) -> Outcome:
        """Return the environment's reward and its state."""
        environment = self._environment
        given = self._finished(environment.get_reward()) if hasattr(environment, "get_reward") else None
        if isinstance(given, str) or math.isinf(reward := math.nan if given is None else float(given)):
            raise ValueError(f"`get_reward` returned {given!r}. It must return a finite number, or None.")
        return Outcome((None if math.isnan(reward) else reward, self._state()))

    def _state(self) -> EnvironmentState | None:
        if not self._setup.copies_environments:
            return None
        copies = {name: value for name, value in self._copies().items() if value is not None}
        for name in (name for name, value in copies.items() if len(value) > _LARGEST_ATTRIBUTE):
            raise ValueError(f"The environment's `{name}` has grown too large to be copied for the reward functions.")
        kind = self._pickled(type(self._environment)) or pickle.dumps(_Copy)
        return EnvironmentState(
            kind, copies, tuple(name for name in _attributes(self._environment) if name not in copies)
        )

    def _copies(self) -> dict[str, bytes | None]:
        """Pickle the attributes. A copy of a resource, such as a temporary folder, would point to nothing."""
        return {
            name: self._pickled(value)
            for name, value in _attributes(self._environment).items()
            if name not in self._left_out and not (hasattr(value, "close") or hasattr(value, "cleanup"))
        }

    def _pickled(self, value: Any) -> bytes | None:
        with suppress(Exception):  # either way may raise almost anything
            pickle.loads(pickled := self._setup.dumps(value))
            return pickled
        return None

    def _finished(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        self._loop = self._loop or asyncio.new_event_loop()  # one for the episode: clients stay bound to their first
        return self._loop.run_until_complete(result)

    def _shortened(self, text: str, failure: str | None = None) -> Outcome:
        if (excess := len(text) - (most := self._setup.max_length)) > 0:
            note = f"\n[... {len(text)} characters in all ...]\n"
            half = (most - len(note)) // 2
            text = text[:half] + note + text[-half:]
        return Outcome(_valid(text), failure, excess > 0)

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Interrupt the block at the time limit. If it does not give way, end the process, which needs no Python."""

        def interrupt(*_: Any) -> None:
            raise _TimeIsUp

        faulthandler.dump_traceback_later(self._setup.timeout + GRACE_SECONDS, exit=True, file=2)
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, self._setup.timeout)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            faulthandler.cancel_dump_traceback_later()


def _attributes(environment: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(environment) or {}
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state  # a pair, if its class has slots


def _seed_generators(environment: Any) -> None:
    """Seed the generators of a new environment, of its class and of its module.

    In TRL one instance is reset many times, so a generator with a fixed seed moves on. Here it would repeat one draw.
    """
    module = getattr(type(environment).reset, "__globals__", {})
    for value in (*_attributes(environment).values(), *vars(type(environment)).values(), *module.values()):
        if type(value) in (random.Random, np.random.RandomState):
            value.seed(random.getrandbits(32))
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(random.getrandbits(32)).state


def _as_text(result: Any) -> str:
    """Write a result as TRL does. A list of text parts, as MCP's tools return, gives their texts."""
    if isinstance(result, list) and result and all(isinstance(p, dict) and p.get("type") == "text" for p in result):
        return "".join(part["text"] for part in result)
    return str(result)


def _only_text(result: Any, method: str) -> str:
    if not isinstance(result, str) and _as_text(result) == str(result):
        raise TypeError(f"`{method}` returned a {type(result).__name__}. It must return text, or None.")
    return _as_text(result)


def _valid(text: str) -> str:
    """Replace lone surrogates, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


@contextmanager
def _limited_printing() -> Iterator[None]:
    """Pass only the start of what this process and its children print on to the job's log."""
    (source, sink), log = os.pipe(), os.dup(2)

    def forward() -> None:
        left = _MOST_PRINTED
        while data := os.read(source, 2**16):
            if left > 0:
                with suppress(OSError):  # the worker may be gone
                    os.write(log, data[:left] + b"\n[This episode prints more.]\n" * (len(data) >= left))
            left -= len(data)

    thread = threading.Thread(target=forward, daemon=True)
    thread.start()
    for stream in (1, 2):
        os.dup2(sink, stream)
    os.close(sink)
    try:
        yield
    finally:
        os.closerange(1, 3)
        thread.join(0.1)


def serve(control: Connection) -> None:
    """Load the tools, and fork a process for each connection that the worker sends, for as long as that lives."""
    try:
        setup: ServerSetup = pickle.loads(control.recv_bytes())
        toolbox, sources = setup.toolbox, setup.toolbox.sources
        tools = {name: load_function(entry, sources, "tools") for name, entry in toolbox.tools.items()}
        factories = {
            name: load_function(environment.factory, sources, "environment_factory")
            for name, environment in toolbox.environments.items()
        }
    except Exception as error:
        control.send(str(error) if isinstance(error, UserError) else users_traceback(error))
        return
    control.send(None)
    gc.freeze()  # or each process would copy all pages as it collects
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            with Connection(recv_handle(control)) as connection:
                if os.fork() == 0:
                    control.close()
                    _live_as(_Episode(setup, tools, factories), connection)


def _live_as(episode: _Episode, connection: Connection) -> None:
    """Serve an episode in a process group of its own, and then end with all that it has started."""
    try:
        os.setsid()
        os.set_inheritable(connection.fileno(), False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        with _limited_printing():
            episode.serve(connection)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
