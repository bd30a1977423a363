"""Calling reward functions as TRL's trainers call them, and mixing all rewards into one score for each completion."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rloom.config.scoring import RewardFunc, RewardService, RewardSettings, service_of
from rloom.config.secrets import redacted
from rloom.errors import RunError, ServiceError, UserError
from rloom.records import (
    Completion,
    Content,
    Group,
    PerSample,
    Prompt,
    SampleMask,
    TokenLogprobs,
    by_group,
    in_step_order,
)
from rloom.rewards.lookup import is_async, load_function, name_of, users_traceback

TRUNCATED = "reward_model/truncated"

_PROVIDED = (
    *("prompts", "completions", "completion_ids", "completions_with_special_tokens"),
    *("trainer_state", "log_extra", "log_metric"),
)
_OF_EPISODES = ("completion_mask", "environments", "tool_schemas")
_ROWS_NAMED = 20


@dataclass(frozen=True)
class ModelScores:
    """A reward model's score for each completion."""

    values: PerSample
    truncated: int  # inputs that were cut to the reward model's limit


class Mean(NamedTuple):
    """A logged mean, with the number of completions that it stands for."""

    value: float
    completions: int

    @classmethod
    def pooled(cls, means: Iterable["Mean"]) -> "Mean":
        """Weight each mean by its completions. One that is NaN has measured none."""
        known = [mean for mean in means if not math.isnan(mean.value)]
        count = sum(mean.completions for mean in known)
        return cls(sum(mean.value * mean.completions for mean in known) / count if count else math.nan, count)


@dataclass(frozen=True)
class FunctionScores:
    """What some reward functions returned and logged."""

    values: list[PerSample]  # one array for each function that was called
    columns: dict[str, list[Any]]  # from `log_extra`: one value for each completion
    metrics: dict[str, list[Mean]]  # from `log_metric`: one mean for each function that logged the name


@dataclass(frozen=True)
class Scores:
    """The total reward of each completion, the rewards that make it up, and what they logged."""

    total: PerSample  # NaN where no reward had an opinion
    by_reward: dict[str, PerSample]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    metric_sizes: dict[str, int] = field(default_factory=dict)  # the completions behind each that is a mean

    def spread(self, real: SampleMask, places: SampleMask) -> "Scores":
        """Move the scores of the `real` samples to these places of a larger table, whose others are unscored."""

        def moved(values: PerSample) -> PerSample:
            table = np.full(places.shape, np.nan)
            table[places] = values[real]
            return table

        cells = {name: iter(column) for name, column in self.columns.items()}
        columns = {
            name: [next(column) if is_scored else None for is_scored in places.flat] for name, column in cells.items()
        }
        by_reward = {name: moved(values) for name, values in self.by_reward.items()}
        return Scores(moved(self.total), by_reward, columns, self.metrics, self.metric_sizes)


@dataclass(frozen=True)
class ScoredGroups:
    """Some whole groups, with all that the policy needs to train on them."""

    groups: Sequence[Group]
    scores: Scores
    ref_logprobs: TokenLogprobs | None = None  # None without a reference
    advantages: PerSample | None = None  # None for RLOO, whose advantages depend on the policy's KL
    kept: NDArray[np.bool_] | None = None  # for each group, whether dynamic sampling keeps it


@dataclass(frozen=True)
class TrainerState:
    """The fields of TRL's `trainer_state` that reward functions read."""

    global_step: int  # steps finished so far
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class FunctionInfo:
    """A reward function's name, and whether it is async."""

    name: str
    is_async: bool


def join_scores(parts: Sequence[Sequence[Group]], scores: Sequence[Scores]) -> Scores:
    """Join the scores of a step that was scored in parts, in the step's order."""
    by_reward = {name: in_step_order(parts, [part.by_reward[name] for part in scores]) for name in scores[0].by_reward}
    places = np.arange(sum(part.total.size for part in scores)).reshape(-1, scores[0].total.shape[1])
    order, columns = in_step_order(parts, [places]).flatten(), {}
    for name in dict.fromkeys(name for part in scores for name in part.columns):
        cells = [cell for part in scores for cell in part.columns.get(name, [None] * part.total.size)]
        columns[name] = [cells[place] for place in order]
    metrics, sizes = {}, {}
    for name in dict.fromkeys(name for part in scores for name in part.metrics):
        logged = [part for part in scores if name in part.metrics]
        if name == TRUNCATED:
            metrics[name] = sum(part.metrics[name] for part in logged)
        else:
            metrics[name], sizes[name] = Mean.pooled(Mean(p.metrics[name], p.metric_sizes[name]) for p in logged)
    return Scores(in_step_order(parts, [part.total for part in scores]), by_reward, columns, metrics, sizes)


