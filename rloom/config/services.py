"""The options of anything that rloom calls over HTTP. A config is saved with its run, so it must hold no secret."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from rloom.config.section import INCIDENTAL, Section

_SECRET_NAME = re.compile("(?i)token|key|secret|passw|auth|credential|header|cookie")
_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_SECRET_PARAMETER = re.compile(
    r"(?i)(?<=[?&])([\w.-]*(?:token|key|secret|password|auth|code|sig|signature)=)[^&\s'\"]*"
)


class ServiceSettings(Section):
    token_env: Annotated[str, INCIDENTAL] = "RLOOM_REWARD_TOKEN"
    """The environment variable that holds the bearer token, if the server wants one."""
    timeout: Annotated[float, INCIDENTAL] = Field(60, gt=0)
    """Seconds that one request may take, to the end of its reply."""
    retries: Annotated[int, INCIDENTAL] = Field(4, ge=0)
    """Further tries after a time-out, a broken connection, or the status 408, 429 or 5xx."""
    concurrency: Annotated[int, INCIDENTAL] = Field(8, ge=1)
    """Requests in flight at once."""


def may_be_secret(name: str, value: object) -> bool:
    """Of an argument that rloom hands on. A count such as `max_tokens` is none."""
    return bool(_SECRET_NAME.search(name)) and not (name.endswith("tokens") and isinstance(value, int))


def without_secrets(text: str) -> str:
    return _SECRET_PARAMETER.sub(r"\1...", _USER.sub("...@", text))


def check_url(url: str, subject: str, token_env: str) -> None:
    """No message repeats a value, since a secret may stand in the wrong place."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", token_env):
        raise ValueError("`token_env` takes the name of an environment variable, in capitals, and not the token.")
    if without_secrets(url) != url:
        raise ValueError(f"{subject} holds a password or a token, which would be saved. Put it in ${token_env}.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):
        raise ValueError(f"{subject} is not of the form http://HOST:PORT/PATH or https://HOST/PATH.")
