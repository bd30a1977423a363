"""The actors that score, for a reward model or for Python functions, and the coordinator's handle on them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.group import CallTimeout, Pending, WorkerGroup, gather
from cluster.worker import TorchWorker, Worker
from rloom import records
from rloom.config.scoring import RewardFunc, ScoringConfig, service_of
from rloom.records import Group, PerSample, join_shards
from rloom.rewards.functions import (
    TRUNCATED,
    FunctionInfo,
    FunctionScores,
    Mean,
    ModelScores,
    RewardFunctions,
    Scores,
    TrainerState,
    mix,
    timed_out,
)
from rloom.rewards.lookup import sources_of

if TYPE_CHECKING:
    from actors.rollout import Rollout
    from rloom.algorithms.rl.setup import EvalRewardSetup, Setup
    from rloom.evaluation.setup import Setup as InferenceSetup

# Async functions time themselves out, which names the slow one. This wait is for one that blocks its event loop.
_GRACE_SECONDS = 5.0


class RewardActor(TorchWorker):
    """One rank of a frozen reward model, for the training reward or for the held-out reward."""

    def load(self, setup: Setup | EvalRewardSetup | InferenceSetup) -> str | None:
        """Load the model. Returns why it is not packed, if it is not."""
        from rloom.rewards.scorer import Scorer

        assert setup.reward_model is not None
        with self.using_device():
            self._scorer = Scorer(setup.reward_model, setup.config.reward, setup.config.token_budget, self.ranks)
        return self._scorer.model.fallback_reason

    def score(self, *shards: list[Group]) -> ModelScores:
        with self.using_device():
            return self._scorer.score(join_shards(shards))


class FunctionActor(Worker):
    """A worker that runs Python reward functions."""

    def load(
        self,
        entries: list[RewardFunc],
        columns: dict[str, bool],
        timeout: float,
        tokens: dict[str, str],
        sources: dict[str, bytes],
        key: str,
    ) -> list[FunctionInfo]:
        """Import the reward functions, and describe each."""
        self._functions = RewardFunctions(entries, columns, timeout, tokens, sources, key)
        return self._functions.infos

    def score(self, numbers: list[int], share: slice, state: TrainerState, *shards: list[Group]) -> FunctionScores:
        """Call the functions with the indices `numbers` on this worker's `share` of the groups."""
        return self._functions.call(numbers, join_shards(shards)[share], state)


class Rewards:
    """The coordinator's handle on all rewards of a run, or on all of its held-out rewards."""

    def __init__(
        self, config: ScoringConfig, columns: dict[str, bool], model: WorkerGroup | None, functions: WorkerGroup | None
    ) -> None:
        self._config, self._model, self._functions = config, model, functions
        self._columns = columns
        # Read once, so that a worker that is replaced runs the same code, however the files have changed since.
        self._sources = sources_of(config.reward_funcs)
        self._infos = self.load() if functions is not None else []
        model_name = [PurePosixPath(config.reward_model_name_or_path or "").name] if model is not None else []
        self.names = _distinct(model_name + [info.name for info in self._infos])
        # A plain function gets a call of its own, so that a time-out can name it. The async ones share one.
        concurrent = [number for number, info in enumerate(self._infos) if info.is_async]
        self._calls = [[number] for number, info in enumerate(self._infos) if not info.is_async]
        self._calls += [concurrent] if concurrent else []

    def load(self) -> list[FunctionInfo]:
        """Import the reward functions, in their workers."""
        assert self._functions is not None
        config = self._config
        # As an argument, a token reaches the workers without showing in a runtime environment or in Ray's logs.
        variables = [service.token_env for service in map(service_of, config.reward_funcs) if service]
        tokens = {name: os.environ[name] for name in variables if name in os.environ}
        arguments = config.reward_funcs, self._columns, config.reward_timeout, tokens, self._sources
        return self._functions.call(FunctionActor.load, *arguments, f"{config.role}_funcs").get()[0]

    def score(self, rollout: Rollout, state: TrainerState) -> Scores:
        """Score a rollout and combine the rewards. The reward model and the functions work at the same time."""
        model_call = self._model.call(RewardActor.score, *rollout.shards) if self._model is not None else None
        values, columns, means = self._run_functions(rollout, state) if self._functions is not None else ([], {}, {})
        metrics = {name: mean.value for name, mean in means.items()}
        sizes = {name: mean.completions for name, mean in means.items()}
        if model_call is not None:
            shares = model_call.get()
            values.insert(0, np.sum([share.values for share in shares], axis=0))
            metrics[TRUNCATED] = sum(share.truncated for share in shares)
        total = mix(values, records.ended(rollout.groups), self._config)
        return Scores(total, dict(zip(self.names, values, strict=True)), columns, metrics, sizes)

    def _run_functions(
        self, rollout: Rollout, state: TrainerState
    ) -> tuple[list[PerSample], dict[str, list[Any]], dict[str, Mean]]:
        assert self._functions is not None
        count, starts = len(rollout.groups), np.cumsum([0, *(len(group.completions) for group in rollout.groups)])
        workers = min(len(self._functions), count)
        shares = [slice(rank * count // workers, (rank + 1) * count // workers) for rank in range(workers)]
        values = np.full((len(self._infos), count, np.diff(starts).max()), np.nan)
        columns: dict[str, list[Any]] = {}
        logged: dict[str, list[Mean]] = {}
        for numbers in self._calls:
            pending = gather(
                worker.call(FunctionActor.score, numbers, share, state, *rollout.shards)
                for worker, share in zip(self._functions, shares, strict=False)
            )
            for share, result in zip(shares, self._wait(pending, numbers, rollout.groups, shares), strict=True):
                values[numbers, share, : result.values[0].shape[1]] = result.values
                for name, cells in result.columns.items():
                    column = columns.setdefault(name, [None] * starts[-1])
                    column[starts[share.start] : starts[share.stop]] = cells
                for name, means in result.metrics.items():
                    logged.setdefault(name, []).extend(means)
        return list(values), columns, {name: Mean.pooled(means) for name, means in logged.items()}

    def _wait(
        self, pending: Pending[FunctionScores], numbers: list[int], groups: Sequence[Group], shares: list[slice]
    ) -> list[FunctionScores]:
        limit = self._config.reward_timeout
        try:
            return pending.get(limit + (_GRACE_SECONDS if self._infos[numbers[0]].is_async else 0))
        except CallTimeout as timeout:
            names = "` or `".join(self._infos[number].name for number in numbers)
            raise timed_out(names, limit, groups[shares[timeout.indices[0]]]) from None


def _distinct(names: list[str]) -> list[str]:
    """Make the names unique by numbering the repeats."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return numbered
