"""A rollout in progress, for both engines: which completions go on, how far, and when a group is done.

An engine only draws turns. A group that is not yet started is one whose completions have no tokens, and a completion
without tools has one turn, so whole rollouts, partial rollouts and episodes take the same path.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rloom.data.detokenization import sampled_completion
from rloom.errors import RunError
from rloom.records import Completion, Group, Prompt, SamplingSeed, TokenIds, shared_length
from rloom.rollout.tool_client import EpisodeRequest, Mailbox

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class GroupDraft:
    """A group that a sampler is working on."""

    def __init__(self, group: Group, first: int, max_length: int, max_tokens: int | None) -> None:
        """A completion may draw `max_tokens` in this rollout, and have `max_length` in all."""
        self.position, self.prompt, self.completions = group.position, group.prompt, list(group.completions)
        self.first = first  # the number of its first completion in the rollout
        self._group, self._max_length = group, max_length
        self._pauses_at = [completion.length + (max_tokens or max_length) for completion in group.completions]
        self.awaited = set[int]()  # the samples that wait for a reply

    @property
    def generated(self) -> dict[int, TokenIds]:
        """By sample, the tokens so far of each completion that may draw more in this rollout."""
        return {n: completion.token_ids for n, completion in enumerate(self.completions) if self.room(n)}

    @property
    def is_complete(self) -> bool:
        """Whether each completion has ended, or has drawn all that it may in this rollout."""
        return not (self.awaited or self.generated)

    def room(self, sample: int) -> int:
        """Return the most tokens that a completion may draw now."""
        completion = self.completions[sample]
        return min(self.tokens_left(completion), self._pauses_at[sample] - completion.length)

    def tokens_left(self, completion: Completion) -> int:
        """Return how many more tokens a completion may get, in this rollout or a later one."""
        if (episode := completion.episode) is None:
            return 0 if completion.ended else self._max_length - len(completion.token_ids)
        return 0 if episode.stop_reason else self._max_length + episode.start - len(completion.token_ids)

    def turn_so_far(self, sample: int) -> TokenIds:
        completion = self.completions[sample]
        return completion.token_ids[completion.episode.turn_start if completion.episode else 0 :]

    def share_prompt(self) -> None:
        """Make the group's prompt of what its episodes, which hold their whole prompts at first, have in common."""
        started = [completion.token_ids for completion in self.completions if not completion.has_failed]
        if not started:
            return
        if not (shared := shared_length(started)):
            raise RunError(f"The episodes of row {self.prompt.row} share no token. Give its prompt some text.")
        self.prompt = replace(self.prompt, token_ids=started[0][:shared])
        for sample, completion in enumerate(self.completions):
            if completion.episode and not completion.has_failed:
                tokens, logprobs = completion.token_ids[shared:], completion.sampler_logprobs[shared:]
                episode = replace(completion.episode, mask=completion.episode.mask[shared:], start=len(tokens))
                self.completions[sample] = Completion(tokens, "", False, logprobs, episode=episode)

    def group(self) -> Group:
        is_partial = any(map(self.tokens_left, self.completions))
        return replace(self._group, prompt=self.prompt, completions=tuple(self.completions), is_partial=is_partial)


