"""The ways for a buffer to go from one process to others, each set up behind a trial.

The actors each have a default group already, with their role's other ranks. Ray's collectives cannot be set up beside
that, and its object store carries tensors at a fraction of the speed.
"""

import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from rloom.allocator import without_expandable_segments
from rloom.errors import RunError, first_line

IPC_BYTES = 2**26
_TRIAL_BYTES = 2**22  # NCCL carries small messages by other protocols than large ones
_TRIAL_SECONDS = 120.0
_CLOSE_SECONDS = 30.0


class Link(Protocol):
    """One transport from rank 0 to the other ranks of a store."""

    device: torch.device  # where it best takes its buffers

    def broadcast(self, buffer: Tensor) -> None:
        """Copy rank 0's bytes into the others' buffers. When it returns, the buffer may be read or reused."""

    def close(self) -> None:
        """Without waiting for the others, who may be dead."""


class HostLink:
    """Through host memory, by gloo. It works between any two processes."""

    def __init__(self, store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.device = torch.device("cpu")
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def broadcast(self, buffer: Tensor) -> None:
        self._group.broadcast(buffer.cpu(), 0).wait()  # only a sender with another link has its buffer on a GPU

    def close(self) -> None:
        self._group = None


class NcclLink:
    """Between GPUs. NCCL allows one rank to a GPU, and one version of itself to a group."""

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
    """Within one GPU, through a buffer of rank 0's that the others map by CUDA IPC.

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


def open_link(connect: Callable[[], Link], sends: bool, seconds: float = _TRIAL_SECONDS) -> Link:
    """A link that has carried known bytes. Raises `RunError` if it fails, garbles them or takes over `seconds`."""
    links: list[Link] = []

    def trial() -> None:
        links.append(link := connect())
        pattern = (torch.arange(_TRIAL_BYTES, dtype=torch.int32) % 251).to(torch.uint8)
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
    """NCCL may wait for a connection that is still being made."""
    _failure_of(link.close, _CLOSE_SECONDS)


def _failure_of(work: Callable[[], None], seconds: float) -> str | None:
    """It runs in a thread that can be left behind, since NCCL waits without limit for a rank that has failed."""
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
    """One for the life of the process, since torch never frees a buffer whose receiver was killed."""
    torch.cuda.empty_cache()  # or it might be cut from a much larger block, and hold all of that
    with without_expandable_segments():
        return torch.empty(IPC_BYTES, dtype=torch.uint8, device=device)


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
