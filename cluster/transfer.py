"""Sending tensors from one actor to several others, with a checksum, by transports that each pass a trial first.

The actors each have a default group already, with their role's other ranks. Ray's collectives cannot be set up beside
that. Its object store carries tensors at a fraction of the speed, and serves where the sender must not wait.
"""

import pickle
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy as np
import ray
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from rloom.allocator import without_expandable_segments
from rloom.errors import RunError, first_line

IPC_BYTES = 2**26
_TRIAL_BYTES = 2**22  # NCCL carries small messages by other protocols than large ones
_TRIAL_SECONDS = 120.0
_CLOSE_SECONDS = 30.0

BUCKET_BYTES = 2**27
_MARKED_BYTES = 256
_BLOCK_BYTES = 2**16


class Link(Protocol):
    """One transport from rank 0 to the other ranks of a store."""

    device: torch.device  # where it best takes its buffers

    def broadcast(self, buffer: Tensor) -> None:
        """Copy rank 0's bytes into the others' buffers. When it returns, the buffer may be read or reused."""

    def close(self) -> None:
        """Close the link without waiting for the other ranks, which may be dead."""


class Channel:
    """One end of a connection that carries tensors from a sender to its receivers.

    The tensors flow through one bucket, so neither side needs room for more. The sender has a link for each transport
    in use, and a receiver has one.
    """

    def __init__(self, links: Mapping[str, Link]) -> None:
        self.links = links
        self.checksum = 0  # of what the last transfer sent, or left in the tensors

    def send(self, tensors: Iterable[Tensor], size: int, most: int = BUCKET_BYTES) -> None:
        """Send tensors that have `size` bytes in all.

        Each is read before the next is asked for, so they may exist one at a time.
        """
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
        """Fill tensors like those that are sent, in the same order, and yield each once it is complete."""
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
        """Check that all bytes were transferred, and complete the checksum.

        The buckets' sums cover the transport, and the tensors' marks the way into and out of the buckets.
        """
        if left:
            raise RunError(f"The tensors of a transfer have {left} bytes fewer than was announced.")
        self._add_to_checksum(torch.cat([mark.to(marks[0].device) for mark in marks]))

    def _add_to_checksum(self, flat: Tensor) -> None:
        self.checksum = zlib.crc32(flat.cpu().numpy().tobytes(), self.checksum)


class HostLink:
    """A link through host memory, by gloo. It works between any two processes."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.device = torch.device("cpu")
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def broadcast(self, buffer: Tensor) -> None:
        self._group.broadcast(buffer.cpu(), 0).wait()  # only a sender with another link has its buffer on a GPU

    def close(self) -> None:
        self._group = None


class NcclLink:
    """A link between GPUs. NCCL allows one rank to a GPU, and one version of itself to a group."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        self._group: Any = dist.ProcessGroupNCCL(store, rank, size, options)

    def broadcast(self, buffer: Tensor) -> None:
        self._group.broadcast(buffer, 0).wait()
        # `wait` only orders streams. Two NCCL groups with work in flight on one GPU can deadlock, and ZeRO-3 gathers
        # the next tensor in another.
        _finish_copies(self.device)

    def close(self) -> None:
        self._group.abort()


class IpcLink:
    """A link within one GPU, through a buffer of rank 0's that the others map by CUDA IPC.

    Gloo says whose turn it is, since it raises when a peer dies. The handle names the GPU by its number, which is 0 in
    every worker.
    """

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.device, self._sends = device, rank == 0
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        if self._sends:
            self._shared = _exported_buffer(device)
            for receiver in range(1, size):  # torch counts the users of a buffer, one to a handle
                store.set(f"handle/{receiver}", bytes(ForkingPickler.dumps(self._shared)))
        self._hand_over()
        if not self._sends:
            self._shared = pickle.loads(store.get(f"handle/{rank}"))

    def broadcast(self, buffer: Tensor) -> None:
        for part in buffer.split(len(self._shared)):
            shared = self._shared[: len(part)]
            if self._sends:
                shared.copy_(part)
            self._hand_over()
            if not self._sends:
                part.copy_(shared)
            self._hand_over()

    def close(self) -> None:
        self._group, self._shared = None, torch.empty(0)

    def _hand_over(self) -> None:
        _finish_copies(self.device)  # nothing else orders the streams of two processes
        self._group.barrier().wait()


