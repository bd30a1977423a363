"""The actor that fine-tunes a policy on examples, and the coordinator's handle on its ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actors.learning import TrainedActor
from actors.starting import Workers, start_roles
from actors.supervised import SupervisedRoles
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


class SftRoles(SupervisedRoles[Passage]):
    role = "policy"
    config: SftConfig
    setup: "Setup"

    def surprise(self, passages: Sequence[Passage]) -> float:
        return self.trained.call("surprise", passages).get()[0]
