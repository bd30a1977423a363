"""A tracker's process. It answers each pickled request: the client's name with the run, entries, then the outcome."""

import os
import pickle
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any

from rloom.errors import first_line, without_secrets
from rloom.integrations.tracker_protocol import Client, Entry, Reply, Run


def main() -> None:
    """Serve the coordinator's requests from stdin until the outcome arrives."""
    # A client that prints, or asks for a login, must not meet the coordinator's pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # launchers send it to all, while the job has steps left to report
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    name, run = pickle.load(requests)
    client: Client | None = _attempt(lambda: pkgutil.resolve_name(name)(run), run, replies)
    if client is not None:
        while isinstance(request := _next(requests), Entry):
            _attempt(partial(_log_once, client, run, request), run, replies)
        _attempt(partial(client.close, request), run, replies)
    signal.setitimer(signal.ITIMER_REAL, run.timeout)  # for the client's exit handlers


def _next(requests: IO[bytes]) -> Any:
    try:
        return pickle.load(requests)
    except (EOFError, pickle.UnpicklingError):  # the coordinator is dead
        return "failed"


def _attempt(action: Callable[[], Any], run: Run, replies: IO[bytes]) -> Any:
    """Run `action` and reply with its link or its error.

    If it takes too long, the kernel ends this process, wherever that hangs and whether or not anyone waits.
    """
    signal.setitimer(signal.ITIMER_REAL, run.timeout)
    try:
        result = action()
        reply = Reply(link=getattr(result, "link", None))
    except Exception as error:
        print(without_secrets(traceback.format_exc()), file=sys.stderr)
        result, reply = None, Reply(error=without_secrets(first_line(error))[:300])
    signal.setitimer(signal.ITIMER_REAL, 0)
    with suppress(BrokenPipeError):
        pickle.dump(reply, replies)
    return result


def _log_once(client: Client, run: Run, entry: Entry) -> None:
    """Log an entry unless its step is logged already.

    A resumed run repeats steps, and most trackers can take nothing back.
    """
    mark = run.folder / "last-step"
    with suppress(FileNotFoundError, ValueError):
        if entry.step <= int(mark.read_text()):
            return
    client.log(entry)
    mark.write_text(str(entry.step))


if __name__ == "__main__":
    main()
