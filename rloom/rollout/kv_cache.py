"""The native sampler's paged KV cache: which pages exist, who reads each, and where a token's keys and values go.

A prompt's pages exist once, and all of its samples read them. What a sample has generated lies in pages of its own.
All bookkeeping is on the host, and follows from the sequences' lengths alone, so it never waits for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.engine.ranks import to_device
from rloom.models.packing import Row
from rloom.rollout.paged_attention import NO_LIMIT, PageTable, PageTables

Integers = NDArray[np.int64]

_SMALLEST_PAGE, _LARGEST_PAGE = 16, 256  # tokens
_STATIC_PROMPT_PAGE = 128
_STATIC_PROMPT = 256  # static shapes round the longest prompt up to this, so that they suit the next rollout too
_PROMPT_SHARE = 0.25  # of the completions' room: what prompts may take, once samples have ended and others wait
_HEADROOM = 1.25  # by which a pool without static shapes exceeds its pages when it is resized
_PAGE_NUMBER = 2**32 - 1  # the bits of `_content` that are not the owner


class Sequences(NamedTuple):
    """The sequences of a batch, with one entry for each in every field."""

    ids: Integers
    prompts: Integers  # the ids of their prompts
    prompt_lengths: Integers
    positions: Integers  # of the token that each reads next

    @classmethod
    def of(cls, rows: Sequence[Row], first_id: int) -> "Sequences":
        """Return the sequences that these rows start. A prompt takes the id of its first."""
        entries: list[tuple[int, ...]] = []
        for row in rows:
            prompt, length = first_id + len(entries), len(row.prompt)
            entries += [(prompt + n, prompt, length, length + len(tokens)) for n, tokens in enumerate(row.completions)]
        return cls(*np.array(entries, dtype=np.int64).reshape(-1, 4).T)

    def select(self, indices: Integers) -> "Sequences":
        return Sequences(*(column[indices] for column in self))

    def followed_by(self, *others: "Sequences") -> "Sequences":
        return Sequences(*np.hstack([self, *others]))


@dataclass(frozen=True)
class PoolSize:
    """The page size of a pool, and the most pages that a rollout can need in it."""

    page: int  # tokens
    pages_each: int  # of one prompt, or of one sequence
    pages: int

    def pages_for(self, tokens: Integers) -> Integers:
        return -(-tokens // self.page)

    def within(self, window: int | None, owners: int) -> "PoolSize":
        """Return the size for a layer with this sliding window."""
        if window is None:
            return self
        pages_each = min(self.pages_each, math.ceil((window - 1) / self.page) + 1)
        return PoolSize(self.page, pages_each, min(self.pages, owners * pages_each))


@dataclass(frozen=True)
class CacheSize:
    """The bounds of one rollout's cache. It reaches them only if all sequences run to their full length."""

    sequences: int  # at a time
    samples: int  # of the largest row
    prompts: PoolSize
    completions: PoolSize

    @classmethod
    def of(cls, rows: Sequence[Row], sequences: int, max_new_tokens: int, static: bool) -> "CacheSize":
        samples = max(len(row.completions) for row in rows)
        prompt = max(len(row.prompt) for row in rows)
        completion = max(len(tokens) for row in rows for tokens in row.completions) + max_new_tokens
        return cls.for_lengths(len(rows), samples, sequences, prompt, completion, static)

    @classmethod
    def for_lengths(
        cls, rows: int, samples: int, sequences: int, prompt: int, completion: int, static: bool
    ) -> "CacheSize":
        """Return the bounds for so many rows, whose longest prompt and completion have these lengths."""
        page = _page_size(completion)
        pages_each = math.ceil(completion / page)
        completions = PoolSize(page, pages_each, sequences * pages_each)
        page = _STATIC_PROMPT_PAGE if static else _page_size(prompt)
        pages_each = math.ceil((prompt + -prompt % _STATIC_PROMPT if static else prompt) / page)
        # A lone survivor holds its whole prompt, so without a bound each sequence could come to hold one.
        pages = max(math.ceil(sequences / samples) * pages_each, int(_PROMPT_SHARE * sequences * completion / page))
        prompts = PoolSize(page, pages_each, min(pages, min(rows, sequences) * pages_each))
        return cls(sequences, samples, prompts, completions)

    @property
    def page_sizes(self) -> tuple[int, int]:
        return self.prompts.page, self.completions.page

    @property
    def tokens(self) -> int:
        """The most tokens that a layer without a sliding window has room for."""
        return sum(pool.page * pool.pages for pool in (self.prompts, self.completions))


