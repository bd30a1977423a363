"""A causal model on its engine, measuring a step's groups in micro-batches. Policy and reference share this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rloom.models.arrays import to_device
from rloom.models.causal import CausalLM, Route
from rloom.models.packing import Row, pack, pad
from rloom.models.routing import choose_route
from rloom.records import Group, PerSample, SampleMask
from rloom.training import microbatches
from rloom.training.engine import Engine
from rloom.training.microbatches import Footprint, MicrobatchSplitter

# What a rank runs, at zero weight, to stay in step with the others.
_FILLER = Row(np.zeros(1, np.int32), [np.zeros(2, np.int32)])


@dataclass(frozen=True)
class Piece:
    """The samples of one group that go through the model together: all of them, unless they exceed the budget."""

    group: int
    samples: list[int]

    def halves(self) -> list["Piece"]:
        return [Piece(self.group, half) for half in microbatches.halves(self.samples)]


Microbatch = list[Piece]
# From each token's log(pi / pi_sampler), and the samples' lengths, to a constant weight on its gradient.
Weigh = Callable[[Microbatch, Tensor, list[int]], Tensor]
_SUMS = 5


def sample_index(microbatch: Microbatch) -> tuple[list[int], list[int]]:
    """Picks a micro-batch's samples, in order, out of a [groups, samples] array."""
    return [p.group for p in microbatch for _ in p.samples], [sample for p in microbatch for sample in p.samples]


@dataclass(frozen=True)
class Measures:
    """Sums over each completion's tokens. Samples that were not measured hold 0, so shares add up."""

    values: np.ndarray  # [sums, groups, samples]

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Measures":
        return cls(np.zeros((_SUMS, *shape)))

    def record(self, microbatch: Microbatch, sums: Tensor) -> None:
        groups, samples = sample_index(microbatch)
        self.values[:, groups, samples] = sums.detach().cpu().numpy()

    @property
    def logprob(self) -> PerSample:
        return self.values[0]

    @property
    def entropy(self) -> PerSample:
        return self.values[1]

    @property
    def sampler_mismatch(self) -> PerSample:
        return self.values[2]

    @property
    def effective_tokens(self) -> float:
        """The importance weights' effective sample size, (sum w)^2 / sum w^2, as a count of tokens."""
        return float(self.values[3].sum() ** 2 / (self.values[4].sum() or 1))


class HostedModel:
    def __init__(self, model: CausalLM, engine: Engine, budget: int, longest: int) -> None:
        self.model, self.engine = model, engine
        self._budget, self._splitter = budget, MicrobatchSplitter(Piece.halves)
        self.slow_route = choose_route(model, engine, longest, engine.ranks.device)

    def pieces(self, groups: Sequence[Group], selected: SampleMask) -> list[Piece]:
        pieces = []
        for number, group in enumerate(groups):
            samples = np.flatnonzero(selected[number]).tolist()
            prompt, branches = _input_lengths(group, samples)
            if self.model.route is Route.PACKED:
                runs = microbatches.runs_within(branches, self._budget - prompt)
            else:
                runs = microbatches.runs_within([prompt + max(branches, default=0)] * len(samples), self._budget)
            pieces += [Piece(number, [samples[index] for index in run]) for run in runs]
        return pieces

    def microbatches(self, groups: Sequence[Group], selected: SampleMask) -> list[Microbatch]:
        """This rank's share of the selected samples."""
        pieces, ranks = self.pieces(groups, selected), self.engine.ranks
        padded = self.model.route is not Route.PACKED
        footprints = [
            Footprint(prompt + max(branches), len(branches)) if padded else Footprint(prompt + sum(branches))
            for prompt, branches in (_input_lengths(groups[piece.group], piece.samples) for piece in pieces)
        ]
        plan = microbatches.plan(footprints, microbatches.filling(self._budget, ranks.device.type), ranks.size, padded)
        return [[pieces[index] for index in batch] for batch in plan[ranks.rank]]

    def forward(
        self, groups: Sequence[Group], microbatch: Microbatch, entropy: bool = False, weigh: Weigh | None = None
    ) -> Tensor:
        """The sums of `Measures` for each sample of the micro-batch: [sums, samples], in double precision."""
        device = self.engine.ranks.device
        completions = [[groups[piece.group].completions[sample] for sample in piece.samples] for piece in microbatch]
        rows = [
            Row(groups[piece.group].prompt.token_ids, [completion.token_ids for completion in own])
            for piece, own in zip(microbatch, completions, strict=True)
        ]
        packed, inputs = self.model.route is Route.PACKED, rows or [_FILLER]
        batch = pack(inputs, device, self.model.last_layer) if packed else pad(inputs, device)
        logprobs, entropies = self.engine(batch=batch, entropy=entropy)
        if not rows:
            return logprobs[:0].double().expand(_SUMS, 0)  # empty, but a backward pass still reaches every parameter

        sampled = [completion.sampler_logprobs for own in completions for completion in own]
        sizes = [len(part) for part in sampled]
        gaps = logprobs.detach() - to_device(np.concatenate(sampled), device)
        weights = torch.ones_like(gaps) if weigh is None else weigh(microbatch, gaps, sizes)
        logprobs = logprobs.detach() + weights * (logprobs - logprobs.detach())  # the weights touch only the gradient
        owners = to_device(np.repeat(np.arange(len(sampled)), sizes), device)
        per_token = torch.stack([logprobs, entropies, gaps.abs(), weights, weights.square()]).double()
        return per_token.new_zeros(_SUMS, len(sampled)).index_add(1, owners, per_token)

    @torch.no_grad()
    def measure(
        self,
        groups: Sequence[Group],
        selected: SampleMask,
        entropy: bool = False,
        weigh: Weigh | None = None,
        may_split: bool = True,
    ) -> Measures:
        """This rank's share of the selected samples, without gradients.

        If it `may_split`, a micro-batch that runs out of memory is tried again in halves.
        """
        measures = Measures.zeros(selected.shape)

        def record(microbatch: Microbatch) -> None:
            measures.record(microbatch, self.forward(groups, microbatch, entropy, weigh))

        for microbatch in self.microbatches(groups, selected):
            self._splitter.run(microbatch, record, can_retry=may_split and self.engine.stage != 3)
        return measures


def _input_lengths(group: Group, samples: Sequence[int]) -> tuple[int, list[int]]:
    return len(group.prompt.token_ids), [len(group.completions[sample].token_ids) - 1 for sample in samples]
