"""Embeddings and the output layer under LoRA: tokens that an adapter's run added, and tokens that it cannot teach."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rloom.engine.zero import iter_gathered

# The names of an adapter's tensors that belong to either layer.
INPUT_LAYER = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings(?=\.weight))\.")
OUTPUT_LAYER = re.compile(r"\.(lm_head|embed_out)\.(?!dense\.)")  # ModernBERT's has a hidden layer

_ALIKE = 0.1  # of a row's mean distance from the others
_ROWS_PER_CHUNK = 4096


def adapter_vocabulary(weights: Mapping[str, Tensor]) -> int | None:
    """Return how many tokens an adapter was trained with, or None if none of its tensors has an entry for each."""
    for name, tensor in weights.items():
        if INPUT_LAYER.search(name) or OUTPUT_LAYER.search(name):
            if "lora_embedding_A" in name:
                return tensor.shape[1]
            if "lora_B" in name or _is_whole(name):
                return len(tensor)
    return None


def layer_without_added_rows(
    weights: Mapping[str, Tensor], settings: Mapping[str, Any], base: PreTrainedConfig, size: int
) -> str | None:
    """Name the layer whose rows for the added tokens are not in the adapter, or return None if it has them all."""
    listed = settings.get("trainable_token_indices") or []
    groups = listed.values() if isinstance(listed, dict) else [listed]
    added = set(range(base.get_text_config().vocab_size, size))
    has_input, has_output = (
        any(layer.search(name) and _is_whole(name) for name in weights) for layer in (INPUT_LAYER, OUTPUT_LAYER)
    )
    if not (has_input or added <= {token for group in groups for token in group}):
        return "embeddings"
    has_own_copy = any(INPUT_LAYER.search(f".{name}.weight") for name in settings.get("modules_to_save") or ())
    tied = getattr(base, "tie_word_embeddings", False) and (not has_own_copy or settings.get("ensure_weight_tying"))
    return None if has_output or tied or settings.get("task_type") == "SEQ_CLS" else "output layer"


@torch.no_grad()
def resize(model: PreTrainedModel, size: int) -> None:
    """Give the model `size` tokens. New rows are 0 until the adapter fills them, and so alike on all ranks."""
    before = len(model.get_input_embeddings().get_parameter("weight"))
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in layer.parameters():
            parameter[before:] = 0


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, token_ids: Sequence[int]) -> dict[int, int]:
    """Return those of the tokens that a frozen output layer cannot tell from others, each with how many others.

    Tokens that never came up in pretraining end with nearly the same row. Whatever the layers before it learn, they
    then get the same logit. If the layer is sharded, all ranks must call this together.
    """
    output = model.get_output_embeddings()
    if output is None or any(parameter.requires_grad for parameter in output.parameters()):
        return {}
    twins = {}
    for weight in iter_gathered([output.weight]):
        tokens = [token for token in token_ids if token < len(weight)]
        rows = weight[tokens].float()
        distances = torch.cat([torch.cdist(rows, chunk.float()) for chunk in weight.split(_ROWS_PER_CHUNK)], dim=1)
        alike = distances < _ALIKE * distances.mean(dim=1, keepdim=True)
        alike[:, tokens] = False
        twins = dict(zip(tokens, alike.sum(dim=1).tolist(), strict=True))
    return {token: count for token, count in twins.items() if count}


def _is_whole(name: str) -> bool:
    return name.endswith(".weight") and "lora_" not in name
