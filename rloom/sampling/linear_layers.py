"""Quicker forwards for linear layers while they decode: LoRA in fewer operations, and prepacked weights on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from rloom.models.prepacked import prepacked_forwards

_LORA_LINEARS = ("Linear", "Linear4bit", "Linear8bitLt")  # PEFT's classes, by name since importing it takes seconds


class DecodingLinears:
    """The forwards for one rollout, without gradients, of about `tokens` tokens at a time."""

    def __init__(self, model: nn.Module, tokens: int) -> None:
        self._forwards = prepacked_forwards(model, tokens)
        for layer in model.modules():
            if adapter := _plain_adapter(layer):
                self._forwards[layer] = partial(_lora_forward, layer, adapter)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _plain_adapter(layer: Any) -> str | None:
    """The name of the layer's one active adapter, if that only adds scaling * B A x."""
    if type(layer).__name__ not in _LORA_LINEARS or not hasattr(layer, "lora_variant") or "forward" in vars(layer):
        return None
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(active) != 1 or layer.merged or layer.disable_adapters:
        return None
    return active[0] if active[0] not in layer.lora_variant and layer.lora_B[active[0]].bias is None else None


def _lora_forward(layer: Any, adapter: str, tokens: Tensor) -> Tensor:
    """Two kernels for the adapter, where PEFT has four.

    Merging it into the weights would need none, but in bfloat16 that rounds away much of a small update, and the
    samples would no longer be the trained policy's.
    """
    down, up, output = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.base_layer(tokens)
    low_rank = nn.functional.linear(tokens.flatten(0, -2).to(down.dtype), down).to(output.dtype)
    return output.flatten(0, -2).addmm_(low_rank, up.T.to(output.dtype), alpha=layer.scaling[adapter]).view_as(output)
