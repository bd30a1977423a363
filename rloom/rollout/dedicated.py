"""The interface of a dedicated sampler, for any engine. It imports little, for the sake of vLLM's own environment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rloom.records import Group, Prompt, SamplingSeed
from rloom.rollout.partial import next_part, split_finished

# Fills tensors of the manifest's sizes, in its order, and hands each back as soon as it is whole.
Receive = Callable[[Iterable[Tensor]], Iterator[Tensor]]


@dataclass(frozen=True)
class Entry:
    """The name, shape and type of one tensor in a weight sync."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightManifest:
    """The list of the tensors that the policy sends after each step."""

    entries: list[Entry]
    adapter: dict[str, Any] | None = None  # PEFT's settings, if they are a LoRA adapter

    @property
    def size(self) -> int:
        """The total size of the tensors, in bytes."""
        return sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in self.entries)


class DedicatedSampler(ABC):
    """A sampler on workers of its own, with a copy of the policy that weight syncs keep up to date."""

    fallback_reason: str | None = None
    version = 0  # the number of training steps behind its weights
    _stopping: Iterator[Group] = iter(())
    _unfinished: Sequence[Group] = ()

    @abstractmethod
    def set_manifest(self, policy: WeightManifest) -> None:
        """Prepare to receive the weights in this manifest. Call it once, before the first `load_weights`."""

    @abstractmethod
    def load_weights(self, receive: Receive) -> None: ...

    @abstractmethod
    def generate(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group] = (),
        max_tokens: int | None = None,
    ) -> Iterator[Group]:
        """Yield a group for each (position in the step, prompt) and each `carried` one, as soon as it stops.

        A completion stops at its end, or once it has drawn `max_tokens` here, which leaves its group partial.
        """

    def start(
        self,
        share: Sequence[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Sequence[Group],
        max_tokens: int | None,
    ) -> None:
        """Start a rollout. Decoding advances only within `take`."""
        self._stopping = self.generate(share, samples, seed, carried, max_tokens)
        self._started, self._unfinished = len(share), []

    def take(self, part: int, parts: int) -> list[Group]:
        """Sample until the next of these parts of the groups has stopped, and return those that are finished.

        Which they are follows from their lengths, and not from any clock.
        """
        finished, unfinished = split_finished(next_part(self._stopping, self._started, part, parts), self.version)
        self._unfinished = [*self._unfinished, *unfinished]
        return finished

    def finish(self) -> list[Group]:
        """End the rollout, and free the KV cache of its last batch. Returns the groups to carry into the next step."""
        unfinished, self._unfinished, self._stopping = list(self._unfinished), [], iter(())
        return unfinished
