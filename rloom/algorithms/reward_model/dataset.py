"""The preference data set: its input format, and its tokens, which are kept on disk with a small index in memory."""

import itertools
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rloom.config.reward import RewardConfig
from rloom.data.chat_templates import PLAIN_CHAT_TEMPLATE
from rloom.data.conversations import is_blank, is_transcript
from rloom.data.disk_list import DiskList
from rloom.data.layouts import SEPARATOR
from rloom.data.rows import FOR_NO_ROWS, MOST_RESPONSES, BadRow, RowCounts, tokenizer_batches
from rloom.errors import UserError
from rloom.models.spec import ModelSpec
from rloom.records import Example, Ranking, RewardInput, checksum_of, digest, shared_length
from rloom.rewards.dropped import RewardDropFinder
from rloom.rewards.formatting import InputFormat, Rendered, RewardFormatter, Style, read_record
from rloom.rewards.spec import default_style, longest_input

log = logging.getLogger(__name__)

# `prompt` is a hash. `rows` counts those of the file, which are several where responses were grouped by their prompt.
# The flags say whether a text was cut, a response is empty, the prompt is a conversation, and the row has variables.
_FLAGS = ("truncated", "blank", "turns", "variables")
_INDEX = np.dtype([(name, np.int64) for name in ("place", "prompt", "rows", "longest", *_FLAGS)])


def choose_format(
    config: RewardConfig, model: ModelSpec, tokenizer: PreTrainedTokenizerBase, first: Sequence[Example], has_head: bool
) -> InputFormat:
    """Choose how the reward model will read its input.

    `first` are the data's first rows. A model that rloom trained keeps its format, unless the config says more.
    """
    context = longest_input(model, tokenizer)
    if config.max_length is not None and config.max_length > context:
        log.warning("`max_length` is lowered to %d tokens, the most that the model takes.", context)
    earlier = record.input if (record := read_record(model)) else None
    style = config.reward_input
    if style == "auto":
        style = earlier.style if earlier else _style_for(model, first, has_head)
    if config.add_sep_token and style != "concat":
        raise UserError(f"`add_sep_token` needs `reward_input: concat`, and this input is `{style}`. Set one of them.")

    overrides: dict[str, object] = {
        "max_length": min(config.max_length or (earlier.max_length if earlier else context), context)
    }
    overrides |= {"separator": tokenizer.sep_token or SEPARATOR} if config.add_sep_token else {}
    overrides |= {"last_turn_only": True} if config.last_turn_only else {}
    overrides |= {"chat_template_kwargs": config.chat_template_kwargs} if config.chat_template_kwargs else {}
    if config.chat_template_path and style != "chat":
        log.warning("`chat_template_path` has no effect on `%s` input. Set `reward_input: chat`.", style)
    if earlier is not None and earlier.style == style and not (config.chat_template_path and style == "chat"):
        return earlier.model_copy(update=overrides)
    if earlier is not None:
        overrides = earlier.model_dump(include={"last_turn_only", "chat_template_kwargs"}) | overrides

    if style == "chat" and not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so conversations are written as plain text.")
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    if style == "concat" and config.reward_input == "auto" and tokenizer.chat_template:
        log.warning("The model has a chat template, but is fed plain text. To use it, set `reward_input: chat`.")
    template = tokenizer.get_chat_template() if style == "chat" else None
    closes = template in (None, PLAIN_CHAT_TEMPLATE)  # a real template ends its turns itself
    if given := [tokens for example in first for tokens in example.token_ids or ()]:
        closes = closes and all(tokens[-1] == tokenizer.eos_token_id for tokens in given)
        log.warning("The rows are tokenised already. Later jobs will format text as `%s`: see `reward_input`.", style)
    transcripts = style != "chat" and any(is_transcript(example.prompt) for example in first)
    eos = "always" if closes else "never"
    return InputFormat.model_validate(
        {"style": style, "eos": eos, "chat_template": template, "transcripts": transcripts} | overrides
    )


def _style_for(model: ModelSpec, first: Sequence[Example], has_head: bool) -> Style:
    parts = [part for example in first for part in (example.prompt, *example.responses)]
    conversational = not all(isinstance(part, str) for part in parts)
    return default_style(model.config(), conversational) if has_head else "chat" if conversational else "concat"


