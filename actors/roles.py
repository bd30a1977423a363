"""The coordinator's handle on the roles of an RLOO run: starting them, and one method for each thing they do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import ray

from actors.models import ModelRoles
from actors.policy import PolicyActor
from actors.reference import ReferenceActor
from actors.reward import FunctionActor, RewardActor
from actors.scoring import Rewards, Rollout
from cluster.group import WorkerGroup
from cluster.launch import cluster_supply, launch
from cluster.placement import Request, plan_placement
from rloom.config.rloo import RlooConfig
from rloom.config.roles import settle_roles
from rloom.records import PerSample, Prompt, join_shards
from rloom.rewards.scores import Scores
from rloom.rloo.lesson import Lesson
from rloom.rloo.setup import Setup
from rloom.sampling.stream import Stream

_ACTORS = {"policy": PolicyActor, "reference": ReferenceActor, "reward": RewardActor, "reward_funcs": FunctionActor}
_MOST_FUNCTION_WORKERS = 8


@contextmanager
def start_workers(setup: Setup) -> Iterator[dict[str, WorkerGroup]]:
    """The actors that the run needs, as yet without models."""
    config, supply = setup.config, cluster_supply()
    needed = {"policy": True, "reference": setup.reference is not None, "reward": setup.reward_model is not None}
    roles = {name: getattr(config, name) for name in needed if needed[name]}
    requests = {name: Request(role.workers, role.gpus_per_worker) for name, role in roles.items()}
    if config.reward_funcs:
        fitted = max(1, min(int(supply.cpus), config.prompts_per_step, _MOST_FUNCTION_WORKERS))
        requests["reward_funcs"] = Request(config.reward_func_workers or fitted, gpus_per_worker=0)
    with launch(plan_placement(requests, supply, config.placement), _ACTORS, config.placement_timeout) as groups:
        yield groups


class Roles(ModelRoles):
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

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream) -> Rollout:
        sampling = self._policy.call("sample", ray.put(prompts), samples, stream)
        return Rollout(join_shards(sampling.get()), sampling.refs)

    def start_reference(self, rollout: Rollout) -> Callable[[], PerSample | None]:
        """Sets the reference to work. The result waits for its log-probs, or gives None if there is no reference."""
        if self._reference is None:
            return lambda: None
        pending = self._reference.call("reference_logprobs", *rollout.shards)
        return lambda: np.sum(pending.get(), axis=0)

    def logprobs(self, rollout: Rollout) -> PerSample:
        return np.sum(self._policy.call("logprobs", *rollout.shards).get(), axis=0)

    def learn(self, rollout: Rollout, scores: Scores, reference: PerSample | None) -> Lesson:
        lessons = self._policy.call("learn", scores.total, reference, *rollout.shards).get()
        self.steps_learned += 1
        return lessons[0]
