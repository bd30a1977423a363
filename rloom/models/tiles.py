"""Attention over a packed row as a few calls of a dense kernel, each on one tile of the attention matrix.

A prompt and each of its branches attend causally to themselves. All the branches then attend to the prompt in one call,
and the two results are merged by their log-sum-exp. Only the edge of a sliding window needs a mask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.engine.ranks import to_device
from rloom.models.attention_kernels import DenseKernel

Shapes = Sequence[tuple[int, Sequence[int]]]  # each prompt's length, with the lengths of its branches
Indices = NDArray[np.int64]

_ALIGNMENT = 8  # a CPU's kernel takes the keys beyond a multiple of this one at a time
_MOST_LINES = 256  # in one call, since they multiply the heads, of which a GPU's grid holds 65,535
_NO_PROBABILITY = 1e30  # as a query's log-sum-exp, it makes all of its probabilities and gradients 0


class TileSizes(NamedTuple):
    """The sizes, in tokens, at which a call's overhead and its wasted work are in balance."""

    short: int  # attention over fewer costs less than a call
    batch: int  # lines are copied into a padded batch of at most so many
    masked: int  # queries under one mask


_CPU_SIZES, _GPU_SIZES = TileSizes(32, 256, 256), TileSizes(256, 16384, 1024)


class _Line(NamedTuple):
    """Tokens that attend causally to each other."""

    tokens: Indices
    first: int = 0  # the outputs before this one are not wanted


class _Tokens:
    """Some of the row's tokens, as [length, lines]. A kernel sees the lines of a batch as more heads."""

    def __init__(self, tokens: Indices, device: torch.device) -> None:
        flat, self._length = tokens.ravel(), len(tokens)
        self._range = slice(int(flat[0]), int(flat[-1]) + 1)
        self._index = None if (np.diff(flat) == 1).all() else to_device(flat, device)

    def read(self, row: Tensor) -> Tensor:
        part = row[self._range] if self._index is None else row.index_select(0, self._index)
        return part.reshape(self._length, -1, *row.shape[2:])

    def write(self, row: Tensor, part: Tensor) -> None:
        if self._index is None:
            row[self._range] = _by_token(part, row)
        else:
            row.index_copy_(0, self._index, _by_token(part, row).to(row.dtype))

    def add(self, row: Tensor, part: Tensor) -> None:
        if self._index is None:
            row[self._range].add_(_by_token(part, row))
        else:
            row.index_add_(0, self._index, _by_token(part, row).to(row.dtype))


def _by_token(part: Tensor, row: Tensor) -> Tensor:
    return part.reshape(-1, *row.shape[1:])


@dataclass(frozen=True)
class Tile:
    """The queries and keys of one kernel call."""

    queries: _Tokens
    keys: _Tokens
    causal: bool = False
    # [queries, 1]: each query's own column, which may lie past the keys. It is given if a window hides some of them.
    diagonal: Tensor | None = None
    merges: bool = False  # whether its queries have already attended to other keys
    # If some queries only fill a batch: the places of the others in it, their tokens, and a mask of the filling.
    real: tuple[Tensor, _Tokens, Tensor] | None = None


