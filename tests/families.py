"""Two-layer random models of recent families, among them wrappers with a vision tower."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

TEXT = {"vocab_size": tiny.VOCABULARY, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
TEXT |= tiny.ARCHITECTURES["llama"] | {"head_dim": 8, "initializer_range": 0.2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": tiny.EXPERTS,
    "qwen3_5_text": tiny.RECURRENT["qwen3_5_text"],
    "phi3": {"original_max_position_embeddings": 64},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}},
    "smollm3": {},
}
WINDOW = 5
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CURRENT = {  # with recurrent layers, a short window, a soft cap or sinks
    **{family: tiny.RECURRENT[family] for family in ("qwen3_5_text", "qwen3_next", "lfm2")},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": _ALTERNATING | {"attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 8},
    "gemma3_text": _ALTERNATING,
    "gpt_oss": _ALTERNATING | FAMILIES["gpt_oss"],
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
_QWEN3 = _QWEN | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_CLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
TOWERS = {  # the language model's own settings, and the tower's
    "qwen3_vl": (_MROPE, _QWEN3),
    "qwen3_vl_moe": (_MROPE | tiny.EXPERTS, _QWEN3),
    "qwen3_5": (tiny.RECURRENT["qwen3_5_text"], _QWEN | {"num_position_embeddings": 4}),
    "qwen3_5_moe": (tiny.RECURRENT["qwen3_5_moe_text"], _QWEN | {"num_position_embeddings": 4}),
    "qwen2_5_vl": (_MROPE, _QWEN),
    "qwen2_vl": (_MROPE, {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": 32}),
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, _CLIP | {"model_type": "pixtral"}),
    "llava": ({"model_type": "llama"}, _CLIP | {"model_type": "clip_vision_model"}),
    "gemma3": ({"layer_types": ["full_attention"] * 2}, _CLIP),
}


def auto_class(family):
    return AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM


def eager(family, kind=AutoModelForCausalLM, **changes):
    """One of `CURRENT`, with the attention that transformers spells out."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TEXT | CURRENT[family] | changes)
    return tiny.with_long_memory(kind.from_config(config, attn_implementation="eager")).eval()


def checkpoint(folder, family="llama", **changes):
    torch.manual_seed(0)
    if family in TOWERS:
        text, tower = TOWERS[family]
        changes |= {"mm_tokens_per_image": 4} if family == "gemma3" else {}
        config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(tower), **changes)
    else:
        config = AutoConfig.for_model(family, **TEXT | FAMILIES[family] | changes)
    return tiny.save(folder, tiny.with_long_memory(auto_class(family).from_config(config)), tiny.word_tokenizer())
