"""The parameters of the LLM judge's requests, less those that its server names as unsupported."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

log = logging.getLogger(__name__)

# How servers say it. A bare mention would not do: that of `max_tokens` may be about a question that is too long.
_UNSUPPORTED = (
    r"(unsupported|unrecognized|unknown|unexpected) (\w+ )?(parameter|value|argument|field|name)s?( supplied)?\W+{0}\b",
    r"\b{0}\W+(parameter )?(is (not supported|unsupported|deprecated|not allowed)|does not support)",
    r"does not support (the )?(parameters?)?\W*{0}\b",
    r"extra_forbidden\W+loc\W+body\W+{0}\b",
    r"\b{0}\W+Extra inputs are not permitted",
)
_CODES = ("unsupported_parameter", "unsupported_value", "unknown_parameter")
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


class Parameters:
    """What a request holds besides the model and the question. A value of None is not sent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def drop_unsupported(self, reply: str, question: str) -> bool:
        """Drop or rename the parameter that a refusal names as unsupported. Returns whether there is one."""
        sent = (name for name, value in self.values.items() if value is not None and name not in ("model", "messages"))
        if (name := next((name for name in sent if _is_unsupported(name, reply, question)), None)) is None:
            return False
        value, self.values[name] = self.values[name], None
        other = _OTHER_NAME.get(name)
        if other and other not in self.values and re.search(rf"\b{other}\W+instead", reply):
            self.values[other] = value
            log.warning("The judge does not support `%s`, so it gets that value as `%s`.", name, other)
        else:
            effect = " Its verdicts may vary from run to run." if name in ("temperature", "seed") else ""
            log.warning("The judge does not support `%s` as it was sent, so it is asked without.%s", name, effect)
        return True


def _is_unsupported(name: str, reply: str, question: str) -> bool:
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        error = json.loads(reply)["error"]
        if error["param"] == name and error["code"] in _CODES:
            return True
    patterns = [re.compile(pattern.format(re.escape(name)), re.IGNORECASE) for pattern in _UNSUPPORTED]
    # A server may repeat the question, and that may say anything.
    return any(pattern.search(reply) and not pattern.search(question) for pattern in patterns)
