"""A reward function that asks a server, and the HTTP client behind it. No message ever holds the token.

docs/rewards.md has the protocols.
"""

import asyncio
import ipaddress
import json
import logging
import math
import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from rloom.config.scoring import RATE_LIMIT_SECONDS, RewardService, ServiceSettings
from rloom.errors import ServiceError, UserError, first_line, without_secrets
from rloom.records import to_json
from rloom.rewards.openrlhf import OpenRlhfRequests, log_extras

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds
_LONGEST_RETRY_AFTER = 300.0
_LARGEST_REPLY = 2**24  # bytes
_SHOWN_CHARACTERS = 200


class Refusal(ServiceError):
    """A server's refusal of one request because of what it holds."""

    def __init__(self, message: str, reply: str = "") -> None:
        super().__init__(message)
        self.reply = reply  # whole, where the message has an excerpt


class _RetryableError(Exception):
    """A failure that another try may not meet."""

    def __init__(self, problem: str, retry_after: float = 0.0, is_rate_limit: bool = False) -> None:
        super().__init__(problem)
        self.retry_after, self.is_rate_limit = retry_after, is_rate_limit


@dataclass
class _Tries:
    """The failures of one request so far. A rate limit uses up none of the retries that other failures have."""

    failed: int = 0
    rate_limited: int = 0
    seconds_rate_limited: float = 0.0


class HttpReward:
    """An async reward function that sends completions to a server in batches."""

    def __init__(self, service: RewardService, columns: Sequence[str], token: str | None = None) -> None:
        self._client, self._batch_size = Client(service.url, service, token), service.batch_size
        self._sent = ["prompts", "completions", *columns]
        self._openrlhf = OpenRlhfRequests(service, columns) if service.protocol == "openrlhf" else None
        address = urlsplit(service.url)
        self.__name__ = address.path.rstrip("/").rpartition("/")[2] or address.hostname

    async def __call__(self, **arguments: Any) -> list[float | None]:
        starts = range(0, len(arguments["completions"]), self._batch_size)
        sent = self._openrlhf.lists(arguments) if self._openrlhf else {name: arguments[name] for name in self._sent}
        bodies = [{name: values[start : start + self._batch_size] for name, values in sent.items()} for start in starts]
        rewards = []
        for body, reply in zip(bodies, await self._client.post_all(bodies), strict=True):
            rewards += self._checked(reply, len(body["prompts"]))
            if self._openrlhf:
                log_extras(reply, len(body["prompts"]), str(self.__name__), arguments["log_metric"])
        return rewards

    def _checked(self, reply: Any, count: int) -> list[float | None]:
        """Return the rewards in one batch's reply.

        Each batch is checked by itself: one reward too many here and one too few there would shift all those between.
        """
        rewards = reply.get("rewards") if isinstance(reply, dict) else reply
        if self._openrlhf and type(rewards) in (int, float):  # OpenRLHF itself sends one query at a time
            if count > 1:
                raise self._client.failure(f"returned one number for {count} queries. Set `batch_size: 1`.")
            rewards = [rewards]
        if not isinstance(rewards, list) or not all(type(item) in (int, float, type(None)) for item in rewards):
            raise self._client.failure('must answer {"rewards": [...]}, with a number or null for each.', str(reply))
        if len(rewards) != count:
            raise self._client.failure(f"returned {len(rewards)} rewards for {count} completions.")
        return rewards


