"""A run's failures: how many it may have, and what each cost."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NoReturn

from rloom.errors import RunError

if TYPE_CHECKING:
    from rloom.runs.folder import RunFolder

log = logging.getLogger(__name__)

DEVICE_FAULT, COLLECTIVE_ERROR = "device fault", "collective error"
# The kinds of failure that get one restart only, with what to try once they have come again.
_ADVICE_IF_REPEATED = {
    DEVICE_FAULT: "`rloom doctor` tests the GPUs, and CUDA_LAUNCH_BLOCKING=1 makes the traceback name the kernel.",
    COLLECTIVE_ERROR: "`rloom doctor` tests the collectives, and NCCL_DEBUG=INFO shows more.",
}


@dataclass(frozen=True)
class _Failure:
    entry: dict[str, Any]
    steps_learned: int
    noticed: float


class Recoveries:
    """The bound is on restarts in a row that get the run no further, so a long run may have any number."""

    def __init__(self, folder: "RunFolder[Any]", most: int) -> None:
        self._folder, self._most = folder, most
        self._open: list[_Failure] = []
        self._furthest = -1
        self._in_vain: list[str] = []  # the kinds of failure since the run last got further

    def failed(self, kind: str, role: str | None, cause: str, steps_learned: int) -> None:
        """Raises if there is to be no other try. Any lines of `cause` after its first are a traceback."""
        earlier = [] if steps_learned > self._furthest else self._in_vain
        self._furthest, self._in_vain = max(self._furthest, steps_learned), [*earlier, kind]
        now, (gist, newline, trace) = datetime.now(UTC).isoformat(timespec="seconds"), cause.partition("\n")
        entry = {"time": now, "step": steps_learned + 1, "kind": kind, "role": role, "cause": gist}
        self._open.append(_Failure(entry | ({"traceback": trace} if trace else {}), steps_learned, time.monotonic()))
        if kind in earlier and kind in _ADVICE_IF_REPEATED:
            self._stop(f"{cause}\nThe {kind} came again after a restart. {_ADVICE_IF_REPEATED[kind]}")
        if len(self._in_vain) > self._most:
            tried = f"\n{self._most} restarts (`max_restarts`) got the run no further." if self._most else ""
            self._stop(cause + tried)
        log.warning("%s Starting new workers.%s", gist, newline + trace)

    def recovered(self, steps_learned: int) -> None:
        """Of failures that overlap, the first bears the cost."""
        if self._open:
            first, *others = self._open
            seconds, lost = time.monotonic() - first.noticed, max(0, first.steps_learned - steps_learned)
            costs = [(first, seconds, lost), *((own, 0.0, 0) for own in others)]
            self._folder.append(
                "recoveries.jsonl",
                [own.entry | {"recovered": True, "seconds": spent, "steps_lost": steps} for own, spent, steps in costs],
            )
            log.info("Recovered in %.0f s. Steps to do again: %d.", seconds, lost)
            self._open = []

    def _stop(self, message: str) -> NoReturn:
        self._folder.append("recoveries.jsonl", [own.entry | {"recovered": False} for own in self._open])
        raise RunError(message) from None
