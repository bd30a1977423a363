"""Faster forwards for linear layers while they decode: LoRA in fewer operations, and prepacked weights on a CPU.

BLAS lays the whole weight out anew for each product, which for one token of each sequence takes as long as the
arithmetic. oneDNN can keep that layout. These are the two operators that `torch.compile` uses for frozen weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MOST_BYTES = 2**31  # the copies of one model; layers beyond that stay as they are
_FEWEST_ELEMENTS = 2**17  # a smaller weight stays in the cache, and gains nothing
_LORA_LINEARS = ("Linear", "Linear4bit", "Linear8bitLt")  # PEFT's classes, by name since importing it takes seconds


class DecodingLinears:
    """The faster forwards of a model's linear layers for one rollout.

    They have no gradients, and take about `tokens` tokens at a time.
    """

    def __init__(self, model: nn.Module, tokens: int) -> None:
        prepacked = _prepacked_weights(model, tokens)
        self.copies = list(prepacked.values())
        self._forwards = {layer: partial(_linear, weight, layer.bias) for layer, weight in prepacked.items()}
        for layer in model.modules():
            if adapter := _plain_adapter(layer):
                self._forwards[layer] = partial(_lora_forward, layer, adapter)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Replace the layers' own forwards while the context is open."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _prepacked_weights(model: nn.Module, tokens: int) -> dict[nn.Module, Tensor]:
    """Return a copy in oneDNN's layout of the current weight of each linear layer that gains by it."""
    copies: dict[nn.Module, Tensor] = {}
    room = MOST_BYTES if torch.backends.mkldnn.is_available() else 0
    for layer in model.modules():
        if type(layer) not in (nn.Linear, Conv1D) or "forward" in vars(layer):
            continue
        weight = layer.get_parameter("weight").detach()
        suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_ELEMENTS
        if suits and weight.nbytes <= room:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.T if type(layer) is Conv1D else weight, tokens)
            copies[layer], room = packed, room - weight.nbytes
    return copies


@torch.jit.script_if_tracing  # the tracer cannot record this operator's list argument
def _linear(weight: Tensor, bias: Tensor | None, tokens: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")


def _plain_adapter(layer: Any) -> str | None:
    """Return the name of the layer's one active adapter, if that only adds scaling * B A x."""
    if type(layer).__name__ not in _LORA_LINEARS or not hasattr(layer, "lora_variant") or "forward" in vars(layer):
        return None
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(active) != 1 or layer.merged or layer.disable_adapters:
        return None
    return active[0] if active[0] not in layer.lora_variant and layer.lora_B[active[0]].bias is None else None


def _lora_forward(layer: Any, adapter: str, tokens: Tensor) -> Tensor:
    """Run a LoRA layer with two kernels for the adapter, where PEFT has four.

    Merging it into the weights would need none, but in bfloat16 that rounds away much of a small update, and the
    samples would no longer be the trained policy's.
    """
    down, up, output = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.base_layer(tokens)
    low_rank = nn.functional.linear(tokens.flatten(0, -2).to(down.dtype), down).to(output.dtype)
    return output.flatten(0, -2).addmm_(low_rank, up.T.to(output.dtype), alpha=layer.scaling[adapter]).view_as(output)
