"""Running the last layer's feed-forward only at the positions whose result is read.

The others get a `blank`. That is 0, but NaN in the start-up trials, so that a model which does read one gives NaN.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn


def spare_unread_positions(backbone: nn.Module, layers: int) -> None:
    """In packed passes, keep to the positions that the attention names as `read`.

    Apply this before gradient checkpointing, so that a recomputation does the same.
    """
    if (layer := _last_layer(backbone, layers, "mlp")) and isinstance(layer.mlp, nn.Module):
        layer.forward = partial(_packed_layer, layer.forward, layer.mlp)


def spare_all_but_first(backbone: nn.Module, layers: int, agrees: Callable[[], bool]) -> None:
    """Most encoders classify by their first position. `agrees` runs this one, and says if its result is as before."""
    for name in ("ffn", "mlp", "feed_forward_chunk"):
        if layer := _last_layer(backbone, layers, name):
            part = getattr(layer, name)
            owner, method = (part, "forward") if isinstance(part, nn.Module) else (layer, name)
            whole = getattr(owner, method)
            setattr(owner, method, _at_first(whole, torch.nan))
            setattr(owner, method, _at_first(whole, 0.0) if agrees() else whole)
            return


def _last_layer(backbone: nn.Module, layers: int, part: str) -> Any:
    stacks = [module for module in backbone.modules() if isinstance(module, nn.ModuleList) and len(module) == layers]
    found = [stack[-1] for stack in stacks if layers and hasattr(stack[-1], part)]
    return found[0] if len(found) == 1 else None


def _packed_layer(forward: Any, mlp: nn.Module, *args: Any, **kwargs: Any) -> Any:
    attention: Any = kwargs.get("shared_attention")
    if getattr(attention, "read", None) is None:
        return forward(*args, **kwargs)
    whole = mlp.forward
    mlp.forward = partial(_at, whole, attention.read, getattr(attention, "blank", 0.0))
    try:
        return forward(*args, **kwargs)
    finally:
        mlp.forward = whole


def _at_first(forward: Any, blank: float) -> Any:
    @wraps(forward)  # BERT looks at the signature
    def at_first(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _at(forward, hidden.new_zeros(1, dtype=torch.int64), blank, hidden, *args, **kwargs)

    return at_first


def _at(forward: Any, read: Tensor, blank: float, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or hidden.ndim != 3:  # other arguments may have an entry for each position too
        return forward(hidden, *args, **kwargs)
    result = forward(hidden.index_select(1, read))
    output, *rest = result if isinstance(result, tuple) else (result,)
    output = output.reshape(len(hidden), len(read), -1)
    output = output.new_full((*hidden.shape[:2], output.shape[-1]), blank).index_copy_(1, read, output)
    return (output, *rest) if isinstance(result, tuple) else output
