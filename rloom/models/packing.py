"""Prompts and their completions as one model input, packed or padded.

A completion's last token predicts nothing, so it is a target but never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rloom.models.arrays import to_device
from rloom.models.attention import PackedAttention
from rloom.records import Passage, TokenIds


@dataclass(frozen=True)
class Row:
    prompt: TokenIds
    completions: Sequence[TokenIds]


@dataclass(frozen=True)
class TokenBatch:
    inputs: dict[str, Any]  # keyword arguments for the model
    predictors: Tensor  # [targets]: the flat input position that predicts each target
    targets: Tensor  # [targets]: the completions' tokens, one completion after another


def pack(rows: Sequence[Row], device: torch.device, last_layer: int | None = None) -> TokenBatch:
    """Each prompt once, followed by its completions. The prompt's last position predicts all their first tokens.

    Its other positions predict nothing, so `last_layer` passes over them.
    """
    tokens, positions, predictors = [], [], []
    offset = 0
    for row in rows:
        tokens.append(row.prompt)
        positions.append(np.arange(len(row.prompt)))
        offset += len(row.prompt)
        prompt_end = offset - 1
        for completion in row.completions:
            steps = np.arange(len(completion) - 1)
            tokens.append(completion[:-1])
            positions.append(len(row.prompt) + steps)
            predictors += [np.array([prompt_end]), offset + steps]
            offset += len(steps)
    shapes = [(len(row.prompt), [len(completion) - 1 for completion in row.completions]) for row in rows]
    inputs = {
        "input_ids": joined(tokens, device)[None],
        "position_ids": joined(positions, device)[None],
        "shared_attention": PackedAttention(shapes, device, last_layer),
    }
    return TokenBatch(inputs, joined(predictors, device), _targets(rows, device))


def pad(rows: Sequence[Row], device: torch.device) -> TokenBatch:
    """One right-padded line for each completion, with its own copy of the prompt. Right for every architecture."""
    pairs = [(row.prompt, completion) for row in rows for completion in row.completions]
    input_ids, mask = padded([np.concatenate([prompt, completion[:-1]]) for prompt, completion in pairs], device)
    predictors = [
        line * input_ids.shape[1] + len(prompt) - 1 + np.arange(len(completion))
        for line, (prompt, completion) in enumerate(pairs)
    ]
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    return TokenBatch(inputs, joined(predictors, device), _targets(rows, device))


def pack_passages(passages: Sequence[Passage], device: torch.device, shares_row: bool) -> TokenBatch:
    """Whole texts that predict their `learned` tokens: one after another in a row, or else a padded line each."""
    lines = [passage.token_ids[:-1] for passage in passages]
    sizes = [len(line) for line in lines]
    if shares_row:
        inputs = pack([Row(line, []) for line in lines], device).inputs
        starts = np.cumsum(sizes) - sizes
    else:
        inputs = dict(zip(("input_ids", "attention_mask"), padded(lines, device), strict=True))
        starts = np.arange(len(lines)) * max(sizes)
    predictors = [start + np.flatnonzero(passage.learned[1:]) for start, passage in zip(starts, passages, strict=True)]
    targets = [passage.token_ids[passage.learned] for passage in passages]
    return TokenBatch(inputs, joined(predictors, device), joined(targets, device))


def padded(lines: Sequence[Any], device: torch.device, fill: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """[lines, longest] ids, and the mask of the real ones."""
    lengths = np.array([len(line) for line in lines])
    columns = np.arange(lengths.max())
    mask = (columns[::-1] if left else columns) < lengths[:, None]
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(lines)
    return to_device(ids, device), to_device(mask.astype(np.int64), device)


def joined(parts: Sequence[Any], device: torch.device) -> Tensor:
    return to_device(np.concatenate([np.empty(0, np.int64), *parts]), device)


def _targets(rows: Sequence[Row], device: torch.device) -> Tensor:
    return joined([completion for row in rows for completion in row.completions], device)
