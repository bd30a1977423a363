"""Moving small arrays from the host to a device."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the GPU's queue. CUDA stages unpinned memory before it returns, so `values` may change."""
    return torch.from_numpy(values).to(device, non_blocking=True)
