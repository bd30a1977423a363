"""The actor of a policy that is not trained, and the coordinator's handle on the roles of the jobs that use it."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actors.models import ModelRoles
from actors.reward import FunctionActor, RewardActor
from actors.rollout import Rollout
from actors.sampler import VllmGeneratorActor
from actors.scoring import Rewards
from actors.starting import Workers, start_roles
from cluster.checks import check_shared_folder
from cluster.group import WorkerGroup
from cluster.worker import TorchWorker
from rloom.config.inference import DrawingConfig, InferenceConfig
from rloom.config.roles import settle_frozen
from rloom.records import Group, PerSample, Prompt, join_shards
from rloom.rewards.functions import TrainerState
from rloom.rewards.scores import TRUNCATED, Scores
from rloom.sampling.stream import Purpose, Stream

if TYPE_CHECKING:  # it imports torch, and a worker has to set its environment first
    from rloom.inference.setup import PolicySetup, Setup

log = logging.getLogger("rloom.roles")


class GeneratorActor(TorchWorker):
    """Holds one policy at a time."""

    def load(self, setup: "PolicySetup") -> str | None:
        """Returns why the model is not on the fast route, if it is not."""
        from rloom.inference.generator import Generator

        if hasattr(self, "_generator"):
            self._generator.engine.close()
            del self._generator
            gc.collect()
        self._generator: Generator = Generator(setup, self.ranks)
        return self._generator.model.slow_route

    def sample(self, prompts: list[Prompt], samples: int, stream: Stream) -> list[Group]:
        with self.taking_turn():
            return self._generator.sample(prompts, samples, stream)

    def logprobs(self, *shards: list[Group]) -> PerSample:
        with self.taking_turn():
            return self._generator.logprobs(join_shards(shards))


def start_workers(setup: "Setup", rows: int) -> Workers:
    needed = {"policy": setup.policies, "reward": setup.reward_model, "reward_funcs": setup.config.reward_funcs}
    generator = VllmGeneratorActor if _uses_vllm(setup.config) else GeneratorActor
    actors = {"policy": generator, "reward": RewardActor, "reward_funcs": FunctionActor}
    wanted = {role: kind for role, kind in actors.items() if needed[role]}
    return start_roles(setup.config, wanted, rows, _longest_sequence(setup))


def _uses_vllm(config: InferenceConfig) -> bool:
    return isinstance(config, DrawingConfig) and config.rollout.engine == "vllm"


def _longest_sequence(setup: "Setup") -> int | None:
    return max((policy.longest_sequence for policy in setup.policies), default=None)


class InferenceRoles(ModelRoles):
    config: InferenceConfig

    def __init__(self, setup: "Setup", groups: Mapping[str, WorkerGroup]) -> None:
        """Settles the config for the devices that the workers got, and imports the reward functions."""
        super().__init__(setup.config, groups, _longest_sequence(setup))
        self.config = settle_frozen(self.config, self.hardware)
        self.setup = replace(setup, config=self.config)
        self._rewards = Rewards(self.config, setup.columns, groups.get("reward"), groups.get("reward_funcs"))
        self._loaded = self._has_warned = self._holds_vllm = False

    def check_folder(self, run_file: Path) -> None:
        check_shared_folder(self._groups.values(), run_file)

    def load(self, policy: int | None) -> None:
        """This policy, in place of the one before. The first call also loads the reward model."""
        setups: dict[str, object] = {}
        if not self._loaded:
            self._announce()
            setups |= {"reward": self.setup} if "reward" in self._models else {}
        if policy is not None:
            own = self.setup.policies[policy]
            settled = {
                key: getattr(self.config, key) for key in ("dtype", "policy", "rollout", "max_tokens_per_microbatch")
            }
            own = replace(own, config=own.config.model_copy(update=settled))
            self._seed = own.config.seed
            if _uses_vllm(self.config):
                self._load_vllm(own)
            else:
                setups["policy"] = own
        self._load(setups)
        self._loaded = True

    def _load_vllm(self, policy: "PolicySetup") -> None:
        """Load it while no other role loads, since vLLM measures its GPU's free memory as it starts."""
        setup, workers = policy.for_vllm(self.hardware["policy"].cuda), self._models["policy"]
        if self._holds_vllm:  # shutting an engine down would destroy the process group, so new workers take the next
            workers.crew.start(["policy"])
        self._holds_vllm = True
        self._load({"policy": setup})

    def sample(self, prompts: Sequence[Prompt], samples: int, purpose: Purpose) -> Rollout:
        return Rollout.sampled(self._models["policy"], prompts, samples, Stream(self._seed, 0, purpose))

    def logprobs(self, rollout: Rollout) -> PerSample:
        return np.sum(self._models["policy"].call("logprobs", *rollout.shards).get(), axis=0)

    def score(self, rollout: Rollout) -> Scores:
        scores = self._rewards.score(rollout, TrainerState(0, 1, 0.0))
        if scores.metrics.get(TRUNCATED) and not self._has_warned:
            log.warning("Some inputs lose their start to the reward model's length limit.")
            self._has_warned = True
        return scores

    def score_given(self, groups: Sequence[Group]) -> list[list[float]]:
        """Each group's scores. A group may be empty."""
        filled = [group for group in groups if group.completions]
        totals = iter(self.score(Rollout.of(filled)).total if filled else ())
        return [next(totals)[: len(group.completions)].tolist() if group.completions else [] for group in groups]
