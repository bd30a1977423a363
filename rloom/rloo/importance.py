"""Truncated importance weights, for completions that older weights or another engine sampled."""

import torch
from torch import Tensor

from rloom.models.hosting import Microbatch, sample_index


class ImportanceWeights:
    """min(pi_old / pi_sampler, cap) for each token of one rollout.

    A sample's first pass is under pi_old. The step's later passes give it to the same rank, and find its weights here.
    """

    def __init__(self, cap: float) -> None:
        self._cap = cap
        self._known: dict[tuple[int, int], Tensor] = {}
        self.under_old_policy = True

    def __call__(self, microbatch: Microbatch, log_ratios: Tensor, lengths: list[int]) -> Tensor:
        samples = list(zip(*sample_index(microbatch), strict=True))
        if self.under_old_policy:
            self._known.update(zip(samples, log_ratios.exp().clamp(max=self._cap).split(lengths), strict=True))
        return torch.cat([self._known[sample] for sample in samples])
