"""The records that travel between roles, with their checksums and their JSON. They hold NumPy arrays, and no torch."""

import hashlib
import json
import math
import pickle
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Content = str | list[Message]
TokenIds = NDArray[np.int32]

# One value for each completion of a step, shaped [groups, completions of the largest group].
PerSample = NDArray[np.float64]
SampleMask = NDArray[np.bool_]

# A group that is carried into the next step moves back by so many positions. It thus stays unique, comes before all
# younger groups, and still tells which step started it and at which position.
POSITIONS_PER_STEP = 2**32

LEAST_LOGPROB = -30.0  # stands for a probability of 0, which would make a KL infinite

UNKNOWN_TOOL = "unknown"  # stands for a name that a policy has made up, or that cannot be read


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
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own for the chat template, such as `tools`
    labelled_bad: bool = False  # the row marks its response as not to be imitated
    rows: int = 1  # of the file
    number: int = 0  # in its data set, from 0; this and `columns` only for jobs that hand rows on
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenised prompt, with the row of the data set that it came from."""

    row: int  # in its data set, from 0
    content: Content  # as the user wrote it, before any template
    token_ids: TokenIds  # as the policy reads it
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for reward functions
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own for chat templates, such as `tools`


class StopReason(StrEnum):
    """Why an episode has stopped."""

    FINISHED = "finished"  # a turn got no reply
    MAX_TURNS = "max_turns"
    MAX_LENGTH = "max_length"
    TIMEOUT = "timeout"
    ENVIRONMENT_FAILED = "environment_failed"  # it stays unscored


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a tool, or of an environment's `reset` or `respond`, and what came of it."""

    name: str
    arguments: Any
    result: str | None = None  # as the policy reads it
    failure: str | None = None  # `error`, `bad_arguments`, `unknown_tool`, `malformed`, `timeout`, `crash` or `memory`
    is_shortened: bool = False
    seconds: float = field(default=0.0, compare=False)
    is_tool: bool = True


@dataclass(frozen=True, slots=True)
class EnvironmentState:
    """An environment as its episode left it, pickled, for reward functions in other processes."""

    kind: bytes
    attributes: dict[str, bytes]
    left_out: tuple[str, ...] = ()  # the attributes that cannot be copied

    def restore(self) -> Any:
        """Make a copy of the environment, without calling its constructor."""
        environment = object.__new__(pickle.loads(self.kind))
        for name, value in self.attributes.items():
            object.__setattr__(environment, name, pickle.loads(value))
        return environment


@dataclass(frozen=True, slots=True)
class Episode:
    """What a completion of several turns has beside its tokens."""

    key: tuple[int, ...]  # its seed, unique in the run. All but the last number are its group's.
    mask: NDArray[np.bool_]  # for each of the completion's tokens, whether the policy sampled it
    start: int = 0  # so many of those tokens end its prompt, where the `reset`s of a group have added different texts
    calls: tuple[Call, ...] = ()
    stop_reason: StopReason | None = None  # None while it goes on
    error: str | None = None  # why the environment failed
    reward: float | None = None  # from the environment's `get_reward`
    environment: EnvironmentState | None = None

    @property
    def turn_start(self) -> int:
        """The number of tokens before the policy's last turn."""
        return int(np.flatnonzero(~self.mask).max(initial=-1)) + 1

    @property
    def tool_calls(self) -> list[Call]:
        return [call for call in self.calls if call.is_tool]

    @property
    def observation(self) -> str:
        """The text that the environment's `reset` added to the prompt."""
        return "".join(call.result or "" for call in self.calls[:1] if not call.is_tool and not call.failure)


