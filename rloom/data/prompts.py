"""Tokenising a policy's prompts, and loading the training and held-out prompts of an RL run."""

import bisect
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.data.cells import Cells
from rloom.data.conversations import is_blank
from rloom.data.disk_list import DiskList, DiskView
from rloom.data.layouts import Layout
from rloom.data.reader import Reader
from rloom.data.rows import FOR_LONG_PROMPTS, FOR_NO_ROWS, BadRow, RowCounts, tokenizer_batches
from rloom.data.sources import Part
from rloom.data.splits import choose_held_out, find_splits
from rloom.errors import UserError
from rloom.records import Example, Prompt, TokenIds, digest

if TYPE_CHECKING:  # it imports torch
    from rloom.data.tokenization import PromptEncoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptTokenizer:
    """A policy's prompt encoder and its limit in tokens, as used by every job that samples."""

    encoder: "PromptEncoder"
    limit: int | None
    with_tools: Callable[[Example], Example] | None = None  # for episodes: it gives a row the schemas of its tools

    def prepared(self, example: Example) -> Example:
        return self.with_tools(example) if self.with_tools else example

    def render(self, example: Example) -> str:
        """Return the text that the policy continues, with the row's own variables for the chat template."""
        if is_blank(example.prompt) and not (self.with_tools and example.prompt):
            return ""
        return self.encoder.with_variables(example.variables).render(example.prompt, example.origin)

    def encode(self, texts: Sequence[str]) -> list[TokenIds]:
        """Tokenise rendered prompts. An empty text has no tokens, not even a BOS token."""
        return [ids if text else ids[:0] for text, ids in zip(texts, self.encoder.encode(texts), strict=True)]

    def reason_to_skip(self, token_ids: TokenIds) -> str | None:
        if len(token_ids) == 0:
            return "empty_prompt"
        return "prompt_too_long" if self.limit is not None and len(token_ids) > self.limit else None


@dataclass(frozen=True)
class PromptStatistics:
    """What a run has to know of all of its prompts."""

    longest: int
    highest_token_id: int
    conversational: bool  # if any is
    columns: frozenset[str]


@dataclass(frozen=True)
class PromptSet:
    """The prompts of an RL run's training or held-out data, and what became of the other rows."""

    prompts: Sequence[Prompt] = ()  # in the order of their rows. Those to train on are on disk.
    row_counts: RowCounts = field(default_factory=RowCounts)
    first_rows: dict[str, int] = field(default_factory=lambda: {"eval": 0})  # of each source or held-out set, by name

    @cached_property
    def statistics(self) -> PromptStatistics:
        longest, highest, conversational, columns = 0, 0, False, set[str]()
        for prompt in self.prompts:
            longest, highest = max(longest, len(prompt.token_ids)), max(highest, int(prompt.token_ids.max()))
            conversational |= not isinstance(prompt.content, str)
            columns.update(prompt.columns)
        return PromptStatistics(longest, highest, conversational, frozenset(columns))

    def of_row(self, row: int) -> Prompt | None:
        index = self._index_of(row)
        return next((prompt for prompt in self.prompts[index : index + 1] if prompt.row == row), None)

    def source_of(self, prompt: Prompt) -> str:
        """Name the source, or the held-out set, that a prompt is from."""
        return next(name for name, first_row in reversed(self.first_rows.items()) if first_row <= prompt.row)

    def by_source(self) -> dict[str, Sequence[Prompt]]:
        bounds = itertools.pairwise([*map(self._index_of, self.first_rows.values()), len(self.prompts)])
        return {name: self.prompts[start:end] for name, (start, end) in zip(self.first_rows, bounds, strict=True)}

    def row_summary(self, prefix: str = "") -> dict[str, Any]:
        return self.row_counts.row_summary(len(self.prompts), prefix)

    def keeping(self, prompts: Sequence[Prompt], reason: str) -> "PromptSet":
        """Return a set of only these `prompts`, with the others counted as skipped for `reason`."""
        return PromptSet(
            prompts, self.row_counts.also_skipping(reason, len(self.prompts) - len(prompts)), self.first_rows
        )

    def _index_of(self, row: int) -> int:
        return bisect.bisect_left(self.prompts, row, key=lambda prompt: prompt.row)


