"""Prompts and their completions, or the texts to be scored, as one model input, packed or padded.

A completion's last token predicts nothing, so it is a target but never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom.engine.ranks import to_device
from rloom.models.attention import PackedAttention
from rloom.models.head import HeadColumns
from rloom.models.recurrent import PackedRecurrence
from rloom.records import SftSample, TokenIds, shared_length


@dataclass(frozen=True)
class Row:
    """One prompt and its completions, as token ids."""

    prompt: TokenIds
    completions: Sequence[TokenIds]


@dataclass(frozen=True)
class TokenBatch:
    """The input of a causal model, with the tokens that it is to predict."""

    inputs: dict[str, Any]  # keyword arguments for the model
    predictors: Tensor  # [targets]: the flat input position that predicts each target
    targets: Tensor  # [targets]: the completions' tokens, one completion after another
    columns: HeadColumns | None = None  # what else to return of each target

    def predicting(self, chosen: NDArray[np.int64] | None) -> "TokenBatch":
        """Return the batch with only these of its targets, or with all."""
        if chosen is None:
            return self
        index = to_device(chosen, self.targets.device)
        return replace(self, predictors=self.predictors[index], targets=self.targets[index])


@dataclass(frozen=True)
class PackedTexts:
    """The packed input of a classifier, with the positions at which it reads its scores."""

    inputs: dict[str, Any]  # keyword arguments for the backbone
    ends: Tensor  # [texts]: the position of each text's last token


def pack(rows: Sequence[Row], device: torch.device, last_layer: int | None = None) -> TokenBatch:
    """Pack the rows into one sequence: each prompt once, followed by its completions.

    The prompt's last position predicts the first token of every completion. Its other positions predict nothing, so
    `last_layer` skips them.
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
        "recurrence": PackedRecurrence(shapes, device),
    }
    return TokenBatch(inputs, joined(predictors, device), _targets(rows, device))


def pad(rows: Sequence[Row], device: torch.device) -> TokenBatch:
    """Make a right-padded line for each completion, with its own copy of the prompt. It suits every architecture."""
    pairs = [(row.prompt, completion) for row in rows for completion in row.completions]
    input_ids, mask = padded([np.concatenate([prompt, completion[:-1]]) for prompt, completion in pairs], device)
    predictors = [
        line * input_ids.shape[1] + len(prompt) - 1 + np.arange(len(completion))
        for line, (prompt, completion) in enumerate(pairs)
    ]
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    return TokenBatch(inputs, joined(predictors, device), _targets(rows, device))


def pack_sft_samples(samples: Sequence[SftSample], device: torch.device, shares_row: bool) -> TokenBatch:
    """Batch whole texts that predict the tokens in their `loss_mask`: packed into one row, or a padded line each."""
    lines = [sample.token_ids[:-1] for sample in samples]
    sizes = [len(line) for line in lines]
    if shares_row:
        inputs = pack([Row(line, []) for line in lines], device).inputs
        starts = np.cumsum(sizes) - sizes
    else:
        inputs = dict(zip(("input_ids", "attention_mask"), padded(lines, device), strict=True))
        starts = np.arange(len(lines)) * max(sizes)
    predictors = [start + np.flatnonzero(sample.loss_mask[1:]) for start, sample in zip(starts, samples, strict=True)]
    targets = [sample.token_ids[sample.loss_mask] for sample in samples]
    return TokenBatch(inputs, joined(predictors, device), joined(targets, device))


def pack_texts(rows: Sequence[Sequence[TokenIds]], device: torch.device, layers: int) -> PackedTexts:
    """Pack rows of texts, each row with one prompt, into one sequence for a classifier.

    A row's texts share their longest common prefix, which may reach past the prompt. Each text is tokenised whole, so a
    token that spans the end of the prompt is the same as when the text is scored alone.
    """
    tokens, positions, shapes, ends = [], [], [], []
    offset = 0
    for texts in (part for row in rows for part in ([row] if shared_length(row) else [[text] for text in row])):
        shared = shared_length(texts)
        tokens += [texts[0][:shared], *(text[shared:] for text in texts)]
        positions += [np.arange(shared), *(np.arange(shared, len(text)) for text in texts)]
        shapes.append((shared, [len(text) - shared for text in texts]))
        offset += shared
        shared_end = offset - 1
        for text in texts:
            offset += len(text) - shared
            ends.append(offset - 1 if len(text) > shared else shared_end)
    inputs = {
        "input_ids": joined(tokens, device)[None],
        "position_ids": joined(positions, device)[None],
        "shared_attention": PackedAttention(shapes, device, layers - 1, ends_only=True),
        "recurrence": PackedRecurrence(shapes, device),
    }
    return PackedTexts(inputs, joined([ends], device))


def padded(lines: Sequence[Any], device: torch.device, fill: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """Pad the lines to [lines, longest] ids, and return those with the mask of the real tokens."""
    lengths = np.array([len(line) for line in lines])
    columns = np.arange(lengths.max())
    mask = (columns[::-1] if left else columns) < lengths[:, None]
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(lines)
    return to_device(ids, device), to_device(mask.astype(np.int64), device)


def joined(parts: Sequence[Any], device: torch.device) -> Tensor:
    """Concatenate integer arrays into one int64 tensor on the device."""
    return to_device(np.concatenate([np.empty(0, np.int64), *parts]), device)


def _targets(rows: Sequence[Row], device: torch.device) -> Tensor:
    return joined([completion for row in rows for completion in row.completions], device)
