"""Workers that only wait, for `benchmarks.overlap` and `benchmarks.coordinator`. They import no torch."""

import pickle
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.stand_in_costs import Costs, Row
from cluster.worker import DeviceCapabilities, Worker
from rloom.algorithms.rl.batch import Batch, Share
from rloom.engine.dispatch import Dispatcher, Microbatch
from rloom.records import Completion, Group, Prompt, SamplingSeed, TokenLogprobs, TrainStepOutput
from rloom.rollout.partial import next_part, split_finished


@dataclass(frozen=True)
class Setup:
    """In the place of `rloom.algorithms.rl.setup.Setup`, which would bring torch with it."""

    config: Any
    costs: Costs
    columns: Any = ()
    stop_ids: tuple[int, ...] = ()
    shares_reference: bool = False
    policy: Any = None
    loss_sources: None = None
    tokenizer: None = None
    episodes: None = None
    tools: None = None
    longest_sequence: int = 512

    def with_config(self, config: Any) -> "Setup":
        return replace(self, config=config, policy=SimpleNamespace(base="none"))

    def for_reference(self) -> "Setup":
        return self


class StandIn(Worker):
    """Any role. It waits for as long as its setup's `costs` say."""

    def capabilities(self) -> DeviceCapabilities:
        return DeviceCapabilities(cuda=False, bfloat16=False, unusable_gpu=False)

    def load(self, setup: Setup) -> None:
        self._config, self._costs, self._version = setup.config, setup.costs, 0

    def open_rendezvous(self, *_: Any) -> None:
        """There are no weights to connect or save."""

    open_channel = manifest = set_manifest = export = open_rendezvous

    def has_torch(self) -> bool:
        return "torch" in sys.modules

    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self._size, self._config.token_budget, packed=True, device_type="cuda")

    def _device_name(self) -> str:
        return f"stand-in for the GPU of {self!r}"


class Sampler(StandIn):
    def receive_weights(self, version: int) -> None:
        time.sleep(self._costs.send_weights)
        self._version = version

    def load_stored_weights(self, version: int, checksum: int) -> None:
        time.sleep(self._costs.load_stored_weights)
        self._version = version

    def start(
        self,
        share: list[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: list[Group],
        max_tokens: int | None,
    ) -> None:
        self._began, self._unfinished = time.monotonic(), list[Group]()
        groups = [*carried, *(Group(at, prompt, (_completion(0, False),) * samples) for at, prompt in share)]
        advanced = [self._advanced(group, seed, max_tokens) for group in groups]
        before, drawn = [], []
        for old, new in zip(groups, advanced, strict=True):
            (prompt, lengths), gains = _row(old), _row(new)[1] - _row(old)[1]
            before.append((prompt, lengths[gains > 0]))
            drawn.append(gains[gains > 0])
        times = self._costs.sampling(before, drawn, self._size) if groups else []
        self._times = {group.position: end for group, end in zip(advanced, times, strict=True)}
        self._stopping, self._started = (
            iter(sorted(advanced, key=lambda group: self._times[group.position])),
            len(share),
        )

    def sample(self, part: int, parts: int) -> list[Group]:
        groups = next_part(self._stopping, self._started, part, parts)
        time.sleep(max(0, self._began + self._times[groups[-1].position] - time.monotonic()) if groups else 0)
        finished, unfinished = split_finished(groups, self._version)
        self._unfinished += unfinished
        return finished

    def finish(self) -> list[Group]:
        return self._unfinished

    def _advanced(self, group: Group, seed: SamplingSeed, max_tokens: int | None) -> Group:
        """Return the group after this rollout. Its lengths follow from its seed, so all modes agree."""
        most = self._config.max_completion_length
        limit = min(most, (group.age + 1) * (max_tokens or most))
        ends = self._costs.lengths(seed.generator(group.position, 0), len(group.completions))
        completions = tuple(_completion(min(end, limit), end <= limit) for end in ends)
        return replace(group, completions=completions, is_partial=limit < min(max(ends), most))


class Frozen(StandIn):
    def reference_logprobs(self, microbatches: list[Microbatch]) -> TokenLogprobs:
        time.sleep(self._costs.scoring(_rows(microbatches), self._size))
        return TokenLogprobs(
            ((part.position, sample), np.zeros(len(completion), np.float32))
            for microbatch in microbatches
            for part in microbatch
            for sample, completion in zip(part.samples, part.completions, strict=True)
        )

    def score(self, groups: list[Group]) -> SimpleNamespace:
        time.sleep(self._costs.scoring(list(map(_row, groups)), self._size))
        return SimpleNamespace(values=np.zeros((len(groups), self._config.num_generations)), truncated=0)


class Policy(Sampler):
    _groups = 0  # of the step so far

    def start_sampling(self, *arguments: Any) -> None:
        self.start(*arguments[:-1])
        self._parts = ((part, arguments[-1]) for part in range(arguments[-1]))

    def sample(self, *_: int) -> list[Group]:
        return super().sample(*next(self._parts))

    finish_sampling = Sampler.finish

    def send_weights(self, version: int, keeps: bool) -> None:
        time.sleep(self._costs.send_weights)

    def store_weights(self) -> tuple[int, list[Any]]:
        time.sleep(self._costs.store_weights)
        return 0, []

    def forward_backward(self, batch: Batch, share: Share) -> None:
        [microbatches] = share.mini_batches
        time.sleep(self._costs.training(_rows(microbatches), self._size))
        self._groups += len(batch.positions)

    def update(self) -> TrainStepOutput:
        time.sleep(self._costs.update)
        advantages, self._groups = np.zeros((self._groups, self._config.num_generations)), 0
        return TrainStepOutput(advantages, {"sampling/sampling_logp_difference/mean": 0.0, "grad_norm": 0.0})

    def skip_update(self) -> None:
        """It takes no time."""


class Ranks:
    """All stand-ins of a role in one actor, which counts their calls and the pickled bytes that they get and send."""

    def __init__(self, kind: type[StandIn], role: str, size: int) -> None:
        self._ranks, self._traffic = [kind(role, rank, size, {}) for rank in range(size)], Counter[str]()

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        result = getattr(self._ranks[rank], method)(*arguments)
        received, sent = (len(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)) for value in (arguments, result))
        self._traffic.update(calls=1, received=received, sent=sent, updates=int("update" in (method, *arguments[:1])))
        return result

    def traffic(self) -> Counter[str]:
        return self._traffic


@cache
def _completion(length: int, ended: bool) -> Completion:
    return Completion(np.ones(length, np.int32), "word" * length, ended, np.zeros(length, np.float32))


def _row(group: Group) -> Row:
    return len(group.prompt.token_ids), np.array([len(completion.token_ids) for completion in group.completions])


def _rows(microbatches: Sequence[Microbatch]) -> list[Row]:
    parts = (part for microbatch in microbatches for part in microbatch)
    return [(len(part.prompt), np.array(list(map(len, part.completions)))) for part in parts]