@dataclass(frozen=True, slots=True)
class Completion:
    """One response to a prompt, sampled from the policy or given by the data.

    The tokens of an episode are all that follow the prompt. Its `messages` are its transcript, and its texts are those
    of its last turn.
    """

    token_ids: TokenIds  # with the stop token, if it came
    text: str  # without special tokens; it starts with a `<think>` that the chat template opened
    ended: bool
    sampler_logprobs: NDArray[np.float32]  # per token; for the mismatch metric and importance weights, never as pi_old
    messages: list[Message] | None = None  # if the data gave it so, or if only special tokens mark its reasoning
    with_special_tokens: str | None = None  # None for a response from the data, which is all in `text`
    episode: Episode | None = None

    @classmethod
    def given(cls, content: Content) -> "Completion":
        """A response from the data. No policy wrote it, so it has no tokens."""
        text = content if isinstance(content, str) else "\n\n".join(message["content"] for message in content)
        messages = None if isinstance(content, str) else content
        return cls(np.empty(0, np.int32), text, True, np.empty(0, np.float32), messages)

    @classmethod
    def unstarted(cls, episode: Episode | None = None) -> "Completion":
        return cls(np.empty(0, np.int32), "", False, np.empty(0, np.float32), episode=episode)

    @property
    def content(self) -> Content:
        """The response. That of an episode ends with the policy's last turn, not with a reply that it never read."""
        if self.episode is None or not self.messages:
            return self.messages or self.text
        return self.messages[: max(n for n, message in enumerate(self.messages, 1) if message["role"] == "assistant")]

    @property
    def length(self) -> int:
        """The number of tokens that the policy sampled."""
        return len(self.token_ids) if self.episode is None else int(self.episode.mask.sum())

    @property
    def has_failed(self) -> bool:
        """Whether it is an episode whose environment failed."""
        return self.episode is not None and self.episode.stop_reason is StopReason.ENVIRONMENT_FAILED

    def sampled(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of one value for each token, return those of the tokens that the policy sampled."""
        return values if self.episode is None else values[self.episode.mask]

    def extended(
        self, token_ids: TokenIds, logprobs: NDArray[np.float32] | None = None, ended: bool = False
    ) -> "Completion":
        """Return it with more tokens. Those without `logprobs` are not the policy's."""
        episode, mask = self.episode, np.full(len(token_ids), logprobs is not None)
        logprobs = np.zeros(len(token_ids), np.float32) if logprobs is None else logprobs
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, token_ids]),
            sampler_logprobs=np.concatenate([self.sampler_logprobs, logprobs]),
            ended=ended,
            episode=episode and replace(episode, mask=np.concatenate([episode.mask, mask])),
        )

    def prompt_content(self, prompt: Prompt) -> Content:
        """Return the prompt that it answers, with what its environment has added."""
        return with_observation(prompt.content, self.episode.observation if self.episode else "")


def with_observation(prompt: Content, observation: str) -> Content:
    """Add the text from an environment's `reset` to a prompt's last message."""
    if isinstance(prompt, str) or not observation:
        return prompt
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + observation}]


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt with its completions."""

    position: int  # among the prompts of its step; negative if an earlier step started it
    prompt: Prompt
    completions: tuple[Completion, ...]
    version: int = 0  # the steps that the weights which sampled its first tokens had taken
    is_partial: bool = False  # a sampler says so if `rollout.tokens_per_step` has paused some of its completions

    @property
    def age(self) -> int:
        """The number of times that it was carried into another step."""
        return -(self.position // POSITIONS_PER_STEP)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a group's arrays as two, since every rank unpickles every group and pays for each array."""
        completions = self.completions
        tokens = np.concatenate([np.empty(0, np.int32), *(c.token_ids for c in completions)], dtype=np.int32)
        logprobs = np.concatenate(
            [np.empty(0, np.float32), *(c.sampler_logprobs for c in completions)], dtype=np.float32
        )
        rest = [(len(c.token_ids), c.text, c.ended, c.messages, c.with_special_tokens, c.episode) for c in completions]
        arrays = tokens.tobytes(), logprobs.tobytes()
        return _unpacked, (self.position, self.prompt, self.version, self.is_partial, *arrays, rest)


