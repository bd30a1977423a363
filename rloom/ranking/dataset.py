"""Preferences, tokenised and kept on disk. Memory holds a few numbers for each row."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.classifiers.packing import shared_length
from rloom.data.rows import FOR_NO_ROWS, MOST_RESPONSES, BadRow, Tally
from rloom.data.spill import Spill
from rloom.errors import UserError
from rloom.records import Example, Ranking, RewardInput, fingerprint
from rloom.rewards.formatting import Rendered, RewardFormatter
from rloom.text.dialogue import is_blank

_ROWS_PER_TOKENIZER_CALL = 1024
_CHARACTERS_PER_TOKENIZER_CALL = 2**21

# `prompt` is a hash. `rows` counts those of the file, which are several where responses were grouped by their prompt.
# The last three say whether a text was cut, a response is empty, and the prompt is a conversation.
_INDEX = np.dtype([(name, np.int64) for name in ("place", "prompt", "rows", "longest", "truncated", "blank", "turns")])


@dataclass(frozen=True)
class RankingSet:
    _spill: Spill[tuple[Example, Ranking]]
    index: NDArray[Any]
    tally: Tally

    def __len__(self) -> int:
        return len(self.index)

    def entries(self, numbers: Any = slice(None)) -> Iterator[tuple[Example, Ranking]]:
        return (self._spill[place] for place in self.index["place"][numbers])

    def rankings(self, numbers: Any) -> list[Ranking]:
        return [ranking for _, ranking in self.entries(numbers)]

    @property
    def rows(self) -> int:
        return int(self.index["rows"].sum())

    def split(self, chosen: NDArray[np.bool_]) -> tuple["RankingSet", "RankingSet"]:
        """The rest, and the chosen rows."""
        moved = int(self.index["rows"][chosen].sum())
        rest = RankingSet(self._spill, self.index[~chosen], self.tally.also_skipping("held_out", moved))
        return rest, RankingSet(self._spill, self.index[chosen], Tally(read=moved))


@dataclass(frozen=True)
class SetBuilder:
    formatter: RewardFormatter
    skips_overlong: bool
    vocabulary: int

    def build(self, examples: Iterable[Example], tally: Tally, name: str) -> RankingSet:
        spill: Spill[tuple[Example, Ranking]] = Spill()
        index = array("q")
        for example, texts in self._tokenised(self._rendered(examples, tally)):
            assert example.scores is not None
            if reason := self._reason_to_skip(texts):
                tally.skipped[reason] += example.rows
                continue
            place = spill.add((example, Ranking(texts, example.scores, example.margin, example.apo)))
            longest, truncated = max(len(text.token_ids) for text in texts), any(text.truncated for text in texts)
            blank, turns = any(map(is_blank, example.responses)), not isinstance(example.prompt, str)
            index.extend((place, _prompt_hash(example), example.rows, longest, truncated, blank, turns))
        if not index:
            too_long = tally.skipped["too_long"] or tally.skipped["identical_after_truncation"]
            raise UserError(
                f"{name} has no rows to learn from: {tally.read} read, {tally.reasons() or 'none'} skipped."
                + (" Raise `max_length`." if too_long else f" {FOR_NO_ROWS}")
            )
        return RankingSet(spill, np.frombuffer(index, dtype=_INDEX), tally)

    def _rendered(self, examples: Iterable[Example], tally: Tally) -> Iterator[tuple[Example, list[Rendered]]]:
        for example in examples:
            if example.scores is None:
                raise UserError(
                    f"{example.origin}: these candidates have no order to learn. Give them a gold `answer` to rank "
                    "above them, or write them as `responses` with `scores`."
                )
            if len(set(example.scores)) < 2:
                tally.skipped["all_tied" if len(example.scores) > 1 else "too_few_responses"] += example.rows
                continue
            try:
                yield example, self._render(example)
            except BadRow as error:
                tally.reject(error, example.rows)

    def _render(self, example: Example) -> list[Rendered]:
        if len(example.responses) > MOST_RESPONSES:
            problem = f"the prompt has {len(example.responses)} responses, over the limit of {MOST_RESPONSES}."
            raise BadRow(example.origin, f"{problem} Split them into several rows of `responses` and `scores`.")
        largest = max((int(tokens.max()) for tokens in example.token_ids or ()), default=0)
        if largest >= self.vocabulary:  # never skipped: the other rows are then from that other tokenizer too
            raise UserError(
                f"{example.origin}: the token id {largest} is beyond the model's {self.vocabulary} embeddings. "
                "Tokenise the data with this model's tokenizer."
            )
        try:
            return [self.formatter.render(example.prompt, response) for response in example.responses]
        except UserError as error:
            raise BadRow(example.origin, str(error)) from None

    def _tokenised(self, rows: Iterator[tuple[Example, list[Rendered]]]) -> Iterator[tuple[Example, list[RewardInput]]]:
        while batch := _next_batch(rows):
            inputs = iter(self.formatter.tokenize([text for _, texts in batch for text in texts]))
            for example, texts in batch:
                given = [self.formatter.cut(tokens.tolist()) for tokens in example.token_ids or ()]
                yield example, given or list(itertools.islice(inputs, len(texts)))

    def _reason_to_skip(self, texts: Sequence[RewardInput]) -> str | None:
        truncated = any(text.truncated for text in texts)
        if truncated and self.skips_overlong:
            return "too_long"
        if not all(len(text.token_ids) for text in texts):
            return "empty_text"
        # With two scores and two texts, some pair differs in both.
        if len({text.identity() for text in texts}) < 2:
            return "identical_after_truncation" if truncated else "identical_responses"
        return None


def _next_batch(rows: Iterator[tuple[Example, list[Rendered]]]) -> list[tuple[Example, list[Rendered]]]:
    batch, characters = [], 0
    for example, texts in itertools.islice(rows, _ROWS_PER_TOKENIZER_CALL):
        batch.append((example, texts))
        characters += sum(len(text) if isinstance(text, str) else sum(map(len, text)) for text in texts)
        characters += sum(map(len, example.token_ids or ()))
        if characters > _CHARACTERS_PER_TOKENIZER_CALL:
            break
    return batch


def _prompt_hash(example: Example) -> int:
    """A row without a prompt stands for itself."""
    key: Any = example.responses if is_blank(example.prompt) else example.prompt
    if example.token_ids is not None:
        shared = shared_length(example.token_ids)
        key = example.token_ids[0][: shared if shared > 1 else None].tolist()  # more than a BOS
    return int.from_bytes(fingerprint(key)[:8], signed=True)
