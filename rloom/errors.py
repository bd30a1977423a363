"""The failures that the CLI reports as a message, without a traceback of its own."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a config, a file or a cluster's size. The message names the cause and the fix. Exit code 2."""


class RunError(Exception):
    """A failure of a run that had started properly. Exit code 1."""


class ServiceError(RunError):
    """A server that the run asks has failed it."""


class Stopped(KeyboardInterrupt):
    """A job has ended on a signal. The exit code is 128 plus its number, as from a shell."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def suggest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in a short message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