def _unpacked(
    position: int, prompt: Prompt, version: int, is_partial: bool, ids: bytes, values: bytes, rest: list[Any]
) -> Group:
    tokens, logprobs, completions, end = np.frombuffer(ids, np.int32), np.frombuffer(values, np.float32), [], 0
    for length, text, has_ended, *others in rest:
        start, end = end, end + length
        completions.append(Completion(tokens[start:end], text, has_ended, logprobs[start:end], *others))
    return Group(position, prompt, tuple(completions), version, is_partial)


@dataclass(frozen=True, slots=True)
class RewardInput:
    """A prompt with one response, as a reward model reads them."""

    token_ids: TokenIds
    token_types: TokenIds | None = None
    truncated: bool = False

    def identity(self) -> bytes:
        """A key that is equal for inputs that the model cannot tell apart."""
        return self.token_ids.tobytes() + (b"" if self.token_types is None else self.token_types.tobytes())


@dataclass(frozen=True, slots=True)
class Ranking:
    """A row of preferences: several responses, each after the same prompt, with the scores that rank them."""

    texts: Sequence[RewardInput]
    scores: Sequence[float]  # only their order matters
    margin: float = 0.0
    apo: bool = False
    prompt_length: int = 0  # for DPO: so many tokens of each text are the prompt's


@dataclass(frozen=True, slots=True)
class SftSample:
    """A tokenised text to imitate."""

    token_ids: TokenIds
    loss_mask: NDArray[np.bool_]  # never the first token, which nothing predicts, and always the last


class TopK(NamedTuple):
    """A teacher's likeliest tokens at each sampled token of a completion."""

    ids: TokenIds  # [tokens, k]
    logprobs: NDArray[np.float32]  # [tokens, k + 1]: theirs, and last that of all other tokens together


