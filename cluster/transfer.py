"""Sending tensors from one actor to several others, as a stream of bytes with a checksum."""

import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from cluster.transports import Link
from rloom.errors import RunError

BUCKET_BYTES = 2**27
_MARKED_BYTES = 256
_BLOCK_BYTES = 2**16


class Channel:
    """Tensors flow through one bucket, so neither side needs room for more.

    The sender has a link for each transport in use, and a receiver has one.
    """

    def __init__(self, links: Mapping[str, Link]) -> None:
        self.links = links
        self.checksum = 0  # of what the last transfer sent, or left in the tensors

    def send(self, tensors: Iterable[Tensor], size: int, most: int = BUCKET_BYTES) -> None:
        """`size` is their bytes in all. Each is read before the next is asked for, so they may exist one at a time."""
        bucket, filled, marks = self._start(size, most), 0, []
        for tensor in tensors:
            rest = tensor.detach().reshape(-1).view(torch.uint8)
            _check_fits(rest, size)
            marks.append(_mark(rest))
            while count := min(len(rest), len(bucket) - filled):
                bucket[filled : filled + count] = rest[:count]
                rest, filled, size = rest[count:], filled + count, size - count
                if filled == len(bucket) or not size:
                    self._broadcast(bucket[:filled])
                    filled = 0
        self._finish(marks, size)

    def receive(self, tensors: Iterable[Tensor], size: int, most: int = BUCKET_BYTES) -> Iterator[Tensor]:
        """Fills tensors like those that are sent, in the same order, and yields each once it is whole."""
        bucket, marks = self._start(size, most), []
        unread = bucket[:0]
        for tensor in tensors:
            whole = rest = tensor.detach().view(-1).view(torch.uint8)
            _check_fits(whole, size + len(unread))
            while len(rest):
                if not len(unread):
                    unread = self._broadcast(bucket[:size])
                    size -= len(unread)
                count = min(len(rest), len(unread))
                rest[:count] = unread[:count]
                rest, unread = rest[count:], unread[count:]
            marks.append(_mark(whole))
            yield tensor
        self._finish(marks, size + len(unread))

    def _start(self, size: int, most: int) -> Tensor:
        self.checksum = 0
        devices = [link.device for link in self.links.values()]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        return torch.empty(min(size, most), dtype=torch.uint8, device=device)

    def _broadcast(self, bucket: Tensor) -> Tensor:
        for link in self.links.values():
            link.broadcast(bucket)
        self._add_to_checksum(_block_sums(bucket))
        return bucket

    def _finish(self, marks: list[Tensor], left: int) -> None:
        """The buckets' sums cover the transport, and the tensors' marks the way into and out of the buckets."""
        if left:
            raise RunError(f"The tensors of a transfer have {left} bytes fewer than was announced.")
        self._add_to_checksum(torch.cat([mark.to(marks[0].device) for mark in marks]))

    def _add_to_checksum(self, flat: Tensor) -> None:
        self.checksum = zlib.crc32(flat.cpu().numpy().tobytes(), self.checksum)


def _check_fits(flat: Tensor, left: int) -> None:
    if len(flat) > left:
        raise RunError("The tensors of a transfer have more bytes than was announced.")


def _mark(flat: Tensor) -> Tensor:
    """A few bytes from all through it. An odd stride meets each byte of a number."""
    return flat[:: len(flat) // _MARKED_BYTES | 1].clone()


def _block_sums(bucket: Tensor) -> Tensor:
    """A digest of every byte, small enough to leave the GPU. Integer sums wrap alike on any device and in any order."""
    whole = len(bucket) - len(bucket) % _BLOCK_BYTES
    sums = bucket[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
    return torch.cat([sums.view(torch.uint8), bucket[whole:]])
