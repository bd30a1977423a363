"""The fp32 weights that the optimizer updates, in terms that do not depend on the layout."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Span:
    """The elements `start` to `stop` of a flattened parameter, which lie in a master from `offset` on."""

    name: str
    start: int
    stop: int
    offset: int

    def within(self, tensor: Tensor) -> Tensor:
        """A view of these elements in the master's weights, or in one of its moments."""
        return tensor.detach().view(-1).narrow(0, self.offset, self.stop - self.start)

    def share(self, rank: int, size: int) -> "Span":
        first, end = ((self.stop - self.start) * number // size for number in (rank, rank + 1))
        return Span(self.name, self.start + first, self.start + end, self.offset + first)


@dataclass(frozen=True)
class Master:
    weights: Tensor  # also the key of its state in the optimizer
    spans: list[Span]  # what they leave out is padding
