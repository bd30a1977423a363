"""Partial rollouts, for both engines: which completions of a group go on, how far, and what becomes of the group.

A group that is not yet started is one whose completions have no tokens, so a whole rollout is the case without a limit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rloom.data.detokenization import sampled_completion
from rloom.errors import RunError
from rloom.records import POSITIONS_PER_STEP, Completion, Group, Prompt, TokenIds

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_UNSTARTED = Completion(np.empty(0, np.int32), "", False, np.empty(0, np.float32))


class GroupDraft:
    """A group that a sampler is working on. Its unfinished completions all have the same length."""

    def __init__(self, group: Group, max_length: int, max_tokens: int | None) -> None:
        """A completion may draw `max_tokens` in this rollout, and have `max_length` in all."""
        self.position, self.prompt = group.position, group.prompt
        self._group, self._max_length, self._completions = group, max_length, list(group.completions)
        # By sample, the tokens so far of each completion that goes on.
        self.generated = {n: c.token_ids for n, c in enumerate(group.completions) if self._goes_on(c)}
        [self.length] = set(map(len, self.generated.values()))
        self.max_tokens = min(max_tokens or max_length, max_length - self.length)
        self._awaited = set(self.generated)

    @property
    def is_complete(self) -> bool:
        """Whether each completion has ended, or has drawn all that it may in this rollout."""
        return not self._awaited

    def extend(
        self,
        sample: int,
        token_ids: TokenIds,
        logprobs: NDArray[np.float32],
        ended: bool,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        """Add all that a completion drew in this rollout. It gets its text only once it is finished."""
        if not np.isfinite(logprobs).all():
            raise RunError(f"The policy's logits are not finite on row {self.prompt.row}. Lower `learning_rate`.")
        earlier = self._group.completions[sample]
        token_ids = np.concatenate([earlier.token_ids, token_ids])
        logprobs = np.concatenate([earlier.sampler_logprobs, logprobs])
        completion = Completion(token_ids, "", ended, logprobs)
        if not self._goes_on(completion):
            completion = sampled_completion(tokenizer, self.prompt, token_ids, ended, logprobs)
        self._completions[sample] = completion
        self._awaited.remove(sample)

    def group(self) -> Group:
        is_partial = any(map(self._goes_on, self._completions))
        return replace(self._group, completions=tuple(self._completions), is_partial=is_partial)

    def _goes_on(self, completion: Completion) -> bool:
        return not completion.ended and len(completion.token_ids) < self._max_length


def start_drafts(
    prompts: Iterable[tuple[int, Prompt]],
    samples: int,
    carried: Iterable[Group],
    max_length: int,
    max_tokens: int | None,
) -> list[GroupDraft]:
    """Return the drafts of the carried groups and of each new (position in the step, prompt), the longest first."""
    groups = [*carried, *(Group(position, prompt, (_UNSTARTED,) * samples) for position, prompt in prompts)]
    drafts = (GroupDraft(group, max_length, max_tokens) for group in groups)
    return sorted(drafts, key=lambda draft: -len(draft.prompt.token_ids) - draft.length)


def split_finished(groups: Iterable[Group], version: int) -> tuple[list[Group], list[Group]]:
    """Return the groups that can be trained on, and the others, with their positions in the next step.

    Those that this rollout started get the `version` of its weights.
    """
    groups = [group if group.age else replace(group, version=version) for group in groups]
    carried = [replace(group, position=group.position - POSITIONS_PER_STEP) for group in groups if group.is_partial]
    return [group for group in groups if not group.is_partial], carried


def unfinished_tokens(group: Group) -> int:
    """Count the generated tokens that are prefilled again when a carried group goes on."""
    length = max(len(completion.token_ids) for completion in group.completions)
    return length * sum(not completion.ended for completion in group.completions)


def shard_carried(groups: Sequence[Group], ranks: int) -> list[list[Group]]:
    """Each rank's carried groups, with about as many tokens as any other's. The first ranks get more new prompts."""
    shares, loads = [list[Group]() for _ in range(ranks)], np.zeros(ranks)
    for group in sorted(groups, key=unfinished_tokens, reverse=True):
        rank = int(loads.argmin())
        shares[rank].append(group)
        loads[rank] += unfinished_tokens(group)
    return shares[::-1]