def choose_pad_token(tokenizer: PreTrainedTokenizerBase, input_format: InputFormat, embeddings: int) -> int | None:
    """Give the tokenizer a pad token with which plain transformers reads a causal model where rloom does.

    It reads the last token that is not the pad id, so that cannot be EOS or another token that closes a text. With no
    special token to spare the id stays unset, and transformers then scores one text at a time.
    """
    special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    closing = [tokenizer.eos_token_id, tokenizer.bos_token_id]
    named_pad = sorted(special, key=lambda id_: "pad" not in special[id_].lower())
    for id_ in (tokenizer.pad_token_id, *named_pad):
        in_template = special.get(id_, "\0") in (input_format.chat_template or "")
        if id_ is not None and id_ < embeddings and id_ not in closing and not in_template:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(id_)
            return id_
    return None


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
class SetBuilder:
    """The builder of a `PreferenceDataset`: it formats and tokenises examples, and counts those that it skips."""

    formatter: RewardFormatter
    skips_overlong: bool
    vocabulary: int

    def build(self, examples: Iterable[Example], row_counts: RowCounts, name: str) -> PreferenceDataset:
        disk_list: DiskList[tuple[Example, Ranking]] = DiskList()
        index = array("q")
        for example, texts in self._tokenised(self._rendered(examples, row_counts)):
            assert example.scores is not None
            if reason := self._reason_to_skip(texts):
                row_counts.skipped[reason] += example.rows
                continue
            place = disk_list.add((example, Ranking(texts, example.scores, example.margin, example.apo)))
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

    def _rendered(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, list[Rendered]]]:
        finder = RewardDropFinder(self.formatter)
        for example in examples:
            if example.scores is None:
                raise UserError(
                    f"{example.origin}: these candidates have no order to learn. Give them a gold `answer` to rank "
                    "above them, or write them as `responses` with `scores`."
                )
            if len(set(example.scores)) < 2:
                row_counts.skipped["all_tied" if len(example.scores) > 1 else "too_few_responses"] += example.rows
                continue
            try:
                texts = self._render(example)
            except BadRow as error:
                row_counts.reject(error, example.rows)
                continue
            dropped = finder.dropped(example.prompt, example.responses, example.variables)
            row_counts.parts_dropped.update(dict.fromkeys(dropped, example.rows))
            yield example, texts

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
            return [self.formatter.render(example.prompt, each, example.variables) for each in example.responses]
        except UserError as error:
            raise BadRow(example.origin, str(error)) from None

    def _tokenised(self, rows: Iterator[tuple[Example, list[Rendered]]]) -> Iterator[tuple[Example, list[RewardInput]]]:
        for batch in tokenizer_batches(rows, _characters):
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


def _characters(row: tuple[Example, list[Rendered]]) -> int:
    example, texts = row
    return sum(len("".join(text) if isinstance(text, tuple) else text) for text in texts) + sum(
        map(len, example.token_ids or ())
    )


def _prompt_hash(example: Example) -> int:
    """Hash a row's prompt. A row without a prompt stands for itself."""
    key: Any = example.responses if is_blank(example.prompt) else example.prompt
    if example.token_ids is not None:
        shared = shared_length(example.token_ids)
        key = example.token_ids[0][: shared if shared > 1 else None].tolist()  # more than a BOS
    return int.from_bytes(digest(key)[:8], signed=True)


@dataclass(frozen=True)
class Data:
    """The training and held-out preferences of a run, and their tokenizer. They stay with the coordinator."""

    train: PreferenceDataset
    held_out: dict[str, PreferenceDataset]
    tokenizer: PreTrainedTokenizerBase
    compute_metrics: Callable[..., Any] | None

    @cached_property
    def checksum(self) -> str:
        return _checksum([self.train])

    @cached_property
    def held_out_checksum(self) -> str:
        return _checksum(self.held_out.values())

    def row_counts(self) -> dict[str, RowCounts]:
        held_out = {f"held-out `{name}`": dataset.row_counts for name, dataset in self.held_out.items()}
        return {"training": self.train.row_counts} | held_out

    def row_summary(self) -> dict[str, Any]:
        row_summary = _row_summary([self.train], "")
        return row_summary | _row_summary(list(self.held_out.values()), "eval_") if self.held_out else row_summary


def _checksum(sets: Iterable[PreferenceDataset]) -> str:
    rows = (row for dataset in sets for _, row in dataset.entries())
    return checksum_of([*(text.token_ids for text in row.texts), [*row.scores, row.margin, row.apo]] for row in rows)


def _row_summary(sets: list[PreferenceDataset], prefix: str) -> dict[str, Any]:
    row_counts = RowCounts.total(dataset.row_counts for dataset in sets)
    truncated = sum(int((dataset.index["rows"] * dataset.index["truncated"]).sum()) for dataset in sets)
    return row_counts.row_summary(sum(dataset.rows for dataset in sets), prefix) | {
        f"{prefix}rows_truncated": truncated
    }
