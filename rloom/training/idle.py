"""Keeping a frozen replica's weights in host memory between its turns."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from rloom.config.schema import Role


def turns_of(module: nn.Module, role: Role, device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """What to open around each use of a frozen module."""
    return IdleWeights(module, device).on_device if role.offloads_when_idle else nullcontext


class IdleWeights:
    """Only each tensor's data moves, so tied weights stay tied and quantised ones are not quantised again.

    Buffers and quantisation scales stay on the device: they are small, and a forward pass may change a buffer.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        aliases: dict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in _weights(module):
            aliases[tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype].append(tensor)
        self._device = device
        self._weights = [(_host_copy(tensors[0].data), tensors) for tensors in aliases.values()]
        self._rest()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            for host, tensors in self._weights:
                _point(tensors, _device_copy(host, self._device))
            yield
        finally:
            self._rest()

    def _rest(self) -> None:
        """Frozen weights have not changed, so nothing is copied back."""
        for host, tensors in self._weights:
            _point(tensors, host)


def _weights(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    # An int8 layer has a second handle on its weight, which its first pass moves from the weight to its state.
    for layer in module.modules():
        for owner in ("weight", "state"):
            if isinstance(handle := getattr(getattr(layer, owner, None), "CB", None), Tensor):
                yield handle


def _host_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


def _device_copy(host: Tensor, device: torch.device) -> Tensor:
    return host.to(device, non_blocking=True)


def _point(tensors: list[Tensor], data: Tensor) -> None:
    for tensor in tensors:
        tensor.data = data
