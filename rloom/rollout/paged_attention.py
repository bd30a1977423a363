"""Attention of one new token per sequence over a paged KV cache, split by page as in flash-decoding.

Each page is attended to once, by all the sequences that read it. That gives a *part* for each reader: an output, and
the log-sum-exp of its scores. A sequence's output is the mean of its parts, weighted by the softmax of their
log-sum-exps. Parts are numbered by page and then by reader, the completions' pages first.
"""

import logging
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rloom import fast_paths
from rloom.errors import first_line
from rloom.models.attention import AttentionOptions

log = logging.getLogger(__name__)

NO_LIMIT = 2**30  # a position that no sequence reaches
_MASKED = -1e30  # finite, so that a page of which a reader sees nothing gives a part of no weight, and no NaN
_TRIAL_TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 explains a tenth of it, and a wrong page gives about 1.

Pages = tuple[Tensor, Tensor]  # one layer's keys and values in a pool: [capacity, heads, page size, width] each


@dataclass(frozen=True)
class PageTable:
    """What the first pages of a pool hold, and for whom."""

    page_size: int
    starts: Tensor  # [pages]: the position of the token in each page's first column
    ends: Tensor  # [pages]: the position from which its columns are empty, if that is before its readers' own
    readers: Tensor  # [pages, most readers]: lines of the batch, filled up with -1


@dataclass(frozen=True)
class PageTables:
    """All that attention must know of a cache, for as long as no page is added or freed."""

    completions: PageTable
    prompts: PageTable
    parts: Tensor  # [sequences, most parts]: the numbers of each sequence's parts, filled up with -1
    derived: dict[object, Any] = field(default_factory=dict, init=False)  # by `PlainPagedAttention`, for later steps

    @property
    def shapes(self) -> tuple[int, ...]:
        return *self.completions.readers.shape, *self.prompts.readers.shape, *self.parts.shape


