"""Calling reward functions as TRL's trainers call them."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rloom.config.scoring import RewardFunc, RewardService, service_of
from rloom.errors import RunError, ServiceError, UserError
from rloom.records import Completion, Content, Group, PerSample, Prompt, by_group
from rloom.rewards.lookup import is_async, load_function, name_of, users_traceback
from rloom.rewards.scores import FunctionScores

_PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ROWS_NAMED = 20


@dataclass(frozen=True)
class TrainerState:
    """The fields of TRL's `trainer_state` that reward functions read."""

    global_step: int  # steps finished so far
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class FunctionInfo:
    name: str
    is_async: bool


def name_rows(groups: Sequence[Group]) -> str:
    rows = sorted({group.prompt.row for group in groups})
    more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
    return f"rows {', '.join(map(str, rows[:_ROWS_NAMED]))}{more} (counted from 0)"


def timed_out(name: str, seconds: float, groups: Sequence[Group]) -> RunError:
    return RunError(
        f"The reward function `{name}` took more than {seconds:g} s on {name_rows(groups)}. "
        "If it needs that long, raise `reward_timeout`."
    )


def _as_argument(prompt: Prompt, completion: Completion) -> Content:
    """In the form of its prompt."""
    if isinstance(prompt.content, str):
        return completion.text
    return copy.deepcopy(completion.messages) or [{"role": "assistant", "content": completion.text}]


class RewardFunctions:
    def __init__(
        self,
        entries: Sequence[RewardFunc],
        columns: Mapping[str, bool],
        timeout: float,
        tokens: Mapping[str, str],
        sources: Mapping[str, bytes] | None = None,
        key: str = "reward_funcs",
    ) -> None:
        """`columns` are the data's columns besides the prompt, each with whether all of its splits have it.

        `tokens` are the coordinator's, by the name of their variable, and `sources` its files, by path.
        """
        self._patchy = {column for column, everywhere in columns.items() if not everywhere}
        self._columns = [column for column in columns if column not in _PROVIDED]
        self._sources, self._key = sources, key
        self._functions = [self._load(entry, tokens) for entry in entries]
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()  # one for the whole run: HTTP clients stay bound to their first
        self._wanted = [self._arguments_of(function) for function in self._functions]
        self.infos = [FunctionInfo(name_of(function), is_async(function)) for function in self._functions]

    def call(self, numbers: Sequence[int], groups: Sequence[Group], state: TrainerState) -> FunctionScores:
        """Score whole groups with the functions of these numbers. The async ones among them run concurrently."""
        result = FunctionScores([], {}, {})
        started = [self._start(number, groups, state, result) for number in numbers]
        if any(inspect.isawaitable(output) for output in started):
            started = self._loop.run_until_complete(self._finish_all(numbers, started, groups))
        result.values.extend(self._checked(n, output, groups) for n, output in zip(numbers, started, strict=True))
        return result

    def _load(self, entry: RewardFunc, tokens: Mapping[str, str]) -> Callable[..., Any]:
        if service := service_of(entry):
            from rloom.services.reward import HttpReward  # its HTTP client is slow to import

            return HttpReward(service, self._columns, tokens.get(service.token_env))
        assert not isinstance(entry, RewardService)
        return load_function(entry, self._sources, self._key)

    def _arguments_of(self, function: Callable[..., Any]) -> list[str]:
        offered = [*_PROVIDED, *self._columns]
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        required = [p.name for p in named if p.default is p.empty]
        if patchy := self._patchy.intersection(required):
            raise UserError(
                f"The reward function `{name_of(function)}` needs `{min(patchy)}`, but only one of the training and "
                "the held-out data has that column. Add it to the other."
            )
        if missing := [name for name in required if name not in offered]:
            raise UserError(
                f"The reward function `{name_of(function)}` needs `{missing[0]}`, but it can be given only "
                f"{', '.join(offered)}. Map a column to it (`columns: {{{missing[0]}: NAME}}`) or, if it makes a "
                "reward function, write `{name: ..., kwargs: {...}}`."
            )
        return offered if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in named]

    def _start(self, number: int, groups: Sequence[Group], state: TrainerState, logs: FunctionScores) -> Any:
        samples = [(group.prompt, completion) for group in groups for completion in group.completions]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(samples):
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {len(samples)} completions")
            logs.columns[column] = list(values)

        # Copies, so that a function that edits its arguments misleads no other.
        arguments = {name: [copy.deepcopy(p.columns.get(name)) for p, _ in samples] for name in self._columns} | {
            "prompts": [copy.deepcopy(prompt.content) for prompt, _ in samples],
            "completions": [_as_argument(prompt, completion) for prompt, completion in samples],
            "completion_ids": [c.token_ids.tolist() if len(c.token_ids) or not c.text else None for _, c in samples],
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: logs.metrics.setdefault(name, []).append(float(value)),
        }
        try:
            return self._functions[number](**{k: v for k, v in arguments.items() if k in self._wanted[number]})
        except (Exception, SystemExit) as error:
            raise self._failure(number, groups, f"raised:\n{users_traceback(error)}") from None

    async def _finish_all(self, numbers: Sequence[int], started: list[Any], groups: Sequence[Group]) -> list[Any]:
        return await asyncio.gather(*(self._finish(n, out, groups) for n, out in zip(numbers, started, strict=True)))

    async def _finish(self, number: int, output: Any, groups: Sequence[Group]) -> Any:
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                return await output if inspect.isawaitable(output) else output
        except ServiceError as error:
            raise self._failure(number, groups, f"failed: {error}") from None
        except Exception as error:
            if deadline.expired():
                raise timed_out(self.infos[number].name, self._timeout, groups) from None
            raise self._failure(number, groups, f"raised:\n{users_traceback(error)}") from None

    def _checked(self, number: int, output: Any, groups: Sequence[Group]) -> PerSample:
        count = sum(len(group.completions) for group in groups)
        try:
            if isinstance(output, str | dict | set):
                raise TypeError
            values = np.array([math.nan if value is None else float(value) for value in output])
        except (TypeError, ValueError, RuntimeError):
            problem = f"returned {str(output)[:80]}. It must return a list of numbers, with None for no opinion."
            raise self._failure(number, groups, problem) from None
        if len(values) != count:
            raise self._failure(number, groups, f"returned {len(values)} rewards for {count} completions.")
        if np.isinf(values).any():
            raise self._failure(number, groups, "returned an infinite reward. Return a finite number, or None.")
        return by_group(groups, values)

    def _failure(self, number: int, groups: Sequence[Group], problem: str) -> RunError:
        return RunError(f"The reward function `{self.infos[number].name}`, on {name_rows(groups)}, {problem}")
