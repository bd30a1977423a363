"""Dropout on the inputs of LoRA adapters, whose masks depend on neither the layout nor the micro-batch.

A mask follows from the seed, the step, the layer and the token's position in its text. So a shared prompt, a pass
that is computed again and a resumed run all meet the same one. The texts of a step share their masks, which leaves
each text's expected gradient that of ordinary dropout.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rloom.errors import UserError
from rloom.models.loading import TRAINED_ADAPTER, without_peft_wrapper


class LoraDropout:
    """The dropout of all adapted layers of a model. It is off outside of `in_step`."""

    def __init__(self, model: nn.Module, share: float, seed: int, longest: int) -> None:
        """`longest` is the run's longest text, in tokens."""
        self._share, self._seed, self._longest = share, seed, longest
        self._step: int | None = None
        self._adapted: list[nn.Module] = []
        if not share:
            return
        without_peft_wrapper(model).base_model.register_forward_pre_hook(self._note_positions, with_kwargs=True)
        for name, layer in list(model.named_modules()):
            if TRAINED_ADAPTER in getattr(layer, "lora_dropout", ()):
                layer.get_submodule("lora_dropout").add_module(TRAINED_ADAPTER, _Layer(self, name))
                self._adapted.append(layer)

    @contextmanager
    def in_step(self, step: int) -> Iterator[None]:
        """Turn dropout on, for the forward and backward passes of a training step."""
        self._switch(step)
        try:
            yield
        finally:
            self._switch(None)

    def _switch(self, step: int | None) -> None:
        self._step = step
        for layer in self._adapted:
            layer.training = step is not None  # or DoRA would pass its dropout by

    def apply(self, inputs: Tensor, layer: str) -> Tensor:
        if self._step is None:
            return inputs
        generator = torch.Generator(inputs.device).manual_seed(
            zlib.crc32(repr((self._seed, self._step, layer)).encode())
        )
        kept = torch.rand(self._longest, inputs.shape[-1], generator=generator, device=inputs.device) >= self._share
        # The filler of a rank that has nothing to do may be longer than any text.
        positions = self._positions_of(inputs, layer).clamp(max=self._longest - 1)
        return inputs * kept[positions].view(inputs.shape) / (1 - self._share)

    def _note_positions(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = args[0] if args else kwargs["input_ids"]
        is_packed = "shared_attention" in kwargs
        self._positions = (
            kwargs["position_ids"] if is_packed else torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        )
        self._read = getattr(kwargs.get("shared_attention"), "read", None)

    def _positions_of(self, inputs: Tensor, layer: str) -> Tensor:
        """A layer sees all tokens; or, near the end, those that are read, or each text's first."""
        positions, count = self._positions, inputs.shape[:-1].numel()
        if count == positions.numel():
            return positions.flatten()
        if self._read is not None and count == len(self._read):
            return positions[0, self._read]
        if self._read is None and count == len(positions):
            return positions[:, 0]
        raise UserError(f"`lora_dropout` cannot tell which tokens reach {layer}. Leave that layer out, or set it to 0.")


class _Layer(nn.Module):
    """What stands in the place of PEFT's dropout in one layer."""

    def __init__(self, dropout: LoraDropout, name: str) -> None:
        super().__init__()
        self._dropout, self._name = dropout, name

    def forward(self, inputs: Tensor) -> Tensor:
        return self._dropout.apply(inputs, self._name)
