"""A reward model's data: its input format, and the tokens of its preferences."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from rloom.algorithms.preferences.dataset import PreferenceData, PreferenceSetBuilder
from rloom.config.reward import RewardConfig
from rloom.data.chat_templates import PLAIN_CHAT_TEMPLATE
from rloom.data.conversations import is_transcript
from rloom.data.layouts import SEPARATOR
from rloom.data.rows import BadRow, RowCounts, tokenizer_batches
from rloom.errors import UserError
from rloom.models.spec import ModelSpec
from rloom.records import Example, Ranking
from rloom.rewards.dropped import RewardDropFinder
from rloom.rewards.formatting import InputFormat, Rendered, RewardFormatter, Style, read_record
from rloom.rewards.spec import default_style, longest_input

log = logging.getLogger(__name__)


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
class SetBuilder(PreferenceSetBuilder):
    """The builder of a reward model's data set, which formats each text as that model reads it."""

    formatter: RewardFormatter

    def tokenised(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, Ranking]]:
        for batch in tokenizer_batches(self._rendered(examples, row_counts), _characters):
            inputs = iter(self.formatter.tokenize([text for _, texts in batch for text in texts]))
            for example, rendered in batch:
                assert example.scores is not None
                given = [self.formatter.cut(tokens.tolist()) for tokens in example.token_ids or ()]
                texts = given or list(itertools.islice(inputs, len(rendered)))
                yield example, Ranking(texts, example.scores, example.margin, example.apo)

    def _rendered(self, examples: Iterable[Example], row_counts: RowCounts) -> Iterator[tuple[Example, list[Rendered]]]:
        finder = RewardDropFinder(self.formatter)
        for example in examples:
            try:
                texts = [self.formatter.render(example.prompt, each, example.variables) for each in example.responses]
            except UserError as error:
                row_counts.reject(BadRow(example.origin, str(error)), example.rows)
                continue
            dropped = finder.dropped(example.prompt, example.responses, example.variables)
            row_counts.parts_dropped.update(dict.fromkeys(dropped, example.rows))
            yield example, texts


@dataclass(frozen=True)
class Data(PreferenceData):
    """A reward model's preferences, with the user's own function of their scores."""

    compute_metrics: Callable[..., Any] | None


def _characters(row: tuple[Example, list[Rendered]]) -> int:
    example, texts = row
    return sum(len("".join(text) if isinstance(text, tuple) else text) for text in texts) + sum(
        map(len, example.token_ids or ())
    )
