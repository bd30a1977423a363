"""The rows of a job that goes once through its data. All are read and checked first, and kept on disk."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rloom.data.cells import Cells
from rloom.data.context import template_variables
from rloom.data.layouts import Layout
from rloom.data.reader import Reader
from rloom.data.rows import FOR_LONG_PROMPTS, FOR_NO_ROWS, MOST_RESPONSES, BadRow, Tally
from rloom.data.sources import Part
from rloom.data.spill import Spill
from rloom.errors import UserError
from rloom.records import Completion, Example, Group, Prompt, TokenIds, fingerprint
from rloom.text.dialogue import is_blank

if TYPE_CHECKING:  # it imports torch
    from rloom.text.codec import PromptEncoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    example: Example
    given: tuple[Completion, ...] = ()
    references: dict[str, str] = field(default_factory=dict)  # by column
    values: dict[str, Any] = field(default_factory=dict)  # of the row, to be written back
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    token_ids: tuple[TokenIds, ...] = ()  # the prompt as each policy reads it

    def prompt(self, policy: int | None = None) -> Prompt:
        token_ids = np.empty(0, np.int32) if policy is None else self.token_ids[policy]
        return Prompt(self.example.number, self.example.prompt, token_ids, self.example.columns)

    def group(self, completions: Iterable[Completion], policy: int | None = None) -> Group:
        return Group(self.example.number, self.prompt(policy), tuple(completions))


MakeItem = Callable[[Layout, Cells, Example], Item]


@dataclass(frozen=True)
class Window:
    """How a policy reads a prompt, and how many tokens it may have."""

    encoder: "PromptEncoder"
    limit: int | None


class ItemSet:
    def __init__(self, tally: Tally, policies: int) -> None:
        self.tally, self._spill, self._hash = tally, Spill[Item](), hashlib.sha256()
        self.rows = 0  # of the file
        self.conversational = False
        self.columns: dict[str, None] = {}  # in order, as are the references
        self.references: dict[str, None] = {}
        self.longest, self.largest_id = [0] * policies, [0] * policies

    def __len__(self) -> int:
        return len(self._spill)

    def __iter__(self) -> Iterator[Item]:
        return (self._spill[number] for number in range(len(self)))

    def batch(self, start: int, size: int) -> list[Item]:
        return [self._spill[number] for number in range(start, min(start + size, len(self)))]

    @property
    def checksum(self) -> str:
        return f"{len(self)} rows, sha256:{self._hash.hexdigest()[:16]}"

    def add(self, item: Item) -> None:
        example = item.example
        self._spill.add(item)
        self._hash.update(fingerprint([example.number, example.prompt, example.responses, str(example.columns)]))
        self.rows += example.rows
        self.conversational |= not all(isinstance(part, str) for part in (example.prompt, *example.responses))
        self.columns |= dict.fromkeys(example.columns)
        self.references |= dict.fromkeys(item.references)
        for policy, token_ids in enumerate(item.token_ids):
            self.longest[policy] = max(self.longest[policy], len(token_ids))
            self.largest_id[policy] = max(self.largest_id[policy], int(token_ids.max()))


@dataclass(frozen=True)
class Reading:
    """How a job takes its rows."""

    reader: Reader
    make: MakeItem
    usual_splits: Sequence[str] = ("train",)
    joins_rows: bool = False  # rows of one response each, with the same prompt, are one item

    def items(self, parts: Sequence[Part], windows: Sequence[Window], tally: Tally, most: int | None) -> ItemSet:
        found = ItemSet(tally, len(windows))
        items = self._made(parts, tally, bool(windows))
        for item in _joined(items) if self.joins_rows else items:
            try:
                kept = "over_max_rows" if len(found) == most else _tokenised(item, windows)
            except BadRow as error:
                tally.reject(error, item.example.rows)
                continue
            if isinstance(kept, str):
                tally.skipped[kept] += item.example.rows
            else:
                found.add(kept)
        advice = f" {FOR_LONG_PROMPTS}" * ("prompt_too_long" in tally.skipped)
        if not found:
            raise UserError(
                f"{parts[0].name} has no usable rows: {tally.read} read, {tally.reasons() or 'none'} skipped."
                + (advice or f" {FOR_NO_ROWS}")
            )
        if reasons := tally.reasons(but="over_max_rows"):
            log.warning("Skipped rows: %s.%s", reasons, advice)
        return found

    def _made(self, parts: Sequence[Part], tally: Tally, samples: bool) -> Iterator[Item]:
        for layout, cells, example in self.reader.walk(parts, tally):
            try:
                item = self.make(layout, cells, example)
                chats = samples and not isinstance(example.prompt, str)
                yield replace(item, variables=template_variables(cells)) if chats else item
            except BadRow as error:
                tally.reject(error)


def given_responses(cells: Cells, example: Example) -> tuple[Completion, ...]:
    ended = not cells.says_no("ended")
    return tuple(replace(Completion.given(response), ended=ended) for response in example.responses)


def _tokenised(item: Item, windows: Sequence[Window]) -> Item | str:
    """The item, or why it is skipped. A row that one policy cannot take is put to none."""
    prompt, count = item.example.prompt, len(item.given)
    if count > MOST_RESPONSES:
        raise BadRow(item.example.origin, f"the prompt has {count} responses, over the limit of {MOST_RESPONSES}.")
    if windows and is_blank(prompt):
        return "empty_prompt"
    encoders = [window.encoder.with_variables(item.variables) for window in windows]
    token_ids = tuple(encoder.encode([encoder.render(prompt, item.example.origin)])[0] for encoder in encoders)
    if not all(map(len, token_ids)):
        return "empty_prompt"
    if any(window.limit and len(own) > window.limit for window, own in zip(windows, token_ids, strict=True)):
        return "prompt_too_long"
    return replace(item, token_ids=token_ids)


def _joined(items: Iterable[Item]) -> Iterator[Item]:
    """Each where its first row stands."""
    spill = Spill[Item]()
    groups: dict[bytes | int, list[int]] = {}
    for item in items:
        place = spill.add(item)
        joins = item.example.single and not is_blank(item.example.prompt)
        key = fingerprint([item.example.prompt, item.values.get("answer")]) if joins else place
        groups.setdefault(key, []).append(place)
    for places in groups.values():
        members = [spill[place] for place in places]
        responses = [response for member in members for response in member.example.responses]
        example = replace(members[0].example, responses=responses, rows=len(members))
        yield replace(members[0], example=example, given=tuple(own for member in members for own in member.given))
