"""Offloading a frozen replica's weights to host memory while it is idle."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from rloom.config.schema import Role

_ALIGNMENT = 64  # bytes, as torch's own allocations have
_SPARE_SHARE = 0.01  # of all the weights, which the last buffer may waste to save several smaller ones


def idle_offloading(module: nn.Module, role: Role, device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Return a function that makes the context to open around each use of a frozen module."""
    return IdleWeights(module, device).on_device if role.offloads_when_idle else nullcontext


class IdleWeights:
    """A frozen module's weights, which stay in host memory except inside `on_device`.

    Only each tensor's data moves, so tied weights stay tied and quantised ones are not quantised again.

    Buffers and quantisation scales stay on the device: they are small, and a forward pass may change a buffer.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        aliases: dict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in _weights(module):
            aliases[tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype].append(tensor)
        self._device = device
        copies = _host_copies([tensors[0].data for tensors in aliases.values()])
        self._weights = list(zip(copies, aliases.values(), strict=True))
        self._offload()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        try:
            for host, tensors in self._weights:
                _set_data(tensors, _device_copy(host, self._device))
            yield
        finally:
            self._offload()

    def _offload(self) -> None:
        """Point the tensors at their host copies. Frozen weights have not changed, so nothing is copied back."""
        for host, tensors in self._weights:
            _set_data(tensors, host)


def _weights(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    # An int8 layer has a second handle on its weight, which its first pass moves from the weight to its state.
    for layer in module.modules():
        for owner in ("weight", "state"):
            if isinstance(handle := getattr(getattr(layer, owner, None), "CB", None), Tensor):
                yield handle


def _host_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Copy the tensors to host memory.

    Torch rounds each pinned allocation up to a power of two, so the copies share a few buffers of such sizes.
    """
    capacities, places = _packed([tensor.nbytes for tensor in tensors])
    pinned = any(tensor.is_cuda for tensor in tensors)
    buffers = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for size in capacities]
    copies = []
    for tensor, (buffer, start) in zip(tensors, places, strict=True):
        flat = buffers[buffer][start : start + tensor.nbytes].view(tensor.dtype)
        copies.append(flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()).copy_(tensor))
    return copies


def _packed(sizes: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the buffers' sizes, and each item's buffer and offset.

    The largest item goes first, into the first buffer that has room.
    """
    sizes = [_ALIGNMENT * max(1, math.ceil(size / _ALIGNMENT)) for size in sizes]
    capacities, used, places = list[int](), list[int](), [(0, 0)] * len(sizes)
    left = total = sum(sizes)
    for item, size in sorted(enumerate(sizes), key=lambda entry: -entry[1]):
        buffer = next((index for index, taken in enumerate(used) if taken + size <= capacities[index]), len(used))
        if buffer == len(used):
            for_all = 1 << (left - 1).bit_length()
            is_last = for_all - left <= _SPARE_SHARE * total or size > for_all // 2
            capacities.append(for_all if is_last else for_all // 2)
            used.append(0)
        places[item] = buffer, used[buffer]
        used[buffer] += size
        left -= size
    return capacities, places


def _device_copy(host: Tensor, device: torch.device) -> Tensor:
    return host.to(device, non_blocking=True)


def _set_data(tensors: list[Tensor], data: Tensor) -> None:
    for tensor in tensors:
        tensor.data = data
