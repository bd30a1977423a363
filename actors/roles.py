"""The coordinator's handle on the roles of an RLOO run: starting them, and one method for each thing they do."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import ray

from actors.policy import PolicyActor
from actors.reference import ReferenceActor
from actors.reward import FunctionActor, RewardActor
from actors.scoring import Rewards, Rollout
from cluster.group import Pending, WorkerGroup
from cluster.launch import cluster_supply, launch
from cluster.placement import Request, plan_placement
from cluster.worker import WorkerInfo
from rloom.config.roles import Hardware, settle_roles
from rloom.errors import RunError, UserError
from rloom.records import PerSample, Prompt, join_shards
from rloom.rewards.scores import Scores
from rloom.rloo.lesson import Lesson
from rloom.rloo.setup import Setup
from rloom.sampling.stream import Stream

log = logging.getLogger("rloom.roles")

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


class Roles:
    def __init__(self, setup: Setup, groups: Mapping[str, WorkerGroup]) -> None:
        """Settles the config for the devices that the workers got, and imports the reward functions."""
        self._models = {name: group for name, group in groups.items() if name != "reward_funcs"}
        self.config = settle_roles(setup.config, {name: _hardware(name, g) for name, g in self._models.items()})
        self.workers: list[WorkerInfo] = [info for group in groups.values() for info in group.infos]
        self._setup = setup.with_config(self.config)
        self.steps_learned = 0
        self._policy = groups["policy"]
        self._reference = self._policy if setup.shares_reference else groups.get("reference")
        self.score = Rewards(self.config, setup.columns, groups.get("reward"), groups.get("reward_funcs")).score

    def load_models(self, run_file: Path) -> None:
        """`run_file` is a file of the run's folder, where the policy will have to write its weights."""
        if not self._policy.call_each("can_see", lambda rank: (run_file,), ranks=1).get()[0]:
            raise UserError(
                f"The worker {self._policy.infos[0]} cannot see {run_file.parent}. "
                "Set `output_dir` to a folder that all nodes share."
            )
        for name, group in self._models.items():
            devices = ", ".join(sorted({info.device for info in group.infos}))
            log.info("%s: %d x ZeRO-%d on %s", name, len(group), getattr(self.config, name).zero_stage, devices)
        loading = {name: group.call("load", self._setup) for name, group in self._models.items()}
        sum(loading.values(), Pending([], [])).get()
        for name, pending in loading.items():
            slow_routes = pending.get()
            if len({route is None for route in slow_routes}) > 1:  # they would cut their micro-batches differently
                raise RunError(f"The {name} ranks disagree on whether the model can be packed: {slow_routes}")
            if slow_routes[0]:
                log.warning("The %s %s. That is slower, and as exact.", name, slow_routes[0])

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

    def export(self, folder: Path) -> None:
        self._policy.call("export", folder).get()


def _hardware(name: str, group: WorkerGroup) -> Hardware:
    abilities = group.call("abilities").get()
    if any(rank.unusable_gpu for rank in abilities):
        if any(rank.cuda for rank in abilities):
            lacking = next(info for info, rank in zip(group.infos, abilities, strict=True) if not rank.cuda)
            raise UserError(f"Torch cannot use the GPU of the worker {lacking}. Check that node's driver and torch.")
        log.warning("Torch cannot use the GPUs that Ray gave the %s, so it runs on the CPU. Is it a CUDA build?", name)
    return Hardware(len(group), all(rank.cuda for rank in abilities), all(rank.bfloat16 for rank in abilities))
