"""Sending tensors from one actor to several others, over a collective group of their own.

The actors each have a default group already, with their role's other ranks. Ray's collectives cannot be set up beside
that, and its object store carries tensors at a fraction of the speed.
"""

import zlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**27
_MARKED_BYTES = 256


class Channel:
    """Rank 0 sends. Tensors flow through one bucket as a stream of bytes, so neither side needs room for more."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self._device = device
        self.checksum = 0  # of what the last transfer sent, or left in the tensors
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def close(self) -> None:
        """Without waiting for the others, who may be dead."""
        if self._device.type == "cuda":
            self._group.abort()

    def greet(self) -> None:
        """NCCL connects only at its first collective."""
        self._broadcast(torch.zeros(1, device=self._device))

    def send(self, tensors: Iterable[Tensor], size: int, most: int = BUCKET_BYTES) -> None:
        """`size` is their bytes in all. Each is read before the next is asked for, so they may exist one at a time."""
        bucket, filled, marks = self._bucket(size, most), 0, []
        for tensor in tensors:
            rest = tensor.detach().reshape(-1).view(torch.uint8)
            marks.append(_mark(rest))
            while count := min(len(rest), len(bucket) - filled):
                bucket[filled : filled + count] = rest[:count]
                rest, filled, size = rest[count:], filled + count, size - count
                if filled == len(bucket) or not size:
                    self._broadcast(bucket[:filled])
                    filled = 0
        self.checksum = _checksum(marks)

    def receive(self, tensors: Iterable[Tensor], size: int, most: int = BUCKET_BYTES) -> Iterator[Tensor]:
        """Fills tensors like those that are sent, in the same order, and yields each once it is whole."""
        bucket, marks = self._bucket(size, most), []
        unread = bucket[:0]
        for tensor in tensors:
            whole = rest = tensor.detach().view(-1).view(torch.uint8)
            while len(rest):
                if not len(unread):
                    unread = self._broadcast(bucket[:size])
                    size -= len(unread)
                count = min(len(rest), len(unread))
                rest[:count] = unread[:count]
                rest, unread = rest[count:], unread[count:]
            marks.append(_mark(whole))
            yield tensor
        self.checksum = _checksum(marks)

    def _bucket(self, size: int, most: int) -> Tensor:
        return torch.empty(min(size, most), dtype=torch.uint8, device=self._device)

    def _broadcast(self, bucket: Tensor) -> Tensor:
        self._group.broadcast(bucket, 0).wait()
        if bucket.is_cuda:
            # `wait` only orders streams. Two NCCL groups with work in flight on one GPU can deadlock, and ZeRO-3
            # gathers the next tensor in another.
            torch.cuda.current_stream().synchronize()
        return bucket


def _mark(flat: Tensor) -> Tensor:
    """A few bytes from all through it. An odd stride meets each byte of a number."""
    return flat[:: len(flat) // _MARKED_BYTES | 1].clone()


def _checksum(marks: list[Tensor]) -> int:
    return zlib.crc32(torch.cat([mark.to(marks[0].device) for mark in marks]).cpu().numpy().tobytes())
