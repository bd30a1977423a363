"""What a sampler asks of the workers that run its episodes' tools and environments."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol, TypeVar

from rloom.records import Completion, Prompt

Item = TypeVar("Item")
Replies = list[tuple[int, Completion]]  # episodes as their requests left them, with the numbers of those requests


@dataclass(frozen=True)
class EpisodeRequest:
    """A request to start an episode, or to reply to its last turn. It holds all that any worker needs for that."""

    key: tuple[int, ...]
    prompt: Prompt
    completion: Completion | None = None  # None to start it


class ToolClient(Protocol):
    """A sampler's handle on the tool workers."""

    @property
    def longest_prompt(self) -> int:
        """The most tokens of a prompt, with what an environment may add."""

    def submit(self, request: EpisodeRequest) -> Future[Completion]:
        """Return the episode with the reply's tokens, or with its stop reason. At its start, those are its prompt's."""

    def wait_for(self, answers: SimpleQueue[Item]) -> Item:
        """Take the next item of a queue that answers are put into, and look after the workers meanwhile."""


class Mailbox:
    """The requests of one rollout that are under way.

    The workers of one vLLM engine must all see the same replies at the same time. So only the first has a `client`, and
    `broadcast` gives the others what it has received.
    """

    def __init__(self, client: ToolClient | None, broadcast: Callable[[Replies], Replies] = list) -> None:
        self._client, self._broadcast = client, broadcast
        self._done = SimpleQueue[tuple[int, Future[Completion]]]()
        self.pending = 0

    def send(self, number: int, request: EpisodeRequest) -> None:
        self.pending += 1
        if self._client is not None:
            self._client.submit(request).add_done_callback(lambda future: self._done.put((number, future)))

    def receive(self, wait: bool) -> Replies:
        """Return the replies that have come. With `wait`, that is at least one, if any is under way."""
        if not self.pending:
            return []
        done = [self._client.wait_for(self._done)] if wait and self._client is not None else []
        done += [self._done.get() for _ in range(self._done.qsize())]
        replies = self._broadcast([(number, future.result()) for number, future in done])
        self.pending -= len(replies)
        return replies
