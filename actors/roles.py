"""The coordinator's handle on the roles of an RLOO run: starting them, and one method for each thing they do."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from actors.colocated import ColocatedRollout
from actors.policy import PolicyActor
from actors.reference import ReferenceActor
from actors.reward import FunctionActor, RewardActor
from actors.rollout import Dedicated, Rollout
from actors.sampler import RolloutActor
from actors.scoring import Rewards
from actors.starting import Workers, start_roles
from actors.trained import TrainedRoles
from cluster.failures import OutOfMemory
from cluster.group import Pending, WorkerGroup
from cluster.shrinking import Bounds
from rloom.checkpoints.manifest import Checkpoint
from rloom.config.judges import judging
from rloom.config.rloo import RlooConfig
from rloom.config.roles import settle_roles
from rloom.records import PerSample, Prompt
from rloom.rewards.functions import TrainerState
from rloom.rewards.scores import Scores
from rloom.rloo.lesson import Lesson
from rloom.rloo.setup import Setup
from rloom.rloo.vllm import vllm_setup
from rloom.sampling.stream import Stream

ACTORS = {
    "policy": PolicyActor,
    "reference": ReferenceActor,
    "reward": RewardActor,
    "eval_reward": RewardActor,
    "rollout": RolloutActor,
    "reward_funcs": FunctionActor,
    "eval_reward_funcs": FunctionActor,
}
_SCORING_ROLES = ("reference", "reward", "reward_funcs")
_IN_FLIGHT = "rollouts.json"


def roles_needed(setup: Setup) -> list[str]:
    config = setup.config
    needed = {"policy": True, "reference": setup.reference, "reward": setup.reward_model}
    needed |= {"eval_reward": setup.judge_model, "rollout": config.rollout.dedicated}
    needed |= {"reward_funcs": bool(config.reward_funcs), "eval_reward_funcs": bool(config.eval_reward_funcs)}
    return [role for role in ACTORS if needed[role]]


def start_workers(setup: Setup) -> Workers:
    """The actors that the run needs, as yet without models."""
    actors = {role: ACTORS[role] for role in roles_needed(setup)}
    return start_roles(setup.config, actors, setup.config.prompts_per_step, setup.longest_sequence)


class Roles(TrainedRoles):
    config: RlooConfig
    setup: Setup

    def __init__(self, setup: Setup, groups: Mapping[str, WorkerGroup]) -> None:
        """Settles the config for the devices that the workers got, and imports the reward functions."""
        super().__init__(setup.config, groups, "policy", setup.longest_sequence)
        self.config = settle_roles(self.config, self.hardware)
        self.setup = setup.with_config(self.config)
        self._policy, samplers = groups["policy"], groups.get("rollout")
        self._reference = self._policy if setup.shares_reference else groups.get("reference")
        self._rewards = Rewards(self.config, setup.columns, groups.get("reward"), groups.get("reward_funcs"))
        self._judges = None
        if self.config.has_judges:
            # They have workers of their own, so they share no state with the rewards, even from the same file.
            own = groups.get("eval_reward"), groups.get("eval_reward_funcs")
            self._judges = Rewards(judging(self.config), dict.fromkeys(setup.held_out_columns, True), *own)
        self.first_judge = self._judges.names[0] if self._judges else None
        self._dedicated = None if samplers is None else Dedicated(self.config, self._policy, samplers, self.mended)
        self.rollouts = self._dedicated or ColocatedRollout(self.config, self._policy, self._count_parts)
        self._learning = Pending([], [])

    def sample(self, prompts: Sequence[Prompt], samples: int, stream: Stream) -> Rollout:
        """With the policy's present weights."""
        return self.rollouts.sample(prompts, samples, stream, self.steps_learned)

    def score(self, rollout: Rollout, state: TrainerState) -> Scores:
        return self.mended(lambda: self._rewards.score(rollout, state))

    def judge(self, rollout: Rollout, state: TrainerState) -> Scores | None:
        judges = self._judges
        return self.mended(lambda: judges.score(rollout, state)) if judges else None

    def start_reference(self, rollout: Rollout) -> Callable[[], PerSample | None]:
        """Sets the reference to work. The result waits for its log-probs, or gives None if there is no reference."""
        if (reference := self._reference) is None:
            return lambda: None
        started = [] if self._frozen_roles_share_cores() else [reference.call("reference_logprobs", *rollout.shards)]

        def wait() -> PerSample:
            pending = started.pop() if started else reference.call("reference_logprobs", *rollout.shards)
            # A policy that is its own reference does this after the parts that it has, and may fail in those.
            watched = pending + self._learning if reference is self._policy else pending
            return np.sum(watched.get()[: len(pending.refs)], axis=0)

        return lambda: self.mended(wait)

    def logprobs(self, rollout: Rollout) -> PerSample:
        return np.sum(self._policy.call("logprobs", *rollout.shards).get(), axis=0)

    def start_learning(self, rollout: Rollout, scores: Scores, reference: PerSample | None, beta: float) -> None:
        """Hands the policy a part of the step, and does not wait."""
        step_size = self.config.prompts_per_step * self.config.num_generations
        self._learning += self._policy.call("accumulate", scores.total, reference, step_size, beta, *rollout.shards)

    def update(self) -> Lesson:
        """Only if all parts went well: a rank that failed in one would otherwise update without it."""
        if self._dedicated and not self._dedicated.outlasts_updates:
            self._dedicated.settle()
        learning, self._learning = self._learning, Pending([], [])
        learning.get()
        lessons = self._policy.call("update").get()
        self.steps_learned += 1
        return lessons[0]

    def in_flight(self) -> dict[str, bytes]:
        if not (self._dedicated and self.config.max_staleness):
            return {}
        return {_IN_FLIGHT: self._dedicated.in_flight(self.steps_learned)}

    def restore(self, checkpoint: Checkpoint | None, same_run: bool) -> None:
        super().restore(checkpoint, same_run)
        self._learning = Pending([], [])
        if self._dedicated:
            stored = checkpoint.read(_IN_FLIGHT) if checkpoint and same_run and self.config.max_staleness else b"{}"
            self._dedicated.restore(stored)

    def _load_roles(self, roles: set[str]) -> None:
        config, shares = self.config, self._shares_gpus("rollout")
        setups: dict[str, object] = {name: self.setup for name in self._models if name in roles}
        if "eval_reward" in setups:
            setups["eval_reward"] = self.setup.for_judge_model()
        sleeps = config.rollout.sleeps(shares, config.max_staleness)
        if "rollout" in roles and config.rollout.engine == "vllm":
            setups["rollout"] = vllm_setup(self.setup, self.hardware["rollout"].cuda, sleeps)
            if shares:  # vLLM measures the free memory as it starts, and has to be asleep before others fill its GPU
                self._load({"rollout": setups.pop("rollout")})
        self._load(setups)
        if "reward_funcs" in roles:
            self._rewards.load()
        if self._judges and "eval_reward_funcs" in roles:
            self._judges.load()
        if self._dedicated and "rollout" in roles:
            self._dedicated.connect(sleeps)

    def _bounds(self) -> dict[str, Bounds]:
        width = self.config.rollout.tensor_parallel_size
        return super()._bounds() | {"rollout": Bounds(width, width)}

    def _lighten(self, shortage: OutOfMemory) -> str:
        remedy, role = super()._lighten(shortage), self.config.rollout
        if shortage.role != "rollout" and "rloom/sampling/" not in shortage.trace:
            return remedy
        smaller: dict[str, float] = {"max_batch_size": max(1, role.batch_size // 2)}
        remedy += f" `rollout.max_batch_size` is halved to {smaller['max_batch_size']}."
        if role.kv_cache_gib:  # vLLM allocates all of it, whatever the batch
            smaller["kv_cache_gib"] = 0.75 * role.kv_cache_gib
            remedy += f" `rollout.kv_cache_gib` is lowered to {smaller['kv_cache_gib']:.3g}."
        self._change(rollout=role.model_copy(update=smaller))
        return remedy

    def _count_parts(self) -> int:
        """Of a step that the policy samples. Streaming gains nothing from a role that takes turns with it."""
        ours = {(info.node, info.device) for info in self._policy.infos}
        theirs = {(info.node, info.device) for info in self.workers if info.role in _SCORING_ROLES}
        if not theirs or ours & theirs:
            return 1
        return self.config.parts_in_place(len(self._policy), self.setup.longest_sequence)

    def _frozen_roles_share_cores(self) -> bool:
        """Then they are faster in turn. Reward functions mostly wait, so the reference does not wait for those."""
        if self._reference is None or "reward" not in self._groups or "reward_funcs" in self._groups:
            return False
        groups = self._reference, self._groups["reward"]
        ours, theirs = ({info.node for info in group.infos if info.device.startswith("cpu")} for group in groups)
        return bool(ours & theirs)

    def _shares_gpus(self, role: str) -> bool:
        on_gpus = [info for info in self.workers if info.device != "cpu"]
        others = {(info.node, info.device) for info in on_gpus if info.role != role}
        return any((info.node, info.device) in others for info in on_gpus if info.role == role)
