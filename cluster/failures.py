"""What can go wrong with a worker, sorted by whether another try can help."""

import re

from ray import exceptions

from rloom.errors import RunError, UserError, first_line
from rloom.runs.recoveries import COLLECTIVE_ERROR, DEVICE_FAULT

_COLOURS = re.compile(r"\x1b\[\d+m")
_MEMORY = re.compile(r"OutOfMemoryError|^MemoryError|out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")
_DEVICE = re.compile(r"CUDA (driver )?error|AcceleratorError|Triton Error \[CUDA\]|cuDNN error", re.IGNORECASE)
_CERTAIN_TO_REPEAT = re.compile(r"device-side assert|no kernel image")
_TRANSPORT = re.compile(r"gloo|NCCL|Dist\w*Error", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"Dist(Network|Store)Error|connection|socket|broken pipe|timed out|timeout|remote process|ncclRemoteError|aborted",
    re.IGNORECASE,
)


class WorkerError(RunError):
    """A failure of a worker.

    Unless it is a `RecoverableError`, it comes from the code that the worker ran, and would come again.
    """

    def __init__(self, message: str, role: str | None = None) -> None:
        super().__init__(message)
        self.role = role


class RecoverableError(WorkerError):
    """A worker failure after which new workers can do the work again."""

    kind = "died"


class Hang(RecoverableError):
    """A worker has stopped answering or making progress."""

    kind = "hung"


class Disconnection(RecoverableError):
    """A collective failed. Usually that is only the sign of another worker's death."""

    kind = "disconnected"


class CollectiveError(Disconnection):
    """A collective failed, and not with the words of a lost connection. It is a bug if it comes again."""

    kind = COLLECTIVE_ERROR


class DeviceFault(RecoverableError):
    """An error from a GPU, which leaves its process of no use. It is a bug or a broken GPU if it comes again."""

    kind = DEVICE_FAULT


class NodeLoss(RecoverableError):
    """A node that held workers has left the cluster."""

    kind = "node lost"


class OutOfMemory(RecoverableError):
    """A worker ran out of GPU or host memory."""

    kind = "out of memory"
    trace = ""


def classify_error(error: exceptions.RayError, worker: object, role: str) -> Exception:
    """Turn Ray's error from a worker into the rloom exception that says whether a retry can help."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return OutOfMemory(f"Ray ended the worker {worker}, since its node ran out of memory.", role)
    if not isinstance(error, exceptions.RayTaskError):
        return _death(error, worker, role)
    cause = error.cause
    if isinstance(cause, UserError):
        return UserError(str(cause))
    if isinstance(cause, RunError):
        return WorkerError(f"The worker {worker} failed. {cause}", role)
    summary = f"{type(cause).__name__}: {first_line(cause)}"
    if _MEMORY.search(summary):
        out_of_memory = OutOfMemory(f"The worker {worker} ran out of memory. {summary}", role)
        out_of_memory.trace = str(error)
        return out_of_memory
    trace = _COLOURS.sub("", str(error))
    if _DEVICE.search(summary):
        if not _CERTAIN_TO_REPEAT.search(summary):
            return DeviceFault(f"The worker {worker} had a fault on its GPU. {summary}\n{trace}", role)
    elif isinstance(cause, exceptions.ObjectLostError | exceptions.RayActorError) or (
        _TRANSPORT.search(summary) and _LOST_PEER.search(f"{summary} {cause}")  # NCCL gives the reason in later lines
    ):
        return Disconnection(f"The worker {worker} lost touch with its peers. {summary}", role)
    elif _TRANSPORT.search(summary):
        return CollectiveError(f"The worker {worker} failed in a collective. {summary}\n{trace}", role)
    return WorkerError(f"The worker {worker} failed.\n{trace}", role)


def _death(error: exceptions.RayError, worker: object, role: str) -> WorkerError:
    if isinstance(error, exceptions.RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
        return WorkerError(f"The worker {worker} could not start: {error}", role)
    return RecoverableError(
        f"The worker {worker} died. If nothing else ended it, its node may have run out of memory.", role
    )
