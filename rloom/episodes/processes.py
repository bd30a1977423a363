"""A tool worker's handles on its fork server and on the processes of its episodes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

import psutil

from rloom.episodes.forkserver import GRACE_SECONDS, Command, Outcome, ServerSetup
from rloom.errors import RunError, UserError

_POLL_SECONDS = 0.1
_PROGRAM = "import sys; from rloom.episodes.forkserver import Connection, serve; serve(Connection(int(sys.argv[1])))"


class EpisodeProcess:
    """The process of one episode. After an outcome that `ends_process`, it can only be closed."""

    def __init__(self, connection: Connection, timeout: float, most_growth: float) -> None:
        self._connection, self._timeout, self._process = connection, timeout, psutil.Process(connection.recv())
        self._most_memory = self._process.memory_info().rss + most_growth

    def run(self, command: Command) -> Outcome:
        start, failure = time.monotonic(), "crash"
        with suppress(EOFError, OSError, psutil.Error):
            self._connection.send(command)
            while True:
                has_answered = self._connection.poll(_POLL_SECONDS)
                if self._process.memory_info().rss > self._most_memory:
                    failure = "memory"
                    break
                if has_answered:
                    return self._connection.recv()
                if time.monotonic() - start > self._timeout + 2 * GRACE_SECONDS or not self._process.is_running():
                    break
        self.interrupt()
        failure = "timeout" if time.monotonic() - start > self._timeout else failure
        self._timeout = 0  # it may still be running or growing, so it gets only a moment to clean up
        return Outcome(None, failure)

    def interrupt(self) -> None:
        """End the call in progress, as its time limit would."""
        with suppress(psutil.Error):
            self._process.send_signal(signal.SIGALRM)

    def close(self) -> None:
        """Let the environment clean up, and end the process with all that it has started."""
        deadline = time.monotonic() + self._timeout + GRACE_SECONDS
        with self._connection, suppress(EOFError, OSError):
            self._connection.send(None)
            while self._process.is_running() and time.monotonic() < deadline:
                if self._connection.poll(_POLL_SECONDS):
                    self._connection.recv_bytes()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def ends_process(failure: str | None) -> bool:
    """Whether a call that failed so has left its process in no known state."""
    return failure in ("timeout", "crash", "memory")


class ForkServer:
    """The handle on the fork server, which is started again if it dies."""

    def __init__(self, setup: ServerSetup, most_growth: float) -> None:
        """`most_growth` is the memory that an episode's process may gain, in bytes."""
        self._setup, self._most_growth, self._lock, self._is_closed = setup, most_growth, threading.Lock(), False
        self._start()

    def fork(self) -> EpisodeProcess:
        """Start a process. Raises a `RunError` if the machine will not have another."""
        for _ in range(3):
            try:
                ours, theirs = Pipe()
                with self._lock, theirs:
                    if self._is_closed:
                        raise RunError("The job is ending.")
                    if self._server.poll() is not None:
                        self._start()
                    send_handle(self._control, theirs.fileno(), self._server.pid)
                return EpisodeProcess(ours, self._setup.timeout, self._most_growth)
            except (EOFError, OSError, psutil.Error) as error:
                reason = repr(error)
                time.sleep(_POLL_SECONDS)
        raise RunError(f"No process could be started for it ({reason}). Lower `rollout.max_batch_size`.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._control.close()
            self._server.kill()
            self._server.wait()

    def _start(self) -> None:
        self._control, theirs = Pipe()
        # With a fixed hash seed, a set is written in the same order by every worker.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"}
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self._control.send_bytes(self._setup.dumps(self._setup))
            fault = self._control.recv()
        except (EOFError, OSError):
            fault = "Their process ended as it imported them."
        if fault:
            raise UserError(f"A tool worker cannot load the tools. {fault}")
