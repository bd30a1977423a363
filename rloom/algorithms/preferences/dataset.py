"""The preference data set. Its tokens are kept on disk, with a small index in memory."""

import logging
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rloom.config.schema import SupervisedConfig
from rloom.data.conversations import is_blank
from rloom.data.disk_list import DiskList
from rloom.data.reader import Reader
from rloom.data.rows import FOR_NO_ROWS, MOST_RESPONSES, BadRow, RowCounts
from rloom.data.splits import Splits, choose_held_out
from rloom.errors import UserError
from rloom.records import Example, Ranking, checksum_of, digest, shared_length

log = logging.getLogger(__name__)

# `prompt` is a hash. `rows` counts those of the file, which are several where responses were grouped by their prompt.
# The flags say whether a text was cut, a response is empty, the prompt is a conversation, and the row has variables.
_FLAGS = ("truncated", "blank", "turns", "variables")
_INDEX = np.dtype([(name, np.int64) for name in ("place", "prompt", "rows", "longest", *_FLAGS)])


@dataclass(frozen=True)
class PreferenceDataset:
    """Tokenised preference rows on disk. Memory holds only an index of a few numbers for each row."""

    _disk_list: DiskList[tuple[Example, Ranking]]
    index: NDArray[Any]
    row_counts: RowCounts

    def __len__(self) -> int:
        return len(self.index)

    def entries(self, numbers: Any = slice(None)) -> Iterator[tuple[Example, Ranking]]:
        return (self._disk_list[place] for place in self.index["place"][numbers])

    def rankings(self, numbers: Any) -> list[Ranking]:
        return [ranking for _, ranking in self.entries(numbers)]

    @property
    def rows(self) -> int:
        """The number of rows of the source, where several may have been grouped into one entry."""
        return int(self.index["rows"].sum())

    def split(self, chosen: NDArray[np.bool_]) -> tuple["PreferenceDataset", "PreferenceDataset"]:
        """Split the data set into the rest and the chosen rows."""
        moved = int(self.index["rows"][chosen].sum())
        rest = PreferenceDataset(self._disk_list, self.index[~chosen], self.row_counts.also_skipping("held_out", moved))
        return rest, PreferenceDataset(self._disk_list, self.index[chosen], RowCounts(read=moved))


