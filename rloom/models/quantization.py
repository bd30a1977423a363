"""Keeping bitsandbytes away from its inference-only kernel for CPUs that have AVX-512 bfloat16."""

import importlib
import importlib.util
import logging
import sys
from typing import Any

from torch import nn


def import_bitsandbytes() -> None:
    """Call this before PEFT or transformers imports it, which PEFT does whenever it is installed.

    On such CPUs the import downloads that kernel from the Hub and runs it, whatever `trust_remote_code` says.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    downloader, modules["kernels"] = modules.get("kernels"), None  # None makes its import fail
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if downloader is not None:
            modules["kernels"] = downloader


def keep_differentiable(model: nn.Module) -> None:
    """In evaluation mode, 4-bit layers would repack their weights for that kernel, which has no backward pass."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
