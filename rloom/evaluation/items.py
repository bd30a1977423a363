"""The rows of a job that goes once through its data. All are read and checked first, and kept on disk."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rloom.data.cells import Cells
from rloom.data.conversations import is_blank
from rloom.data.disk_list import DiskList
from rloom.data.layouts import Layout
from rloom.data.prompts import PromptTokenizer
from rloom.data.reader import Reader
from rloom.data.rows import FOR_LONG_PROMPTS, FOR_NO_ROWS, MOST_RESPONSES, BadRow, RowCounts
from rloom.data.sources import Part
from rloom.errors import UserError
from rloom.records import Completion, Example, Group, Prompt, TokenIds, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    """One prompt of the data, with its given responses, its gold answers and its tokens."""

    example: Example
    given: tuple[Completion, ...] = ()
    gold_answers: dict[str, str] = field(default_factory=dict)  # by column
    values: dict[str, Any] = field(default_factory=dict)  # of the row, to be written back
    token_ids: tuple[TokenIds, ...] = ()  # the prompt as each policy reads it

    def prompt(self, policy: int | None = None) -> Prompt:
        example, token_ids = self.example, np.empty(0, np.int32) if policy is None else self.token_ids[policy]
        return Prompt(example.number, example.prompt, token_ids, example.columns, example.variables)

    def group(self, completions: Iterable[Completion], policy: int | None = None) -> Group:
        return Group(self.example.number, self.prompt(policy), tuple(completions))


MakeItem = Callable[[Layout, Cells, Example], Item]


class ItemSet:
    """A job's items, kept on disk, with their checksum and what setup needs to know of them."""

    def __init__(self, row_counts: RowCounts, policies: int) -> None:
        self.row_counts, self._items, self._hash = row_counts, DiskList[Item](), hashlib.sha256()
        self.rows = 0  # of the file
        self.conversational = False
        self.columns: dict[str, None] = {}  # in order, as are the gold answers
        self.gold_answers: dict[str, None] = {}
        self.longest, self.largest_id = [0] * policies, [0] * policies

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (self._items[number] for number in range(len(self)))

    def batch(self, start: int, size: int) -> list[Item]:
        return [self._items[number] for number in range(start, min(start + size, len(self)))]

    @property
    def checksum(self) -> str:
        return f"{len(self)} rows, sha256:{self._hash.hexdigest()[:16]}"

    def add(self, item: Item) -> None:
        example = item.example
        self._items.add(item)
        columns = self.row_counts.written_columns(example.columns)
        self._hash.update(digest([example.number, example.prompt, example.responses, str(columns)]))
        self.rows += example.rows
        self.conversational |= not all(isinstance(part, str) for part in (example.prompt, *example.responses))
        self.columns |= dict.fromkeys(example.columns)
        self.gold_answers |= dict.fromkeys(item.gold_answers)
        for policy, token_ids in enumerate(item.token_ids):
            self.longest[policy] = max(self.longest[policy], len(token_ids))
            self.largest_id[policy] = max(self.largest_id[policy], int(token_ids.max()))


@dataclass(frozen=True)
class ItemReader:
    """A job's way to turn its rows into items."""

    reader: Reader
    make: MakeItem
    default_splits: Sequence[str] = ("train",)
    joins_rows: bool = False  # rows of one response each, with the same prompt, are one item

    def items(
        self, parts: Sequence[Part], tokenizers: Sequence[PromptTokenizer], row_counts: RowCounts, most: int | None
    ) -> ItemSet:
        """Read, check and tokenise the rows, and keep at most `most` items."""
        item_set = ItemSet(row_counts, len(tokenizers))
        items = self._make_items(parts, row_counts)
        for item in _join_by_prompt(items) if self.joins_rows else items:
            try:
                kept = "over_max_rows" if len(item_set) == most else _tokenised(item, tokenizers)
            except BadRow as error:
                row_counts.reject(error, item.example.rows)
                continue
            if isinstance(kept, str):
                row_counts.skipped[kept] += item.example.rows
            else:
                item_set.add(kept)
                prompt, variables = kept.example.prompt, kept.example.variables
                dropped = (kind for each in tokenizers for kind in each.encoder.dropped_parts(prompt, variables))
                row_counts.parts_dropped.update(dict.fromkeys(dropped, item.example.rows))
        advice = f" {FOR_LONG_PROMPTS}" * ("prompt_too_long" in row_counts.skipped)
        if not item_set:
            raise UserError(
                f"{parts[0].name} has no usable rows: {row_counts.read} read, {row_counts.reasons() or 'none'} skipped."
                + (advice or f" {FOR_NO_ROWS}")
            )
        if reasons := row_counts.reasons(but="over_max_rows"):
            log.warning("Skipped rows: %s.%s", reasons, advice)
        return item_set

    def _make_items(self, parts: Sequence[Part], row_counts: RowCounts) -> Iterator[Item]:
        for layout, cells, example in self.reader.walk(parts, row_counts):
            try:
                yield self.make(layout, cells, example)
            except BadRow as error:
                row_counts.reject(error)


def given_responses(cells: Cells, example: Example) -> tuple[Completion, ...]:
    """Return the responses that a row holds, as completions."""
    ended = not cells.is_false("ended")
    return tuple(replace(Completion.given(response), ended=ended) for response in example.responses)


def _tokenised(item: Item, tokenizers: Sequence[PromptTokenizer]) -> Item | str:
    """Return the item with its tokens, or why it is skipped. A row that one policy cannot take goes to none."""
    if (count := len(item.given)) > MOST_RESPONSES:
        raise BadRow(item.example.origin, f"the prompt has {count} responses, over the limit of {MOST_RESPONSES}.")
    if tokenizers and tokenizers[0].with_tools:
        example = tokenizers[0].prepared(item.example)
        values = {name: value for name, value in item.values.items() if name != "tools"}
        item = replace(item, example=example, values=values | {"tools": example.variables.get("tools", [])})
    token_ids = tuple(tokenizer.encode([tokenizer.render(item.example)])[0] for tokenizer in tokenizers)
    reasons = filter(None, map(PromptTokenizer.reason_to_skip, tokenizers, token_ids))
    return next(reasons, None) or replace(item, token_ids=token_ids)


def _join_by_prompt(items: Iterable[Item]) -> Iterator[Item]:
    """Join the single responses to one prompt into one item, which stands where their first row does."""
    stored = DiskList[Item]()
    groups: dict[bytes | int, list[int]] = {}
    for item in items:
        place = stored.add(item)
        joins = item.example.single and not is_blank(item.example.prompt)
        key = digest([item.example.prompt, item.values.get("answer"), item.example.variables]) if joins else place
        groups.setdefault(key, []).append(place)
    for places in groups.values():
        members = [stored[place] for place in places]
        responses = [response for member in members for response in member.example.responses]
        example = replace(members[0].example, responses=responses, rows=len(members))
        yield replace(
            members[0], example=example, given=tuple(completion for member in members for completion in member.given)
        )
