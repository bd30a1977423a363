"""A run's failures: how many it may have, and what each cost."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from rloom.errors import RunError
from rloom.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Failure:
    entry: dict[str, Any]
    steps_learned: int
    noticed: float


class Recoveries:
    """The bound is on restarts in a row that get the run no further, so a long run may have any number."""

    def __init__(self, folder: RunFolder[Any], most: int) -> None:
        self._folder, self._most = folder, most
        self._open: list[_Failure] = []
        self._furthest, self._in_vain = -1, 0

    def failed(self, kind: str, role: str | None, cause: str, steps_learned: int) -> None:
        """Raises if there is to be no other try."""
        self._in_vain = 1 if steps_learned > self._furthest else self._in_vain + 1
        self._furthest = max(self._furthest, steps_learned)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"time": now, "step": steps_learned + 1, "kind": kind, "role": role, "cause": cause}
        self._open.append(_Failure(entry, steps_learned, time.monotonic()))
        if self._in_vain > self._most:
            self._folder.append("recoveries.jsonl", [own.entry | {"recovered": False} for own in self._open])
            tried = f"\n{self._most} restarts (`max_restarts`) got the run no further." if self._most else ""
            raise RunError(cause + tried) from None
        log.warning("%s Starting new workers.", cause)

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
