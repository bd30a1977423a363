"""The training and held-out prompts of a run, tokenised and accounted for."""

import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rloom.config.schema import RlooConfig
from rloom.data.files import Row
from rloom.data.layouts import PROMPT_COLUMNS, is_blank, split_row
from rloom.data.sources import Source, dataset_rows, open_source
from rloom.errors import UserError
from rloom.records import Prompt
from rloom.text.codec import PromptEncoder

log = logging.getLogger(__name__)

_ROWS_PER_TOKENIZER_CALL = 1024
_DEFAULT_HELD_OUT_SHARE = 0.05
_TEST_SPLITS = ("validation", "test", "dev")


@dataclass(frozen=True)
class PromptSet:
    """Rows read = prompts used + rows skipped."""

    prompts: list[Prompt] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def accounts(self, prefix: str = "") -> dict[str, Any]:
        return {
            f"{prefix}rows_read": len(self.prompts) + self.skipped.total(),
            f"{prefix}rows_used": len(self.prompts),
            f"{prefix}rows_skipped": dict(self.skipped),
        }

    def keeping(self, prompts: list[Prompt], reason: str) -> "PromptSet":
        return PromptSet(prompts, self.skipped + Counter({reason: len(self.prompts) - len(prompts)}))


def load_prompts(
    config: RlooConfig,
    encoder: PromptEncoder,
    limit: int | None,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
) -> tuple[PromptSet, PromptSet]:
    """Training prompts and held-out prompts of at most `limit` tokens."""
    source = None
    if train_dataset is not None:
        rows = dataset_rows(train_dataset, "train_dataset")
    elif config.dataset_name is not None:
        source = _open(config.dataset_name, config.dataset_config, config)
        rows = source.rows(config.dataset_train_split, "dataset_train_split")
    else:
        raise UserError("`dataset_name` is not set. Give a file, a folder or a Hub id that holds prompts.")
    train = _read(rows, source.name if source else "train_dataset", config, encoder, limit)

    if config.eval_steps == 0:
        return train, PromptSet()
    if (eval_rows := _eval_rows(config, source, eval_dataset)) is not None:
        held_out = _read(eval_rows, "The held-out data", config, encoder, limit)
    elif config.eval_dataset_size is not None or config.eval_steps is not None:
        train, held_out = _hold_out(train, config)
    else:
        held_out = PromptSet()
    return train, held_out.keeping(held_out.prompts[: config.max_eval_prompts], "over_max_eval_prompts")


def _open(name: str, dataset_config: str | None, config: RlooConfig) -> Source:
    named = [config.columns[column] for column in PROMPT_COLUMNS if column in config.columns]
    return open_source(name, dataset_config, named or PROMPT_COLUMNS)


def _eval_rows(config: RlooConfig, source: Source | None, dataset: Iterable[Any] | None) -> Iterator[Row] | None:
    if dataset is not None:
        return dataset_rows(dataset, "eval_dataset")
    if config.eval_dataset_name is not None:
        same = config.eval_dataset_name == config.dataset_name
        source = _open(config.eval_dataset_name, config.dataset_config if same else None, config)
        if list(source.splits) == ["train"]:
            return source.splits["train"]()
        split = config.dataset_test_split or next((name for name in _TEST_SPLITS if name in source.splits), "test")
        return source.rows(split, "dataset_test_split")
    if source is None or config.eval_dataset_size is not None:
        return None
    if config.dataset_test_split is not None:
        return source.rows(config.dataset_test_split, "dataset_test_split")
    others = [name for name in _TEST_SPLITS if name in source.splits and name != config.dataset_train_split]
    return source.splits[others[0]]() if others and config.eval_steps is not None else None


def _read(rows: Iterator[Row], name: str, config: RlooConfig, encoder: PromptEncoder, limit: int | None) -> PromptSet:
    read, shortest = PromptSet(), math.inf
    numbered = enumerate(rows)
    while batch := list(itertools.islice(numbered, _ROWS_PER_TOKENIZER_CALL)):
        found = [(number, row, *split_row(row, config.columns)) for number, row in batch]
        usable = [entry for entry in found if not is_blank(entry[2])]
        read.skipped.update(["empty_prompt"] * (len(found) - len(usable)))
        encoded = encoder.encode([encoder.render(content, row.origin) for _, row, content, _ in usable])
        for (number, _, content, columns), token_ids in zip(usable, encoded, strict=True):
            if len(token_ids) == 0:
                read.skipped["empty_prompt"] += 1
            elif limit is not None and len(token_ids) > limit:
                read.skipped["prompt_too_long"] += 1
                shortest = min(shortest, len(token_ids))
            else:
                read.prompts.append(Prompt(number, content, token_ids, columns))

    if read.prompts:
        return read
    if read.skipped["prompt_too_long"]:
        raise UserError(
            f"{name}: every prompt is over the limit of {limit} tokens; the shortest has {shortest}. Raise "
            "`max_prompt_length`, or lower `max_completion_length` to leave more of the context to the prompt."
        )
    raise UserError(f"{name} holds no prompts: it has {read.skipped.total()} rows, and none with text.")


def _hold_out(train: PromptSet, config: RlooConfig) -> tuple[PromptSet, PromptSet]:
    """Split by distinct prompt, so that a repeated prompt is never on both sides."""
    keys = [json.dumps(prompt.content, sort_keys=True, default=str) for prompt in train.prompts]
    distinct = list(dict.fromkeys(keys))
    size = config.eval_dataset_size
    if size is None:
        size = min(math.ceil(_DEFAULT_HELD_OUT_SHARE * len(distinct)), config.max_eval_prompts)
        log.info("No held-out prompts are named, so %d of the training data's are set aside for evaluation.", size)
    count = int(size) if size >= 1 else max(1, round(size * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"Holding out {count} of {len(distinct)} distinct prompts leaves none to train on. "
            "Lower `eval_dataset_size`, or set `eval_dataset_name`."
        )
    chosen = {distinct[index] for index in np.random.default_rng(config.seed).permutation(len(distinct))[:count]}
    kept = [prompt for prompt, key in zip(train.prompts, keys, strict=True) if key not in chosen]
    held_out = [prompt for prompt, key in zip(train.prompts, keys, strict=True) if key in chosen]
    return train.keeping(kept, "held_out"), PromptSet(held_out)
