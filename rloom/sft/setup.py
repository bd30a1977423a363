"""Everything about supervised fine-tuning that can be checked and settled before a worker starts."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rloom.config.sft import SftConfig
from rloom.data.order import steps_of_run
from rloom.data.reader import Reader
from rloom.data.splits import choose_held_out, find_splits
from rloom.models.spec import ModelSpec, context_length
from rloom.records import checksum_of
from rloom.runs.paths import with_absolute_paths
from rloom.sampling.spec import check_vocabulary, ensure_chat_template, find_causal, find_tokenizer, stop_ids_of
from rloom.sft.dataset import PassageSet, SetBuilder
from rloom.sft.encoding import DemonstrationEncoder
from rloom.training.preparation import check_trainable, following_adapter, warn_of_long_rope

log = logging.getLogger(__name__)

_ROWS_THAT_SHOW_THE_ENDING = 100


@dataclass(frozen=True)
class Setup:
    """What workers are told. It is small, and holds no data."""

    config: SftConfig
    model: ModelSpec
    stop_ids: tuple[int, ...]
    longest_text: int  # in tokens


@dataclass(frozen=True)
class Data:
    """What stays with the coordinator."""

    train: PassageSet
    held_out: PassageSet | None
    tokenizer: PreTrainedTokenizerBase  # with the chat template that the run uses

    @cached_property
    def checksum(self) -> str:
        return _checksum(self.train)

    @cached_property
    def held_out_checksum(self) -> str | None:
        return _checksum(self.held_out) if self.held_out else None

    def accounts(self) -> dict[str, Any]:
        return self.train.accounts() | (self.held_out.accounts("eval_") if self.held_out else {})


def _checksum(passages: PassageSet) -> str:
    rows = (passages.passages([number]) for number in range(len(passages)))
    return checksum_of([part for own in row for part in (own.token_ids, own.learned)] for row in rows)


def prepare(
    config: SftConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None
) -> tuple[Setup, Data]:
    config = with_absolute_paths(config)
    model = find_causal(
        config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code
    )
    config = following_adapter(config, model)
    check_trainable(config, [config.policy])
    tokenizer, _ = find_tokenizer(config, model)
    context = context_length(model.config())
    if context and (config.max_length or 0) > context:
        log.warning("`max_length` is lowered to %d tokens, the most that the model takes.", context)
    limit = min(filter(None, (config.max_length, context)), default=None)

    encoder = DemonstrationEncoder(tokenizer, config.prompt_template, config.chat_template_kwargs)
    reader, splits = Reader.of_demonstrations(config.columns), find_splits(config, train_dataset, eval_dataset)
    builder = SetBuilder(reader, encoder, limit, config.overlong == "skip", config.skip_bad_rows)
    train, held_out = builder.build(splits.train, splits.name), None
    if splits.held_out:
        held_out = builder.build([part for parts in splits.held_out.values() for part in parts], "The held-out data")
    elif splits.carves:
        train, held_out = train.split(choose_held_out(train.index["prompt"], config))

    index = np.concatenate([rows.index for rows in (train, held_out) if rows])
    if conversational := bool(index["chat"].any()):
        ensure_chat_template(tokenizer)
    stop_ids = stop_ids_of(model, tokenizer, conversational)
    check_vocabulary(model, int(index["largest_id"].max()), ())
    steps, longest = steps_of_run(len(train), config), int(index["longest"].max())
    warn_of_long_rope(model, longest)
    setup = Setup(config.model_copy(update={"max_steps": steps, "max_length": limit}), model, stop_ids, longest)
    data = Data(train, held_out, tokenizer)
    _announce(setup, data)
    return setup, data


def _announce(setup: Setup, data: Data) -> None:
    config, train = setup.config, data.train
    log.info("%d rows to train on, %d held out; %s steps.", len(train), len(data.held_out or ()), config.max_steps)
    for name, rows in (("training", train), ("held-out", data.held_out)):
        if rows and (reasons := rows.tally.reasons(but="held_out")):
            log.warning("Skipped %s rows: %s.", name, reasons)
        if rows and (truncated := rows.index["truncated"].sum()):
            log.warning("%d %s rows lose their end to the limit of %s tokens.", truncated, name, config.max_length)
    if fused := train.index["fused"].sum():
        log.warning(
            "In %d rows the prompt ends in other tokens than the model will meet when it is sampled. The usual cause "
            "is a space at the prompt's end: move it to the response. Another is a template that opens the reasoning.",
            fused,
        )
    first = train.passages(slice(_ROWS_THAT_SHOW_THE_ENDING))
    if not any(np.isin(passage.token_ids[passage.learned], setup.stop_ids).any() for passage in first):
        log.warning("No stop token is learned in the first rows, so the model may not learn to end its answers.")
