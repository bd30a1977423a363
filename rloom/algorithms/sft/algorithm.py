"""Supervised fine-tuning in the coordinator: checking the config, reading the data, and evaluating."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rloom.algorithms.sft.dataset import DemonstrationEncoder, SetBuilder, SftDataset
from rloom.algorithms.sft.trainer import SftTrainer
from rloom.algorithms.supervised import EvalStep, SupervisedAlgorithm, SupervisedSetup
from rloom.config.sft import SftConfig
from rloom.data.reader import Reader
from rloom.data.rows import RowCounts
from rloom.data.splits import choose_held_out, find_splits, steps_of_run
from rloom.data.tokenization import warn_of_bare_text
from rloom.models.spec import (
    check_trainable,
    check_vocabulary,
    context_length,
    ensure_chat_template,
    find_causal,
    find_tokenizer,
    stop_ids_of,
    warn_of_long_rope,
    with_adapter_settings,
)
from rloom.records import SftSample, checksum_of
from rloom.runs.model_card import CardText
from rloom.runs.paths import with_absolute_paths
from rloom.runs.reports import Report
from rloom.runs.state import BestMetric

log = logging.getLogger(__name__)

_ROWS_TO_CHECK_FOR_STOP = 100
_ROWS_PER_CALL = 1024


@dataclass(frozen=True)
class Data:
    """The training and held-out samples of an SFT run, and their tokenizer. They stay with the coordinator."""

    train: SftDataset
    held_out: SftDataset | None
    tokenizer: PreTrainedTokenizerBase  # with the chat template that the run uses

    @cached_property
    def checksum(self) -> str:
        return _checksum(self.train)

    @cached_property
    def held_out_checksum(self) -> str | None:
        return _checksum(self.held_out) if self.held_out else None

    def row_counts(self) -> dict[str, RowCounts]:
        return {"training": self.train.row_counts} | ({"held-out": self.held_out.row_counts} if self.held_out else {})

    def row_summary(self) -> dict[str, Any]:
        return self.train.row_summary() | (self.held_out.row_summary("eval_") if self.held_out else {})


class Sft(SupervisedAlgorithm):
    """The algorithm of `rloom sft`."""

    trainer = SftTrainer
    reader = Reader.of_demonstrations
    card = CardText(
        "Fine-tuned model",
        "text-generation",
        "`loss` is that of the last step.",
        ("max_steps", "batch_size", "learning_rate", "max_length", "prompt_template"),
        ("loss", "initial_eval_loss", "eval_loss"),
    )
    best_metric = BestMetric("eval_loss", -1)
    data: Data

    def __init__(self, config: SftConfig, train_dataset: Any = None, eval_dataset: Any = None) -> None:
        self.setup, self.data = prepare(config, train_dataset, eval_dataset)

    def rows(self, numbers: NDArray[np.int64]) -> list[SftSample]:
        return self.data.train.samples(numbers)

    def evaluate(self, step: int, eval_step: EvalStep) -> Report:
        rows, nll, tokens = self.data.held_out, 0.0, 0
        assert rows is not None
        for start in range(0, len(rows), _ROWS_PER_CALL):
            samples = rows.samples(slice(start, start + _ROWS_PER_CALL))
            nll += float(eval_step(samples))
            tokens += sum(int(sample.loss_mask.sum()) for sample in samples)
        loss = nll / tokens
        return Report(step, {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))})


def prepare(
    config: SftConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None
) -> tuple[SupervisedSetup, Data]:
    """Check and resolve the config, find the model, and tokenise the data, before any worker starts."""
    config = with_absolute_paths(config)
    model = find_causal(
        config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code
    )
    config = with_adapter_settings(config, model)
    check_trainable(config, [config.policy])
    tokenizer, _ = find_tokenizer(config, model)
    context = context_length(model.config())
    if context and (config.max_length or 0) > context:
        log.warning("`max_length` is lowered to %d tokens, the most that the model takes.", context)
    limit = min(filter(None, (config.max_length, context)), default=None)

    encoder = DemonstrationEncoder(tokenizer, config.prompt_template, config.template_variables, config)
    reader, splits = Reader.of_demonstrations(config.columns), find_splits(config, train_dataset, eval_dataset)
    builder = SetBuilder(reader, encoder, limit, config.overlong == "skip", config.skip_bad_rows)
    train, held_out = builder.build(splits.train, splits.name), None
    if splits.held_out:
        held_out = builder.build([part for parts in splits.held_out.values() for part in parts], "The held-out data")
    elif splits.needs_split:
        train, held_out = train.split(choose_held_out(train.index["prompt"], config))

    index = np.concatenate([rows.index for rows in (train, held_out) if rows])
    if conversational := bool(index["chat"].any()):
        ensure_chat_template(tokenizer)
    elif len(prompt := (first := train.samples([0])[0]).token_ids[~first.loss_mask][1:]):
        warn_of_bare_text(tokenizer, tokenizer.decode(prompt), train.row_counts)
    stop_ids = stop_ids_of(model, tokenizer, conversational)
    check_vocabulary(model, int(index["largest_id"].max()), ())
    steps, longest = steps_of_run(len(train), config), int(index["longest"].max())
    warn_of_long_rope(model, longest)
    config = config.model_copy(update={"max_steps": steps, "max_length": limit})
    setup = SupervisedSetup(config=config, model=model, longest_text=longest, stop_ids=stop_ids)
    data = Data(train, held_out, tokenizer)
    _log_setup(config, stop_ids, data)
    return setup, data


def _checksum(samples: SftDataset) -> str:
    rows = (samples.samples([number]) for number in range(len(samples)))
    return checksum_of([part for sample in row for part in (sample.token_ids, sample.loss_mask)] for row in rows)


def _log_setup(config: SftConfig, stop_ids: tuple[int, ...], data: Data) -> None:
    train = data.train
    log.info("%d rows to train on, %d held out; steps: %s.", len(train), len(data.held_out or ()), config.max_steps)
    for name, rows in (("training", train), ("held-out", data.held_out)):
        if rows and (reasons := rows.row_counts.reasons(but="held_out")):
            log.warning("Skipped %s rows: %s.", name, reasons)
        if rows and (truncated := rows.index["truncated"].sum()):
            log.warning("%d %s rows lose their end to the limit of %s tokens.", truncated, name, config.max_length)
    if fused := train.index["fused"].sum():
        log.warning(
            "In %d rows the prompt ends in other tokens than the model will meet when it is sampled. The usual cause "
            "is a space at the prompt's end: move it to the response. Another is a template that opens the reasoning.",
            fused,
        )
    first = train.samples(slice(_ROWS_TO_CHECK_FOR_STOP))
    if not any(np.isin(sample.token_ids[sample.loss_mask], stop_ids).any() for sample in first):
        log.warning("No stop token is learned in the first rows, so the model may not learn to end its answers.")
