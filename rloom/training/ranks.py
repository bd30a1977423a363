"""A worker's place among the workers of its role."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def alone(cls, device: str = "cpu") -> "Ranks":
        return cls(0, 1, torch.device(device))

    def sum(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The element-wise sum over all ranks, which must all call this together."""
        if self.size == 1:
            return values
        total = torch.tensor(values, device=self.device)
        dist.all_reduce(total)
        return total.cpu().numpy()
