"""Sending tensors from one actor to several others, over a collective group of their own.

The actors each have a default group already, with their role's other ranks. Ray's collectives cannot be set up beside
that, and its object store carries tensors at a fraction of the speed.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 2**27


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

    def send(self, tensors: Iterable[Tensor], elements: int, dtype: torch.dtype, most: int = BUCKET_BYTES) -> None:
        """Each tensor is read before the next is asked for, so they may exist one at a time."""
        bucket, filled = self._bucket(elements, dtype, most), 0
        for tensor in tensors:
            rest = tensor.detach().reshape(-1)
            while count := min(len(rest), len(bucket) - filled):
                bucket[filled : filled + count] = rest[:count]
                rest, filled, elements = rest[count:], filled + count, elements - count
                if filled == len(bucket) or not elements:
                    self._broadcast(bucket[:filled])
                    filled = 0

    def receive(self, tensors: Iterable[Tensor], elements: int, dtype: torch.dtype, most: int = BUCKET_BYTES) -> None:
        """Into tensors of the sizes that are sent, in the same order."""
        bucket = self._bucket(elements, dtype, most)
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

    def _bucket(self, elements: int, dtype: torch.dtype, most: int) -> Tensor:
        return torch.empty(min(elements, most // dtype.itemsize), dtype=dtype, device=self._device)

    def _broadcast(self, bucket: Tensor) -> Tensor:
        self._group.broadcast(bucket, 0).wait()
        if bucket.is_cuda:
            # `wait` only orders streams. Two NCCL groups with work in flight on one GPU can deadlock, and ZeRO-3
            # gathers the next tensor in another.
            torch.cuda.current_stream().synchronize()
        return bucket