class TokenLogprobs(dict[tuple[int, int], NDArray[np.float32]]):
    """The log-prob of each sampled token of some completions, by their group's position and their number in it."""

    def __init__(self, entries: Any = ()) -> None:
        super().__init__(entries)
        self.top_k: dict[tuple[int, int], TopK] = {}  # only with `distill_top_k`

    @classmethod
    def join(cls, shares: Iterable["TokenLogprobs"]) -> "TokenLogprobs":
        joined = cls()
        for share in shares:
            joined.add(share)
        return joined

    def add(self, share: "TokenLogprobs") -> None:
        self.update(share)
        self.top_k |= share.top_k

    def sums(self, groups: Sequence[Group]) -> PerSample:
        """Each completion's log-prob, and 0 for one that is not here."""
        keys = [(group.position, sample) for group in groups for sample in range(len(group.completions))]
        return by_group(groups, [self[key].sum(dtype=np.float64) if key in self else 0.0 for key in keys], 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arrays as one, for the same reason as a group does."""
        values = np.concatenate([np.empty(0, np.float32), *self.values()], dtype=np.float32)
        return _unpacked_logprobs, (list(self), list(map(len, self.values())), values.tobytes()), vars(self)


def _unpacked_logprobs(keys: list[tuple[int, int]], lengths: list[int], values: bytes) -> TokenLogprobs:
    return TokenLogprobs(zip(keys, np.split(np.frombuffer(values, np.float32), np.cumsum(lengths))[:-1], strict=True))


class SamplingPurpose(IntEnum):
    """What a rollout is sampled for. Each purpose has its own random numbers."""

    TRAINING = 0
    EVALUATION = 1
    REJECTION_SAMPLING = 2


@dataclass(frozen=True)
class SamplingSeed:
    """The seed of one rollout, from which each completion gets its own random generator."""

    seed: int
    step: int
    purpose: SamplingPurpose = SamplingPurpose.TRAINING
    redraw: int = 0  # counts the further rounds of a step with dynamic sampling

    def generator(self, position: int, sample: int) -> np.random.Generator:
        """Return a completion's generator, at its first draw. A carried group has that of the step that started it."""
        steps_back, position = divmod(position, POSITIONS_PER_STEP)
        key = (int(self.purpose), self.step + steps_back, position, sample, *[self.redraw] * bool(self.redraw))
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def episode_key(self, position: int, sample: int) -> tuple[int, ...]:
        """Return the key of an episode that this rollout starts."""
        return self.seed, int(self.purpose), self.step, self.redraw, position, sample


@dataclass(frozen=True)
class TrainStepOutput:
    """What the policy reports after a step."""

    advantages: PerSample  # as trained on: normalised if asked for, and 0 where there is no baseline
    metrics: dict[str, float]
    kl: PerSample | None = None  # log pi_old - log pi_ref, as penalised; None without a reference


def digest(value: Any) -> bytes:
    """A short hash of a value. It stands for a prompt where keeping all prompts would take too much memory."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=12).digest()


def checksum_of(rows: Iterable[Iterable[Any]]) -> str:
    """The count and a checksum, as text, of rows whose parts are arrays or what JSON can hold."""
    total, count = hashlib.blake2b(digest_size=8), 0
    for row in rows:
        count += 1
        for part in row:
            data = part.tobytes() if isinstance(part, np.ndarray) else digest(part)
            total.update(len(data).to_bytes(8, "little") + data)
    return f"{count} rows, checksum {total.hexdigest()}"


def shared_length(texts: Sequence[TokenIds]) -> int:
    """Return the length of the texts' longest common prefix."""
    length = min(map(len, texts))
    for text in texts[1:]:
        differences = np.flatnonzero(text[:length] != texts[0][:length])
        length = int(differences[0]) if len(differences) else length
    return length


def shard_prompts(prompts: Sequence[tuple[int, Prompt]], ranks: int) -> list[list[tuple[int, Prompt]]]:
    """Each rank's prompts, with their positions. All get short ones and long ones alike."""
    by_length = sorted(prompts, key=lambda entry: len(entry[1].token_ids))
    return [by_length[rank::ranks] for rank in range(ranks)]


def join_shards(shards: Iterable[Sequence[Group]]) -> list[Group]:
    """The groups that several workers sampled, in the order of the step's prompts."""
    return sorted((group for shard in shards for group in shard), key=lambda group: group.position)


def in_step_order(parts: Sequence[Sequence[Group]], values: Sequence[Any]) -> NDArray[Any]:
    """Join arrays that have a row for each group of each part, with the rows in the order of `join_shards`."""
    return np.concatenate(values)[np.argsort([group.position for part in parts for group in part])]


def ended(groups: Sequence[Group]) -> SampleMask:
    """Whether each completion ended with a stop token. Padding counts as ended."""
    return by_group(groups, [completion.ended for group in groups for completion in group.completions], True)


def failed(groups: Sequence[Group]) -> SampleMask:
    """Whether each completion is an episode whose environment failed. Padding is not."""
    return by_group(groups, [completion.has_failed for group in groups for completion in group.completions], False)


def lengths(groups: Sequence[Group]) -> NDArray[np.int64]:
    """Each completion's number of sampled tokens, and 0 for padding."""
    return by_group(groups, [completion.length for group in groups for completion in group.completions], 0)


def every_sample(groups: Sequence[Group]) -> SampleMask:
    """The mask that is true for each real completion, and false for the padding of smaller groups."""
    sizes = np.array([len(group.completions) for group in groups])
    return np.arange(sizes.max()) < sizes[:, None]


def by_group(groups: Sequence[Group], values: Any, fill: Any = np.nan) -> NDArray[Any]:
    """Arrange one value per completion as a row per group. Groups from the data may differ in size, so `fill` pads."""
    real = every_sample(groups)
    table = np.full(real.shape, fill)
    table[real] = values
    return table


def to_json(value: Any, indent: int | None = None) -> str:
    """Write a value as strict JSON. It may hold NumPy values."""
    text = json.dumps(_plain(value), ensure_ascii=False, indent=indent, default=str)
    # Some readers end a line at these, and terminals obey the C1 controls.
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> Any:
    """Convert a value to plain Python types. NaN is not JSON, so it is written as null."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