class Rollout:
    """The groups of one rollout, from their prompts to their ends. Their completions are numbered group by group."""

    def __init__(
        self,
        prompts: Iterable[tuple[int, Prompt]],
        samples: int,
        seed: SamplingSeed,
        carried: Iterable[Group],
        max_length: int,
        max_tokens: int | None,
        tokenizer: PreTrainedTokenizerBase,
        mailbox: Mailbox | None = None,
        batch_size: int = 0,
    ) -> None:
        """With a `mailbox` the completions are episodes, of which about twice the `batch_size` are open at a time."""
        groups = [
            *carried,
            *(Group(position, prompt, (Completion.unstarted(),) * samples) for position, prompt in prompts),
        ]
        groups.sort(key=lambda group: -len(group.prompt.token_ids) - max(len(c.token_ids) for c in group.completions))
        self.drafts = [GroupDraft(group, n * samples, max_length, max_tokens) for n, group in enumerate(groups)]
        self.seed, self.size, self.most_tokens = seed, len(groups) * samples, min(max_tokens or max_length, max_length)
        self._samples, self._tokenizer, self._mailbox = samples, tokenizer, mailbox
        self._most_open = max(1, 2 * batch_size // samples) if mailbox else len(groups)
        self._unopened, self._starting, self._open = deque(self.drafts), set[GroupDraft](), set[GroupDraft]()
        # Episodes are handed on in this order, and not as they end, so that no clock decides what is trained together.
        self._next = deque(self.drafts if mailbox else ())
        self.waiting: list[GroupDraft] = []  # for the engine to take them
        self._open_more()

    @property
    def is_complete(self) -> bool:
        return not (self._open or self._next)

    def place(self, number: int) -> tuple[GroupDraft, int]:
        """Return the group and the sample of the completion with this number."""
        return self.drafts[number // self._samples], number % self._samples

    def take(self, count: int) -> list[GroupDraft]:
        """Hand the engine the first of the groups that are `waiting`."""
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return taken

    def add_turn(self, number: int, token_ids: TokenIds, logprobs: NDArray[np.float32], ended: bool) -> bool:
        """Add what a completion drew until it ended or ran out of room. Returns whether it now waits for a reply."""
        draft, sample = self.place(number)
        if not np.isfinite(logprobs).all():
            raise RunError(f"The policy's logits are not finite on row {draft.prompt.row}. Lower `learning_rate`.")
        completion = draft.completions[sample].extended(token_ids, logprobs, ended)
        if ended or not draft.tokens_left(completion):
            if completion.episode is not None:
                self._send(draft, sample, EpisodeRequest(completion.episode.key, draft.prompt, completion))
                return True
            tokens, logprobs = completion.token_ids, completion.sampler_logprobs
            completion = sampled_completion(self._tokenizer, draft.prompt, tokens, ended, logprobs)
        draft.completions[sample] = completion
        self._close_if_complete(draft)
        return False

    def replies(self, wait: bool) -> dict[int, TokenIds | None]:
        """Return, by number, the episodes that no longer wait for a reply. With `wait`, first wait for any answer.

        Each has the tokens from its turn's last one on, or None if it draws no more in this rollout.
        """
        replies: dict[int, TokenIds | None] = {}
        for number, completion in self._mailbox.receive(wait) if self._mailbox else ():
            draft, sample = self.place(number)
            draft.completions[sample] = completion
            draft.awaited.remove(sample)
            if draft not in self._starting:
                assert completion.episode is not None
                last = np.flatnonzero(completion.episode.mask)[-1]
                replies[number] = completion.token_ids[last:] if draft.room(sample) else None
            elif not draft.awaited:
                self._starting.remove(draft)
                draft.share_prompt()
                self.waiting += [draft] * (not draft.is_complete)
            self._close_if_complete(draft)
        return replies

    def finished(self) -> Iterator[Group]:
        """Yield the groups that are done, each once."""
        while self._next and self._next[0].is_complete:
            yield self._next.popleft().group()

    def restart(self) -> None:
        """Have all unfinished groups wait again, for an engine that has lost the turns which it was drawing."""
        while self._mailbox and self._mailbox.pending:
            self.replies(wait=True)
        self.waiting = [draft for draft in self.drafts if draft in self._open]

    def _open_more(self) -> None:
        while self._unopened and len(self._open) < self._most_open:
            self._open.add(draft := self._unopened.popleft())
            if self._mailbox is None or draft.completions[0].episode:
                self.waiting.append(draft)
                continue
            self._starting.add(draft)
            for sample in range(self._samples):
                self._send(draft, sample, EpisodeRequest(self.seed.episode_key(draft.position, sample), draft.prompt))

    def _send(self, draft: GroupDraft, sample: int, request: EpisodeRequest) -> None:
        assert self._mailbox is not None
        draft.awaited.add(sample)
        self._mailbox.send(draft.first + sample, request)

    def _close_if_complete(self, draft: GroupDraft) -> None:
        if draft.is_complete:
            self._open.remove(draft)
            self._next += [draft] * (self._mailbox is None)
            self._open_more()