class Client:
    """An HTTP client that posts JSON to one URL, with retries and a limit on concurrent requests."""

    def __init__(self, url: str, settings: ServiceSettings, token: str | None = None) -> None:
        self.url, self._settings = url, settings
        self._token = (token or os.environ.get(settings.token_env, "")).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise UserError(f"${settings.token_env} holds a character that no token has. Set it again.")

    async def post_all(self, bodies: Sequence[Any], may_refuse: bool = False) -> list[Any]:
        """Post the bodies and return the replies in order. The first request that fails for good cancels the others.

        If the server `may_refuse` a request for what it holds, its reply is that `Refusal`.
        """
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        # The wait for a slot is outside the time-out, and a request that backs off keeps its slot.
        slots = asyncio.Semaphore(self._settings.concurrency)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=self._settings.timeout),
            proxy=_proxy_for(self.url),  # `trust_env` would also send passwords from .netrc
        ) as session:
            tasks = [asyncio.create_task(self._post(session, slots, body, may_refuse)) for body in bodies]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def failure(self, problem: str, reply: Any = None) -> ServiceError:
        """Return the error to raise, with an excerpt of the `reply` and without secrets."""
        shown = "" if reply is None else f" It sent: {self._excerpt(str(reply))}"
        return ServiceError(self._redact(f"{self.url} {problem}") + shown)

    async def _post(self, session: aiohttp.ClientSession, slots: asyncio.Semaphore, body: Any, may_refuse: bool) -> Any:
        tries = _Tries()
        async with slots:
            while True:
                try:
                    return await self._try(session, to_json(body).encode(errors="backslashreplace"))
                except Refusal as refusal:
                    if may_refuse:
                        return refusal
                    raise
                except _RetryableError as failure:
                    pause = self._pause_after(failure, tries)
                await asyncio.sleep(pause)

    def _pause_after(self, failure: _RetryableError, tries: _Tries) -> float:
        """Count a failure, and return the seconds until the next try. It raises if there is to be none."""
        if failure.is_rate_limit:
            tries.rate_limited += 1
            gives_up = tries.rate_limited > self._settings.retries and tries.seconds_rate_limited >= RATE_LIMIT_SECONDS
            advice = f"That has lasted {tries.seconds_rate_limited:.0f} s: lower `concurrency`, or raise `retries`."
        else:
            tries.failed += 1
            gives_up = tries.failed > self._settings.retries
            advice = f"That was try {tries.failed} of {tries.failed}: see `retries` and `timeout`."
        if gives_up:
            raise self.failure(f"{failure} {advice}") from None
        if failure.retry_after > _LONGEST_RETRY_AFTER:
            raise self.failure(f"{failure} It asks to wait {failure.retry_after:.0f} s. Run again later.") from None
        doublings = min((tries.rate_limited if failure.is_rate_limit else tries.failed) - 1, 16)
        pause = max(failure.retry_after, min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**doublings) * random.uniform(0.5, 1))
        tries.seconds_rate_limited += pause * failure.is_rate_limit
        log.warning("%s", self._redact(f"{self.url} {failure} Trying again in {pause:.1f} s."))
        return pause

    async def _try(self, session: aiohttp.ClientSession, data: bytes) -> Any:
        try:
            # A redirect could carry the token, and the data, to another host.
            async with session.post(self.url, data=data, allow_redirects=False) as response:
                text = await self._read(response)
        except TimeoutError:
            raise _RetryableError(f"did not answer within {self._settings.timeout:g} s.") from None
        except aiohttp.ClientSSLError as error:
            raise self.failure(f"cannot be reached securely: {first_line(error)}") from None
        except aiohttp.ClientError as error:
            raise _RetryableError(f"cannot be reached: {first_line(error)}.") from None
        status = response.status
        if status in (408, 429) or status >= 500:
            detail = f" ({self._excerpt(text)})" if text.strip() else ""
            raise _RetryableError(f"answered {status}{detail}.", _retry_after(response.headers), status == 429)
        if status in (401, 403):
            state = "refused the token in" if self._token else "wants a token. Put it in"
            raise self.failure(f"answered {status}, and {state} ${self._settings.token_env}.")
        if status in (400, 413, 422):
            raise Refusal(str(self.failure(f"answered {status}.", text or None)), self._redact(text))
        if status >= 300:
            raise self.failure(f"answered {status}. Check the URL.", response.headers.get("Location") or text or None)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self.failure("did not answer in JSON.", text) from None

    async def _read(self, response: aiohttp.ClientResponse) -> str:
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            if len(data) > _LARGEST_REPLY:
                raise self.failure(f"sent a reply of more than {_LARGEST_REPLY:,} bytes.")
        return data.decode("utf-8-sig", errors="replace")

    def _excerpt(self, text: str) -> str:
        return " ".join(self._redact(text).split())[:_SHOWN_CHARACTERS]

    def _redact(self, text: str) -> str:
        """Remove secrets from a text, since servers like to repeat a token that they refuse."""
        for spelling in (self._token, self._token.replace("/", "\\/")) if self._token else ():
            text = text.replace(spelling, "[token]")
        return without_secrets(text)  # those of a proxy's URL


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a reply asks to wait: by `retry-after-ms`, or by `Retry-After`, which may be a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("Retry-After", 1.0)):
        with suppress(ValueError):
            if 0 < (seconds := float(headers.get(name, "")) * unit) < math.inf:
                return seconds
    try:
        return max(0.0, parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time())
    except ValueError:
        return 0.0


def _proxy_for(url: str) -> str | None:
    address = urlsplit(url)
    host = address.hostname or ""
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    proxy = None if is_local or proxy_bypass(host) else getproxies().get(address.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
