"""Workers' signs of life, through the cluster's key-value store.

An actor answers no call while it is at work, unless Ray moves all its calls off the main thread. There, reward
functions could use no alarms, and glibc would not keep large tensors' memory.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ray.experimental.internal_kv import internal_kv_get_gcs_client

_NAMESPACE = b"rloom-heartbeats"


class Counts(NamedTuple):
    beats: int = 0
    moves: int = 0  # the beats before which it had made progress


class Heartbeat:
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
                value = f"{beats} {moves}".encode()
                internal_kv_get_gcs_client().internal_kv_put(self._key.encode(), value, True, _NAMESPACE)


def listen(keys: Sequence[str]) -> list[Counts]:
    found = internal_kv_get_gcs_client().internal_kv_multi_get([key.encode() for key in keys], _NAMESPACE)
    return [Counts(*map(int, found.get(key.encode(), b"").split())) for key in keys]


def forget(prefix: str) -> None:
    internal_kv_get_gcs_client().internal_kv_del(prefix.encode(), True, _NAMESPACE)
