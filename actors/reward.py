"""The actors that score, for a reward model or for Python functions, and the coordinator's handle on them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from cluster.group import CallTimeout, Pending, WorkerGroup, gather
from cluster.worker import TorchWorker, Worker
from rloom import records
from rloom.config.scoring import RewardFunc, ScoringConfig, service_of
from rloom.engine.dispatch import text_shares
from rloom.episodes.toolbox import Toolbox
from rloom.records import Completion, Group, PerSample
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
from rloom.rewards.lookup import load_function, sources_of

if TYPE_CHECKING:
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

    def score(self, groups: list[Group]) -> ModelScores:
        with self.using_device():
            return self._scorer.score(groups)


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
        toolbox: Toolbox | None,
    ) -> list[FunctionInfo]:
        """Import the reward functions, and describe each. Copies of environments need their classes too."""
        for environment in toolbox.environments.values() if toolbox else ():
            load_function(environment.factory, sources, "environment_factory")
        self._functions = RewardFunctions(entries, columns, timeout, tokens, sources, key, toolbox is not None)
        return self._functions.infos

    def score(self, numbers: list[int], state: TrainerState, groups: Sequence[Group]) -> FunctionScores:
        """Call the functions with the indices `numbers` on this worker's share of the groups."""
        return self._functions.call(numbers, groups, state)


class Rewards:
    """The coordinator's handle on all rewards of a run, or on all of its held-out rewards."""

    def __init__(
        self,
        config: ScoringConfig,
        columns: dict[str, bool],
        model: WorkerGroup | None,
        functions: WorkerGroup | None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self._config, self._model, self._functions = config, model, functions
        self._columns, self._toolbox = columns, toolbox
        self._environments = toolbox.reward_names if toolbox and config.role == "reward" else []
        factories = [environment.factory for environment in toolbox.environments.values()] if toolbox else []
        # Read once, so that a worker that is replaced runs the same code, however the files have changed since.
        self._sources = sources_of([*config.reward_funcs, *factories])
        self._infos = self.load() if functions is not None else []
        model_name = [PurePosixPath(config.reward_model_name_or_path or "").name] if model is not None else []
        self.names = _distinct(model_name + [info.name for info in self._infos] + self._environments)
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
        return self._functions.call(FunctionActor.load, *arguments, f"{config.role}_funcs", self._toolbox).get()[0]

    def score(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        """Score the groups and combine the rewards. An episode whose environment has failed is shown to none."""
        real = records.every_sample(groups)
        scorable = real & ~records.failed(groups)
        if (scorable == real).all():
            return self._score(groups, state)
        if not scorable.any():
            return Scores(np.full(real.shape, np.nan), {name: np.full(real.shape, np.nan) for name in self.names})
        left = [replace(group, completions=tuple(c for c in group.completions if not c.has_failed)) for group in groups]
        left = [group for group in left if group.completions]
        return self._score(left, state).spread(records.every_sample(left), scorable)

    def _score(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        """The reward model and the functions work at the same time."""
        wait_for_model = self._start_model(groups) if self._model is not None else None
        values, columns, means = self._run_functions(groups, state) if self._functions is not None else ([], {}, {})
        metrics = {name: mean.value for name, mean in means.items()}
        sizes = {name: mean.completions for name, mean in means.items()}
        if wait_for_model is not None:
            scores = wait_for_model()
            values.insert(0, scores.values)
            metrics[TRUNCATED] = scores.truncated
        values += [self._of_environment(name, groups) for name in self._environments]
        unscored = records.by_group(groups, np.nan)  # distillation may have no reward
        total = mix(values, records.ended(groups), self._config) if values else unscored
        return Scores(total, dict(zip(self.names, values, strict=True)), columns, metrics, sizes)

    def _of_environment(self, class_name: str, groups: Sequence[Group]) -> PerSample:
        """Return what `get_reward` gave for the episodes of one class of environment."""
        assert self._toolbox is not None
        environments = [self._toolbox.environment_of(group.prompt.columns) for group in groups]
        rewards = [
            completion.episode.reward
            if completion.episode and environment and environment.class_name == class_name
            else None
            for group, environment in zip(groups, environments, strict=True)
            for completion in group.completions
        ]
        return records.by_group(groups, np.array(rewards, float))

    def _start_model(self, groups: Sequence[Group]) -> Callable[[], ModelScores]:
        """Send each rank of the reward model its share. Returns a function that waits for all scores."""
        assert self._model is not None
        shares = text_shares(groups, len(self._model))
        texts = [[_texts_of(groups[number], run) for number, run in share] for share in shares]
        pending = self._model.scatter(RewardActor.score, texts)

        def wait() -> ModelScores:
            values, results = np.full(records.every_sample(groups).shape, np.nan), pending.get()
            for share, result in zip(shares, results, strict=True):
                for (number, run), row in zip(share, result.values, strict=True):
                    values[number, run] = row[: run.stop - run.start]
            return ModelScores(values, sum(result.truncated for result in results))

        return wait

    def _run_functions(
        self, groups: Sequence[Group], state: TrainerState
    ) -> tuple[list[PerSample], dict[str, list[Any]], dict[str, Mean]]:
        assert self._functions is not None
        count, starts = len(groups), np.cumsum([0, *(len(group.completions) for group in groups)])
        workers = min(len(self._functions), count)
        shares = [slice(rank * count // workers, (rank + 1) * count // workers) for rank in range(workers)]
        values = np.full((len(self._infos), count, np.diff(starts).max()), np.nan)
        columns: dict[str, list[Any]] = {}
        logged: dict[str, list[Mean]] = {}
        for numbers in self._calls:
            pending = gather(
                worker.call(FunctionActor.score, numbers, state, groups[share])
                for worker, share in zip(self._functions, shares, strict=False)
            )
            for share, result in zip(shares, self._wait(pending, numbers, groups, shares), strict=True):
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


def _texts_of(group: Group, samples: slice) -> Group:
    """Return some samples of a group, with only what a reward model reads."""
    no_tokens, no_logprobs = np.empty(0, np.int32), np.empty(0, np.float32)
    completions = (
        Completion(
            no_tokens,
            c.text,
            c.ended,
            no_logprobs,
            c.messages,
            episode=c.episode and replace(c.episode, environment=None),
        )
        for c in group.completions[samples]
    )
    return Group(group.position, replace(group.prompt, token_ids=no_tokens, columns={}), tuple(completions))


def _distinct(names: list[str]) -> list[str]:
    """Make the names unique by numbering the repeats."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return numbered