@dataclass(frozen=True)
class PreferenceSetBuilder(ABC):
    """The builder of a `PreferenceDataset`, which counts the rows that it skips. A subclass tokenises them."""

    skips_overlong: bool
    vocabulary: int

    @abstractmethod
    def tokenised(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, Ranking]]:
        """Yield each example with its tokens, or count why it has none."""

    def build_all(
        self, train: Iterable[Example], row_counts: RowCounts, splits: Splits, config: SupervisedConfig
    ) -> tuple[PreferenceDataset, dict[str, PreferenceDataset]]:
        """Build the training set from its examples, and the held-out sets by their names."""
        rows, held_out, reader = self.build(train, row_counts, splits.name), {}, Reader.of_responses(config.columns)
        for name, parts in splits.held_out.items():
            counts = RowCounts(config.skip_bad_rows)
            held_out[name] = self.build(reader.read(parts, counts), counts, f"The held-out data `{name}`")
        if splits.needs_split:
            rows, held_out["held_out"] = rows.split(choose_held_out(rows.index["prompt"], config))
        return rows, held_out

    def build(self, examples: Iterable[Example], row_counts: RowCounts, name: str) -> PreferenceDataset:
        disk_list: DiskList[tuple[Example, Ranking]] = DiskList()
        index = array("q")
        for example, ranking in self.tokenised(self._ranked(examples, row_counts), row_counts):
            if reason := self._reason_to_skip(ranking):
                row_counts.skipped[reason] += example.rows
                continue
            place, texts = disk_list.add((example, ranking)), ranking.texts
            longest, truncated = max(len(text.token_ids) for text in texts), any(text.truncated for text in texts)
            blank, turns = any(map(is_blank, example.responses)), not isinstance(example.prompt, str)
            flags = truncated, blank, turns, bool(example.variables)
            index.extend((place, _prompt_hash(example), example.rows, longest, *flags))
        row_counts.warn_of_dropped_parts()
        if not index:
            too_long = row_counts.skipped["too_long"] or row_counts.skipped["identical_after_truncation"]
            raise UserError(
                f"{name} has no rows to learn from: {row_counts.read} read, {row_counts.reasons() or 'none'} skipped."
                + (" Raise `max_length`." if too_long else f" {FOR_NO_ROWS}")
            )
        return PreferenceDataset(disk_list, np.frombuffer(index, dtype=_INDEX), row_counts)

    def _ranked(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[Example]:
        """Yield the examples that have an order to learn."""
        for example in examples:
            if example.scores is None:
                raise UserError(
                    f"{example.origin}: these candidates have no order to learn. Give them a gold `answer` to rank "
                    "above them, or write them as `responses` with `scores`."
                )
            if len(set(example.scores)) < 2:
                row_counts.skipped["all_tied" if len(example.scores) > 1 else "too_few_responses"] += example.rows
                continue
            if len(example.responses) > MOST_RESPONSES:
                problem = f"the prompt has {len(example.responses)} responses, over the limit of {MOST_RESPONSES}."
                advice = "Split them into several rows of `responses` and `scores`."
                row_counts.reject(BadRow(example.origin, f"{problem} {advice}"), example.rows)
                continue
            largest = max((int(tokens.max()) for tokens in example.token_ids or ()), default=0)
            if largest >= self.vocabulary:  # never skipped: the other rows are then from that other tokenizer too
                raise UserError(
                    f"{example.origin}: the token id {largest} is beyond the model's {self.vocabulary} embeddings. "
                    "Tokenise the data with this model's tokenizer."
                )
            yield example

    def _reason_to_skip(self, ranking: Ranking) -> str | None:
        texts = ranking.texts
        truncated = any(text.truncated for text in texts)
        if truncated and self.skips_overlong:
            return "too_long"
        if not all(len(text.token_ids) > ranking.prompt_length for text in texts):
            return "too_long" if truncated and ranking.prompt_length else "empty_text"
        # With two scores and two texts, some pair differs in both.
        if len({text.identity() for text in texts}) < 2:
            return "identical_after_truncation" if truncated else "identical_responses"
        return None


def _prompt_hash(example: Example) -> int:
    """Hash a row's prompt. A row without a prompt stands for itself."""
    key: Any = example.responses if is_blank(example.prompt) else example.prompt
    if example.token_ids is not None:
        shared = shared_length(example.token_ids)
        key = example.token_ids[0][: shared if shared > 1 else None].tolist()  # more than a BOS
    return int.from_bytes(digest(key)[:8], signed=True)


@dataclass(frozen=True)
class PreferenceData:
    """The training and held-out preferences of a run, and their tokenizer. They stay with the coordinator."""

    train: PreferenceDataset
    held_out: dict[str, PreferenceDataset]
    tokenizer: PreTrainedTokenizerBase

    @cached_property
    def checksum(self) -> str:
        return _checksum([self.train])

    @cached_property
    def held_out_checksum(self) -> str:
        return _checksum(self.held_out.values())

    @property
    def longest_text(self) -> int:
        return max(int(rows.index["longest"].max()) for rows in (self.train, *self.held_out.values()))

    def row_counts(self) -> dict[str, RowCounts]:
        held_out = {f"held-out `{name}`": dataset.row_counts for name, dataset in self.held_out.items()}
        return {"training": self.train.row_counts} | held_out

    def row_summary(self) -> dict[str, Any]:
        row_summary = _row_summary([self.train], "")
        return row_summary | _row_summary(list(self.held_out.values()), "eval_") if self.held_out else row_summary

    def log_rows(self, steps: int | None, truncation: str) -> None:
        """Say how many rows there are, and warn of the skipped, the empty, and those that suffer the `truncation`."""
        row_summary = self.row_summary()
        held_out = row_summary.get("eval_rows_used", 0)
        log.info("%d rows to train on, %d held out; steps: %s.", row_summary["rows_used"], held_out, steps)
        for prefix, name in (("", "training"), ("eval_", "held-out")):
            skipped = row_summary.get(f"{prefix}rows_skipped", {})
            if reasons := [f"{count} {reason}" for reason, count in skipped.items() if reason != "held_out"]:
                log.warning("Skipped %s rows: %s.", name, ", ".join(reasons))
            if truncated := row_summary.get(f"{prefix}rows_truncated"):
                log.warning("%d %s rows %s.", truncated, name, truncation)
        if blank := int(self.train.index["blank"].sum()):
            log.warning(
                "%d training rows have an empty response, and are used. Remove those where it is missing.", blank
            )


def _checksum(sets: Iterable[PreferenceDataset]) -> str:
    rows = (row for dataset in sets for _, row in dataset.entries())
    return checksum_of(
        [
            *(text.token_ids for text in row.texts),
            [*row.scores, row.margin, row.apo, *filter(None, [row.prompt_length])],
        ]
        for row in rows
    )


def _row_summary(sets: list[PreferenceDataset], prefix: str) -> dict[str, Any]:
    row_counts = RowCounts.total(dataset.row_counts for dataset in sets)
    truncated = sum(int((dataset.index["rows"] * dataset.index["truncated"]).sum()) for dataset in sets)
    return row_counts.row_summary(sum(dataset.rows for dataset in sets), prefix) | {
        f"{prefix}rows_truncated": truncated
    }
