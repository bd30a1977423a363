"""Putting off SIGTERM and Ctrl-C until a job can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from rloom.errors import Stopped
from rloom.runs.terminal import say


class StopRequest:
    number: int | None = None  # of the signal, once one has come

    @contextmanager
    def deferred(self, defers: bool) -> Iterator[None]:
        """A second Ctrl-C stops the job at once."""
        with ExitStack() as stack:
            if defers and threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.number is None:
            self.number = number
            say("Stopping once this step is saved. Ctrl-C stops at once.", "yellow")
        elif number == signal.SIGINT:  # launchers may well send SIGTERM twice
            raise Stopped("Stopped without saving.", number)