class PlainPagedAttention:
    """One step's attention in plain torch, for the layers that share these tables and one window."""

    def __init__(self, tables: PageTables, positions: Tensor) -> None:
        self._tables, self._positions = tables, positions
        self._masks: list[Tensor] = []

    def __call__(
        self, query: Tensor, completions: Pages, prompts: Pages, scale: float | None, options: AttentionOptions
    ) -> Tensor:
        """Attend. The query and the result are [sequences, heads, width]."""
        sequences, heads, width = query.shape
        key_heads = prompts[0].shape[1]
        asking, parts, padding = self._indices(heads, key_heads)
        queries, outputs, sums = query.reshape(-1, width), [], []
        for rows, (keys, values), mask in zip(asking, (completions, prompts), self._masks_for(options), strict=True):
            pages = len(mask)
            if mask.shape[2] > 1:
                mask = mask.repeat_interleave(heads // key_heads, dim=2)
            # Query heads that share a key head, and readers that share a page, become more queries of that head.
            batch = queries.index_select(0, rows).view(pages, -1, key_heads, width).transpose(1, 2)
            output, log_sum = _attend(batch, keys[:pages], values[:pages], mask, scale, options.softcap)
            outputs.append(output.transpose(1, 2).reshape(-1, output.shape[3]))
            sums.append(log_sum.transpose(1, 2).reshape(-1))
        log_sums = torch.cat(sums).take(parts).add_(padding)
        output = embedding_bag(parts, torch.cat(outputs).float(), mode="sum", per_sample_weights=log_sums.softmax(1))
        output = output.view(sequences, heads, -1)
        if options.sinks is not None:
            output *= (log_sums.logsumexp(1).view(sequences, heads) - options.sinks).sigmoid()[..., None]
        return output.to(query.dtype)

    def _indices(self, heads: int, key_heads: int) -> tuple[list[Tensor], Tensor, Tensor]:
        """Spell the tables out for each head.

        Return the queries that each pool is asked, each query's parts, and -inf for the parts that are padding.
        """
        tables = self._tables
        if (heads, key_heads) not in tables.derived:
            numbers = torch.arange(heads, device=tables.parts.device)
            # Within a part, the key head is the last dimension.
            order, places = numbers.view(key_heads, -1).T.flatten(), numbers.view(-1, key_heads).T.flatten()
            pools = tables.completions, tables.prompts
            asking = [(pool.readers.clamp(min=0)[..., None] * heads + order).flatten() for pool in pools]
            parts = (tables.parts[:, None] * heads + places[:, None]).flatten(0, 1)
            tables.derived[heads, key_heads] = asking, parts.clamp(min=0), torch.where(parts < 0, -torch.inf, 0.0)
        return tables.derived[heads, key_heads]

    def _masks_for(self, options: AttentionOptions) -> list[Tensor]:
        """Return each pool's additive mask: [pages, 1, readers or 1, page size]."""
        if not self._masks:
            tables, window = self._tables, options.window
            if window or "prompt mask" not in tables.derived:  # without a window, all of a prompt is always seen
                tables.derived["prompt mask"] = self._mask(tables.prompts, window)
            self._masks = [self._mask(tables.completions, window), tables.derived["prompt mask"]]
        return self._masks

    def _mask(self, table: PageTable, window: int | None) -> Tensor:
        if (key := ("columns", table is self._tables.prompts)) not in self._tables.derived:
            columns = table.starts[:, None] + torch.arange(table.page_size, device=table.starts.device)
            columns = columns.masked_fill_(columns >= table.ends[:, None], NO_LIMIT)
            readers = table.readers if window else table.readers[:, :1]
            self._tables.derived[key] = columns[:, None, None], readers.clamp(min=0)[:, None, :, None]
        columns, readers = self._tables.derived[key]
        positions = self._positions.take(readers)
        unseen = columns > positions
        return (unseen | (columns <= positions - window) if window else unseen) * _MASKED


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return attention's outputs and log-sum-exps, for [pages, heads, tokens, width] inputs."""
    if query.is_cpu and softcap is None and query.shape[3] == value.shape[3] and query.dtype == value.dtype:
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
    scores = query.float() @ key.float().mT * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + mask
    return scores.softmax(dim=3) @ value.float(), scores.logsumexp(dim=3)


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    keys: int
    key_width: int
    value_width: int


def attend_with_kernel(
    query: Tensor,
    completions: Pages,
    prompts: Pages,
    scale: float | None,
    options: AttentionOptions,
    tables: PageTables,
    positions: Tensor,
) -> Tensor:
    """Attend as `PlainPagedAttention` does, with the Triton kernels. Ask `obstacle` first."""
    from rloom.rollout import paged_kernels  # Triton may be missing

    pools = (tables.completions, completions), (tables.prompts, prompts)
    return paged_kernels.attend(query, pools, tables.parts, positions, scale, options)


def obstacle(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    """Return why the Triton kernels are not used for such heads, or None if they are used."""
    if not fast_paths.is_enabled("paged_attention"):
        return "`disabled_fast_paths` names it."
    if device.type != "cuda":
        return "It needs a GPU."
    return _trial_fault(device, dtype, heads)


@cache
def _trial_fault(device: torch.device, dtype: torch.dtype, heads: Heads) -> str | None:
    """Compare the kernels with plain torch, on the largest blocks that they use, and return what is wrong, or None."""
    generator, samples, page = torch.Generator().manual_seed(0), 64, 256

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    # The samples of one prompt of 300 tokens. The first has two pages of its own, and the second has one.
    own = torch.tensor([[300, NO_LIMIT, 0], [300, NO_LIMIT, 1], [300 + page, NO_LIMIT, 0]], device=device)
    shared = torch.tensor([[start, 300, *range(samples)] for start in (0, page)], device=device)
    parts = [[3 + n, 3 + samples + n, *{0: (0, 2), 1: (1, -1)}.get(n, (-1, -1))] for n in range(samples)]
    positions = torch.tensor([600, 310] + [300] * (samples - 2), device=device)
    pools = [PageTable(page, table[:, 0], table[:, 1], table[:, 2:]) for table in (own, shared)]
    query = random(samples, heads.queries, heads.key_width)
    completions, prompts = (
        (random(pages, heads.keys, page, heads.key_width), random(pages, heads.keys, page, heads.value_width))
        for pages in (3, 2)
    )
    fault = None
    for options in (AttentionOptions(), AttentionOptions(window=100, softcap=2.0, sinks=3 + random(heads.queries))):
        tables = PageTables(pools[0], pools[1], torch.tensor(parts, device=device))
        plain = PlainPagedAttention(tables, positions)(query, completions, prompts, None, options).float()
        try:
            actual = attend_with_kernel(query, completions, prompts, None, options, tables, positions).float()
            if not (actual - plain).norm() <= _TRIAL_TOLERANCE * plain.norm():
                fault = "Its results differ from plain attention's."
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton may be missing, lack a C compiler, or not support this GPU
            fault = first_line(error)
        if fault:
            log.warning("Decoding attends in plain torch, since the paged kernel failed its trial. %s", fault)
            break
    return fault
