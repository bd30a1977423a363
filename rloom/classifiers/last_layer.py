"""A classifier reads one position of each text, so its last layer has no use for the others' results."""

from functools import partial
from typing import Any

from torch import Tensor, nn


def spare_last_feed_forward(backbone: nn.Module, layers: int) -> None:
    """In packed passes, run the last layer's `mlp` only on the attention's `ends`. The other positions get zeros.

    Apply this before gradient checkpointing, so that a recomputation does the same. The start-up trial covers it.
    """
    stacks = [child for child in backbone.children() if isinstance(child, nn.ModuleList) and len(child) == layers]
    if len(stacks) == 1 and isinstance(getattr(layer := stacks[0][-1], "mlp", None), nn.Module):
        layer.forward = partial(_layer, layer.forward, layer.get_submodule("mlp"))


def _layer(forward: Any, mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    ends = getattr(kwargs.get("shared_attention"), "ends", None)
    if ends is None:
        return forward(*args, **kwargs)
    whole = mlp.forward
    mlp.forward = partial(_at_ends, whole, ends)
    try:
        return forward(*args, **kwargs)
    finally:
        mlp.forward = whole


def _at_ends(forward: Any, ends: Tensor, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or hidden.ndim != 3:  # other arguments may have an entry for each position too
        return forward(hidden, *args, **kwargs)
    result = forward(hidden.index_select(1, ends))
    output, *rest = result if isinstance(result, tuple) else (result,)
    output = output.new_zeros(1, hidden.shape[1], output.shape[-1]).index_copy(1, ends, output.view(1, len(ends), -1))
    return (output, *rest) if isinstance(result, tuple) else output