class Tiling:
    """The tiles that cover a packed row's attention matrix. They serve all layers that have the same window."""

    def __init__(
        self, rows: Shapes, device: torch.device, window: int | None, prompt_ends: bool, branch_ends: bool
    ) -> None:
        """With `prompt_ends` only each prompt's last output is wanted, and with `branch_ends` only each branch's."""
        self._device, self._sizes = device, _CPU_SIZES if device.type == "cpu" else _GPU_SIZES
        self.window = window or np.iinfo(np.int32).max
        lines: list[_Line] = []
        to_prompts: list[Tile] = []
        for prompt, *branches in spans(rows):
            # A short prompt is repeated in front of each branch, which saves a call and the merge.
            repeats = len(prompt) < self._sizes.short or (len(branches) == 1 and not prompt_ends)
            front = prompt if repeats else prompt[:0]
            tails = [np.concatenate([front, branch]) for branch in branches]
            own = [_Line(tokens, len(tokens) - 1 if branch_ends else len(front)) for tokens in tails]
            if own and repeats and not branch_ends:
                own[0] = _Line(tails[0])  # which gives the prompt's outputs too
            else:
                own.append(_Line(prompt, len(prompt) - 1 if prompt_ends else 0))
            lines += own
            if branches and not repeats:
                to_prompts += self._to_prompt(prompt, branches, branch_ends)
        self.tiles = [*self._within(lines), *to_prompts]

    def _within(self, lines: list[_Line]) -> Iterator[Tile]:
        """Cover each line's attention to itself."""
        whole, size = [], self._sizes.masked
        for tokens, first in lines:
            if first == len(tokens) - 1 >= self._sizes.short:
                yield Tile(self._tokens(tokens[-1:]), self._tokens(tokens[-self.window :]))
            elif len(tokens) > max(self.window, size):  # only its beginning lies within one window
                beginning = max(first, self.window - self.window % size)
                whole.append(_Line(tokens[:beginning], first))
                for start in range(beginning, len(tokens), size):
                    end = min(start + size, len(tokens))
                    yield self._windowed(tokens[start:end], np.arange(start, end), tokens[:end])
            else:
                whole.append(_Line(tokens, first))
        yield from map(self._causal, self._batches([line for line in whole if line.first < len(line.tokens)]))

    def _to_prompt(self, prompt: Indices, branches: list[Indices], ends_only: bool) -> Iterator[Tile]:
        """Cover the attention of the branches to their prompt."""
        wanted = [np.arange(len(branch) - 1 if ends_only else 0, len(branch)) for branch in branches]
        queries = np.concatenate([branch[steps] for branch, steps in zip(branches, wanted, strict=True)])
        positions = len(prompt) + np.concatenate(wanted)
        if (see_all := positions < self.window).any():
            yield Tile(self._tokens(queries[see_all]), self._tokens(prompt), merges=True)
        see_part = np.flatnonzero(~see_all & (positions - self.window < len(prompt) - 1))
        see_part = see_part[np.argsort(positions[see_part], kind="stable")]
        for start in range(0, len(see_part), self._sizes.masked):
            chosen = see_part[start : start + self._sizes.masked]
            yield self._windowed(queries[chosen], positions[chosen], prompt, merges=True)

    def _windowed(self, queries: Indices, positions: Indices, keys: Indices, merges: bool = False) -> Tile:
        """Make a masked tile of queries at ascending `positions` and those of the `keys`, from 0, that they can see."""
        oldest = max(0, positions[0] - self.window + 1)
        diagonal = to_device(positions[:, None] - oldest, self._device)
        return Tile(self._tokens(queries), self._tokens(keys[oldest:]), diagonal=diagonal, merges=merges)

    def _batches(self, lines: list[_Line]) -> list[list[_Line]]:
        """Group lines of similar lengths, so that padding at most doubles a line's work, or costs less than a call."""
        batches: list[list[_Line]] = []
        for line in sorted(lines, key=lambda line: -len(line.tokens)):
            batch = batches[-1] if batches else []
            longest = len(batch[0].tokens) if batch else self._sizes.batch + 1
            has_room = len(batch) < min(_MOST_LINES, self._sizes.batch // longest)
            if has_room and longest**2 <= 2 * len(line.tokens) ** 2 + self._sizes.short**2:
                batch.append(line)
            else:
                batches.append([line])
        return batches

    def _causal(self, batch: list[_Line]) -> Tile:
        """Make a tile of lines that are padded with their last token. Causality keeps the padding unseen."""
        longest = len(batch[0].tokens)
        steps = np.arange(longest + -longest % (_ALIGNMENT if len(batch) > 1 else 1))
        tokens = np.stack([line.tokens.take(steps, mode="clip") for line in batch], axis=1)
        wanted = np.stack([(line.first <= steps) & (steps < len(line.tokens)) for line in batch], axis=1)
        real = None
        if not wanted.all():
            places, filling = (to_device(x, self._device) for x in (np.flatnonzero(wanted), ~wanted.reshape(-1, 1)))
            real = places, self._tokens(tokens[wanted]), filling
        diagonal = to_device(steps[:, None], self._device) if longest > self.window else None
        both = self._tokens(tokens)
        return Tile(both, both, diagonal is None, diagonal, real=real)

    def _tokens(self, tokens: Indices) -> _Tokens:
        return _Tokens(tokens, self._device)


def spans(rows: Shapes) -> Iterator[list[Indices]]:
    """Yield, for each row, where its prompt's tokens and each of its branches' are in the packed sequence."""
    start = 0
    for prompt, branches in rows:
        bounds = start + np.cumsum([0, prompt, *branches])
        yield list(map(np.arange, bounds[:-1], bounds[1:]))
        start = bounds[-1]


@dataclass(frozen=True)
class TiledKernel:
    """A kernel for a whole packed row, which calls a dense one for each tile. It sums over tiles in fp32."""

    tiling: Tiling
    dense: type[DenseKernel]
    scale: float
    softcap: float | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(*query.shape[:2], value.shape[-1], dtype=exact)
        lse = query.new_zeros(query.shape[:2], dtype=exact)
        for tile in self.tiling.tiles:
            inputs, owners = (tile.queries.read(query), tile.keys.read(key), tile.keys.read(value)), tile.queries
            part, part_lse = self._kernel(tile, inputs[1]).forward(*inputs)
            if tile.real is not None:
                places, owners, _ = tile.real
                part = _by_token(part, output).index_select(0, places)
                part_lse = _by_token(part_lse, lse).index_select(0, places)
            if tile.merges:
                earlier = owners.read(lse)
                part = torch.lerp(owners.read(output), part.to(exact), (part_lse - earlier).sigmoid_()[..., None])
                part_lse = torch.logaddexp(earlier, part_lse)
            owners.write(output, part)
            owners.write(lse, part_lse)
        return output, lse

    def backward(
        self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        gradients = tuple(lse.new_zeros(x.shape) for x in (query, key, value))
        for tile in self.tiling.tiles:
            queries, keys = tile.queries, tile.keys
            inputs, part_lse = (queries.read(query), keys.read(key), keys.read(value)), queries.read(lse)
            if tile.real is not None:
                part_lse = _by_token(part_lse, lse).masked_fill(tile.real[2], _NO_PROBABILITY).view_as(part_lse)
            parts = self._kernel(tile, inputs[1]).backward(
                queries.read(upstream), *inputs, queries.read(output), part_lse
            )
            for tokens, gradient, part in zip((queries, keys, keys), gradients, parts, strict=True):
                tokens.add(gradient, part)
        return gradients

    def _kernel(self, tile: Tile, key: Tensor) -> DenseKernel:
        mask = None
        if tile.diagonal is not None:
            columns = torch.arange(len(key), device=key.device)
            hidden = (columns > tile.diagonal) | (columns <= tile.diagonal - self.tiling.window)
            mask = key.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self.dense(self.scale, tile.causal, mask, self.softcap)
