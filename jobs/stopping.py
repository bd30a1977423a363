"""Putting off SIGTERM and Ctrl-C until a job can save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from rloom.errors import Stopped
from rloom.runs.terminal import say


@contextmanager
def deferred_signals(defers: bool) -> Iterator[Callable[[], int | None]]:
    """Gives a function that tells which signal has come, if one has. A second Ctrl-C stops the job at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:  # launchers may well send SIGTERM twice
            raise Stopped("Stopped without saving.", number)
        if not received:
            say("Stopping once this step is saved. Ctrl-C stops at once.", "yellow")
        received.append(number)

    with ExitStack() as stack:
        if defers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield lambda: received[0] if received else None
