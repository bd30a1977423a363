"""Several texts of one prompt as one packed row.

They share their longest common run of tokens, which may reach past the prompt. Each text is tokenised whole, so a
token that spans the end of the prompt is the same as when the text is scored alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rloom.models.attention import PackedAttention
from rloom.models.packing import joined
from rloom.records import TokenIds


@dataclass(frozen=True)
class PackedTexts:
    inputs: dict[str, Any]  # keyword arguments for the backbone
    ends: Tensor  # [texts]: the position of each text's last token


def shared_length(texts: Sequence[TokenIds]) -> int:
    length = min(map(len, texts))
    for text in texts[1:]:
        differences = np.flatnonzero(text[:length] != texts[0][:length])
        length = int(differences[0]) if len(differences) else length
    return length


def pack_texts(rows: Sequence[Sequence[TokenIds]], device: torch.device, layers: int) -> PackedTexts:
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
    }
    return PackedTexts(inputs, joined([ends], device))
