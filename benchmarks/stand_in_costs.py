"""What work costs the stand-in workers of `benchmarks.overlap`, in seconds of waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Lengths = NDArray[np.int64]
Row = tuple[int, Lengths]  # the length of a prompt, and those of its completions


class Costs(Protocol):
    """A workload. `workers` is the size of the role, and each result is one worker's time for its own share."""

    @property
    def update(self) -> float: ...

    @property
    def send_weights(self) -> float:
        """The time for which a direct transfer holds both the policy and the samplers."""

    @property
    def store_weights(self) -> float: ...

    @property
    def load_stored_weights(self) -> float: ...

    def lengths(self, generator: np.random.Generator, count: int) -> list[int]:
        """Draw the lengths at which a group's completions would end."""

    def sampling(self, before: Sequence[Row], drawn: Sequence[Lengths], workers: int) -> NDArray[np.float64]:
        """Return when each group stops, given what its unfinished completions have before and what they draw."""

    def scoring(self, rows: Sequence[Row], workers: int) -> float: ...

    def training(self, rows: Sequence[Row], workers: int) -> float: ...


@dataclass(frozen=True)
class EvenCosts:
    """Completions of one length, whose groups end evenly. Sampling and training take `seconds`, and scoring 2/3."""

    seconds: float
    completions: int  # in a step
    tokens: int
    update = send_weights = store_weights = load_stored_weights = 0.0

    def lengths(self, generator: np.random.Generator, count: int) -> list[int]:
        return [self.tokens] * count

    def sampling(self, before: Sequence[Row], drawn: Sequence[Lengths], workers: int) -> NDArray[np.float64]:
        return np.cumsum([self.training([row], workers) for row in before])

    def scoring(self, rows: Sequence[Row], workers: int) -> float:
        return 2 / 3 * self.training(rows, workers)

    def training(self, rows: Sequence[Row], workers: int) -> float:
        return self.seconds * workers * sum(len(lengths) for _, lengths in rows) / self.completions


# A model of Qwen2.5-7B's shape in bfloat16, with a reference and a reward model of that size.
_PARAMETERS, _LAYERS, _WIDTH, _CACHE_BYTES_PER_TOKEN = 7.6e9, 28, 3584, 57_344
_WEIGHT_BYTES = 2 * _PARAMETERS
# One H100 for each worker, at the shares of its nominal speeds that the planner assumes.
_FLOPS, _BANDWIDTH, _SMALL_KERNELS = 0.45 * 989e12, 0.7 * 3.35e12, _LAYERS * 30e-6
_TRAINING_PASSES = 4  # forward, the forward that gradient checkpointing repeats, and a backward of twice the cost
# In bytes per second: NCCL between nodes, from a GPU into the object store, and from there to a GPU.
_NCCL, _INTO_STORE, _OUT_OF_STORE = 0.6 * 50e9, 4e9, 10e9


@dataclass(frozen=True)
class LongTailCosts:
    """Log-normal lengths, and a roofline model of their cost.

    A decoding step reads the weights however few sequences are left, which is what makes the tail slow. Each sampler
    decodes its whole share at once. To keep the simulation itself cheap, one of its tokens stands for `token_scale`.
    """

    speed: float  # simulated seconds in each real one
    median: int = 2000
    sigma: float = 0.9
    token_scale: int = 16

    @property
    def update(self) -> float:
        return 2 * _WEIGHT_BYTES / _NCCL / self.speed  # to reduce the gradients and gather the weights

    @property
    def send_weights(self) -> float:
        return _WEIGHT_BYTES / _NCCL / self.speed

    @property
    def store_weights(self) -> float:
        return _WEIGHT_BYTES / _INTO_STORE / self.speed

    @property
    def load_stored_weights(self) -> float:
        return _WEIGHT_BYTES / _OUT_OF_STORE / self.speed

    def lengths(self, generator: np.random.Generator, count: int) -> list[int]:
        tokens = generator.lognormal(np.log(self.median), self.sigma, count).tolist()
        return [max(1, round(each / self.token_scale)) for each in tokens]

    def sampling(self, before: Sequence[Row], drawn: Sequence[Lengths], workers: int) -> NDArray[np.float64]:
        """All is prefilled first, with the tokens of earlier steps. Then each decoding step costs what is alive."""
        counts, contexts = np.concatenate(drawn), np.concatenate([prompt + lengths for prompt, lengths in before])
        steps = np.arange(counts.max())[:, None]
        alive = steps < counts
        cached = self.token_scale * (alive * (contexts + steps)).sum(axis=1)
        products = np.maximum(_WEIGHT_BYTES / _BANDWIDTH, alive.sum(axis=1) * 2 * _PARAMETERS / _FLOPS)
        seconds = self.token_scale * (products + cached * _CACHE_BYTES_PER_TOKEN / _BANDWIDTH + _SMALL_KERNELS)
        ends = self.scoring(before, workers) + np.cumsum(seconds) / self.speed
        return ends[[lengths.max() - 1 for lengths in drawn]]

    def scoring(self, rows: Sequence[Row], workers: int) -> float:
        """One forward pass, in which a group shares its prompt."""
        tokens = sum(prompt + lengths.sum() for prompt, lengths in rows)
        pairs = sum(prompt**2 / 2 + (lengths * (prompt + lengths / 2)).sum() for prompt, lengths in rows)
        flops = 2 * _PARAMETERS * self.token_scale * tokens + 4 * _LAYERS * _WIDTH * self.token_scale**2 * pairs
        return flops / _FLOPS / self.speed

    def training(self, rows: Sequence[Row], workers: int) -> float:
        return _TRAINING_PASSES * self.scoring(rows, workers)
