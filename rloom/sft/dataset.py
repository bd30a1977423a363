"""Examples to imitate, tokenised and kept on disk. Memory holds a few numbers for each row."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.data.cells import Cells
from rloom.data.context import template_variables
from rloom.data.reader import Reader
from rloom.data.rows import FOR_NO_ROWS, BadRow, Tally
from rloom.data.sources import Part
from rloom.data.spill import Spill
from rloom.data.unranked import is_labelled_bad
from rloom.errors import UserError
from rloom.records import Example, Passage, fingerprint
from rloom.sft.encoding import DemonstrationEncoder, trimmed
from rloom.sft.turns import Demonstration, is_learned
from rloom.text.dialogue import as_conversation, is_blank

# `prompt` is a hash. The last three say whether the row was cut, has a token across its join, and is a conversation.
_INDEX = np.dtype(
    [(name, np.int64) for name in ("place", "prompt", "longest", "largest_id", "truncated", "fused", "chat")]
)


@dataclass(frozen=True)
class PassageSet:
    _spill: Spill[list[Passage]]
    index: NDArray[Any]
    tally: Tally

    def __len__(self) -> int:
        return len(self.index)

    def passages(self, numbers: Any) -> list[Passage]:
        return [passage for place in self.index["place"][numbers] for passage in self._spill[place]]

    def split(self, chosen: NDArray[np.bool_]) -> tuple["PassageSet", "PassageSet"]:
        """The rest, and the chosen rows."""
        rest = PassageSet(self._spill, self.index[~chosen], self.tally.also_skipping("held_out", int(chosen.sum())))
        return rest, PassageSet(self._spill, self.index[chosen], Tally(read=int(chosen.sum())))

    def accounts(self, prefix: str = "") -> dict[str, Any]:
        return self.tally.accounts(len(self), prefix) | {f"{prefix}rows_truncated": int(self.index["truncated"].sum())}


@dataclass(frozen=True)
class SetBuilder:
    reader: Reader
    encoder: DemonstrationEncoder
    limit: int | None
    skips_overlong: bool
    skips_bad_rows: bool

    def build(self, parts: Sequence[Part], name: str) -> PassageSet:
        spill: Spill[list[Passage]] = Spill()
        index, tally = array("q"), Tally(self.skips_bad_rows)
        for _, cells, example in self.reader.walk(parts, tally):
            if reason := _reason_to_skip(example, cells):
                tally.skipped[reason] += 1
                continue
            try:
                row = _demonstration(example, cells)
                encoded = self.encoder.encode(row)
            except BadRow as error:
                tally.reject(error)
                continue
            passages = [
                cut for p in encoded.passages for cut in trimmed(p.token_ids[: self.limit], p.learned[: self.limit])
            ]
            truncated = any(len(p.token_ids) > (self.limit or len(p.token_ids)) for p in encoded.passages)
            if not passages or (truncated and self.skips_overlong):
                tally.skipped["too_long" if truncated else "nothing_to_learn"] += 1
                continue
            key = fingerprint(row.response if is_blank(row.prompt) else row.prompt)
            longest, largest = max(len(p.token_ids) for p in passages), max(int(p.token_ids.max()) for p in passages)
            chat = not (isinstance(row.prompt, str) and isinstance(row.response, str))
            place = spill.add(passages)
            index.extend(
                (place, int.from_bytes(key[:8], signed=True), longest, largest, truncated, encoded.fused, chat)
            )
        if not index:
            raise UserError(
                f"{name} has no rows to learn from: {tally.read} read, {tally.reasons() or 'none'} skipped."
                + (" Raise `max_length`." if tally.skipped["too_long"] else f" {FOR_NO_ROWS}")
            )
        return PassageSet(spill, np.frombuffer(index, dtype=_INDEX), tally)


def _reason_to_skip(example: Example, cells: Cells) -> str | None:
    if is_labelled_bad(cells):
        return "labelled_bad"
    if example.scores is not None and len(example.scores) != 1 and len(set(example.scores)) < 2:
        return "all_tied"
    response = _best(example)
    if isinstance(response, str):
        return "empty_response" if is_blank(response) else None
    earlier = as_conversation(example.prompt) if example.whole_conversation else []
    return None if any(map(is_learned, earlier + response)) else "empty_response"


def _best(example: Example) -> Any:
    return example.responses[0 if example.scores is None else int(np.argmax(example.scores))]


def _demonstration(example: Example, cells: Cells) -> Demonstration:
    ended, variables = not cells.says_no("ended"), template_variables(cells)
    return Demonstration(example.origin, example.prompt, _best(example), example.whole_conversation, ended, variables)
