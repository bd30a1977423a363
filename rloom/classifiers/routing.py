"""Deciding whether a classifier may take packed rows: first from its config, then by trying it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rloom.classifiers.module import Classifier
from rloom.classifiers.packing import pack_texts
from rloom.models.last_layer import spare_all_but_first
from rloom.models.routing import Spy, packing_obstacle
from rloom.records import RewardInput, TokenIds

# What rounding explains, as a share of the differences between texts. A wrong attention pattern gives about 1.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-2, 0.3


@torch.no_grad()
def choose_route(model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device) -> str | None:
    """Switch packing on if it matches the model's own forward pass. If a causal model cannot pack, say why.

    `forward` calls the model through its engine, so sharded ranks must all be here together.
    """
    if model.head is None:
        _spare_last_layer(model, forward, longest, device)
        return None
    reason = packing_obstacle(model.pretrained, longest) or _trial(model, forward, longest, device)
    model.set_packing(reason is None)
    return reason and f"uses padded batches, because {reason}"


def _spare_last_layer(model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device) -> None:
    # A model's own code may pool by tokens that a probe lacks. A short text ends BigBird's sparse attention for good.
    is_built_in = type(model.pretrained).__module__.startswith("transformers.")
    is_sparse = getattr(model.config, "attention_type", None) == "block_sparse"
    if not is_built_in or is_sparse or not hasattr(model.config, "vocab_size"):
        return
    texts = [RewardInput(text) for text in _probe_rows(model.config.vocab_size, longest)[0]]
    own = forward(batch=texts, device=device)

    def agrees() -> bool:
        return bool((forward(batch=texts, device=device) - own).norm() <= _tolerance(model) * own.norm())

    spare_all_but_first(model.pretrained.base_model, model.layers, agrees)


def _tolerance(model: Classifier) -> float:
    rounded = model.pretrained.dtype != torch.float32 or getattr(model.pretrained, "is_loaded_in_8bit", False)
    return _ROUNDED_TOLERANCE if rounded else _EXACT_TOLERANCE


def _trial(model: Classifier, forward: Callable[..., Tensor], longest: int, device: torch.device) -> str | None:
    """Compares what goes into the head as well as what comes out: a new head can be blind to a difference."""
    rows = _probe_rows(model.config.vocab_size, longest)
    texts = [RewardInput(text) for row in rows for text in row]
    batch = pack_texts(rows, device, model.layers)
    spy = Spy(batch.inputs["shared_attention"], longest)
    states: list[Tensor] = []
    with model.head.register_forward_pre_hook(lambda _, arguments: states.append(arguments[0].float())):
        own = forward(batch=texts, device=device)
        if [state.ndim for state in states] != [3]:
            return "its head does not read the last token"
        model.set_packing(True)
        packed = forward(batch=replace(batch, inputs=batch.inputs | {"shared_attention": spy}), device=device)
    if objection := spy.objection(model.pretrained):
        return objection

    own_states = torch.stack([line[len(text.token_ids) - 1] for line, text in zip(states[0], texts, strict=True)])
    tolerance = _tolerance(model)
    if not (states[1] - own_states).norm() <= tolerance * (own_states - own_states.mean(0)).norm():
        return "its hidden states differ when it is packed"
    return None if (packed - own).norm() <= tolerance * own.norm() else "its scores differ when it is packed"


def _probe_rows(vocabulary: int, longest: int) -> list[list[TokenIds]]:
    """Two rows of uneven lengths, none longer than the run's own texts."""
    random, half = np.random.default_rng(0), max(1, longest // 2)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=min(length, half), dtype=np.int32)

    shapes = ((tokens(9), (7, 0, 10)), (tokens(4), (8, 1)))
    return [[np.concatenate([prompt, tokens(length)]) for length in lengths] for prompt, lengths in shapes]
