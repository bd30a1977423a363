"""Tiny checkpoints that vLLM can run. It has kernels only for heads of usual sizes."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

SHAPE = {"hidden_size": 256, "intermediate_size": 128, "max_position_embeddings": 512, "initializer_range": 0.08}
# vLLM shares a prompt only in whole blocks of up to 128 tokens.
PROMPTS = [*tiny.PROMPTS, "the film was very long and " * 28]

_TEXT = SHAPE | {"vocab_size": tiny.VOCABULARY, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
WITH_VISION_TOWER = {
    "qwen3_5": {
        "text_config": _TEXT
        | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _ROPE}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 256, "num_position_embeddings": 4},
    },
    "gemma3": {
        "text_config": _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32},
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
        "mm_tokens_per_image": 4,
    },
}


def checkpoint(folder, architecture="llama", **changes):
    if architecture in WITH_VISION_TOWER:
        torch.manual_seed(0)
        config = AutoConfig.for_model(architecture, **WITH_VISION_TOWER[architecture], **changes)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = tiny.causal(architecture, **SHAPE | changes)
    return tiny.save(folder, model, tiny.word_tokenizer())
