"""GRPO's advantages. The coordinator computes them once for all ranks, as the scores of each group come.

Arrays are [groups, samples], where NaN marks an unscored sample.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.errors import RunError, UserError
from rloom.records import Group, PerSample
from rloom.rewards.functions import Scores, name_rows
from rloom.rewards.lookup import find_function, name_of, users_traceback

_EPSILON = 1e-4
_MORE = ("prompt", "lengths", "ended", "rewards_by_name")  # what a function may take beside the rewards

Rewards = NDArray[np.float64]  # of one group


def is_flat(rewards: Rewards) -> bool:
    """Whether a group's scores are all equal. No mean or spread is tested, since rounding would get through."""
    return len(np.unique(rewards[~np.isnan(rewards)])) < 2


def centred(rewards: Rewards, **_: Any) -> Rewards:
    """R - the group's mean."""
    return rewards * 0 if is_flat(rewards) else rewards - np.nanmean(rewards)


def standardised(rewards: Rewards, **_: Any) -> Rewards:
    """(R - the group's mean) / (its sample standard deviation + 1e-4)."""
    return centred(rewards) / (_std(rewards) + _EPSILON)


def standardised_by_reward(
    rewards: Rewards, rewards_by_name: dict[str, Rewards], weights: Sequence[float] | None = None, **_: Any
) -> Rewards:
    """The weighted sum of the rewards, each standardised in its group."""
    each = np.stack([standardised(values) for values in rewards_by_name.values()], axis=-1)
    return np.where(np.isnan(rewards), np.nan, np.nansum(each * np.array(weights or 1.0), axis=-1))


def step_scale(scores: PerSample, advantages: PerSample, config: GrpoConfig) -> float:
    """Return the factor on a whole step's advantages. Those that it standardises have mean 0 already."""
    if config.multi_objective_aggregation == "normalize_then_sum":
        return 1 / (_std(advantages) + _EPSILON)
    return 1 / (_std(scores) + _EPSILON) if config.scale_rewards == "batch" else 1.0


def flat_groups(scores: Scores, config: RlooConfig) -> NDArray[np.bool_]:
    """Whether each group has nothing to compare: equal scores or, where each reward counts apart, equal rewards."""
    tables = [scores.total]
    if isinstance(config, GrpoConfig) and config.multi_objective_aggregation == "normalize_then_sum":
        weights = config.weights_of(len(scores.by_reward))
        tables = [table for table, weight in zip(scores.by_reward.values(), weights, strict=True) if weight]
    return np.array([all(is_flat(table[group]) for table in tables) for group in range(len(scores.total))])


class AdvantageFunction:
    """The run's function from a group's rewards to its advantages, built in or the user's."""

    def __init__(self, config: GrpoConfig) -> None:
        self._config, function = config, config.advantage_func
        if function is None:
            by_reward = config.multi_objective_aggregation == "normalize_then_sum"
            function = standardised if config.scale_rewards == "group" else centred
            function = standardised_by_reward if by_reward else function
        self._function: Callable[..., Any] = (
            find_function(function, "advantage_func") if isinstance(function, str) else function
        )
        parameters = list(inspect.signature(self._function).parameters.values())[1:]
        offered = (*_MORE, "weights")
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise UserError(f"`advantage_func` needs `{missing[0]}`, but beside the rewards it gets only {offered}.")
        self._names = offered if takes_all else [p.name for p in named if p.name in offered]

    def __call__(self, groups: Sequence[Group], scores: Scores, kept: NDArray[np.bool_]) -> PerSample:
        """Return the kept groups' advantages, before `step_scale`. That of any other or unscored sample is NaN."""
        advantages = np.full_like(scores.total, np.nan)
        for number in np.flatnonzero(kept).tolist():
            advantages[number] = self._of_group(number, groups[number], scores)
        return advantages

    def _of_group(self, number: int, group: Group, scores: Scores) -> Rewards:
        rewards = scores.total[number]
        more = {
            "prompt": group.prompt.content,
            "lengths": np.array([completion.length for completion in group.completions]),
            "ended": np.array([completion.ended for completion in group.completions]),
            "rewards_by_name": {name: values[number].copy() for name, values in scores.by_reward.items()},
            "weights": self._config.reward_weights and self._config.weights_of(len(scores.by_reward)),
        }
        place = f"The advantage function `{name_of(self._function)}`, on {name_rows([group])},"
        try:
            advantages = np.array(self._function(rewards.copy(), **{name: more[name] for name in self._names}), float)
        except Exception as error:
            raise RunError(f"{place} failed:\n{users_traceback(error)}") from None
        if advantages.shape != rewards.shape or not np.isfinite(advantages[~np.isnan(rewards)]).all():
            raise RunError(
                f"{place} returned {advantages} for the rewards {rewards}. It must return one number for each, which "
                "is finite unless the reward is NaN."
            )
        return np.where(np.isnan(rewards), np.nan, advantages)


def _std(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return math.sqrt(known.var(ddof=1)) if len(known) > 1 else 0.0
