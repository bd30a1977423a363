"""The coordinator's end of one tracker's process. Sending never waits and never fails."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Event, Thread

from rloom.config.services import without_secrets
from rloom.errors import first_line
from rloom.tracking.client import NO_TELEMETRY, Entry, Outcome, Reply, Run, Tracker

log = logging.getLogger("rloom.tracking")


class Connection:
    def __init__(self, tracker: Tracker, run: Run) -> None:
        self._tracker, self._run = tracker, run
        self._requests: SimpleQueue[Entry | Outcome] = SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered, self._has_warned = Event(), False
        self._place: str | None = None
        self._thread = Thread(target=self._serve, name=f"tracker {tracker.title}", daemon=True)
        self._thread.start()

    def send(self, request: Entry | Outcome) -> None:
        if self._thread.is_alive():
            self._requests.put(request)

    def place(self) -> str | None:
        """The run's link, or failing that its id. None if the tracker could not start."""
        self._has_answered.wait(self._run.timeout)
        return self._place

    def wait(self, deadline: float) -> None:
        """For all that was sent, of which the outcome is the last."""
        self._thread.join(max(0, deadline - time.monotonic()))

    def end(self) -> None:
        if self._thread.is_alive():
            self._warn(f"did not finish within {self._run.timeout:g} s (`tracker_timeout`), and may lack steps")
        if self._process is not None and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._thread.join(5)

    def _serve(self) -> None:
        try:
            self._process = self._start()
            with self._process:
                self._converse()
        except Exception as error:
            code = self._process and self._process.returncode
            cause = f"its process ended with code {code}" if code else first_line(error)
            if code == -signal.SIGALRM:
                cause = f"no answer within {self._run.timeout:g} s (`tracker_timeout`)"
            self._warn(f"is given up: {cause}")
        finally:
            self._has_answered.set()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._run.folder.mkdir(parents=True, exist_ok=True)
        environment = NO_TELEMETRY | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with (self._run.folder / "client.log").open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rloom.tracking.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                start_new_session=True,  # out of reach of Ctrl-C, after which the job still takes a step
            )

    def _converse(self) -> None:
        opened = self._ask((self._tracker.client, self._run))
        if opened.error:
            return self._warn(f"could not start: {opened.error}")
        self._place = without_secrets(opened.link) if opened.link else self._run.id
        log.info("%s: %s", self._tracker.title, self._place if opened.link else self._run.folder)
        self._has_answered.set()
        while isinstance(request := self._requests.get(), Entry):
            if error := self._ask(request).error:  # a server may well come back, so later steps are still sent
                self._warn(f"failed at step {request.step}: {error}")
        if error := self._ask(request).error:
            self._warn(f"failed at the end: {error}")
        return None

    def _ask(self, request: object) -> Reply:
        assert self._process is not None and self._process.stdin is not None and self._process.stdout is not None
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _warn(self, event: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s %s. Training does not depend on it, and metrics.jsonl has every step. Its log is %s.",
                self._tracker.title,
                event.rstrip("."),
                self._run.folder / "client.log",
            )
