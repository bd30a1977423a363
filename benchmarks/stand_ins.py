"""Workers that only wait, for the simulation in `benchmarks.overlap`. They import no torch."""

import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from cluster.worker import Abilities, Worker
from rloom.records import Completion, Group, PerSample, Prompt
from rloom.rloo.lesson import Lesson


@dataclass(frozen=True)
class Setup:
    """In the place of `rloom.rloo.setup.Setup`, which would bring torch with it."""

    config: Any
    sampling: float  # seconds a step
    training: float
    columns: Any = ()
    shares_reference: bool = False
    policy: Any = None
    longest_sequence: int = 512

    def with_config(self, config: Any) -> "Setup":
        return Setup(config, self.sampling, self.training, policy=SimpleNamespace(base="none"))


class StandIn(Worker):
    """Any role. Sampling and training take their time, spread evenly over a step's groups; the rest takes none."""

    def abilities(self) -> Abilities:
        return Abilities(cuda=False, bfloat16=False, unusable_gpu=False)

    def load(self, setup: Setup) -> None:
        self._setup, self._version = setup, 0

    def open_rendezvous(self, *_: Any) -> None:
        """There are no weights to connect, send or save."""

    open_channel = manifest = follow = send_weights = export = open_rendezvous

    def receive_weights(self, version: int) -> None:
        self._version = version

    def has_torch(self) -> bool:
        return "torch" in sys.modules


class Sampler(StandIn):
    def start(self, share: list[tuple[int, Prompt]], samples: int, stream: Any) -> None:
        self._share, self._samples = share, samples
        self._seconds_per_group = self._setup.sampling / len(self._share)

    def sample(self, count: int, is_last: bool) -> list[Group]:
        time.sleep(count * self._seconds_per_group)
        finished, self._share = self._share[:count], self._share[count:]
        return [Group(at, prompt, tuple(self._completions()), self._version) for at, prompt in finished]

    def _completions(self) -> list[Completion]:
        length = self._setup.config.max_completion_length
        return [
            Completion(np.ones(length, np.int32), f"{number:4}" * length, True, np.zeros(length, np.float32))
            for number in range(self._samples)
        ]


class Frozen(StandIn):
    def reference_logprobs(self, *shards: list[Group]) -> PerSample:
        return np.zeros((sum(map(len, shards)), self._setup.config.num_generations))

    def score(self, *shards: list[Group]) -> SimpleNamespace:
        return SimpleNamespace(values=self.reference_logprobs(*shards), truncated=0)


class Policy(StandIn):
    def accumulate(
        self, scores: PerSample, reference: PerSample, step_size: int, beta: float, *shards: list[Group]
    ) -> None:
        time.sleep(self._setup.training * scores.size / step_size)

    def update(self) -> Lesson:
        config = self._setup.config
        advantages = np.zeros((config.prompts_per_step, config.num_generations))
        return Lesson(advantages, {"sampling/sampling_logp_difference/mean": 0.0, "grad_norm": 0.0})
