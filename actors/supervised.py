"""The coordinator's handle on a job with one role, which learns from given rows in one call a step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from actors.trained import TrainedRoles
from cluster.group import WorkerGroup
from rloom.config.roles import settle_trained

Row = TypeVar("Row")


class SupervisedRoles(TrainedRoles, Generic[Row]):
    role: ClassVar[str]

    def __init__(self, setup: Any, groups: Mapping[str, WorkerGroup]) -> None:
        super().__init__(setup.config, groups, self.role, setup.longest_text)
        self.config = settle_trained(self.config, self.role, self.hardware[self.role])
        self.setup = replace(setup, config=self.config)

    def learn(self, rows: Sequence[Row]) -> dict[str, float]:
        metrics = self.trained.call("learn", rows).get()[0]
        self.steps_learned += 1
        return metrics
