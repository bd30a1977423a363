"""The actor that fine-tunes a policy on examples, and the coordinator's handle on its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from actors.learning import TrainedActor
from actors.starting import Workers, start_roles
from actors.trained import TrainedRoles
from cluster.group import WorkerGroup
from rloom.config.roles import settle_trained
from rloom.config.sft import SftConfig
from rloom.records import Passage

if TYPE_CHECKING:  # it imports torch, and a worker has to set its environment first
    from rloom.sft.setup import Setup


class SftActor(TrainedActor):
    def load(self, setup: "Setup") -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.sft.learner import Learner

        self.trainee = self._learner = Learner(setup, self.ranks)
        return self._learner.slow_route

    def learn(self, passages: Sequence[Passage]) -> dict[str, float]:
        return self._learner.learn(passages)

    def surprise(self, passages: Sequence[Passage]) -> float:
        return self._learner.surprise(passages)


def start_workers(config: SftConfig, longest: int | None = None) -> Workers:
    return start_roles(config, {"policy": SftActor}, longest=longest)


class SftRoles(TrainedRoles):
    config: SftConfig
    setup: "Setup"

    def __init__(self, setup: "Setup", groups: Mapping[str, WorkerGroup]) -> None:
        super().__init__(setup.config, groups, trained="policy")
        self.config = settle_trained(setup.config, "policy", self.hardware["policy"])
        self.setup = replace(setup, config=self.config)

    def learn(self, passages: Sequence[Passage]) -> dict[str, float]:
        metrics = self.trained.call("learn", passages).get()[0]
        self.steps_learned += 1
        return metrics

    def surprise(self, passages: Sequence[Passage]) -> float:
        return self.trained.call("surprise", passages).get()[0]
