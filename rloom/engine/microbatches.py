"""Cutting work into micro-batches and dealing them to ranks."""

import heapq
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

_CPU_TOKENS = 1280

Piece = TypeVar("Piece")


@dataclass(frozen=True)
class Footprint:
    """The room that one indivisible item takes: `lines` of `width` tokens."""

    width: int
    lines: int = 1


def target_tokens(budget: int, device_type: str) -> int:
    """Return how many tokens to put in a pass.

    A CPU reaches full speed early, and beyond that only takes more memory and padding. An item between this size and
    the budget goes alone, and whole: splitting it would repeat work.
    """
    return min(budget, _CPU_TOKENS) if device_type == "cpu" else budget


def plan(items: Sequence[Footprint], budget: int, ranks: int, padded: bool) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as indices into `items`.

    All ranks get the same number, at least one, because sharded ranks that take unequal numbers hang. Some may be
    empty. Only an item that is larger than the budget, alone in its micro-batch, exceeds it.
    """

    def cost(batch: list[int]) -> int:
        if padded:
            return max((items[i].width for i in batch), default=0) * sum(items[i].lines for i in batch)
        return sum(items[i].width * items[i].lines for i in batch)

    batches = _fill_padded(items, budget, ranks) if padded else _fill_packed(items, budget, ranks)
    # Micro-batches of like cost run side by side, since each waits for the slowest.
    batches.sort(key=cost, reverse=True)
    rounds = max(1, math.ceil(len(batches) / ranks))
    batches += [[] for _ in range(rounds * ranks - len(batches))]
    return [[sorted(batch) for batch in batches[rank::ranks]] for rank in range(ranks)]


def runs_within(sizes: Sequence[int], room: int) -> list[list[int]]:
    """Cut the indices, in order, into runs whose sizes add up to at most `room`. A larger item is a run of its own."""
    runs: list[list[int]] = []
    used = 0
    for index, size in enumerate(sizes):
        if not runs or used + size > room:
            runs.append([])
            used = 0
        runs[-1].append(index)
        used += size
    return runs


def runs_of_branches(prompt: int, branches: Sequence[int], budget: int, packed: bool) -> list[list[int]]:
    """Cut the branches of one prompt into runs that each go through the model with that prompt.

    A packed prompt counts for at most half of the budget. Otherwise one that nearly fills it would be computed again
    for every branch.
    """
    if packed:
        return runs_within(branches, budget - min(prompt, budget // 2))
    return runs_within([prompt + max(branches, default=0)] * len(branches), budget)


class MicrobatchSplitter(Generic[Piece]):
    """A runner that halves a micro-batch if the GPU runs out of memory, and all later ones too.

    That is safe only without gradients and below stage 3. There a failed pass leaves nothing behind, and no other rank
    counts the passes. The plan, which all ranks share, stays as it is.
    """

    def __init__(self, halves_of: Callable[[Piece], Sequence[Piece]]) -> None:
        """`halves_of` cuts a piece in two. It may return an empty list for a piece that cannot be cut."""
        self._halves_of, self._halvings = halves_of, 0

    def run(self, microbatch: list[Piece], forward: Callable[[list[Piece]], None], can_retry: bool) -> None:
        """Call `forward` on the micro-batch, or on its parts if memory runs out and `can_retry`."""
        import torch  # the rest of this module serves processes without it too

        if not can_retry:
            forward(microbatch)
            return
        waiting = [(microbatch, 0)]
        while waiting:
            batch, halvings = waiting.pop()
            smaller = [[half] for half in self._halves_of(batch[0])] if len(batch) == 1 else halves(batch)
            if smaller and halvings < self._halvings:
                waiting += [(half, halvings + 1) for half in smaller]
                continue
            try:
                forward(batch)
            except torch.OutOfMemoryError:
                if not smaller:
                    raise
                self._halvings = halvings + 1
                waiting.append((batch, halvings))
                log.warning("A pass ran out of memory, so each micro-batch now runs in %d parts.", 2**self._halvings)


def halves(items: list[Piece]) -> list[list[Piece]]:
    """Split the items into two lists of similar length. Return no lists if there are too few items."""
    return [items[::2], items[1::2]] if len(items) > 1 else []


def _fill_packed(items: Sequence[Footprint], budget: int, ranks: int) -> list[list[int]]:
    """Put the largest item first, each into the emptiest micro-batch; add a round whenever they do not fit."""
    sizes = [item.width * item.lines for item in items]
    order = sorted(range(len(items)), key=lambda index: -sizes[index])
    rounds = max(1, math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks)))
    while True:
        batches: list[list[int]] = [[] for _ in range(rounds * ranks)]
        loads = [(0, number) for number in range(len(batches))]
        for index in order:
            load, number = loads[0]
            if load and load + sizes[index] > budget:
                break
            batches[number].append(index)
            heapq.heapreplace(loads, (load + sizes[index], number))
        else:
            return batches
        rounds += max(1, rounds // 16)


def _fill_padded(items: Sequence[Footprint], budget: int, ranks: int) -> list[list[int]]:
    """Take the widest items first, so that lines of similar width share a micro-batch and little is padding."""
    most_lines = math.ceil(sum(item.lines for item in items) / ranks)
    batches: list[list[int]] = []
    lines = 0
    for index in sorted(range(len(items)), key=lambda index: -items[index].width):
        lines += items[index].lines
        if batches and lines <= most_lines and lines * items[batches[-1][0]].width <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
            lines = items[index].lines
    return batches
