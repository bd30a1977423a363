"""A worker's sign of life."""

import threading
from collections.abc import Callable
from contextlib import suppress

from cluster import notices


class Heartbeat:
    """Posts how many beats there have been, and before how many of them the worker had made progress."""

    def __init__(self, key: str, seconds: float, has_moved: Callable[[], bool]) -> None:
        self._key, self._seconds, self._retimed = key, seconds, threading.Event()
        threading.Thread(target=self._beat, args=(has_moved,), name="heartbeat", daemon=True).start()

    def retime(self, seconds: float) -> None:
        self._seconds = seconds
        self._retimed.set()

    def _beat(self, has_moved: Callable[[], bool]) -> None:
        beats = moves = 0
        while True:
            self._retimed.wait(self._seconds)
            self._retimed.clear()
            with suppress(Exception):  # a beat that is missed does no harm, and a thread that ends would
                beats, moves = beats + 1, moves + has_moved()
                notices.post(self._key, [beats, moves])