class StepInputs:
    """The source of the small tensors that a decoding step reads.

    With static shapes, each name and shape has one tensor that stays in place, where a CUDA graph finds it.
    """

    def __init__(self, device: torch.device, static: bool) -> None:
        self.device, self.static = device, static
        self._tensors: dict[object, Tensor] = {}

    def put(self, name: object, values: Integers | Tensor) -> Tensor:
        tensor = values if isinstance(values, Tensor) else to_device(values, self.device)
        if not self.static:
            return tensor
        if (key := (name, tensor.shape)) not in self._tensors:
            self._tensors[key] = tensor.new_empty(tensor.shape)
        return self._tensors[key].copy_(tensor)


class PagePool:
    """Pages of one size, with their keys and values in some layers: [capacity, heads, page size, width] each.

    The pages in use are the first ones, so that attention takes them as one batch where they lie. The last ones move
    into the place of those that are freed.
    """

    def __init__(self, size: PoolSize, inputs: StepInputs, before_moving: Callable[[], None]) -> None:
        self._inputs, self._before_moving = inputs, before_moving
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._capacity = 0
        self.start(size)

    def start(self, size: PoolSize) -> None:
        """Free all pages for a new rollout, and keep the memory."""
        self.size = size
        self._contents = np.empty(0, dtype=np.int64)  # what each page in use holds, as `_content` names it
        self.extent = 0  # how many pages a step covers

    def add_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Make room for a layer whose keys and values are like these, [tokens, heads, width] each."""
        # Zeros, because a masked NaN would still reach the output.
        keys, values = (x.new_zeros(self._capacity, x.shape[1], self.size.page, x.shape[2]) for x in (key, value))
        self.layers[layer] = keys, values

    def hold(self, owners: Integers, starts: Integers, stops: Integers) -> Integers:
        """Hold the pages for each owner's tokens from `starts` to before `stops`, and free all others.

        Return each owner's pages in order, [owners, most pages], filled up with -1.
        """
        first = starts // self.size.page
        counts = np.where(starts < stops, (stops - 1) // self.size.page + 1 - first, 0)
        held = np.arange(counts.max()) < counts[:, None]
        wanted = _content(owners[:, None], first[:, None] + np.arange(held.shape[1]))[held]
        self._free(~np.isin(self._contents, wanted))
        self._contents = np.append(self._contents, wanted[~np.isin(wanted, self._contents)])
        self._fit()
        table = np.full(held.shape, -1)
        table[held] = self._find(wanted)
        return table

    def addresses(self, tokens: Integers, owners: Integers, offsets: Integers) -> Integers:
        """Return those of the tokens whose pages are held, their pages and their columns: [3, tokens]."""
        numbers, columns = np.divmod(offsets, self.size.page)
        pages = self._find(_content(owners, numbers))
        return np.stack([tokens, pages, columns]).compress(pages >= 0, axis=1)

    def write(self, layer: int, pages: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> None:
        keys, values = self.layers[layer]
        keys[pages, :, columns], values[pages, :, columns] = key, value

    def read(self, layer: int, pages: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys[pages, :, columns], values[pages, :, columns]

    def table(self, pages: Integers, readers: Integers, origins: Integers, ends: Integers) -> PageTable:
        """Describe the pool to attention.

        Each owner has its `pages` from `hold`, its `readers`, and the positions at which its tokens begin and end.
        """
        owners, used = np.nonzero(pages >= 0)[0], pages[pages >= 0]
        table = np.full((self.extent, 2 + readers.shape[1]), -1)
        table[used, 0] = origins[owners] + (self._contents[used] & _PAGE_NUMBER) * self.size.page
        table[used, 1], table[used, 2:] = ends[owners], readers[owners]
        placed = self._inputs.put(self, table)
        return PageTable(self.size.page, placed[:, 0], placed[:, 1], placed[:, 2:])

    def _find(self, contents: Integers) -> Integers:
        if not len(self._contents):
            return np.full(len(contents), -1)
        order = np.argsort(self._contents)
        pages = order[np.searchsorted(self._contents, contents, sorter=order) % len(order)]
        return np.where(self._contents[pages] == contents, pages, -1)

    def _free(self, freed: NDArray[np.bool_]) -> None:
        count = len(freed) - int(freed.sum())
        holes, last = np.flatnonzero(freed[:count]), count + np.flatnonzero(~freed[count:])
        if len(holes):
            self._contents[holes] = self._contents[last]
            targets, sources = to_device(np.stack([holes, last]), self._inputs.device)
            for tensor in (tensor for layer in self.layers.values() for tensor in layer):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        self._contents = self._contents[:count]

    def _fit(self) -> None:
        """Let the memory follow the pages in use. With static shapes it doubles, and is never given back."""
        count = max(1, len(self._contents))
        if self._inputs.static:
            self.extent = max(count, min(power_of_two(count), self.size.pages))
            capacity = max(self.extent, self._capacity)
        else:
            self.extent, suits = count, count <= self._capacity <= 2 * count
            capacity = self._capacity if suits else max(count, min(int(_HEADROOM * count), self.size.pages))
        if capacity == self._capacity:
            return
        self._before_moving()
        for layer, (keys, values) in self.layers.items():  # one at a time, so that only one exists twice
            self.layers[layer] = _resized(keys, capacity), _resized(values, capacity)
        self._capacity = capacity


class PagedCache:
    """The keys and values of all layers that have one sliding window, or none. Pages behind the window are freed."""

    def __init__(
        self, size: CacheSize, window: int | None, inputs: StepInputs, before_moving: Callable[[], None]
    ) -> None:
        self._window, self._inputs = window, inputs
        self.prompts = PagePool(size.prompts, inputs, before_moving)
        self.completions = PagePool(size.completions, inputs, before_moving)
        self.start(size)

    def start(self, size: CacheSize) -> None:
        self._samples = size.samples
        self.prompts.start(size.prompts.within(self._window, size.sequences))
        self.completions.start(size.completions.within(self._window, size.sequences))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for pool in (self.prompts, self.completions) for pair in pool.layers.values() for x in pair)

    @property
    def tensors(self) -> list[Tensor]:
        """All that a step reads of it."""
        pages = (x for pool in (self.prompts, self.completions) for pair in pool.layers.values() for x in pair)
        return [self.last_pages, *self.tables.tensors, *pages]

    def add_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        self.prompts.add_layer(layer, key, value)
        self.completions.add_layer(layer, key, value)

    def hold(self, sequences: Sequences, tokens: Integers | int = 1) -> tuple[Integers, Integers]:
        """Hold exactly the pages that these sequences need for their next `tokens`.

        Return, for each, its own pages and its prompt's.
        """
        ids, prompts, lengths, positions = sequences
        earliest = self.earliest(positions)
        own = self.completions.hold(ids, np.maximum(earliest - lengths, 0), positions + tokens - lengths)
        owners, firsts, rows = np.unique(prompts, return_index=True, return_inverse=True)
        starts = np.full(len(owners), NO_LIMIT)
        np.minimum.at(starts, rows, earliest)
        return own, self.prompts.hold(owners, starts, lengths[firsts])[rows]

    def earliest(self, positions: Integers) -> Integers:
        """Return the first position that the token at each of these attends to."""
        return np.maximum(positions + 1 - (self._window or NO_LIMIT), 0)

    def update(self, sequences: Sequences, count: int, batch: Integers) -> None:
        """Hold the pages of these sequences, and make the `tables` for a step of the first `count`. The others pause.

        `batch` says which sequence stands in each line of the step. The tables hold until one needs another page.
        """
        own, shared = (pages[:count] for pages in self.hold(sequences))
        lines, prompts, lengths = np.arange(count), sequences.prompts[:count], sequences.prompt_lengths[:count]
        _, firsts, rows, counts = np.unique(prompts, return_index=True, return_inverse=True, return_counts=True)
        places = np.argsort(np.argsort(rows, kind="stable")) - (counts.cumsum() - counts)[rows]  # among the readers
        readers = np.full((len(firsts), self._samples if self._inputs.static else counts.max()), -1)
        readers[rows, places] = lines
        parts = self.completions.extent + shared * readers.shape[1] + places[:, None]
        parts = self._left_aligned(np.hstack([np.where(shared < 0, -1, parts), own]))
        self.tables = PageTables(
            self.completions.table(own, lines[:, None], lengths, np.full(count, NO_LIMIT)),
            self.prompts.table(shared[firsts], readers, np.zeros_like(firsts), lengths[firsts]),
            self._inputs.put((self, "parts"), parts[batch]),
        )
        self.last_pages = self._inputs.put((self, "last pages"), own[lines, (own >= 0).sum(axis=1) - 1][batch])

    def _left_aligned(self, parts: Integers) -> Integers:
        counts = (parts >= 0).sum(axis=1)
        columns = int(counts.max())
        if self._inputs.static:
            columns = power_of_two(max(columns, self.prompts.size.pages_each + self.completions.size.pages_each))
        aligned = np.full((len(parts), columns), -1)
        aligned[np.arange(columns) < counts[:, None]] = parts[parts >= 0]
        return aligned


def power_of_two(count: int) -> int:
    """Round up to a power of two."""
    return 1 << max(0, count - 1).bit_length()


def _page_size(longest: int) -> int:
    """A large page is quicker to attend to, but the last page of each text is half empty on average."""
    return min(max(power_of_two(longest) // 4, _SMALLEST_PAGE), _LARGEST_PAGE)


def _content(owners: Integers, numbers: Integers) -> Integers:
    """Name the page with this number among its owner's by one integer."""
    return owners << 32 | numbers


def _resized(pages: Tensor, capacity: int) -> Tensor:
    resized = pages.new_zeros(capacity, *pages.shape[1:])
    resized[: len(pages)] = pages[:capacity]
    return resized
