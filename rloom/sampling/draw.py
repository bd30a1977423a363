"""Drawing a token so that the draw depends on the completion's own random stream and on nothing else.

Inverting the cumulative distribution would be simplest, but a rounding error in one probability moves every later
boundary, and with a large vocabulary two layouts would soon draw different tokens. An exponential race
(argmax p / noise) changes its winner only on a near-tie, but needs one random number per vocabulary entry. Three
races down a tree keep that stability with about 3 * vocabulary^(1/3) numbers.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rloom.models.arrays import to_device

_LEVELS = 3


def noise_for(generators: Sequence[np.random.Generator], tokens: int, vocabulary: int, device: torch.device) -> Tensor:
    """The noise for each generator's next `tokens` draws: [sequences, tokens, levels, children]."""
    shape = (tokens, _LEVELS, math.ceil(vocabulary ** (1 / _LEVELS)))
    # Drawn in double precision. A float32 draw is exactly 0 once in 2^23, and would win for the unlikeliest token.
    noise = np.stack([generator.standard_exponential(shape) for generator in generators]).astype(np.float32)
    return to_device(np.maximum(noise, 1e-30), device)


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """[sequences, vocabulary] weights that need not sum to 1, [sequences, levels, children] -> [sequences] ids."""
    sequences, vocabulary = weights.shape
    children = noise.shape[-1]
    rows = torch.arange(sequences, device=weights.device)
    subtree = torch.nn.functional.pad(weights, (0, children**_LEVELS - vocabulary))
    tokens = torch.zeros_like(rows)
    for level in range(_LEVELS):
        subtrees = subtree.view(sequences, children, -1)
        winner = (subtrees.sum(dim=-1) / noise[:, level]).argmax(dim=-1)
        subtree, tokens = subtrees[rows, winner], tokens * children + winner
    return tokens


def truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zero all but the `top_k` likeliest tokens, then all but the fewest that hold `top_p` of what is left."""
    if not top_k and top_p == 1:
        return probabilities
    vocabulary = probabilities.shape[-1]
    ranked, ids = probabilities.topk(min(top_k or vocabulary, vocabulary), dim=-1)
    if top_p < 1:
        ranked = ranked * (ranked.cumsum(dim=-1) - ranked < top_p * ranked.sum(dim=-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, ids, ranked)
