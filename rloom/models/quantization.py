"""Quantising base weights with bitsandbytes, and keeping it from its inference-only kernel for some CPUs."""

import importlib
import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rloom.config.schema import Quantization, Role
from rloom.errors import UserError
from rloom.installation import hidden, is_installed, require, without_trackers

# These are never quantised.
CLASSIFIER_HEADS = ["score", "classifier", "pre_classifier", "head", "sequence_summary", "logits_proj", ".*pooler"]


def check_quantization(kind: Quantization | None, roles: Sequence[Role]) -> None:
    """Raise an error if the `quantization` extra is missing, or if a role would shard int8 weights."""
    if kind:
        require("quantization", "Quantisation")
    if kind == "8bit" and any(role.zero_stage == 3 or role.offloads_parameters for role in roles):
        raise UserError("ZeRO-3 cannot shard int8 weights. Use `load_in_4bit`, or a `zero_stage` below 3.")


def quantization_arguments(
    kind: Quantization | None, dtype: str, device: torch.device, spared: list[str] | None = None
) -> dict[str, Any]:
    """Return the quantisation arguments for `from_pretrained`.

    The modules in `spared`, or else the output layer, keep their precision.
    """
    if kind is None:
        return {}
    import_bitsandbytes()
    with without_trackers():
        from trl import ModelConfig, get_quantization_config

    # ZeRO-3 can shard 4-bit weights only if they are stored in the type of the other weights.
    bits, *variants = kind.split("-")
    options = {
        "bnb_4bit_quant_type": "fp4" if "fp4" in variants else "nf4",
        "use_bnb_nested_quant": "nested" in variants,
    }
    settings = ModelConfig(dtype=dtype, bnb_4bit_quant_storage=dtype, **options, **{f"load_in_{bits}": True})
    config = get_quantization_config(settings)
    config.llm_int8_skip_modules = spared
    return {"quantization_config": config, "device_map": device}


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without its inference-only CPU kernel.

    Call this before PEFT or transformers imports it, which PEFT does whenever it is installed. On CPUs with AVX-512
    bfloat16 a plain import downloads that kernel from the Hub and runs it, whatever `trust_remote_code` says.
    """
    if "bitsandbytes" in sys.modules or not is_installed("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)  # it warns at every int8 product
    with hidden("kernels"):
        importlib.import_module("bitsandbytes")


def keep_differentiable(model: nn.Module) -> None:
    """Stop 4-bit layers in evaluation mode from repacking their weights for the CPU kernel, which has no backward."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