def mix(rewards: list[PerSample], ended: SampleMask, config: RewardSettings) -> PerSample:
    """Return the total reward: the weighted sum without the missing rewards, clamped, minus `missing_eos_penalty`."""
    stacked = np.stack(rewards, axis=-1)
    total = np.nansum(stacked * np.array(config.weights_of(len(rewards))), axis=-1)
    total[np.isnan(stacked).all(axis=-1)] = np.nan
    if config.reward_clip_range is not None:
        total = total.clip(*config.reward_clip_range)
    return total - (getattr(config, "missing_eos_penalty", None) or 0.0) * ~ended  # only jobs that sample have it


def name_rows(groups: Sequence[Group]) -> str:
    """Name the data's rows that these groups came from, for an error message."""
    rows = sorted({group.prompt.row for group in groups})
    more = f" and {len(rows) - _ROWS_NAMED} more" if len(rows) > _ROWS_NAMED else ""
    return f"rows {', '.join(map(str, rows[:_ROWS_NAMED]))}{more} (counted from 0)"


def timed_out(name: str, seconds: float, groups: Sequence[Group]) -> RunError:
    """Return the error for a reward function that exceeded `reward_timeout`."""
    return RunError(
        f"The reward function `{name}` took more than {seconds:g} s on {name_rows(groups)}. "
        "If it needs that long, raise `reward_timeout`."
    )


def nothing_scored(responses: int) -> RunError:
    """Return the error for a job that has gone through its data without scoring a response."""
    return RunError(
        f"None of the {responses} responses has a score: every reward gave None or NaN. Check the rewards, and the "
        "columns that they read: an answer checker has no opinion where it cannot read the gold answer."
    )


class RewardFunctions:
    """A job's reward functions and servers, loaded and ready to be called with TRL's arguments."""

    def __init__(
        self,
        entries: Sequence[RewardFunc],
        columns: Mapping[str, bool],
        timeout: float,
        tokens: Mapping[str, str],
        sources: Mapping[str, bytes] | None = None,
        key: str = "reward_funcs",
        has_episodes: bool = False,
    ) -> None:
        """Load the functions, and check that each can be given the arguments that it needs.

        `columns` are the data's columns besides the prompt, each with whether all of its splits have it. `tokens` are
        the coordinator's, by the name of their variable, and `sources` its files, by path.
        """
        self._partial_columns = {column for column, everywhere in columns.items() if not everywhere}
        self._provided = _PROVIDED + _OF_EPISODES * has_episodes
        self._columns = [column for column in columns if column not in self._provided]
        self._sources, self._key = sources, key
        self._functions = [self._load(entry, tokens) for entry in entries]
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()  # one for the whole run: HTTP clients stay bound to their first
        self._argument_names = [self._arguments_of(function) for function in self._functions]
        self.infos = [FunctionInfo(name_of(function), is_async(function)) for function in self._functions]

    def call(self, numbers: Sequence[int], groups: Sequence[Group], state: TrainerState) -> FunctionScores:
        """Score whole groups with the functions of these numbers. The async ones among them run concurrently."""
        result, count = FunctionScores([], {}, {}), sum(len(group.completions) for group in groups)
        logged: list[dict[str, list[float]]] = [{} for _ in numbers]
        started = [
            self._start(number, groups, state, result.columns, metrics)
            for number, metrics in zip(numbers, logged, strict=True)
        ]
        if any(inspect.isawaitable(output) for output in started):
            started = self._loop.run_until_complete(self._finish_all(numbers, started, groups))
        result.values.extend(self._checked(n, output, groups) for n, output in zip(numbers, started, strict=True))
        for name, values in (entry for metrics in logged for entry in metrics.items()):
            # A function may log once for each completion, and its call still weighs no more than its size.
            mean = Mean.pooled(Mean(value, 1) for value in values)
            result.metrics.setdefault(name, []).append(Mean(mean.value, count))
        return result

    def _load(self, entry: RewardFunc, tokens: Mapping[str, str]) -> Callable[..., Any]:
        if service := service_of(entry):
            from rloom.rewards.server import HttpReward  # its HTTP client is slow to import

            return HttpReward(service, self._columns, tokens.get(service.token_env))
        assert not isinstance(entry, RewardService)
        return load_function(entry, self._sources, self._key)

    def _arguments_of(self, function: Callable[..., Any]) -> list[str]:
        offered = [*self._provided, *self._columns]
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        required = [p.name for p in named if p.default is p.empty]
        if partial := self._partial_columns.intersection(required):
            raise UserError(
                f"The reward function `{name_of(function)}` needs `{min(partial)}`, but only one of the training and "
                "the held-out data has that column. Add it to the other."
            )
        if missing := [name for name in required if name not in offered]:
            raise UserError(
                f"The reward function `{name_of(function)}` needs `{missing[0]}`, but it can be given only "
                f"{', '.join(offered)}. Map a column to it (`columns: {{{missing[0]}: NAME}}`) or, if it makes a "
                "reward function, write `{name: ..., kwargs: {...}}`."
            )
        if check := getattr(function, "check_setup", None):  # what a ready-made reward needs beyond its signature
            check(self._columns)
        return offered if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in named]

    def _start(
        self,
        number: int,
        groups: Sequence[Group],
        state: TrainerState,
        columns: dict[str, list[Any]],
        metrics: dict[str, list[float]],
    ) -> Any:
        """Call a function. What it logs goes into `columns` and `metrics`."""
        samples = [(group.prompt, completion) for group in groups for completion in group.completions]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if not _yields_its_values(values):
                raise TypeError(f"log_extra({column!r}) got a {type(values).__name__}, and takes a list of values")
            if len(values) != len(samples):
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {len(samples)} completions")
            columns[column] = list(values)

        # Copies, so that a function that edits its arguments misleads no other.
        arguments = {name: [copy.deepcopy(p.columns.get(name)) for p, _ in samples] for name in self._columns} | {
            "prompts": [copy.deepcopy(completion.prompt_content(prompt)) for prompt, completion in samples],
            "completions": [_as_argument(prompt, completion) for prompt, completion in samples],
            "completion_ids": [
                _after_prompt(c, c.token_ids) if len(c.token_ids) or not c.text else None for _, c in samples
            ],
            "completions_with_special_tokens": [c.with_special_tokens or c.text for _, c in samples],
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
        }
        try:
            if "completion_mask" in self._provided:
                arguments["tool_schemas"] = [copy.deepcopy(prompt.variables.get("tools", [])) for prompt, _ in samples]
                arguments["completion_mask"] = [
                    c.episode and _after_prompt(c, c.episode.mask.astype(int)) for _, c in samples
                ]
            if "environments" in self._provided and "environments" in self._argument_names[number]:
                states = (c.episode and c.episode.environment for _, c in samples)
                arguments["environments"] = [state and state.restore() for state in states]
            given = {name: value for name, value in arguments.items() if name in self._argument_names[number]}
            output = self._functions[number](**given)
            # A generator's code runs only now, and its errors are the function's.
            return list(output) if isinstance(output, Iterator) and not inspect.isawaitable(output) else output
        except UserError as error:
            name = self.infos[number].name
            raise UserError(
                f"The reward function `{name}` refuses {name_rows(groups)}. {redacted(str(error))}"
            ) from None
        except (Exception, SystemExit) as error:
            raise self._failure(number, groups, f"raised:\n{users_traceback(error)}{_left_out(groups)}") from None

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
            raise self._failure(number, groups, f"raised:\n{users_traceback(error)}{_left_out(groups)}") from None

    def _checked(self, number: int, output: Any, groups: Sequence[Group]) -> PerSample:
        count = sum(len(group.completions) for group in groups)
        try:
            if not _yields_its_values(output):
                raise TypeError
            values = np.array([_as_reward(value) for value in output])
        except (TypeError, ValueError, RuntimeError, OverflowError):
            shown = " ".join(redacted(repr(output))[:80].split())
            problem = (
                f"returned the {type(output).__name__} {shown}. It must return a list of numbers, one for each "
                "completion, with None for no opinion."
            )
            raise self._failure(number, groups, problem) from None
        if len(values) != count:
            raise self._failure(number, groups, f"returned {len(values)} rewards for {count} completions.")
        if np.isinf(values).any():
            raise self._failure(number, groups, "returned an infinite reward. Return a finite number, or None.")
        return by_group(groups, values)

    def _failure(self, number: int, groups: Sequence[Group], problem: str) -> RunError:
        return RunError(f"The reward function `{self.infos[number].name}`, on {name_rows(groups)}, {problem}")


