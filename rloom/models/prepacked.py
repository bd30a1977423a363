"""Faster products of a few tokens with large weights, on a CPU.

BLAS lays the whole weight out anew for each product, which for one token of each sequence takes as long as the
arithmetic. oneDNN can keep that layout. These are the two operators that `torch.compile` uses for frozen weights.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MOST_BYTES = 2**31  # the copies of one model; layers beyond that stay as they are
_FEWEST_ELEMENTS = 2**17  # a smaller weight stays in the cache, and gains nothing


def prepacked_forwards(model: nn.Module, tokens: int) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """For each linear layer that gains by it, a forward without gradients on a copy of its weight as it is now."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    room = MOST_BYTES if torch.backends.mkldnn.is_available() else 0
    for layer in model.modules():
        if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
            continue
        weight = layer.get_parameter("weight").detach()
        suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_ELEMENTS
        if suits and weight.nbytes <= room:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.T if type(layer) is Conv1D else weight, tokens)
            forwards[layer], room = partial(_linear, packed, layer.bias), room - weight.nbytes
    return forwards


def _linear(weight: Tensor, bias: object, tokens: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")
