"""The policy's weights as its samplers take them. With LoRA, that is only the adapter."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rloom.models.loading import TRAINED_ADAPTER
from rloom.sampling.dedicated import Entry, Manifest
from rloom.training.optimizer import trained_parameters
from rloom.training.zero import one_at_a_time, whole_shape


class Outgoing:
    def __init__(self, model: Any, as_saved: bool) -> None:
        """Build this after the engine, which may cast weights. vLLM takes them `as_saved`: in a checkpoint's form."""
        self._model, self._as_saved = model, as_saved
        self._adapter = model.peft_config[TRAINED_ADAPTER] if hasattr(model, "peft_config") else None
        self._sources: dict[str, Any] = trained_parameters(model)
        if as_saved and self._adapter is None:  # vLLM rebuilds each layer from all of its tensors, trained or not
            self._sources = dict(model.named_parameters()) | _saved_buffers(model)

    @cached_property
    def manifest(self) -> Manifest:
        entries = [
            Entry(own_name, tuple(own.shape), own.dtype)
            for name, source in self._sources.items()
            for own_name, own in self._converted(name, _outline(source)).items()
        ]
        return Manifest(entries, self._adapter and json.loads(json.dumps(self._adapter.to_dict(), default=sorted)))

    def tensors(self) -> Iterator[Tensor]:
        """Each is whole only until the next is asked for. If they are sharded, all ranks must go through them."""
        for name, whole in zip(self._sources, one_at_a_time(self._sources.values()), strict=True):
            yield from self._converted(name, whole).values()

    def _converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not self._as_saved:
            return {name: tensor}
        if self._adapter is not None:
            return {name.replace(f".{TRAINED_ADAPTER}.weight", ".weight"): tensor}
        return revert_weight_conversion(self._model, {name: tensor})  # such as fused experts, back into single ones


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")
