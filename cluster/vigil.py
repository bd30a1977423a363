"""Telling a hung worker from a slow one. Nothing here talks to Ray, or reads a clock."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

Watched = TypeVar("Watched", bound=Hashable)


class Vigil(Generic[Watched]):
    """Over the workers that one wait depends on. They wait for each other, so all is well while any makes progress."""

    def __init__(self, workers: Iterable[Watched], limit: float) -> None:
        self.limit = limit
        self._silent = dict.fromkeys(workers, 0.0)  # seconds since each last answered
        self._still = dict(self._silent)  # and since it last made progress

    def record(self, seconds: float, answers: Mapping[Watched, bool]) -> None:
        """So much time has passed, and these workers have said whether they made progress."""
        for worker in self._silent:
            self._silent[worker] = 0.0 if worker in answers else self._silent[worker] + seconds
            self._still[worker] = 0.0 if answers.get(worker) else self._still[worker] + seconds

    def silent_for(self, seconds: float) -> tuple[Watched, str] | None:
        quietest, silence = max(self._silent.items(), key=lambda entry: entry[1])
        return (quietest, f"has not answered for {silence:.0f} s") if silence >= seconds else None

    def verdict(self, awaited: Collection[Watched]) -> tuple[Watched, str] | None:
        """The worker to blame, and why. Of several that answer, it is the awaited one that stopped first."""
        stalled = min(self._still.values()) >= self.limit
        if silent := self.silent_for(self.limit / 2 if stalled else self.limit):
            return silent
        if stalled:
            first = max(awaited, key=self._still.__getitem__)
            return first, f"has made no progress for {self._still[first]:.0f} s, and nor have those it works with"
        return None
