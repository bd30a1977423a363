"""The coordinator's handle on the roles of an RL run: starting them, and one method for each thing that they do."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from actors.reference import ReferenceActor
from actors.reward import FunctionActor, RewardActor, Rewards
from actors.roles import TrainingRoles
from actors.rollout import AsyncRollout, ColocatedRollout
from actors.sampler import RolloutActor
from actors.starting import Workers, start_roles
from actors.tools import ToolWorkers
from actors.trainer import TrainerActor
from cluster.failures import OutOfMemory
from cluster.group import Pending, WorkerGroup, shared
from cluster.placement import WorkerBounds
from rloom.algorithms.rl.batch import dispatch
from rloom.algorithms.rl.distill import objective_of
from rloom.algorithms.rl.setup import Setup, vllm_setup
from rloom.checkpoints.folder import Checkpoint
from rloom.config.rloo import RlooConfig
from rloom.config.roles import resolve_roles
from rloom.config.scoring import eval_reward_config
from rloom.engine.dispatch import Dispatcher
from rloom.records import Group, Prompt, SamplingSeed, TokenLogprobs, TrainStepOutput
from rloom.rewards.functions import ScoredGroups, Scores, TrainerState
from rloom.rollout.stored import PromptSource

ACTORS = {
    "policy": TrainerActor,
    "reference": ReferenceActor,
    "reward": RewardActor,
    "eval_reward": RewardActor,
    "rollout": RolloutActor,
    "reward_funcs": FunctionActor,
    "eval_reward_funcs": FunctionActor,
}
_SCORING_ROLES = ("reference", "reward", "reward_funcs")
_IN_FLIGHT, _CARRIED = "rollouts.json", "carried.json"
_SAMPLING_CODE = "rloom/rollout/sampler.py"  # in the traceback of any error in the native sampler


def roles_needed(setup: Setup) -> list[str]:
    config = setup.config
    needed = {"policy": True, "reference": setup.reference, "reward": setup.reward_model}
    needed |= {"eval_reward": setup.eval_reward_model, "rollout": config.rollout.dedicated}
    needed |= {"reward_funcs": bool(config.reward_funcs), "eval_reward_funcs": bool(config.eval_reward_funcs)}
    return [role for role in ACTORS if needed[role]]


def start_workers(setup: Setup) -> Workers:
    """Start the actors that the run needs, as yet without models."""
    actors = {role: ACTORS[role] for role in roles_needed(setup)}
    return start_roles(setup.config, actors, setup.config.prompts_per_step, setup.longest_sequence)


class RLRoles(TrainingRoles):
    """The roles of an RL run: the policy, its reference, its rewards and its samplers."""

    config: RlooConfig
    setup: Setup

    def __init__(self, setup: Setup, groups: Mapping[str, WorkerGroup], tools: ToolWorkers | None = None) -> None:
        """Resolve the config for the devices that the workers got, and import the reward functions."""
        super().__init__(setup.config, groups, setup.longest_sequence)
        self.config = resolve_roles(self.config, self.hardware)
        self.setup = replace(setup.with_config(self.config), tools=tools)
        self._policy, samplers = groups["policy"], groups.get("rollout")
        self._reference = self._policy if setup.shares_reference else groups.get("reference")
        self.tools, toolbox = tools, setup.episodes.toolbox if setup.episodes else None
        self._rewards = Rewards(self.config, setup.columns, groups.get("reward"), groups.get("reward_funcs"), toolbox)
        self._eval_rewards = None
        if self.config.has_eval_rewards:
            # They have workers of their own, so they share no state with the rewards, even from the same file.
            eval_groups = groups.get("eval_reward"), groups.get("eval_reward_funcs")
            self._eval_rewards = Rewards(
                eval_reward_config(self.config), dict.fromkeys(setup.held_out_columns, True), *eval_groups, toolbox
            )
        self.first_eval_reward = self._eval_rewards.names[0] if self._eval_rewards else None
        self._async_rollout = (
            None if samplers is None else AsyncRollout(self.config, self._policy, samplers, self.with_recovery)
        )
        self._rollouts = self._async_rollout or ColocatedRollout(self.config, self._policy, self._count_parts)
        self._objective = objective_of(self.config, setup.loss_sources)
        self._dispatchers: dict[str, Dispatcher] = {}  # by role
        self._held: list[ScoredGroups] = []  # the parts of a step that the objective needs whole
        self._accumulating: Pending[None] = Pending()

    def generate(self, step: int, prompts: PromptSource) -> Iterator[list[Group]]:
        """Yield the step's groups in parts as they end. Call it for each step in turn, after the previous update."""
        if self.tools:
            self.write_worker_list()
        return self.timer.waits("sample", map(self._with_environments, self._rollouts.parts(step, prompts)))

    def carried_after(self, step: int) -> Sequence[Group]:
        """Return the groups that the step which was last generated has left unfinished."""
        return self._rollouts.carried.after.get(step, ())

    def generate_more(self, prompts: Sequence[Prompt], seed: SamplingSeed, first_position: int) -> list[Group]:
        """Sample a further round of a step with the policy's current weights. Its groups follow the earlier ones."""
        # Where the policy's workers may sample or send weights, a failure in their queued passes must be known first.
        if not self._async_rollout or self.config.rollout.engine == "vllm" or self.config.max_staleness:
            with self.timer.phase("train"):
                self._accumulating.get()
        with self.timer.phase("sample"):
            groups = self.sample(prompts, self.config.num_generations, seed)
        return [replace(group, position=first_position + group.position) for group in groups]

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed) -> list[Group]:
        """Sample with the policy's current weights."""
        return self._rollouts.sample(prompts, samples, seed, self.steps_trained)

    def score(self, groups: Sequence[Group], state: TrainerState) -> Scores:
        with self.timer.phase("score"):
            return self.with_recovery(lambda: self._rewards.score(groups, state))

    def score_eval_rewards(self, groups: Sequence[Group], state: TrainerState) -> Scores | None:
        """Score a rollout with the held-out rewards. Returns None if there are none."""
        eval_rewards = self._eval_rewards
        return self.with_recovery(lambda: eval_rewards.score(groups, state)) if eval_rewards else None

    def start_reference(self, groups: Sequence[Group]) -> Callable[[], TokenLogprobs | None]:
        """Start computing the reference's log-probs.

        Returns a function that waits for them, or that gives None if there is no reference.
        """
        if (reference := self._reference) is None:
            return lambda: None
        if not groups:
            return TokenLogprobs

        def start() -> Pending[TokenLogprobs]:
            shares = self._dispatchers[reference.role].microbatches(groups)
            return reference.scatter(ReferenceActor.reference_logprobs, shares)

        started = [] if self._frozen_roles_share_cores() else [start()]

        def attempt() -> TokenLogprobs:
            pending = started.pop() if started else start()
            if reference is self._policy:  # it first runs its queued backward passes, and may fail in those
                (self._accumulating + pending).get()
            return TokenLogprobs.join(pending.get())

        def wait() -> TokenLogprobs:
            with self.timer.phase("score"):
                return self.with_recovery(attempt)

        return wait

    def logprobs(self, groups: Sequence[Group]) -> TokenLogprobs:
        shares = self._dispatchers["policy"].microbatches(groups)
        return TokenLogprobs.join(self._policy.scatter(TrainerActor.logprobs, shares).get())

    def forward_backward(self, part: ScoredGroups, beta: float) -> None:
        """Have the policy accumulate the gradient of a part of the step. This does not wait."""
        self._held, self._beta = [*self._held, part], beta
        if self._objective.streams:
            with self.timer.phase("train"):
                self._dispatch()

    def update(self) -> TrainStepOutput:
        """Update the policy, but only if all parts went well: a rank that failed in one would update without it."""
        with self.timer.phase("train"):
            if self._held:
                self._dispatch()
            self._wait_for_samplers()
            accumulating, self._accumulating = self._accumulating, Pending()
            accumulating.get()
            outputs = self._policy.call(TrainerActor.update).get()
        self.steps_trained += 1
        assert outputs[0] is not None
        return outputs[0]

    def skip_update(self) -> None:
        """End a step in which no group has ended."""
        with self.timer.phase("sample"):
            self._wait_for_samplers()
        self._policy.call(TrainerActor.skip_update).get()
        self.steps_trained += 1

    def in_flight(self) -> dict[str, bytes]:
        step, files = self.steps_trained, {}
        ahead = self._async_rollout.in_flight(step) if self._async_rollout else {}
        if self.config.max_staleness:
            files[_IN_FLIGHT] = json.dumps(ahead).encode()
        if self.config.rollout.tokens_per_step:
            files[_CARRIED] = self._rollouts.carried.state([step, *map(int, ahead)])
        return files

    def restore(self, checkpoint: Checkpoint | None, changed: Collection[str]) -> None:
        super().restore(checkpoint, changed)
        self._held, self._accumulating = [], Pending()
        if self._async_rollout:
            ahead = checkpoint.read(_IN_FLIGHT) if checkpoint and not changed and self.config.max_staleness else b"{}"
            self._async_rollout.restore(json.loads(ahead), self.setup.tokenizer)
        has_carried = checkpoint and "rollout.tokens_per_step" in checkpoint.state.get("identity", {})
        carried = checkpoint.read(_CARRIED) if checkpoint and has_carried else b"{}"
        goes_on = bool(self.config.rollout.tokens_per_step)
        self._rollouts.carried.restore(carried, self.steps_trained, changed, goes_on, self.setup.tokenizer)

    def _with_environments(self, groups: list[Group]) -> list[Group]:
        """A checkpoint holds episodes without their environments, which reward functions may ask for."""
        has_environments = self.config.environment_factory and self.config.reward_funcs
        return self.tools.with_environments(groups) if self.tools and has_environments else groups

    def _dispatch(self) -> None:
        """Send each rank of the policy its share of the parts that are held."""
        parts, self._held = self._held, []
        batch, shares = dispatch(parts, self._beta, self._objective, self._dispatchers["policy"])
        self._accumulating += self._policy.scatter(TrainerActor.forward_backward, shares, shared(batch))

    def _load_roles(self, roles: set[str]) -> None:
        config, shares_gpus = self.config, self._shares_gpus("rollout")
        setups: dict[str, object] = {name: self.setup for name in self._models if name in roles}
        if "reference" in setups:
            setups["reference"] = self.setup.for_reference()
        if "eval_reward" in setups:
            setups["eval_reward"] = self.setup.for_eval_reward_model()
        sleeps = config.rollout.sleeps(shares_gpus, config.max_staleness)
        if "rollout" in roles and config.rollout.engine == "vllm":
            setups["rollout"] = vllm_setup(self.setup, self.hardware["rollout"].cuda, sleeps)
            if (
                shares_gpus
            ):  # vLLM measures the free memory as it starts, and has to be asleep before others fill its GPU
                self._load({"rollout": setups.pop("rollout")})
        self._load(setups)
        for role in roles & {"policy", "reference"} & set(self._groups):
            [self._dispatchers[role]] = self._groups[role][0].call(ReferenceActor.dispatcher).get()
        if "reward_funcs" in roles:
            self._rewards.load()
        if self._eval_rewards and "eval_reward_funcs" in roles:
            self._eval_rewards.load()
        if self._async_rollout and "rollout" in roles:
            self._async_rollout.connect(sleeps)

    def _wait_for_samplers(self) -> None:
        """Wait for the rollouts that need the policy's present version, if nothing else keeps it."""
        if self._async_rollout and not self._async_rollout.outlasts_updates:
            self._async_rollout.wait_for_all()

    def _bounds(self) -> dict[str, WorkerBounds]:
        width = self.config.rollout.tensor_parallel_size
        return super()._bounds() | {"rollout": WorkerBounds(width, width)}

    def _reduce_memory(self, failure: OutOfMemory) -> str:
        remedy, role = super()._reduce_memory(failure), self.config.rollout
        if failure.role != "rollout" and _SAMPLING_CODE not in failure.trace:
            return remedy
        smaller: dict[str, float] = {"max_batch_size": max(1, role.batch_size // 2)}
        remedy += f" `rollout.max_batch_size` is halved to {smaller['max_batch_size']}."
        if role.kv_cache_gib:  # vLLM allocates all of it, whatever the batch
            smaller["kv_cache_gib"] = 0.75 * role.kv_cache_gib
            remedy += f" `rollout.kv_cache_gib` is lowered to {smaller['kv_cache_gib']:.3g}."
        self._update_config(rollout=role.model_copy(update=smaller))
        return remedy

    def _count_parts(self) -> int:
        """Return the number of parts in which a colocated rollout is streamed.

        Streaming gains nothing from a scoring role that takes turns with the policy on a device.
        """
        policy_devices = {(info.node, info.device) for info in self._policy.infos}
        scoring_devices = {(info.node, info.device) for info in self.workers if info.role in _SCORING_ROLES}
        if not scoring_devices or policy_devices & scoring_devices:
            return 1
        return self.config.colocated_stream_parts(len(self._policy), self.setup.longest_sequence)

    def _frozen_roles_share_cores(self) -> bool:
        """Whether the reference and the reward model share CPU cores, in which case they are faster in turn.

        Reward functions mostly wait, so the reference does not wait for those.
        """
        if self._reference is None or "reward" not in self._groups or "reward_funcs" in self._groups:
            return False
        groups = self._reference, self._groups["reward"]
        reference_nodes, reward_nodes = (
            {info.node for info in group.infos if info.device.startswith("cpu")} for group in groups
        )
        return bool(reference_nodes & reward_nodes)

    def _shares_gpus(self, role: str) -> bool:
        on_gpus = [info for info in self.workers if info.device != "cpu"]
        others = {(info.node, info.device) for info in on_gpus if info.role != role}
        return any((info.node, info.device) in others for info in on_gpus if info.role == role)
