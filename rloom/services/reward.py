"""A reward function that asks a server. docs/rewards.md has the protocol."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from rloom.config.scoring import RewardService
from rloom.services.client import Client


class HttpReward:
    def __init__(self, service: RewardService, columns: Sequence[str], token: str | None = None) -> None:
        self._client, self._batch_size = Client(service.url, service, token), service.batch_size
        self._sent = ["prompts", "completions", *columns]
        address = urlsplit(service.url)
        self.__name__ = address.path.rstrip("/").rpartition("/")[2] or address.hostname

    async def __call__(self, **arguments: Any) -> list[float | None]:
        starts = range(0, len(arguments["completions"]), self._batch_size)
        bodies = [{name: arguments[name][at : at + self._batch_size] for name in self._sent} for at in starts]
        replies = await self._client.post_all(bodies)
        return [
            reward
            for body, reply in zip(bodies, replies, strict=True)
            for reward in self._checked(reply, len(body["completions"]))
        ]

    def _checked(self, reply: Any, count: int) -> list[float | None]:
        """Each batch by itself: one reward too many here and one too few there would shift all those between."""
        rewards = reply.get("rewards") if isinstance(reply, dict) else reply
        if not isinstance(rewards, list) or not all(type(item) in (int, float, type(None)) for item in rewards):
            raise self._client.failure('must answer {"rewards": [...]}, with a number or null for each.', str(reply))
        if len(rewards) != count:
            raise self._client.failure(f"returned {len(rewards)} rewards for {count} completions.")
        return rewards
