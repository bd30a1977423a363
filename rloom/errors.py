"""The failures that the CLI reports as a message, without a traceback of its own."""

import difflib
import re
from collections.abc import Iterable

_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_SECRET_PARAMETER = re.compile(
    r"(?i)(?<=[?&])([\w.-]*(?:token|key|secret|password|auth|code|sig|signature)=)[^&\s'\"]*"
)


class UserError(Exception):
    """A mistake in a config, a file or a cluster's size. The message names the cause and the fix. Exit code 2."""


class RunError(Exception):
    """A failure of a run that had started properly. Exit code 1."""


class ServiceError(RunError):
    """A failure of a server that the run calls, such as a reward server or the LLM judge."""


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


def without_secrets(text: str) -> str:
    """The text with the credentials and secret query parameters of its URLs masked."""
    return _SECRET_PARAMETER.sub(r"\1...", _USER.sub("...@", text))
