"""The training and held-out prompts of a run, tokenised and accounted for."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rloom.config.rloo import RlooConfig
from rloom.data.reader import Reader
from rloom.data.rows import FOR_LONG_PROMPTS, FOR_NO_ROWS, BadRow, Tally
from rloom.data.sources import Part
from rloom.data.splits import choose_held_out, find_splits
from rloom.errors import UserError
from rloom.records import Prompt, fingerprint
from rloom.text.codec import PromptEncoder
from rloom.text.dialogue import is_blank

_ROWS_PER_TOKENIZER_CALL = 1024


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    def accounts(self, prefix: str = "") -> dict[str, Any]:
        return self.tally.accounts(len(self.prompts), prefix)

    def keeping(self, prompts: list[Prompt], reason: str) -> "PromptSet":
        return PromptSet(prompts, self.tally.also_skipping(reason, len(self.prompts) - len(prompts)))


def load_prompts(
    config: RlooConfig,
    encoder: PromptEncoder,
    limit: int | None,
    train_dataset: Iterable[Any] | None = None,
    eval_dataset: Iterable[Any] | None = None,
) -> tuple[PromptSet, PromptSet]:
    """Training prompts and held-out prompts of at most `limit` tokens."""
    splits = find_splits(config, train_dataset, eval_dataset)
    train, held_out = _read(splits.train, splits.name, config, encoder, limit), PromptSet()
    if splits.held_out:
        parts = [part for parts in splits.held_out.values() for part in parts]
        held_out = _read(parts, "The held-out data", config, encoder, limit)
    elif splits.carves:
        keys = np.array([fingerprint(prompt.content) for prompt in train.prompts])
        chosen = choose_held_out(keys, config, config.max_eval_prompts)
        held_out = PromptSet(list(itertools.compress(train.prompts, chosen)), Tally(read=int(chosen.sum())))
        train = train.keeping(list(itertools.compress(train.prompts, ~chosen)), "held_out")
    return train, held_out.keeping(held_out.prompts[: config.max_eval_prompts], "over_max_eval_prompts")


def _read(parts: Sequence[Part], name: str, config: RlooConfig, encoder: PromptEncoder, limit: int | None) -> PromptSet:
    prompts, tally, shortest = [], Tally(config.skip_bad_rows), math.inf
    examples = Reader.of_prompts(config.columns).read(parts, tally)
    while batch := list(itertools.islice(examples, _ROWS_PER_TOKENIZER_CALL)):
        rendered = []
        for example in batch:
            try:
                text = "" if is_blank(example.prompt) else encoder.render(example.prompt, example.origin)
                rendered.append((example, text))
            except BadRow as error:
                tally.reject(error)
        encoded = encoder.encode([text for _, text in rendered])
        for (example, text), token_ids in zip(rendered, encoded, strict=True):
            if not text or len(token_ids) == 0:
                tally.skipped["empty_prompt"] += 1
            elif limit is not None and len(token_ids) > limit:
                tally.skipped["prompt_too_long"] += 1
                shortest = min(shortest, len(token_ids))
            else:
                prompts.append(Prompt(example.number, example.prompt, token_ids, example.columns))

    if prompts:
        return PromptSet(prompts, tally)
    if tally.skipped["prompt_too_long"]:
        raise UserError(
            f"{name}: every prompt is over the limit of {limit} tokens; the shortest has {shortest}. {FOR_LONG_PROMPTS}"
        )
    raise UserError(f"{name} holds no prompts: it has {tally.read} rows, and none with text. {FOR_NO_ROWS}")
