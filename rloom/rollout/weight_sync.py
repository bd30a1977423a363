"""The policy's weights as its samplers take them. With LoRA, that is only the adapter."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from rloom.engine.engine import trained_parameters
from rloom.engine.zero import full_meta_tensor, iter_gathered
from rloom.models.conversions import converting_by_full_shapes
from rloom.models.loading import TRAINED_ADAPTER
from rloom.rollout.dedicated import Entry, WeightManifest


class WeightSender:
    """The source of a weight sync: the policy's tensors, named and shaped as its samplers take them."""

    def __init__(self, model: Any, as_saved: bool) -> None:
        """Build this after the engine, which may cast weights. vLLM takes them `as_saved`: in a checkpoint's form."""
        self._model, self._as_saved = model, as_saved
        self._adapter = model.peft_config[TRAINED_ADAPTER] if hasattr(model, "peft_config") else None
        self._sources: dict[str, Any] = trained_parameters(model)
        if as_saved and self._adapter is None:  # vLLM rebuilds each layer from all of its tensors, trained or not
            self._sources = dict(model.named_parameters()) | _saved_buffers(model)

    @cached_property
    def manifest(self) -> WeightManifest:
        """The names, shapes and types of the tensors that are sent, in order."""
        entries = [
            Entry(sent_name, tuple(tensor.shape), tensor.dtype)
            for name, source in self._sources.items()
            for sent_name, tensor in self._converted(name, full_meta_tensor(source)).items()
        ]
        return WeightManifest(
            entries, self._adapter and json.loads(json.dumps(self._adapter.to_dict(), default=sorted))
        )

    def tensors(self) -> Iterator[Tensor]:
        """Yield the tensors in the manifest's order, each gathered only until the next is asked for.

        If they are sharded, all ranks must iterate through them.
        """
        for name, whole in zip(self._sources, iter_gathered(self._sources.values()), strict=True):
            yield from self._converted(name, whole).values()

    def _converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not self._as_saved:
            return {name: tensor}
        if self._adapter is not None:
            return {name.replace(f".{TRAINED_ADAPTER}.weight", ".weight"): tensor}
        with converting_by_full_shapes():
            return revert_weight_conversion(self._model, {name: tensor})  # such as fused experts, back into single ones


def _saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
