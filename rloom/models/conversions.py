"""Transformers' conversions between a checkpoint's tensors and a model's, corrected for ZeRO-3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter

from rloom.engine.zero import full_meta_tensor


class _WithFullShapes:
    """A sharded model, as a conversion is to see it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_parameter(self, name: str) -> torch.Tensor:
        return full_meta_tensor(self._model.get_parameter(name))


@contextmanager
def converting_by_full_shapes() -> Iterator[None]:
    """Show conversions the shapes of whole parameters, while a model loads or is saved.

    Some decide by a parameter's shape whether to transpose a tensor, or where to split it. A sharded one seems empty.
    """
    usual = WeightConverter.convert

    def convert(self: WeightConverter, layer_name: str, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_sharded = model is not None and hasattr(next(model.parameters()), "ds_id")
        return usual(self, layer_name, _WithFullShapes(model) if is_sharded else model, *args, **kwargs)

    WeightConverter.convert = convert
    try:
        yield
    finally:
        WeightConverter.convert = usual


def forget_unused_conversions(model: Any) -> None:
    """Keep only the conversions that the model's files needed, since saving and weight sync undo all that are kept.

    At ZeRO-3 transformers keeps every one that it knows, and would write names such as `model.model.embed_tokens`.
    """
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
