"""The SFT data set: from a row's turns to tokens with a loss mask. It is kept on disk, with a small index in memory."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import has_generation_markers

from rloom.config.sft import LossMaskSettings
from rloom.data import conversations
from rloom.data.cells import Cells
from rloom.data.chat_templates import ChatTemplate, DropFinder, render_chat, template_of
from rloom.data.conversations import as_conversation, is_blank
from rloom.data.disk_list import DiskList
from rloom.data.reader import Reader
from rloom.data.rows import FOR_NO_ROWS, BadRow, RowCounts
from rloom.data.sources import Part
from rloom.data.tokenization import PromptEncoder, special_tokens_around, starting_with
from rloom.data.turns import Demonstration, Turn, is_learned, learned_turns, render_turns
from rloom.errors import UserError, first_line
from rloom.records import Content, Example, SftSample, TokenIds, digest, shared_length

# `prompt` is a hash. The last three say whether the row was cut, has a token across its join, and is a conversation.
_INDEX = np.dtype(
    [(name, np.int64) for name in ("place", "prompt", "longest", "largest_id", "truncated", "fused", "chat")]
)


@dataclass(frozen=True)
class Encoded:
    """The tokenised samples of one demonstration."""

    samples: list[SftSample]
    fused: bool = False  # a prompt's last token merged with its response's first


class DemonstrationEncoder:
    """The encoder of demonstrations into token ids with a loss mask."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: str | None,
        variables: Mapping[str, Any],
        mask: LossMaskSettings | None = None,
    ) -> None:
        self._tokenizer, self._variables, self._mask = tokenizer, variables, mask or LossMaskSettings()
        self._encoder = PromptEncoder(tokenizer, template, variables)
        self._wraps_prompts, self._drop_finder = template is not None, DropFinder()

    def encode(self, row: Demonstration) -> Encoded:
        if any(turn.get("tool_calls") for turn in learned_turns(row)) and "tool_call" in self.dropped_parts(row):
            problem = "the chat template does not write `tool_calls`, or not all of a turn's."
            raise BadRow(row.origin, f"{problem} Set another `chat_template_path`.")
        if self._uses_markers(row):
            return Encoded(self._encode_with_markers(row))
        turns = self._turns(row)
        tokens = iter(self._encoder.encode([text for turn in turns for text in (turn.before, turn.whole)]))
        samples: list[SftSample] = []
        fused = False
        for turn in turns:
            before, whole = next(tokens), turn.closed(next(tokens), self._tokenizer.eos_token_id)
            start = shared_length([before, whole])
            fused |= start < len(before)
            loss_mask = np.arange(len(whole)) >= start
            # One pass serves several turns, unless the template rewrites the earlier ones.
            if samples and shared_length([samples[-1].token_ids, whole[:start]]) == len(samples[-1].token_ids):
                earlier = samples.pop().loss_mask
                loss_mask[: len(earlier)] = earlier
            samples += trimmed(whole, loss_mask)
        return Encoded(samples, fused)

    def dropped_parts(self, row: Demonstration) -> list[str]:
        """Name the kinds of a row's parts that are in none of its samples."""

        def render(prompt: Content, response: Content, variables: Mapping[str, Any]) -> str:
            marked = replace(row, prompt=prompt, response=response, variables=variables)
            return self._whole(marked) if self._uses_markers(marked) else "".join(t.whole for t in self._turns(marked))

        # Turns after the last that is learned are in no sample, and need not be.
        prompt, response = row.prompt, row.response
        if not isinstance(response, str):
            messages = conversations.with_response(prompt, response)
            end = 1 + max((index for index, message in enumerate(messages) if is_learned(message)), default=0)
            start = min(end - 1, len(messages) - len(response))
            prompt, response = messages[:start], messages[start:end]
        return self._drop_finder.dropped(render, prompt, response, row.variables, (row.whole_conversation, row.ended))

    def _template(self, row: Demonstration) -> ChatTemplate:
        return template_of(self._tokenizer, tools=row.variables.get("tools"))

    def _turns(self, row: Demonstration) -> list[Turn]:
        row = replace(row, whole_conversation=row.whole_conversation or not self._mask.completion_only_loss)
        turns = render_turns(row, self._encoder.with_variables(row.variables), self._template(row))
        is_text = isinstance(row.prompt, str) and isinstance(row.response, str)
        if not turns or (self._mask.assistant_only_loss and not is_text):
            return turns
        learns_prompt = not self._mask.completion_only_loss or (row.whole_conversation and not is_text)
        return [replace(turns[-1], before="" if learns_prompt else turns[0].before)]

    def _uses_markers(self, row: Demonstration) -> bool:
        """Whether the template's `{% generation %}` blocks mark just what is to be learned of the row."""
        if self._wraps_prompts or not (row.whole_conversation and row.ended and self._mask.assistant_only_loss):
            return False
        messages = conversations.with_response(row.prompt, row.response)
        if any(map(self._encoder.spells_control_tokens, messages)):  # the blocks' tokens could not keep those text
            return False
        all_learned = all(is_learned(message) for message in messages if message["role"] == "assistant")
        return all_learned and has_generation_markers(self._template(row).source)

    def _whole(self, row: Demonstration, **options: bool) -> Any:
        messages = conversations.with_response(row.prompt, row.response)
        try:
            return render_chat(self._tokenizer, messages, **{**self._variables, **row.variables, **options})
        except Exception as error:  # templates raise what they like
            raise BadRow(row.origin, f"the chat template fails on this row: {first_line(error)}") from None

    def _encode_with_markers(self, row: Demonstration) -> list[SftSample]:
        """Tokenise a conversation, with the loss mask that the template's `{% generation %}` blocks give."""
        encoded = self._whole(row, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        tokens = starting_with(special_tokens_around(self._tokenizer)[0], encoded["input_ids"])
        loss_mask = [0] * (len(tokens) - len(encoded["input_ids"])) + encoded["assistant_masks"]
        return trimmed(np.array(tokens, np.int32), np.array(loss_mask, bool))


def trimmed(token_ids: TokenIds, loss_mask: Sequence[bool] | np.ndarray) -> list[SftSample]:
    """Return the sample up to the last token of its loss mask, or no sample if the mask is empty."""
    loss_mask = np.array(loss_mask, bool) & (np.arange(len(token_ids)) > 0)
    ends = np.flatnonzero(loss_mask)[-1:] + 1
    return [SftSample(token_ids[:end], loss_mask[:end]) for end in ends]


@dataclass(frozen=True)
class SftDataset:
    """Tokenised SFT samples on disk. Memory holds only an index of a few numbers for each row."""

    _disk_list: DiskList[list[SftSample]]
    index: NDArray[Any]
    row_counts: RowCounts

    def __len__(self) -> int:
        return len(self.index)

    def samples(self, numbers: Any) -> list[SftSample]:
        return [sample for place in self.index["place"][numbers] for sample in self._disk_list[place]]

    def split(self, chosen: NDArray[np.bool_]) -> tuple["SftDataset", "SftDataset"]:
        """Split the data set into the rest and the chosen rows."""
        rest = SftDataset(
            self._disk_list, self.index[~chosen], self.row_counts.also_skipping("held_out", int(chosen.sum()))
        )
        return rest, SftDataset(self._disk_list, self.index[chosen], RowCounts(read=int(chosen.sum())))

    def row_summary(self, prefix: str = "") -> dict[str, Any]:
        return self.row_counts.row_summary(len(self), prefix) | {
            f"{prefix}rows_truncated": int(self.index["truncated"].sum())
        }


@dataclass(frozen=True)
class SetBuilder:
    """The builder of an `SftDataset`: it reads, encodes and truncates rows, and counts those that it skips."""

    reader: Reader
    encoder: DemonstrationEncoder
    limit: int | None
    skips_overlong: bool
    skips_bad_rows: bool

    def build(self, parts: Sequence[Part], name: str) -> SftDataset:
        disk_list: DiskList[list[SftSample]] = DiskList()
        index, row_counts = array("q"), RowCounts(self.skips_bad_rows)
        for _, cells, example in self.reader.walk(parts, row_counts):
            if reason := _reason_to_skip(example):
                row_counts.skipped[reason] += 1
                continue
            try:
                row = _demonstration(example, cells)
                encoded = self.encoder.encode(row)
            except BadRow as error:
                row_counts.reject(error)
                continue
            samples = [
                cut
                for sample in encoded.samples
                for cut in trimmed(sample.token_ids[: self.limit], sample.loss_mask[: self.limit])
            ]
            truncated = any(len(sample.token_ids) > (self.limit or len(sample.token_ids)) for sample in encoded.samples)
            if not samples or (truncated and self.skips_overlong):
                row_counts.skipped["too_long" if truncated else "nothing_to_learn"] += 1
                continue
            row_counts.parts_dropped.update(self.encoder.dropped_parts(row))
            key = digest(row.response if is_blank(row.prompt) else row.prompt)
            longest, largest = (
                max(len(sample.token_ids) for sample in samples),
                max(int(sample.token_ids.max()) for sample in samples),
            )
            chat = not (isinstance(row.prompt, str) and isinstance(row.response, str))
            place = disk_list.add(samples)
            index.extend(
                (place, int.from_bytes(key[:8], signed=True), longest, largest, truncated, encoded.fused, chat)
            )
        row_counts.warn_of_dropped_parts()
        if not index:
            raise UserError(
                f"{name} has no rows to learn from: {row_counts.read} read, {row_counts.reasons() or 'none'} skipped."
                + (" Raise `max_length`." if row_counts.skipped["too_long"] else f" {FOR_NO_ROWS}")
            )
        return SftDataset(disk_list, np.frombuffer(index, dtype=_INDEX), row_counts)


def _reason_to_skip(example: Example) -> str | None:
    if example.labelled_bad:
        return "labelled_bad"
    if example.scores is not None and len(example.scores) != 1 and len(set(example.scores)) < 2:
        return "all_tied"
    response = _best_response(example)
    if isinstance(response, str):
        return "empty_response" if is_blank(response) else None
    earlier = as_conversation(example.prompt) if example.whole_conversation else []
    if any(map(is_learned, earlier + response)):
        return None
    return "labelled_bad" if any(message.get("weight") == 0 for message in earlier + response) else "empty_response"


def _best_response(example: Example) -> Any:
    return example.responses[0 if example.scores is None else int(np.argmax(example.scores))]


def _demonstration(example: Example, cells: Cells) -> Demonstration:
    response, ended = _best_response(example), not cells.is_false("ended")
    return Demonstration(example.origin, example.prompt, response, example.whole_conversation, ended, example.variables)
