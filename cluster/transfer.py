"""Sending tensors from one actor to several others, over a collective group of their own.

The actors each have a default group already, with their role's other ranks. Ray's collectives cannot be set up beside
that, and its object store carries tensors at a fraction of the speed.
"""

import zlib
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**27
_MARKED_ELEMENTS = 64


class Channel:
    """Rank 0 sends. Tensors flow through one bucket as a stream of elements, so neither side needs room for more."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self._device = device
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def greet(self) -> None:
        """NCCL connects only at its first collective."""
        self._broadcast(torch.zeros(1, device=self._device))

    def send(self, tensors: Iterable[Tensor], elements: int, dtype: torch.dtype, most: int = BUCKET_BYTES) -> int:
        """Each tensor is read before the next is asked for, so they may exist one at a time. Returns a checksum."""
        bucket, filled, marks = self._bucket(elements, dtype, most), 0, []
        for tensor in tensors:
            rest = tensor.detach().reshape(-1)
            marks.append(_mark(rest))
            while count := min(len(rest), len(bucket) - filled):
                bucket[filled : filled + count] = rest[:count]
                rest, filled, elements = rest[count:], filled + count, elements - count
                if filled == len(bucket) or not elements:
                    self._broadcast(bucket[:filled])
                    filled = 0
        return _checksum(marks)

    def receive(self, tensors: Iterable[Tensor], elements: int, dtype: torch.dtype, most: int = BUCKET_BYTES) -> int:
        """Into tensors of the sizes that are sent, in the same order. Returns the checksum of what they then hold."""
        bucket, marks = self._bucket(elements, dtype, most), []
        unread = bucket[:0]
        for tensor in tensors:
            rest = tensor.detach().view(-1)
            while len(rest):
                if not len(unread):
                    unread = self._broadcast(bucket[:elements])
                    elements -= len(unread)
                count = min(len(rest), len(unread))
                rest[:count] = unread[:count]
                rest, unread = rest[count:], unread[count:]
            marks.append(_mark(tensor.detach().view(-1)))
        return _checksum(marks)

    def _bucket(self, elements: int, dtype: torch.dtype, most: int) -> Tensor:
        return torch.empty(min(elements, most // dtype.itemsize), dtype=dtype, device=self._device)

    def _broadcast(self, bucket: Tensor) -> Tensor:
        self._group.broadcast(bucket, 0).wait()
        if bucket.is_cuda:
            # `wait` only orders streams. Two NCCL groups with work in flight on one GPU can deadlock, and ZeRO-3
            # gathers the next tensor in another.
            torch.cuda.current_stream().synchronize()
        return bucket


def _mark(flat: Tensor) -> Tensor:
    """A few elements from all through it."""
    return flat[:: max(1, len(flat) // _MARKED_ELEMENTS)].to(torch.float32, copy=True)


def _checksum(marks: list[Tensor]) -> int:
    return zlib.crc32(torch.cat(marks).cpu().numpy().tobytes())
