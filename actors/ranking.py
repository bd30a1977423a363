"""The actor that trains a reward model, and the coordinator's handle on its ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from actors.learning import TrainedActor
from actors.starting import Workers, start_roles
from actors.supervised import SupervisedRoles
from rloom.config.reward import RewardConfig
from rloom.records import Ranking

if TYPE_CHECKING:  # it imports torch, and a worker has to set its environment first
    from rloom.ranking.setup import Setup


class RankingActor(TrainedActor):
    def load(self, setup: "Setup") -> str | None:
        """Returns why a causal model is not on the fast route, if it is not."""
        from rloom.ranking.learner import Learner

        self.trainee = self._learner = Learner(setup, self.ranks)
        return self._learner.model.slow_route

    def learn(self, rows: Sequence[Ranking]) -> dict[str, float]:
        return self._learner.learn(rows)

    def score(self, rows: Sequence[Ranking]) -> NDArray[np.float64]:
        return self._learner.model.measure([row.texts for row in rows])


def start_workers(config: RewardConfig, longest: int | None = None) -> Workers:
    return start_roles(config, {"reward": RankingActor}, longest=longest)


class RankingRoles(SupervisedRoles[Ranking]):
    role = "reward"
    config: RewardConfig
    setup: "Setup"

    def score(self, rows: Sequence[Ranking]) -> NDArray[np.float64]:
        """One score for each text, through all rows."""
        return np.sum(self.trained.call("score", rows).get(), axis=0)
