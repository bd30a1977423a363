"""What can go wrong with a worker, sorted by whether another try can help."""

import re

from ray import exceptions

from rloom.errors import RunError, UserError, first_line

_COLOURS = re.compile(r"\x1b\[\d+m")
_MEMORY = re.compile(r"OutOfMemoryError|^MemoryError|out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")
# A failed assertion on a GPU is a bug, and would fail again.
_TRANSPORT = re.compile(r"gloo|NCCL|Dist\w*Error|CUDA error: (?!device-side assert)", re.IGNORECASE)


class WorkerError(RunError):
    """Unless it is a `Setback`, it comes from the code that the worker ran, and would come again."""

    def __init__(self, message: str, role: str | None = None) -> None:
        super().__init__(message)
        self.role = role


class Setback(WorkerError):
    """New workers can do the work again."""

    kind = "died"


class Hang(Setback):
    kind = "hung"


class Disconnection(Setback):
    """A collective or a device failed. Usually that is only the sign of another worker's death."""

    kind = "disconnected"


class NodeLoss(Setback):
    kind = "node lost"


class OutOfMemory(Setback):
    kind = "out of memory"
    trace = ""


def explained(error: exceptions.RayError, worker: object, role: str) -> Exception:
    if isinstance(error, exceptions.OutOfMemoryError):
        return OutOfMemory(f"Ray ended the worker {worker}, since its node ran out of memory.", role)
    if not isinstance(error, exceptions.RayTaskError):
        return _death(error, worker, role)
    cause = error.cause
    if isinstance(cause, UserError):
        return UserError(str(cause))
    if isinstance(cause, RunError):
        return WorkerError(f"The worker {worker} failed. {cause}", role)
    gist = f"{type(cause).__name__}: {first_line(cause)}"
    if _MEMORY.search(gist):
        shortage = OutOfMemory(f"The worker {worker} ran out of memory. {gist}", role)
        shortage.trace = str(error)
        return shortage
    if _TRANSPORT.search(gist) or isinstance(cause, exceptions.ObjectLostError | exceptions.RayActorError):
        return Disconnection(f"The worker {worker} lost touch with its peers or its device. {gist}", role)
    return WorkerError(f"The worker {worker} failed.\n{_COLOURS.sub('', str(error))}", role)


def _death(error: exceptions.RayError, worker: object, role: str) -> WorkerError:
    if isinstance(error, exceptions.RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
        return WorkerError(f"The worker {worker} could not start: {error}", role)
    return Setback(f"The worker {worker} died. If nothing else ended it, its node may have run out of memory.", role)
