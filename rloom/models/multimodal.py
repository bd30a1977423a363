"""Checkpoints that wrap a language model and a vision tower, of which rloom trains the language model on text."""

from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

# Transformers has no causal class for these. Without images each is its language model and nothing more, which does
# not hold for all of their kind: PaliGemma's prompt attends both ways, and BLIP-2 cannot run without an image.
WRAPPERS = ("llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")

# What text never passes through in the models that have a causal class too. Gemma 3n embeds text in its other parts.
_TOWER_NAMES = ("vision_tower", "audio_tower", "visual", "multi_modal_projector")

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def is_wrapper(config: PreTrainedConfig) -> bool:
    return config.model_type in WRAPPERS


def causal_class(config: PreTrainedConfig) -> Any:
    """Return the auto class that loads this architecture to write text."""
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def towers(model: Any) -> dict[str, nn.Module]:
    """Return, by name, the modules beside the language model, which text never passes through."""
    if not hasattr(model.base_model, "language_model"):
        return {}
    beside = [module for name, module in model.base_model.named_children() if name != "language_model"]
    return {name: module for name, module in model.named_modules() if module in beside}


def freeze_towers(model: Any) -> None:
    """Freeze a model's towers. They get no gradient, but would take optimizer state and shrink by weight decay."""
    for name, tower in towers(model).items():
        if is_wrapper(model.config) or name.endswith(_TOWER_NAMES):
            tower.requires_grad_(False)
