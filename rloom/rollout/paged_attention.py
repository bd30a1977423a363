"""Attention of one new token per sequence over a paged KV cache, split by page as in flash-decoding.

Each page is attended to once, by all the sequences that read it. That gives a *part* for each reader: an output, and
the log-sum-exp of its scores. A sequence's output is the mean of its parts, weighted by the softmax of their
log-sum-exps. Parts are numbered by page and then by reader, the completions' pages first.
"""

import logging
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from rloom import fast_paths
from rloom.errors import first_line
from rloom.models.attention import AttentionOptions

log = logging.getLogger(__name__)

NO_LIMIT = 2**30  # a position that no sequence reaches
_MASKED = -1e30  # finite, so that a page of which a reader sees nothing gives a part of no weight, and no NaN
_TRIAL_TOLERANCE = 0.03  # of the norm. Rounding to bfloat16 explains a tenth of it, and a wrong page gives about 1.

Pages = tuple[Tensor, Tensor]  # one layer's keys and values in a pool: [capacity, heads, page size, width] each


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    keys: int
    key_width: int
    value_width: int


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

    @property
    def shapes(self) -> tuple[int, ...]:
        return *self.completions.readers.shape, *self.prompts.readers.shape, *self.parts.shape

    @property
    def tensors(self) -> list[Tensor]:
        pools = self.completions, self.prompts
        return [self.parts, *(x for table in pools for x in (table.starts, table.ends, table.readers))]


class PlainPagedAttention:
    """One step's attention in plain torch, for the layers that share these tables, heads and window.

    It takes each pool's pages as one batch, where they lie. Query heads that share a key head, and readers that share a
    page, become more queries of that head. No size is read into Python, so that one trace serves all sizes.
    """

    def __init__(self, tables: PageTables, positions: Tensor, heads: Heads, window: int | None) -> None:
        self._heads, group, pools = heads, heads.queries // heads.keys, (tables.completions, tables.prompts)
        numbers = torch.arange(heads.queries, device=positions.device)
        # Within a part, the key head is the last dimension.
        order, places = numbers.view(heads.keys, group).t().flatten(), numbers.view(group, heads.keys).t().flatten()
        self._queries = [(table.readers.clamp(min=0).unsqueeze(2) * heads.queries + order).flatten() for table in pools]
        own, shared = (_mask(table, positions, window) for table in pools)
        self._masks = own, shared.repeat_interleave(group, 2) if window else shared
        parts = (tables.parts.unsqueeze(1) * heads.queries + places.unsqueeze(1)).flatten(0, 1)
        self._parts, self._padding = parts.clamp(min=0), (parts < 0) * _MASKED
        self._offsets = torch.arange(parts.shape[0], device=parts.device) * parts.shape[1]

    def __call__(
        self, query: Tensor, completions: Pages, prompts: Pages, scale: float | None, options: AttentionOptions
    ) -> Tensor:
        """Attend. The query and the result are [sequences, heads, width]."""
        heads, outputs, sums = self._heads, [], []
        scale = heads.key_width**-0.5 if scale is None else scale
        is_fused = query.is_cpu and query.dtype == prompts[1].dtype and heads.key_width == heads.value_width
        attend = _fused if is_fused and options.softcap is None else partial(_explicit, softcap=options.softcap)
        queries = query.reshape(-1, heads.key_width)
        for rows, (keys, values), mask in zip(self._queries, (completions, prompts), self._masks, strict=True):
            pages = mask.shape[0]
            batch = queries.index_select(0, rows).view(pages, -1, heads.keys, heads.key_width).transpose(1, 2)
            output, log_sum = attend(batch, keys[:pages], values[:pages], mask, scale)
            outputs.append(output.transpose(1, 2).reshape(-1, heads.value_width))
            sums.append(log_sum.transpose(1, 2).flatten())
        log_sums = torch.cat(sums).take(self._parts).add_(self._padding)
        weights = log_sums.softmax(1).flatten()
        output = torch.embedding_bag(
            torch.cat(outputs).float(), self._parts.flatten(), self._offsets, per_sample_weights=weights
        )[0].view(-1, heads.queries, heads.value_width)
        if options.sinks is not None:
            output = output * (log_sums.logsumexp(1).view(-1, heads.queries) - options.sinks).sigmoid().unsqueeze(2)
        return output.to(query.dtype)


def _mask(table: PageTable, positions: Tensor, window: int | None) -> Tensor:
    """Return a pool's additive mask: [pages, 1, readers, page size]. Without a window, all readers are as the first."""
    columns = table.starts.view(-1, 1, 1) + torch.arange(table.page_size, device=positions.device)
    asking = positions.take((table.readers if window else table.readers[:, :1]).clamp(min=0)).unsqueeze(2)
    unseen = columns > torch.minimum(asking, table.ends.view(-1, 1, 1) - 1)
    if window:
        unseen = unseen | (columns <= asking - window)
    return unseen.unsqueeze(1) * _MASKED


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return attention's outputs and log-sum-exps, for [pages, heads, tokens, width] inputs on a CPU."""
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def _explicit(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    scores = query.float() @ key.float().mT * scale
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + mask
    return scores.softmax(dim=3) @ value.float(), scores.logsumexp(dim=3)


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
    tables = PageTables(pools[0], pools[1], torch.tensor(parts, device=device))
    query = random(samples, heads.queries, heads.key_width)
    completions, prompts = (
        (random(pages, heads.keys, page, heads.key_width), random(pages, heads.keys, page, heads.value_width))
        for pages in (3, 2)
    )
    fault = None
    for options in (AttentionOptions(), AttentionOptions(window=100, softcap=2.0, sinks=3 + random(heads.queries))):
        attend = PlainPagedAttention(tables, positions, heads, options.window)
        plain = attend(query, completions, prompts, None, options).float()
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
