"""The interface of a dedicated sampler, for any engine. It imports little, for the sake of vLLM's own environment."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rloom.records import Group, Prompt, SamplingSeed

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
    _finishing: Iterator[Group] = iter(())

    @abstractmethod
    def set_manifest(self, policy: WeightManifest) -> None:
        """Prepare to receive the weights in this manifest. Call it once, before the first `load_weights`."""

    @abstractmethod
    def load_weights(self, receive: Receive) -> None: ...

    @abstractmethod
    def generate(self, share: Sequence[tuple[int, Prompt]], samples: int, seed: SamplingSeed) -> Iterator[Group]:
        """Yield one group for each (position in the step, prompt), as soon as its last completion ends."""

    def start(self, share: Sequence[tuple[int, Prompt]], samples: int, seed: SamplingSeed) -> None:
        """Start a rollout. Decoding advances only within `take`."""
        self._finishing = self.generate(share, samples, seed)

    def take(self, count: int) -> list[Group]:
        """Return the next groups to finish. Which they are follows from their lengths, and not from any clock."""
        groups = [replace(group, version=self.version) for group in itertools.islice(self._finishing, count)]
        assert len(groups) == count
        return groups

    def finish(self) -> None:
        """End the rollout, and free the KV cache of its last batch."""
        self._finishing = iter(())
