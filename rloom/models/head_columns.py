"""What a pass can return of each token beside its log-prob: distillation's top-k log-probs, and DPO's statistics.

Each class is a `HeadColumns`, with a plain form on whole logits and a chunked one that never holds them all.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rloom.models.head import LOGITS_PER_CHUNK, ChunkedHead, LogitRule, RunningSoftmax, fp32_linear, pick

_LEFT_OUT = torch.finfo(torch.float32).min  # finite, so that a sum over no tokens has a gradient of 0 and not NaN


def lumped_logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the log-probs of [tokens, k] `ids`, and last that of all other tokens together: [tokens, k + 1].

    The rest is summed by itself, since 1 minus the others would be rounding noise where they hold nearly all.
    """
    logprobs = logits.log_softmax(dim=1)
    return torch.column_stack([logprobs.gather(1, ids), logprobs.scatter(1, ids, _LEFT_OUT).logsumexp(dim=1)])


@dataclass(frozen=True)
class TopKColumns:
    """A teacher's k likeliest ids below `vocabulary`, and then their `lumped_logprobs`. They have no gradient."""

    k: int
    vocabulary: int

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        ids = logits[:, : self.vocabulary].topk(self.k).indices
        return torch.column_stack([ids.float(), lumped_logprobs(logits, ids)])  # exact up to 16 million

    def chunked(self, head: ChunkedHead, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        tokens, tables, entropies = max(1, LOGITS_PER_CHUNK // len(head.weight)), [], []
        for part, own in zip(hidden.split(tokens), targets.split(tokens), strict=True):
            logits = head.rule.logits(fp32_linear(part, head.weight, head.bias))
            logprobs, part_entropies = pick(logits, own, entropy)
            tables.append(torch.column_stack([logprobs, self.of_logits(logits, own)]))
            entropies.append(part_entropies)
        return torch.cat(tables), torch.cat(entropies)


@dataclass(frozen=True)
class LumpedColumns:
    """A student's `lumped_logprobs` at its teacher's ids, with their gradient."""

    ids: Tensor  # [targets, k]

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        return lumped_logprobs(logits, self.ids)

    def chunked(self, head: ChunkedHead, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        return head.run(hidden, _LumpedSoftmax(head.rule, targets, entropy, self.ids), keeps_logits=False)


class LogitStatistics:
    """Whether each target is the likeliest token, and the mean of its logits, which is NaN under a soft cap."""

    @torch.no_grad()
    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.column_stack([logits.argmax(dim=1) == targets, logits.mean(dim=1)])

    def chunked(self, head: ChunkedHead, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        logprobs, entropies = head.run(hidden, softmax := head.softmax(targets, entropy))
        with torch.no_grad():  # without a cap the logits are linear in the weights, so their mean needs only those'
            output = hidden.float() @ head.weight.mean(dim=0, dtype=torch.float32)
            output += 0 if head.bias is None else head.bias.mean(dtype=torch.float32)
            means = head.rule.logits(output) if head.rule.cap is None else output * torch.nan
        return torch.column_stack([logprobs, softmax.is_likeliest, means]), entropies


class _LumpedSoftmax(RunningSoftmax):
    """A running softmax whose log-probs are [tokens, k + 2]: the target's, and then the `lumped_logprobs` of `ids`."""

    def __init__(self, rule: LogitRule, targets: Tensor, entropy: bool, ids: Tensor) -> None:
        super().__init__(rule, targets, entropy)
        self._ids, self._at_ids = ids, torch.zeros_like(ids, dtype=torch.float32)
        self._rest = torch.full_like(targets, _LEFT_OUT, dtype=torch.float32)  # the others' log-sum-exp

    def add(self, output: Tensor, chunk: slice, kept: bool) -> None:
        logits, columns = self._widened(output), self._columns(chunk)
        super().add(output, chunk, kept)
        self._at_ids = torch.where(columns < output.shape[1], logits.gather(1, columns), self._at_ids)
        self._rest = torch.logaddexp(self._rest, logits.scatter_(1, columns, _LEFT_OUT).logsumexp(dim=1))

    def results(self) -> tuple[Tensor, Tensor]:
        logprobs, entropies = super().results()
        lumped = torch.column_stack([self._at_ids, self._rest]) - self.log_normaliser[:, None]
        return torch.column_stack([logprobs, lumped]), entropies

    def gradient(
        self, output: Tensor, chunk: slice, upstream: Tensor, entropy_upstream: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """With p = softmax(z): d log p(a set) / dz = the softmax within that set - p. Each id is a set of one."""
        logits, columns = self._widened(output), self._columns(chunk)
        of_target = super().gradient(output, chunk, upstream[:, 0], entropy_upstream, torch.float32)
        flattening = 1 if self.rule.cap is None else self.rule.flattening(logits[:, :-1])
        gradient = (logits - self.log_normaliser[:, None]).exp_().mul_(-upstream[:, 1:].sum(dim=1, keepdim=True))
        gradient += logits.scatter_(1, columns, _LEFT_OUT).sub_(self._rest[:, None]).exp_().mul_(upstream[:, -1:])
        gradient.scatter_add_(1, columns, upstream[:, 1:-1])
        return of_target.add_(gradient[:, :-1].mul_(flattening)).to(dtype)

    def _widened(self, output: Tensor) -> Tensor:
        """Return a chunk's logits, with a spare last column for the ids that are in other chunks."""
        return torch.nn.functional.pad(self.rule.logits(output.clone()), (0, 1), value=_LEFT_OUT)

    def _columns(self, chunk: slice) -> Tensor:
        is_inside = (chunk.start <= self._ids) & (self._ids < chunk.stop)
        return torch.where(is_inside, self._ids - chunk.start, chunk.stop - chunk.start)
