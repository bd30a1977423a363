"""Sampled groups that outlive their step, and how a checkpoint stores them."""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rloom.data.detokenization import sampled_completion
from rloom.records import Call, Completion, Episode, Group, Prompt, StopReason, TokenIds, digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rloom.checkpoints")

StoredGroups = Sequence[dict[str, Any]]

# With another value for one of these, what a completion has drawn so far may not be the start of a valid one.
_SHAPING_KEYS = (
    *("model_name_or_path", "tokenizer_name_or_path", "num_generations", "max_completion_length"),
    *("stop_token", "stop_token_id", "stop_strings", "tools", "environment_factory"),
)


class PromptSource(Protocol):
    """The prompts of a run."""

    def of_step(self, step: int) -> Sequence[Prompt]: ...

    def of_row(self, row: int) -> Prompt | None: ...


class CarriedGroups:
    """The groups that each step's rollout left unfinished, for as long as a checkpoint or a rollout may need them."""

    def __init__(self) -> None:
        self.after: dict[int, list[Group]] = {0: []}  # by step
        # A checkpoint's, until the next step brings their prompts.
        self._stored: dict[int, StoredGroups] = {}
        self._tokenizer: PreTrainedTokenizerBase | None = None

    def start_step(self, step: int, prompts: PromptSource) -> None:
        """Call it before the step's rollout. The step before is the earliest that may still be saved."""
        for earlier, groups in self._stored.items():
            self.after[earlier] = from_json(groups, (), prompts, self._tokenizer)
        self._stored, self.after = {}, {kept: groups for kept, groups in self.after.items() if kept >= step - 1}

    def state(self, steps: Iterable[int]) -> bytes:
        """Serialise what these steps left unfinished."""
        return json.dumps(
            {step: self._stored[step] if step in self._stored else as_json(self.after[step]) for step in steps}
        ).encode()

    def restore(
        self,
        state: bytes,
        step: int,
        changed: Collection[str],
        goes_on: bool,
        load_tokenizer: Callable[[], PreTrainedTokenizerBase],
    ) -> None:
        """Go back to the checkpoint of `step`. `changed` has the keys in which this run differs from the saved one.

        Unless the run `goes_on` with partial rollouts, nothing would correct for the groups' older weights.
        """
        stored = {int(saved): groups for saved, groups in json.loads(state).items()}
        if changed:  # the steps that were sampled ahead are sampled again
            stored = {step: stored.get(step, [])}
        cause = next((key for key in _SHAPING_KEYS if key in changed), None) if goes_on else "rollout.tokens_per_step"
        if cause and stored.get(step):
            log.warning("%d unfinished groups are dropped, since `%s` has changed.", len(stored.pop(step)), cause)
        self._stored, self.after = stored, {step: []}
        self._tokenizer = load_tokenizer() if any(stored.values()) else None


def as_json(groups: Sequence[Group]) -> StoredGroups:
    """Convert groups to JSON values for a checkpoint. They only name their prompts."""

    def written(completion: Completion) -> dict[str, Any]:
        arrays = {"token_ids": completion.token_ids.tolist(), "logprobs": completion.sampler_logprobs.tolist()}
        return {"text": completion.text, "ended": bool(completion.ended), **arrays, **_episode_json(completion)}

    def converted(group: Group) -> dict[str, Any]:
        has_episodes = group.completions[0].episode is not None
        return {
            "position": int(group.position),
            "version": group.version,
            "row": int(group.prompt.row),
            "prompt_checksum": _checksum(group.prompt, has_episodes),
            "completions": [*map(written, group.completions)],
        } | ({"prompt_token_ids": group.prompt.token_ids.tolist()} if has_episodes else {})

    return list(map(converted, groups))


def from_json(
    groups: StoredGroups, started: Sequence[Prompt], prompts: PromptSource, tokenizer: PreTrainedTokenizerBase | None
) -> list[Group]:
    """Rebuild the groups that `as_json` converted, given the prompts that their step `started`.

    The tokens are decoded again, since the stored text has no special tokens, and may lack the template's `<think>`.
    """

    def prompt_of(group: dict[str, Any]) -> Prompt | None:
        is_carried, tokens = group["position"] < 0, group.get("prompt_token_ids")
        prompt = prompts.of_row(group["row"]) if is_carried else started[group["position"]]
        if prompt is None or (is_carried and _checksum(prompt, bool(tokens)) != group["prompt_checksum"]):
            return None
        return replace(prompt, token_ids=np.array(tokens, np.int32)) if tokens else prompt

    def read(prompt: Prompt, completion: dict[str, Any]) -> Completion:
        assert tokenizer is not None
        tokens, logprobs = np.array(completion["token_ids"], np.int32), np.array(completion["logprobs"], np.float32)
        if "episode" in completion:
            return _episode_from_json(completion, tokens, logprobs)
        return sampled_completion(tokenizer, prompt, tokens, completion["ended"], logprobs)

    rebuilt = [
        Group(group["position"], prompt, tuple(read(prompt, c) for c in group["completions"]), group["version"])
        for group in groups
        if (prompt := prompt_of(group))
    ]
    if lost := len(groups) - len(rebuilt):
        log.warning("%d carried groups are dropped, since their rows no longer hold the same prompts.", lost)
    return rebuilt


def _episode_json(completion: Completion) -> dict[str, Any]:
    """Convert what only an episode has. Its environment is left out, since a checkpoint holds no pickle."""
    if (episode := completion.episode) is None:
        return {}
    fields = asdict(replace(episode, environment=None)) | {"mask": episode.mask.astype(int).tolist()}
    return {"episode": fields, "messages": completion.messages, "with_special_tokens": completion.with_special_tokens}


def _episode_from_json(stored: dict[str, Any], tokens: TokenIds, logprobs: NDArray[np.float32]) -> Completion:
    fields = stored["episode"]
    fields = fields | {
        "key": tuple(fields["key"]),
        "mask": np.array(fields["mask"], bool),
        "calls": tuple(Call(**call) for call in fields["calls"]),
        "stop_reason": fields["stop_reason"] and StopReason(fields["stop_reason"]),
    }
    texts = stored["messages"], stored["with_special_tokens"]
    return Completion(tokens, stored["text"], stored["ended"], logprobs, *texts, Episode(**fields))


def _checksum(prompt: Prompt, has_episodes: bool) -> int:
    """An environment may have added to the tokens, so for episodes it is that of the row."""
    row = [prompt.content, prompt.columns, prompt.variables]
    return zlib.crc32(digest(row) if has_episodes else prompt.token_ids.tobytes())
