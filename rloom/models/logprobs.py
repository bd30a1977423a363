"""Per-token log-probs of a step's completions, computed in micro-batches. The policy and the reference share this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.engine import microbatches
from rloom.engine.engine import Engine
from rloom.engine.microbatches import Footprint, MicrobatchSplitter
from rloom.engine.ranks import to_device
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode
from rloom.models.packing import Row, pack, pad
from rloom.records import Group, SampleMask, TokenLogprobs, every_sample

# What a rank runs, at zero weight, to stay in step with the others.
_FILLER = Row(np.zeros(1, np.int32), [np.zeros(2, np.int32)])


@dataclass(frozen=True)
class GroupSlice:
    """The samples of one group that go through the model together: all of them, unless they exceed the budget."""

    group: int
    samples: list[int]

    def halves(self) -> list["GroupSlice"]:
        return [GroupSlice(self.group, half) for half in microbatches.halves(self.samples)]


Microbatch = list[GroupSlice]


@dataclass(frozen=True)
class LogprobOutput:
    """The per-token values of a micro-batch's completions: [sequences, tokens] in float64, with 0 as padding."""

    logprobs: Tensor
    entropy: Tensor  # 0 unless it was asked for
    mask: Tensor  # the loss mask, which is true on the tokens that the policy sampled
    keys: list[tuple[int, int]]  # each sequence's key in `TokenLogprobs`
    lengths: list[int]

    def align(self, values: Sequence[NDArray[np.float32]]) -> Tensor:
        """Lay out other per-token values of the same sequences in the same way as `logprobs`."""
        table = np.zeros(self.mask.shape)
        for row, length, sequence in zip(table, self.lengths, values, strict=True):
            row[:length] = sequence
        return to_device(table, self.mask.device)

    def to_host(self) -> TokenLogprobs:
        """Copy the log-probs to host memory, without their padding."""
        rows = self.logprobs.detach().float().cpu().numpy()
        return TokenLogprobs({key: row[:n].copy() for key, row, n in zip(self.keys, rows, self.lengths, strict=True)})


class LogprobRunner:
    """A causal model on its engine, which it runs on this rank's share of a step's groups."""

    def __init__(self, model: CausalLM, engine: Engine, budget: int, longest: int) -> None:
        self.model, self.engine = model, engine
        self._budget, self._splitter = budget, MicrobatchSplitter(GroupSlice.halves)
        self.fallback_reason = choose_forward_mode(model, engine, longest, engine.ranks.device)

    def slices(self, groups: Sequence[Group], selected: SampleMask) -> list[GroupSlice]:
        """Cut the selected samples into slices, each group only as far as the token budget requires."""
        slices = []
        for number, group in enumerate(groups):
            samples = np.flatnonzero(selected[number]).tolist()
            prompt, branches = _input_lengths(group, samples)
            if self.model.mode is ForwardMode.PACKED:
                runs = microbatches.runs_within(branches, self._budget - prompt)
            else:
                runs = microbatches.runs_within([prompt + max(branches, default=0)] * len(samples), self._budget)
            slices += [GroupSlice(number, [samples[index] for index in run]) for run in runs]
        return slices

    def microbatches(self, groups: Sequence[Group], selected: SampleMask) -> list[Microbatch]:
        """Return this rank's micro-batches of the selected samples."""
        assert len({group.position for group in groups}) == len(groups), "log-probs are kept by position"
        slices, ranks = self.slices(groups, selected), self.engine.ranks
        padded = self.model.mode is not ForwardMode.PACKED
        footprints = [
            Footprint(prompt + max(branches), len(branches)) if padded else Footprint(prompt + sum(branches))
            for prompt, branches in (_input_lengths(groups[part.group], part.samples) for part in slices)
        ]
        plan = microbatches.plan(
            footprints, microbatches.target_tokens(self._budget, ranks.device.type), ranks.size, padded
        )
        return [[slices[index] for index in batch] for batch in plan[ranks.rank]]

    def forward(self, groups: Sequence[Group], microbatch: Microbatch, entropy: bool = False) -> LogprobOutput:
        """Run one forward pass.

        An empty micro-batch gives no sequences, but its backward pass still reaches every parameter.
        """
        device, rows, keys = self.engine.ranks.device, [], []
        for part in microbatch:
            group = groups[part.group]
            rows.append(Row(group.prompt.token_ids, [group.completions[n].token_ids for n in part.samples]))
            keys += [(group.position, sample) for sample in part.samples]
        packed, inputs = self.model.mode is ForwardMode.PACKED, rows or [_FILLER]
        batch = pack(inputs, device, self.model.last_layer) if packed else pad(inputs, device)

        lengths = [len(completion) for row in rows for completion in row.completions]
        mask = np.arange(max(lengths, default=1)) < np.array(lengths, int)[:, None]
        indices = to_device(np.flatnonzero(mask), device)  # indexing by the mask would wait for the GPU
        outputs = self.engine(batch=batch, entropy=entropy)
        if outputs[1].requires_grad:
            # ZeRO-3 hooks each output. Every rank's backward pass must meet both, whichever its loss has used.
            outputs = torch.stack(outputs).unbind()
        logprobs, entropies = (
            flat.new_zeros(mask.size).index_copy(0, indices, flat[: len(indices)]).view(mask.shape).double()
            for flat in outputs
        )
        return LogprobOutput(logprobs, entropies, to_device(mask, device), keys, lengths)

    @torch.no_grad()
    def logprobs(self, groups: Sequence[Group]) -> TokenLogprobs:
        """Compute this rank's share of all log-probs. A micro-batch that runs out of memory is retried in halves."""
        share = TokenLogprobs()

        def record(microbatch: Microbatch) -> None:
            share.update(self.forward(groups, microbatch).to_host())

        for microbatch in self.microbatches(groups, every_sample(groups)):
            self._splitter.run(microbatch, record, can_retry=self.engine.stage != 3)
        return share


def sample_index(microbatch: Microbatch) -> tuple[list[int], list[int]]:
    """Return the index that picks a micro-batch's samples, in order, out of a [groups, samples] array."""
    groups = [part.group for part in microbatch for _ in part.samples]
    return groups, [sample for part in microbatch for sample in part.samples]


def _input_lengths(group: Group, samples: Sequence[int]) -> tuple[int, list[int]]:
    return len(group.prompt.token_ids), [len(group.completions[sample].token_ids) - 1 for sample in samples]