def load_prompts(
    config: RlooConfig,
    tokenizer: PromptTokenizer,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
) -> tuple[PromptSet, PromptSet]:
    """Return the training prompts and the held-out prompts."""
    splits = find_splits(config, train_dataset, eval_dataset)
    parts = iter(splits.train)
    sources = {name: list(itertools.islice(parts, size)) for name, size in splits.sources.items()}
    train, held_out = _read(sources, splits.name, config, tokenizer), PromptSet()
    if splits.held_out:
        held_out = _read(splits.held_out, "The held-out data", config, tokenizer)
    elif splits.needs_split:
        assert isinstance(train.prompts, DiskView)
        keys = np.array([digest(prompt.content) for prompt in train.prompts])
        chosen = choose_held_out(keys, config, config.max_eval_prompts)
        counts = RowCounts(read=int(chosen.sum()), implied_columns=train.row_counts.implied_columns)
        held_out = PromptSet(train.prompts[chosen], counts)
        train = train.keeping(train.prompts[~chosen], "held_out")
    return train, held_out.keeping(_evaluated(held_out, config), "over_max_eval_prompts")


def _evaluated(held_out: PromptSet, config: RlooConfig) -> list[Prompt]:
    """Choose at most `max_eval_prompts` prompts. `grpo` shares that number among the sets.

    `rloo` takes them from the start, since other prompts would change the metrics of the configs that users have.
    """
    sets, most = held_out.by_source(), config.max_eval_prompts
    if isinstance(config, GrpoConfig):
        in_turn = (prompt for turn in itertools.zip_longest(*sets.values()) for prompt in turn if prompt is not None)
        chosen = sorted(itertools.islice(in_turn, most), key=lambda prompt: prompt.row)
    else:
        chosen = list(held_out.prompts[:most])
    counts = Counter(map(held_out.source_of, chosen))
    is_uneven = len(chosen) < len(held_out.prompts) and not isinstance(config, GrpoConfig)
    if len(sets) > 1 and (is_uneven or len(counts) < len(sets)):
        log.warning(
            "Evaluations take %s. For all that can be used, set `max_eval_prompts: %d`.",
            ", ".join(f"{counts[name]} of the {len(prompts)} prompts of `{name}`" for name, prompts in sets.items()),
            max(most, len(held_out.prompts)),
        )
    return chosen


def _read(
    sources: Mapping[str, Sequence[Part]], name: str, config: RlooConfig, tokenizer: PromptTokenizer
) -> PromptSet:
    prompts, counts, shortest = DiskList[Prompt](), RowCounts(config.skip_bad_rows), math.inf
    reader, first_rows = Reader.of_prompts(config.columns).for_episodes(config), {}

    def rows() -> Iterator[tuple[Layout, Cells, Example]]:
        for source, parts in sources.items():
            first_rows[source] = counts.read
            yield from reader.walk(parts, counts)

    rendered = _rendered(rows(), tokenizer, counts)
    for batch in tokenizer_batches(rendered, lambda row: len(row[1])):
        for (example, _), token_ids in zip(batch, tokenizer.encode([text for _, text in batch]), strict=True):
            if reason := tokenizer.reason_to_skip(token_ids):
                counts.skipped[reason] += 1
                shortest = min(shortest, len(token_ids) or math.inf)
            else:
                prompts.add(Prompt(example.number, example.prompt, token_ids, example.columns, example.variables))
                counts.parts_dropped.update(tokenizer.encoder.dropped_parts(example.prompt, example.variables))

    if prompts:
        return PromptSet(DiskView(prompts), counts, first_rows)
    if counts.skipped["prompt_too_long"]:
        raise UserError(
            f"{name}: every prompt is over the limit of {tokenizer.limit} tokens; the shortest has {shortest}. "
            + FOR_LONG_PROMPTS
        )
    raise UserError(f"{name} holds no prompts: it has {counts.read} rows, and none with text. {FOR_NO_ROWS}")


def _rendered(
    rows: Iterable[tuple[Layout, Cells, Example]], tokenizer: PromptTokenizer, counts: RowCounts
) -> Iterator[tuple[Example, str]]:
    for _, _, example in rows:
        try:
            example = tokenizer.prepared(example)
            yield example, tokenizer.render(example)
        except BadRow as error:
            counts.reject(error)
