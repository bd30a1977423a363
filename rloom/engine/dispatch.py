"""Dealing a step's groups to the ranks of a role. The coordinator does it, so that a rank gets only its own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from rloom.engine import microbatches
from rloom.engine.microbatches import Footprint
from rloom.records import Group, SampleMask, TokenIds, TokenLogprobs, TopK, lengths


@dataclass(frozen=True)
class GroupSlice:
    """The samples of one group that go through a model together: all of them, unless they exceed the budget."""

    group: int  # its number among the groups that were dealt
    position: int  # in its step
    samples: list[int]
    prompt: TokenIds
    completions: list[TokenIds]
    masks: list[NDArray[np.bool_]] = field(default_factory=list)  # of episodes: the tokens that the policy sampled
    # These three are given only for training.
    sampler_logprobs: list[NDArray[np.float32]] = field(default_factory=list)
    ref_logprobs: list[NDArray[np.float32]] = field(default_factory=list)
    teacher_top_k: list[TopK] = field(default_factory=list)

    def halves(self) -> list["GroupSlice"]:
        """Cut a slice that is not for training in two. A single sample gives none."""
        return [
            replace(self, samples=self.samples[n::2], completions=self.completions[n::2], masks=self.masks[n::2])
            for n in range(2 if len(self.samples) > 1 else 0)
        ]

    def for_training(self, groups: Sequence[Group], ref_logprobs: TokenLogprobs | None) -> "GroupSlice":
        """Add the log-probs that a loss needs."""
        completions = (groups[self.group].completions[sample] for sample in self.samples)
        sampler = [completion.sampled(completion.sampler_logprobs) for completion in completions]
        if ref_logprobs is None:
            return replace(self, sampler_logprobs=sampler)
        keys = [(self.position, sample) for sample in self.samples]
        top_k = [ref_logprobs.top_k[key] for key in keys if ref_logprobs.top_k]
        reference = [ref_logprobs[key] for key in keys]
        return replace(self, sampler_logprobs=sampler, ref_logprobs=reference, teacher_top_k=top_k)


Microbatch = list[GroupSlice]


@dataclass(frozen=True)
class Dispatcher:
    """What decides a language model's micro-batches. Its workers report it once the model is loaded."""

    ranks: int
    budget: int  # of tokens
    packed: bool
    device_type: str

    def slices(self, groups: Sequence[Group], selected: SampleMask) -> list[GroupSlice]:
        """Cut the selected samples into slices, each group only as far as the token budget requires."""
        slices = []
        for number, group in enumerate(groups):
            samples, prompt = np.flatnonzero(selected[number]).tolist(), group.prompt.token_ids
            completions = [group.completions[sample].token_ids for sample in samples]
            masks = [episode.mask for sample in samples if (episode := group.completions[sample].episode)]
            branches = [len(completion) - 1 for completion in completions]
            for run in microbatches.runs_of_branches(len(prompt), branches, self.budget, self.packed):
                cut = slice(run[0], run[-1] + 1)
                slices.append(GroupSlice(number, group.position, samples[cut], prompt, completions[cut], masks[cut]))
        return slices

    def microbatches(self, groups: Sequence[Group], selected: SampleMask | None = None) -> list[list[Microbatch]]:
        """Return each rank's micro-batches of the selected samples, or of all with tokens. All get equally many."""
        assert len({group.position for group in groups}) == len(groups), "log-probs are kept by position"
        slices = self.slices(groups, lengths(groups) > 0 if selected is None else selected)
        target = microbatches.target_tokens(self.budget, self.device_type)
        plan = microbatches.plan(list(map(self._footprint, slices)), target, self.ranks, not self.packed)
        return [[[slices[index] for index in microbatch] for microbatch in share] for share in plan]

    def _footprint(self, part: GroupSlice) -> Footprint:
        prompt, branches = len(part.prompt), [len(completion) - 1 for completion in part.completions]
        return Footprint(prompt + sum(branches)) if self.packed else Footprint(prompt + max(branches), len(branches))


def sample_index(microbatch: Microbatch) -> tuple[list[int], list[int]]:
    """Return the index that picks a micro-batch's samples, in order, out of a [groups, samples] array."""
    groups = [part.group for part in microbatch for _ in part.samples]
    return groups, [sample for part in microbatch for sample in part.samples]


def text_shares(groups: Sequence[Group], ranks: int) -> list[list[tuple[int, slice]]]:
    """Deal the completions to a reward model's ranks, as a group's number and a run of its samples.

    Its tokens are not known here, so the shares are balanced by characters. A group shares its prompt within a pass,
    and is cut only if it exceeds a rank's share.
    """
    prompts = [len(str(group.prompt.content)) for group in groups]
    texts = [[len(completion.text) for completion in group.completions] for group in groups]
    total = sum(prompts) + sum(map(sum, texts))
    runs = [
        (number, slice(run[0], run[-1] + 1))
        for number, sizes in enumerate(texts)
        for run in microbatches.runs_within(sizes, total // ranks)
    ]
    footprints = [Footprint(1 + prompts[number] + sum(texts[number][run])) for number, run in runs]
    plan = microbatches.plan(footprints, sum(part.width for part in footprints), ranks, padded=False)
    return [[runs[index] for microbatch in share for index in microbatch] for share in plan]