class StoreWriter:
    """The sending end of a link through Ray's object store. It waits for no receiver."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buckets: list[ray.ObjectRef] = []  # the store keeps each for as long as anyone refers to it

    def broadcast(self, buffer: Tensor) -> None:
        if buffer.is_cuda:
            buffer = torch.empty_like(buffer, device="cpu", pin_memory=True).copy_(buffer)
        self.buckets.append(ray.put(buffer.numpy()))

    def close(self) -> None:
        self.buckets = []


class StoreReader:
    """The receiving end of that link, which is given the values of the writer's buckets."""

    def __init__(self, buckets: Iterable[NDArray[np.uint8]], device: torch.device) -> None:
        self.device, self._buckets = device, iter(buckets)

    def broadcast(self, buffer: Tensor) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the store's memory is read-only
            buffer.copy_(torch.from_numpy(next(self._buckets)))

    def close(self) -> None:
        self._buckets = iter(())


def store_tensors(tensors: Iterable[Tensor], size: int, device: torch.device) -> tuple[int, list[ray.ObjectRef]]:
    """Put tensors into the object store. Returns their checksum and their buckets."""
    writer = StoreWriter(device)
    channel = Channel({"store": writer})
    channel.send(tensors, size)
    return channel.checksum, writer.buckets


def open_link(connect: Callable[[], Link], sends: bool, seconds: float = _TRIAL_SECONDS) -> Link:
    """Connect a link, and test it with known bytes.

    Raises `RunError` if it fails, garbles them or takes over `seconds`.
    """
    links: list[Link] = []

    def trial() -> None:
        links.append(link := connect())
        pattern = torch.arange(251, dtype=torch.uint8).repeat(_TRIAL_BYTES // 251 + 1)[:_TRIAL_BYTES]
        for expected in (pattern, ~pattern):  # the second shows that the first was no left-over, and no mere copy
            buffer = (expected if sends else torch.zeros_like(expected)).to(link.device, copy=True)
            link.broadcast(buffer)
            if not torch.equal(buffer.cpu(), expected):
                raise RunError("Other bytes arrived than were sent.")

    if failure := _failure_of(trial, seconds):
        for link in links:
            close_link(link)
        raise RunError(failure)
    return links[0]


def close_link(link: Link) -> None:
    """Close a link within a time limit, since NCCL may wait for a connection that is still being made."""
    _failure_of(link.close, _CLOSE_SECONDS)


def _failure_of(work: Callable[[], None], seconds: float) -> str | None:
    """Run `work` within a time limit, and return why it failed, or None.

    It runs in a thread that can be left behind, since NCCL waits without limit for a rank that has failed.
    """
    outcome: list[str | None] = []

    def run() -> None:
        try:
            work()
            outcome.append(None)
        except Exception as error:  # only its text is kept: its traceback would keep a connection open
            outcome.append(first_line(error))

    thread = threading.Thread(target=run, name="link", daemon=True)
    thread.start()
    thread.join(seconds)
    return outcome[0] if outcome else f"It did not end within {seconds:g} s."


@cache
def _exported_buffer(device: torch.device) -> Tensor:
    """The IPC buffer. A process has one for life, since torch never frees a buffer whose receiver was killed."""
    torch.cuda.empty_cache()  # or it might be cut from a much larger block, and hold all of that
    with without_expandable_segments():
        return torch.empty(IPC_BYTES, dtype=torch.uint8, device=device)


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _check_fits(flat: Tensor, left: int) -> None:
    if len(flat) > left:
        raise RunError("The tensors of a transfer have more bytes than was announced.")


def _mark(flat: Tensor) -> Tensor:
    """Sample a few bytes from all through a tensor. An odd stride meets each byte of a number."""
    return flat[:: len(flat) // _MARKED_BYTES | 1].clone()


def _block_sums(bucket: Tensor) -> Tensor:
    """A digest of every byte, small enough to leave the GPU. Integer sums wrap alike on any device and in any order."""
    whole = len(bucket) - len(bucket) % _BLOCK_BYTES
    sums = bucket[:whole].view(torch.int64).view(-1, _BLOCK_BYTES // 8).sum(1)
    return torch.cat([sums.view(torch.uint8), bucket[whole:]])
