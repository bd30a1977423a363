"""A new LoRA adapter: its default targets, the modules that it trains whole, and the checks of both."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import Conv1D, PreTrainedModel

from rloom.config.schema import ModelSettings
from rloom.errors import UserError, first_line, suggest
from rloom.installation import without_trackers
from rloom.models.multimodal import is_wrapper, towers
from rloom.models.quantization import import_bitsandbytes

# What architectures call the projections that make queries and values, alone or fused with others, and the input
# projections of recurrent and convolutional layers. PEFT's own defaults are such layers too.
_QUERIES_AND_VALUES = {
    *("q_proj", "v_proj", "query", "value", "q_lin", "v_lin", "Wq", "Wv", "q_b_proj", "kv_b_proj"),
    *("q", "v", "query_proj", "value_proj", "project_q", "project_v", "q_head", "v_head", "kv_proj"),
    *("qkv_proj", "qkv", "Wqkv", "query_key_value", "c_attn", "att_proj"),
    *("in_proj", "in_proj_qkv", "in_proj_qkvz"),
}


def import_peft() -> None:
    """Import what an adapter needs. Do so before building on the meta device, since imports make tensors too."""
    import_bitsandbytes()
    import peft  # noqa: F401

    with without_trackers():
        from trl import get_peft_config  # noqa: F401


def with_new_adapter(
    model: PreTrainedModel,
    settings: ModelSettings,
    seed: int,
    task: str = "CAUSAL_LM",
    head: Sequence[str] = (),
) -> Any:
    """Wrap the model in a new LoRA adapter. A classifier's `head` is trained whole, like `lora_modules_to_save`."""
    import_peft()
    from peft import get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_DEFAULTS
    from trl import ModelConfig, get_peft_config

    # PEFT complains only if no target at all matches. A lone one may be a pattern, and is left to it.
    if len(targets := settings.lora_target_modules or []) > 1:
        _named_modules(model, targets, "lora_target_modules")
    _check_modules_to_save(model, settings)
    keys = settings.model_dump(
        include={"use_peft", "lora_r", "lora_alpha", "lora_target_modules", "use_rslora", "use_dora"}
    )
    whole = list(dict.fromkeys([*head, *(settings.lora_modules_to_save or ())]))
    lora = get_peft_config(
        ModelConfig(**keys, lora_dropout=0.0, lora_task_type=task, lora_modules_to_save=whole or None)
    )
    lacks_default = not targets and model.config.model_type not in PEFT_DEFAULTS
    if lacks_default:
        lora.target_modules = _default_targets(model)
    elif not targets:  # left to itself, PEFT loses its default for Mixtral
        default = PEFT_DEFAULTS[model.config.model_type]
        lora.target_modules = default if isinstance(default, str) else set(default)
    if (lacks_default or is_wrapper(model.config)) and (unused := towers(model)):
        lora.exclude_modules = rf"({'|'.join(map(re.escape, unused))})(\..*)?"
    torch.manual_seed(seed)  # the same adapter on every rank and in every layout
    try:
        with warnings.catch_warnings():
            # A tied layer that is trained parts from its twin, as in TRL, and merging allows for that.
            warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
            return get_peft_model(model, lora, revision=settings.model_revision, autocast_adapter_dtype=False)
    except ValueError as error:
        example = "a list of layers" if targets == ["all-linear"] else "all-linear"
        raise UserError(f"Cannot add LoRA: {first_line(error)} Set `lora_target_modules`, say to {example}.") from None


def _default_targets(model: PreTrainedModel) -> set[str]:
    """Return the query and value projections, for an architecture for which PEFT has no default."""
    unused = tuple(f"{name}." for name in towers(model))
    linear = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not name.startswith(unused)
    }
    if not (targets := linear & _QUERIES_AND_VALUES):
        raise UserError(
            f"LoRA has no default targets in a {model.config.model_type} model. Set `lora_target_modules` to "
            f"all-linear, or to some of: {', '.join(sorted(linear))}."
        )
    return targets


def _check_modules_to_save(model: PreTrainedModel, settings: ModelSettings) -> None:
    key = "lora_modules_to_save"
    modules = _named_modules(model, settings.lora_modules_to_save or (), key)
    for name, module in modules.items():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or next(module.parameters(), None) is None:
            raise UserError(f"`{key}` matches {name}, which is no layer with weights. Name layers, such as `lm_head`.")
        if inner := [other for other in modules if other.startswith(f"{name}.")]:
            raise UserError(f"`{key}` matches both {name} and {inner[0]}, which is part of it. Name one of them.")
        in_backbone = name.startswith(f"{model.base_model_prefix}.") and not name.endswith("pooler")
        if settings.quantization and in_backbone and any(isinstance(m, nn.Linear | Conv1D) for m in module.modules()):
            raise UserError(
                f"`{key}` matches {name}, whose weights are quantised and cannot be trained. Name only embeddings, "
                "norms and the output layer, or do not quantise."
            )


def _named_modules(model: nn.Module, wanted: Sequence[str], key: str) -> dict[str, nn.Module]:
    """Return the modules whose names end in one of `wanted`, as PEFT matches them. Each must match some."""
    modules = dict(model.named_modules())
    found: dict[str, nn.Module] = {}
    for ending in wanted:
        if not (matches := {name: module for name, module in modules.items() if f".{name}".endswith(f".{ending}")}):
            hint = suggest(ending, {name.rpartition(".")[2] for name in modules})
            raise UserError(f"`{key}` holds `{ending}`, which is no module of the model.{hint}")
        found |= matches
    return found