def _as_argument(prompt: Prompt, completion: Completion) -> Content:
    """Return a completion in the form of its prompt: text or messages."""
    if isinstance(prompt.content, str):
        return completion.text
    is_text = completion.with_special_tokens is not None and completion.episode is None  # as a sample is in TRL
    content = completion.text if is_text else completion.content
    return [{"role": "assistant", "content": content}] if isinstance(content, str) else copy.deepcopy(content)


def _after_prompt(completion: Completion, values: NDArray[Any]) -> list[Any]:
    return values[completion.episode.start if completion.episode else 0 :].tolist()


def _left_out(groups: Sequence[Group]) -> str:
    """Name the attributes that the copies of these episodes' environments lack, for an error message."""
    states = (c.episode.environment for group in groups for c in group.completions if c.episode)
    names = ", ".join(sorted({name for state in states if state for name in state.left_out}))
    return names and f"\n`environments` holds copies, which lack {names}. Use `get_reward` for those."


def _yields_its_values(collection: Any) -> bool:
    """Whether iterating gives values in order. A table yields its labels, a mapping its keys and bytes their codes."""
    is_table = hasattr(collection, "columns")
    return not (is_table or isinstance(collection, str | bytes | bytearray | Mapping | Set))


def _as_reward(value: Any) -> float:
    # `float` would read digits in a text, and drop the imaginary part of NumPy's complex numbers.
    if isinstance(value, str | bytes | bytearray | np.complexfloating):
        raise TypeError
    return math.nan if value is None else float(value)
