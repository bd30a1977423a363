"""The records that travel between roles. They hold NumPy arrays, and no torch."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Content = str | list[Message]
TokenIds = NDArray[np.int32]

# One value for each completion of a step, shaped [groups, completions of the largest group].
PerSample = NDArray[np.float64]
SampleMask = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Example:
    """What the reader makes of a row, in any layout: a prompt, and perhaps responses and their scores."""

    origin: str  # file and line
    prompt: Content
    responses: Sequence[Content] = ()
    scores: Sequence[float] | None = None  # only their order matters
    margin: float = 0.0
    apo: bool = False
    token_ids: Sequence[TokenIds] | None = None  # of each whole text, in place of prompt and responses
    single: bool = False  # the row holds one response, and not a list that may have just one
    gaps: tuple[int, ...] = ()  # the places among its candidates where the row holds null
    whole_conversation: bool = False  # the assistant's turns within the prompt are to be imitated too
    rows: int = 1  # of the file
    number: int = 0  # in its data set, from 0; this and `columns` only for jobs that hand rows on
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Prompt:
    row: int  # in its data set, from 0
    content: Content  # as the user wrote it, before any template
    token_ids: TokenIds  # as the policy reads it
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for reward functions


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: TokenIds  # with the stop token, if it came
    text: str
    ended: bool
    sampler_logprobs: NDArray[np.float32]  # per token; for the mismatch metric and importance weights, never as pi_old
    messages: list[Message] | None = None  # if the data gave it as a conversation

    @classmethod
    def given(cls, content: Content) -> "Completion":
        """A response from the data. No policy wrote it, so it has no tokens."""
        text = content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
        messages = None if isinstance(content, str) else content
        return cls(np.empty(0, np.int32), text, True, np.empty(0, np.float32), messages)

    @property
    def content(self) -> Content:
        return self.messages or self.text


@dataclass(frozen=True, slots=True)
class Group:
    position: int  # among the prompts of its step
    prompt: Prompt
    completions: tuple[Completion, ...]
    version: int = 0  # the steps that the weights which sampled it had taken

    def __reduce__(self) -> tuple[Any, ...]:
        """Every rank unpickles every group, and pays for each array, so a group's arrays travel as two."""
        own = self.completions
        tokens = np.concatenate([np.empty(0, np.int32), *(c.token_ids for c in own)], dtype=np.int32)
        logprobs = np.concatenate([np.empty(0, np.float32), *(c.sampler_logprobs for c in own)], dtype=np.float32)
        rest = [(len(c.token_ids), c.text, c.ended, c.messages) for c in own]
        return _unpacked, (self.position, self.prompt, self.version, tokens.tobytes(), logprobs.tobytes(), rest)


def _unpacked(position: int, prompt: Prompt, version: int, ids: bytes, values: bytes, rest: list[Any]) -> Group:
    tokens, logprobs, completions, end = np.frombuffer(ids, np.int32), np.frombuffer(values, np.float32), [], 0
    for length, text, has_ended, messages in rest:
        start, end = end, end + length
        completions.append(Completion(tokens[start:end], text, has_ended, logprobs[start:end], messages))
    return Group(position, prompt, tuple(completions), version)


@dataclass(frozen=True, slots=True)
class RewardInput:
    """A prompt with one response, as a reward model reads them."""

    token_ids: TokenIds
    token_types: TokenIds | None = None
    truncated: bool = False

    def identity(self) -> bytes:
        return self.token_ids.tobytes() + (b"" if self.token_types is None else self.token_types.tobytes())


@dataclass(frozen=True, slots=True)
class Ranking:
    """A row of a reward model's data."""

    texts: Sequence[RewardInput]
    scores: Sequence[float]  # only their order matters
    margin: float = 0.0
    apo: bool = False


@dataclass(frozen=True, slots=True)
class Passage:
    """A text to imitate."""

    token_ids: TokenIds
    learned: NDArray[np.bool_]  # the tokens in the loss; never the first, which nothing predicts, and always the last


def fingerprint(value: Any) -> bytes:
    """Stands for a prompt where keeping all prompts would take too much memory."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=12).digest()


def checksum_of(rows: Iterable[Iterable[Any]]) -> str:
    """Of rows whose parts are arrays or what JSON can hold."""
    total, count = hashlib.blake2b(digest_size=8), 0
    for row in rows:
        count += 1
        for part in row:
            data = part.tobytes() if isinstance(part, np.ndarray) else fingerprint(part)
            total.update(len(data).to_bytes(8, "little") + data)
    return f"{count} rows, checksum {total.hexdigest()}"


def deal(prompts: Sequence[tuple[int, Prompt]], ranks: int) -> list[list[tuple[int, Prompt]]]:
    """Each rank's prompts, with their positions. All get short ones and long ones alike."""
    by_length = sorted(prompts, key=lambda entry: len(entry[1].token_ids))
    return [by_length[rank::ranks] for rank in range(ranks)]


def join_shards(shards: Iterable[Sequence[Group]]) -> list[Group]:
    """The groups that several workers sampled, in the order of the step's prompts."""
    return sorted((group for shard in shards for group in shard), key=lambda group: group.position)


def in_step_order(parts: Sequence[Sequence[Group]], values: Sequence[Any]) -> NDArray[Any]:
    """Arrays with a row for each group of each part, as one with the rows in the order of `join_shards`."""
    return np.concatenate(values)[np.argsort([group.position for part in parts for group in part])]


def ended(groups: Sequence[Group]) -> SampleMask:
    return by_group(groups, [completion.ended for group in groups for completion in group.completions], True)


def lengths(groups: Sequence[Group]) -> NDArray[np.int64]:
    return by_group(groups, [len(completion.token_ids) for group in groups for completion in group.completions], 0)


def every_sample(groups: Sequence[Group]) -> SampleMask:
    sizes = np.array([len(group.completions) for group in groups])
    return np.arange(sizes.max()) < sizes[:, None]


def by_group(groups: Sequence[Group], values: Any, fill: Any = np.nan) -> NDArray[Any]:
    """One value for each completion in turn -> a row for each group. Groups from the data may differ in size."""
    real = every_sample(groups)
    table = np.full(real.shape, fill)
    table[real] = values
    return table
