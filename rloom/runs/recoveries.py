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
    steps_trained: int
    noticed: float


class RecoveryLog:
    """The log of a run's failures and recoveries, which also limits its restarts.

    The limit is on restarts in a row that get the run no further, so a long run may have any number.
    """

    def __init__(self, folder: "RunFolder[Any]", max_restarts: int) -> None:
        self._folder, self._max_restarts = folder, max_restarts
        self._unrecovered: list[_Failure] = []
        self._furthest_step = -1
        self._failures_without_progress: list[str] = []  # their kinds, since the run last got further

    def failed(self, kind: str, role: str | None, cause: str, steps_trained: int) -> None:
        """Record a failure, and raise if no restart is allowed.

        Any lines of `cause` after its first are a traceback.
        """
        earlier = [] if steps_trained > self._furthest_step else self._failures_without_progress
        self._furthest_step, self._failures_without_progress = max(self._furthest_step, steps_trained), [*earlier, kind]
        now, (gist, newline, trace) = datetime.now(UTC).isoformat(timespec="seconds"), cause.partition("\n")
        entry = {"time": now, "step": steps_trained + 1, "kind": kind, "role": role, "cause": gist}
        self._unrecovered.append(
            _Failure(entry | ({"traceback": trace} if trace else {}), steps_trained, time.monotonic())
        )
        if kind in earlier and kind in _ADVICE_IF_REPEATED:
            self._stop(f"{cause}\nThe {kind} came again after a restart. {_ADVICE_IF_REPEATED[kind]}")
        if len(self._failures_without_progress) > self._max_restarts:
            tried = (
                f"\n{self._max_restarts} restarts (`max_restarts`) got the run no further."
                if self._max_restarts
                else ""
            )
            self._stop(cause + tried)
        log.warning("%s Starting new workers.%s", gist, newline + trace)

    def recovered(self, steps_trained: int) -> None:
        """Log the open failures as recovered, with their cost. Of failures that overlap, the first bears the cost."""
        if self._unrecovered:
            first, *others = self._unrecovered
            seconds, lost = time.monotonic() - first.noticed, max(0, first.steps_trained - steps_trained)
            costs = [(first, seconds, lost), *((failure, 0.0, 0) for failure in others)]
            self._folder.append(
                "recoveries.jsonl",
                [
                    failure.entry | {"recovered": True, "seconds": spent, "steps_lost": steps}
                    for failure, spent, steps in costs
                ],
            )
            log.info("Recovered in %.0f s. Steps to do again: %d.", seconds, lost)
            self._unrecovered = []

    def _stop(self, message: str) -> NoReturn:
        self._folder.append("recoveries.jsonl", [failure.entry | {"recovered": False} for failure in self._unrecovered])
        raise RunError(message) from None
