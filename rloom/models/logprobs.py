"""Per-token log-probs of a step's completions, computed in micro-batches. The policy and the reference share this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.engine.dispatch import Dispatcher, GroupSlice, Microbatch
from rloom.engine.engine import Engine
from rloom.engine.microbatches import MicrobatchSplitter
from rloom.engine.ranks import to_device
from rloom.models.causal import CausalLM, ForwardMode, choose_forward_mode
from rloom.models.head import HeadColumns
from rloom.models.head_columns import TopKColumns
from rloom.models.packing import Row, TokenBatch, pack, pad
from rloom.models.router import RouterLoss
from rloom.records import Group, SampleMask, TokenLogprobs, TopK

# What a rank runs, at zero weight, to stay in step with the others.
_FILLER = Row(np.zeros(1, np.int32), [np.zeros(2, np.int32)])


@dataclass(frozen=True)
class LogprobOutput:
    """The per-token values of a micro-batch's completions: [sequences, tokens] in float64, with 0 as padding.

    An episode has only the tokens that the policy sampled, one turn after another. The others are read, and no logits
    are computed for them, so they can reach no loss, KL, ratio, entropy or length.
    """

    logprobs: Tensor
    entropy: Tensor  # 0 unless it was asked for
    mask: Tensor  # the loss mask, which is true on the tokens that the policy sampled
    keys: list[tuple[int, int]]  # each sequence's key in `TokenLogprobs`
    lengths: list[int]
    columns: Tensor  # [tokens under the mask, columns]: the `HeadColumns` that were asked for
    router_losses: Tensor | None = None  # [sequences], if they were asked for

    def align(self, values: Sequence[NDArray[np.float32]]) -> Tensor:
        """Lay out other per-token values of the same sequences in the same way as `logprobs`."""
        table = np.zeros(self.mask.shape)
        for row, length, sequence in zip(table, self.lengths, values, strict=True):
            row[:length] = sequence
        return to_device(table, self.mask.device)

    def spread(self, values: Tensor) -> Tensor:
        """Lay out one value for each token under the mask in the same way as `logprobs`."""
        return torch.zeros_like(self.logprobs).masked_scatter(self.mask, values.double())

    def to_host(self, top_k: TopKColumns | None = None) -> TokenLogprobs:
        """Copy the log-probs to host memory, without their padding. Give `top_k` if the columns are those."""
        rows = self.logprobs.detach().float().cpu().numpy()
        host = TokenLogprobs({key: row[:n].copy() for key, row, n in zip(self.keys, rows, self.lengths, strict=True)})
        tables = np.split(self.columns.cpu().numpy(), np.cumsum(self.lengths))[:-1] if top_k else []
        for key, table in zip(self.keys, tables, strict=False):
            ids, logprobs = np.hsplit(table, [table.shape[1] // 2])
            host.top_k[key] = TopK(ids.astype(np.int32), logprobs.copy())
        return host


class LogprobRunner:
    """A causal model on its engine, which it runs on this rank's micro-batches."""

    def __init__(self, model: CausalLM, engine: Engine, budget: int, longest: int) -> None:
        self.model, self.engine = model, engine
        self._budget, self._splitter = budget, MicrobatchSplitter(GroupSlice.halves)
        self.fallback_reason = choose_forward_mode(model, engine, longest, engine.ranks.device)

    @property
    def dispatcher(self) -> Dispatcher:
        ranks = self.engine.ranks
        return Dispatcher(ranks.size, self._budget, self.model.mode is ForwardMode.PACKED, ranks.device.type)

    def forward(
        self,
        microbatch: Microbatch,
        entropy: bool = False,
        router: RouterLoss | None = None,
        columns: HeadColumns | None = None,
    ) -> LogprobOutput:
        """Run one forward pass.

        An empty micro-batch gives no sequences, but its backward pass still reaches every parameter.
        """
        device, rows = self.engine.ranks.device, [Row(part.prompt, part.completions) for part in microbatch]
        keys = [(part.position, sample) for part in microbatch for sample in part.samples]
        lengths = [len(completion) for row in rows for completion in row.completions]
        sampled = None
        if masks := [mask for part in microbatch for mask in part.masks]:
            assert list(map(len, masks)) == lengths
            sampled, lengths = np.flatnonzero(np.concatenate(masks)), [int(mask.sum()) for mask in masks]
        if router is None:
            batch = replace(self._batch(rows or [_FILLER], self.model.last_layer).predicting(sampled), columns=columns)
            outputs, router_losses = self.engine(batch=batch, entropy=entropy), None
        else:
            *outputs, losses = self._forward_with(router, rows or [_FILLER], sampled, entropy, columns)
            router_losses = losses[: len(lengths)].double()
        # ZeRO-3 hooks each output. Every rank's backward pass must meet both, whichever its loss has used.
        table = torch.column_stack(outputs)[: sum(lengths)]

        mask = np.arange(max(lengths, default=1)) < np.array(lengths, int)[:, None]
        indices = to_device(np.flatnonzero(mask), device)  # indexing by the mask would wait for the GPU
        logprobs, entropies = (
            flat.new_zeros(mask.size).index_copy(0, indices, flat).view(mask.shape).double()
            for flat in (table[:, 0], table[:, -1] if outputs[1].requires_grad else table[:, -1].detach())
        )
        return LogprobOutput(logprobs, entropies, to_device(mask, device), keys, lengths, table[:, 1:-1], router_losses)

    @torch.no_grad()
    def run(self, microbatches: Sequence[Microbatch], top_k: TopKColumns | None = None) -> TokenLogprobs:
        """Compute the log-probs of this rank's micro-batches. One that runs out of memory is retried in halves."""
        share = TokenLogprobs()

        def record(microbatch: Microbatch) -> None:
            share.add(self.forward(microbatch, columns=top_k).to_host(top_k))

        for microbatch in microbatches:
            self._splitter.run(microbatch, record, can_retry=self.engine.stage != 3)
        return share

    def microbatches(self, groups: Sequence[Group], selected: SampleMask | None = None) -> list[Microbatch]:
        """Return this rank's micro-batches of groups that every rank has."""
        return self.dispatcher.microbatches(groups, selected)[self.engine.ranks.rank]

    def logprobs(self, groups: Sequence[Group]) -> TokenLogprobs:
        """Compute this rank's share of the log-probs of groups that every rank has."""
        return self.run(self.microbatches(groups))

    def _batch(self, rows: Sequence[Row], last_layer: int | None) -> TokenBatch:
        device = self.engine.ranks.device
        return pack(rows, device, last_layer) if self.model.mode is ForwardMode.PACKED else pad(rows, device)

    def _forward_with(
        self,
        router: RouterLoss,
        rows: Sequence[Row],
        sampled: NDArray[np.int64] | None,
        entropy: bool,
        columns: HeadColumns | None,
    ) -> tuple[Tensor, ...]:
        """Run a pass in which every token is routed in every layer, also those that predict nothing."""
        device = self.engine.ranks.device
        # A spare target after each completion makes its last token an input.
        batch = self._batch([Row(row.prompt, [np.append(c, c[:1]) for c in row.completions]) for row in rows], None)
        prompts, lengths = np.array([(len(row.prompt), len(c)) for row in rows for c in row.completions]).T
        firsts = np.cumsum(lengths + 1) - lengths - 1  # each sequence's first target
        real = np.delete(np.arange(len(batch.targets)), firsts + lengths)
        prompt_end, start = (batch.predictors[to_device(firsts + n, device), None] for n in (0, 1))
        prompts, lengths = (to_device(sizes[:, None].copy(), device) for sizes in (prompts, lengths))
        place = torch.arange(batch.inputs["input_ids"].numel(), device=device)
        in_prompt = (prompt_end - prompts < place) & (place <= prompt_end)
        members = in_prompt | ((start <= place) & (place < start + lengths))
        batch = replace(batch.predicting(real).predicting(sampled), columns=columns)
        return router.forward(self.engine, batch, members, entropy)
