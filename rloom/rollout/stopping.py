"""Where a completion ends: at a stop token, or at the token that completes a stop string. Both engines ask here."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, partial

from transformers import PreTrainedTokenizerBase

from rloom.data.detokenization import token_bytes
from rloom.records import TokenIds


class StopCriteria:
    """A run's stop tokens and stop strings.

    Strings are matched as UTF-8 bytes, since a token may hold part of a character. transformers' own criteria would
    match in the prompt too, and vLLM's need its tokenizer and its decoding.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int], strings: Iterable[str]) -> None:
        self._ids = frozenset(stop_ids)
        encoded = [string.encode() for string in strings]
        self._pattern = re.compile(b"|".join(map(re.escape, encoded))) if encoded else None
        self._longest = max(map(len, encoded), default=0)
        self._bytes_of = cache(partial(token_bytes, tokenizer))

    def advance(self, tail: bytes, token_id: int) -> bytes | None:
        """Return None if this token ends a completion whose text ends in `tail`, or else the tail after the token."""
        if token_id in self._ids:
            return None
        if self._pattern is None:
            return tail
        text = tail + self._bytes_of(token_id)
        return None if self._pattern.search(text) else text[-self._longest :]

    def tail_of(self, token_ids: Sequence[int] | TokenIds) -> bytes:
        """Return the tail of a completion that has these tokens and has not ended."""
        tail, count = b"", len(token_ids)
        while count and len(tail) < self._longest:
            count -= 1
            tail = self._bytes_of(int(token_ids[count])) + tail
        return tail


class StopMatcher:
    """The search for one completion's end. It reads each token once, in pieces of any size, and never the prompt."""

    def __init__(self, criteria: StopCriteria, generated: Sequence[int] | TokenIds = ()) -> None:
        """A stop string may begin in what earlier steps have `generated`."""
        self._criteria = criteria
        self._tail: bytes | None = criteria.tail_of(generated)
        self.length = 0  # of what it has read, up to and with the token that ended the completion

    @property
    def ended(self) -> bool:
        return self._tail is None

    def read(self, token_ids: Iterable[int]) -> bool:
        """Read the completion's next tokens, and return whether it has ended. Tokens after its end are ignored."""
        for token_id in token_ids:
            if self._tail is None:
                break
            self._tail = self._criteria.advance(self._tail, token_id)
            self.length += 1
        return self.ended
