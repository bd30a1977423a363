"""What a dedicated sampler is, whatever its engine. It imports little, for the sake of vLLM's own environment."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rloom.records import Group, Prompt
from rloom.sampling.stream import Stream

# Fills tensors of the manifest's sizes, in its order, and hands each back as soon as it is whole.
Receive = Callable[[Iterable[Tensor]], Iterator[Tensor]]


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Manifest:
    """The tensors that the policy sends after each step."""

    entries: list[Entry]
    adapter: dict[str, Any] | None = None  # PEFT's settings, if they are a LoRA adapter

    @property
    def size(self) -> int:
        return sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in self.entries)


class DedicatedSampler(ABC):
    slow_route: str | None = None
    version = 0  # the steps that its weights have taken
    _finishing: Iterator[Group] = iter(())

    @abstractmethod
    def follow(self, policy: Manifest) -> None:
        """Once, before the first weights come."""

    @abstractmethod
    def load_weights(self, receive: Receive) -> None: ...

    @abstractmethod
    def finishing(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> Iterator[Group]:
        """One group for each (position in the step, prompt), as soon as its last completion ends."""

    def start(self, share: Sequence[tuple[int, Prompt]], samples: int, stream: Stream) -> None:
        """Decoding goes on only within `take`."""
        self._finishing = self.finishing(share, samples, stream)

    def take(self, count: int) -> list[Group]:
        """The next groups to finish. Which they are follows from their lengths, and not from any clock."""
        groups = [replace(group, version=self.version) for group in itertools.islice(self._finishing, count)]
        assert len(groups) == count
        return groups

    def finish(self) -> None:
        """Frees the keys and values of the last batch."""
        self._finishing = iter(())
