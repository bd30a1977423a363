"""The actors that score: one kind for a reward model or a judge model, one for Python functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cluster.worker import TorchWorker, Worker
from rloom.config.scoring import RewardFunc
from rloom.records import Group, join_shards
from rloom.rewards.functions import FunctionInfo, RewardFunctions, TrainerState
from rloom.rewards.scores import FunctionScores, ModelScores

if TYPE_CHECKING:
    from rloom.inference.setup import Setup as InferenceSetup
    from rloom.rloo.setup import JudgeSetup, Setup


class RewardActor(TorchWorker):
    def load(self, setup: Setup | JudgeSetup | InferenceSetup) -> str | None:
        from rloom.rewards.scorer import Scorer

        assert setup.reward_model is not None
        with self.taking_turn():
            self._scorer = Scorer(setup.reward_model, setup.config.reward, setup.config.token_budget, self.ranks)
        return self._scorer.model.slow_route

    def score(self, *shards: list[Group]) -> ModelScores:
        with self.taking_turn():
            return self._scorer.score(join_shards(shards))


class FunctionActor(Worker):
    def load(
        self,
        entries: list[RewardFunc],
        columns: dict[str, bool],
        timeout: float,
        tokens: dict[str, str],
        sources: dict[str, bytes],
        key: str,
    ) -> list[FunctionInfo]:
        self._functions = RewardFunctions(entries, columns, timeout, tokens, sources, key)
        return self._functions.infos

    def score(self, numbers: list[int], share: slice, state: TrainerState, *shards: list[Group]) -> FunctionScores:
        return self._functions.call(numbers, join_shards(shards)[share], state)
