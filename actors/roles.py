"""The coordinator's handle on the roles of an RLOO run: starting them, and one method for each thing they do."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from actors.models import TrainedRoles
from actors.policy import PolicyActor
from actors.reference import ReferenceActor
from actors.reward import FunctionActor, RewardActor
from actors.rollout import Dedicated, InPlace
from actors.sampler import RolloutActor
from actors.scoring import Rewards, Rollout
from actors.starting import Workers, start_roles
from cluster.group import Pending, WorkerGroup
from rloom.config.rloo import RlooConfig
from rloom.config.roles import settle_roles
from rloom.records import PerSample, Prompt
from rloom.rewards.scores import Scores
from rloom.rloo.lesson import Lesson
from rloom.rloo.setup import Setup
from rloom.sampling.stream import Stream

_ACTORS = {
    "policy": PolicyActor,
    "reference": ReferenceActor,
    "reward": RewardActor,
    "rollout": RolloutActor,
    "reward_funcs": FunctionActor,
}


def start_workers(setup: Setup) -> Workers:
    """The actors that the run needs, as yet without models."""
    needed = {"policy": True, "reference": setup.reference, "reward": setup.reward_model}
    needed["rollout"] = bool(setup.config.rollout.workers)
    actors = {role: kind for role, kind in _ACTORS.items() if needed.get(role, setup.config.reward_funcs)}
    return start_roles(setup.config, actors, setup.config.prompts_per_step, setup.longest_sequence)


class Roles(TrainedRoles):
    config: RlooConfig
    setup: Setup

    def __init__(self, setup: Setup, groups: Mapping[str, WorkerGroup]) -> None:
        """Settles the config for the devices that the workers got, and imports the reward functions."""
        super().__init__(groups, trained="policy")
        self.config = settle_roles(setup.config, self.hardware)
        self.setup = setup.with_config(self.config)
        self._policy = groups["policy"]
        self._reference = self._policy if setup.shares_reference else groups.get("reference")
        self.score = Rewards(self.config, setup.columns, groups.get("reward"), groups.get("reward_funcs")).score
        samplers = groups.get("rollout")
        self._sleeps = self.config.rollout.sleeps(self._shares_gpus("rollout"), self.config.max_staleness)
        self.rollouts = (
            Dedicated(self.config, self._policy, samplers, self._sleeps)
            if samplers
            else InPlace(self.config, self._policy)
        )
        self._learning = Pending([], [])

    def load_models(self, run_file: Path) -> None:
        super().load_models(run_file)
        self.rollouts.connect()

    def _setups(self) -> list[dict[str, object]]:
        [setups] = super()._setups()
        if self.config.rollout.engine == "native":
            return [setups]
        from rloom.rloo.vllm import vllm_setup

        del setups["rollout"]
        own: dict[str, object] = {"rollout": vllm_setup(self.setup, self.hardware["rollout"].cuda, self._sleeps)}
        # vLLM measures the free memory as it starts, and has to be asleep before the others fill its GPU.
        return [own, setups] if self._shares_gpus("rollout") else [setups | own]

    def _shares_gpus(self, role: str) -> bool:
        on_gpus = [info for info in self.workers if info.device != "cpu"]
        others = {(info.node, info.device) for info in on_gpus if info.role != role}
        return any((info.node, info.device) in others for info in on_gpus if info.role == role)

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream) -> Rollout:
        """With the policy's present weights."""
        return self.rollouts.sample(prompts, samples, stream, self.steps_learned)

    def start_reference(self, rollout: Rollout) -> Callable[[], PerSample | None]:
        """Sets the reference to work. The result waits for its log-probs, or gives None if there is no reference."""
        if self._reference is None:
            return lambda: None
        pending = self._reference.call("reference_logprobs", *rollout.shards)
        # A policy that is its own reference does this after the parts that it has, and may fail in those.
        watched = pending + self._learning if self._reference is self._policy else pending
        return lambda: np.sum(watched.get()[: len(pending.refs)], axis=0)

    def logprobs(self, rollout: Rollout) -> PerSample:
        return np.sum(self._policy.call("logprobs", *rollout.shards).get(), axis=0)

    def start_learning(self, rollout: Rollout, scores: Scores, reference: PerSample | None) -> None:
        """Hands the policy a part of the step, and does not wait."""
        step_size = self.config.prompts_per_step * self.config.num_generations
        self._learning += self._policy.call("take", scores.total, reference, step_size, *rollout.shards)

    def update(self) -> Lesson:
        """Only if all parts went well: a rank that failed in one would otherwise update without it."""
        learning, self._learning = self._learning, Pending([], [])
        learning.get()
        lessons = self._policy.call("update").get()
        self.steps_learned += 1
        return lessons[0]
