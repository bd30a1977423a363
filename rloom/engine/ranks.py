"""A worker's rank and device among the workers of its role."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """A worker's rank, the number of workers in its role, and its device."""

    rank: int
    size: int
    device: torch.device

    @classmethod
    def alone(cls, device: str = "cpu") -> "Ranks":
        return cls(0, 1, torch.device(device))

    def sum(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the element-wise sum over all ranks, which must all call this together."""
        if self.size == 1:
            return values
        total = torch.tensor(values, device=self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    def max(self, value: int) -> int:
        """Return the largest of the ranks' values. All ranks must call this together."""
        return int(self.sum(np.eye(1, self.size, self.rank)[0] * value).max())


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copy a small array to the device without waiting for the GPU's queue.

    CUDA stages unpinned memory before it returns, so `values` may be changed afterwards.
    """
    return torch.from_numpy(values).to(device, non_blocking=True)
