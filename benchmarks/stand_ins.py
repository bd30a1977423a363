"""Workers that only wait, for the simulation in `benchmarks.overlap`. They import no torch."""

import sys
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from cluster.worker import DeviceCapabilities, Worker
from rloom.algorithms.rl.batch import Batch, Share
from rloom.engine.dispatch import Dispatcher, Microbatch
from rloom.records import Completion, Group, Prompt, TokenLogprobs, TrainStepOutput


@dataclass(frozen=True)
class Setup:
    """In the place of `rloom.algorithms.rl.setup.Setup`, which would bring torch with it."""

    config: Any
    sampling: float  # seconds a step
    training: float
    scoring: float  # in the reference, and at the same time in the reward model
    columns: Any = ()
    shares_reference: bool = False
    policy: Any = None
    loss_sources: None = None
    longest_sequence: int = 512

    def with_config(self, config: Any) -> "Setup":
        return replace(self, config=config, policy=SimpleNamespace(base="none"))


class StandIn(Worker):
    """Any role. Each phase takes its time, spread evenly over a step's groups. Sending weights takes none."""

    def capabilities(self) -> DeviceCapabilities:
        return DeviceCapabilities(cuda=False, bfloat16=False, unusable_gpu=False)

    def load(self, setup: Setup) -> None:
        self._setup, self._version = setup, 0

    def open_rendezvous(self, *_: Any) -> None:
        """There are no weights to connect, send or save."""

    open_channel = manifest = set_manifest = send_weights = export = open_rendezvous

    def receive_weights(self, version: int) -> None:
        self._version = version

    def has_torch(self) -> bool:
        return "torch" in sys.modules

    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self._size, self._setup.config.token_budget, packed=True, device_type="cuda")

    def _wait(self, seconds_per_step: float, completions: int) -> None:
        config = self._setup.config
        time.sleep(seconds_per_step * completions * self._size / (config.prompts_per_step * config.num_generations))

    def _device_name(self) -> str:
        return f"stand-in for the GPU of {self!r}"

    def _groups(self, prompts: list[tuple[int, Prompt]]) -> list[Group]:
        length, samples = self._setup.config.max_completion_length, self._setup.config.num_generations
        return [Group(at, prompt, tuple(_completions(samples, length)), self._version) for at, prompt in prompts]


def _completions(samples: int, length: int) -> list[Completion]:
    return [
        Completion(np.ones(length, np.int32), f"{number:4}" * length, True, np.zeros(length, np.float32))
        for number in range(samples)
    ]


class Sampler(StandIn):
    def start(self, share: list[tuple[int, Prompt]], samples: int, seed: Any) -> None:
        self._share = share
        self._seconds_per_group = self._setup.sampling / len(self._share)

    def sample(self, count: int, is_last: bool) -> list[Group]:
        time.sleep(count * self._seconds_per_group)
        finished, self._share = self._share[:count], self._share[count:]
        return self._groups(finished)


class Frozen(StandIn):
    def reference_logprobs(self, microbatches: list[Microbatch]) -> TokenLogprobs:
        slices = [part for microbatch in microbatches for part in microbatch]
        self._wait(self._setup.scoring, sum(len(part.samples) for part in slices))
        return TokenLogprobs(
            ((part.position, sample), np.zeros(len(completion), np.float32))
            for part in slices
            for sample, completion in zip(part.samples, part.completions, strict=True)
        )

    def score(self, groups: list[Group]) -> SimpleNamespace:
        self._wait(self._setup.scoring, sum(len(group.completions) for group in groups))
        return SimpleNamespace(values=np.zeros((len(groups), self._setup.config.num_generations)), truncated=0)


class Policy(StandIn):
    def sample(self, prompts: list[Prompt], samples: int, seed: Any, part: int, parts: int) -> list[Group]:
        time.sleep(self._setup.sampling / parts)
        return self._groups(list(enumerate(prompts))[self._rank :: self._size][part::parts])

    def forward_backward(self, batch: Batch, share: Share) -> None:
        [microbatches] = share.mini_batches
        self._wait(self._setup.training, sum(len(part.samples) for microbatch in microbatches for part in microbatch))

    def update(self) -> TrainStepOutput:
        config = self._setup.config
        advantages = np.zeros((config.prompts_per_step, config.num_generations))
        return TrainStepOutput(advantages, {"sampling/sampling_logp_difference/mean": 0.0, "grad_norm": 0.0})
