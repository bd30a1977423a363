"""Adapters whose runs added tokens, made with plain PEFT, and a base that never saw the token that ends its turns."""

import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests import tiny

ADDED = ["<tool>", "<end>"]
_NEW_IDS = [tiny.VOCABULARY, tiny.VOCABULARY + 1]
WAYS = {
    "resized only": {},
    "whole layers": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "LoRA on both": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "single rows": {"trainable_token_indices": _NEW_IDS},
    "as in TRL": {"trainable_token_indices": {"embed_tokens": _NEW_IDS}, "modules_to_save": ["lm_head"]},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


def with_added_tokens(folder, way, tied=False, spare_rows=0, **saving):
    """The adapter's folder, and the model that it was saved from."""
    base, tokenizer = (
        tiny.causal(tie_word_embeddings=tied, vocab_size=tiny.VOCABULARY + spare_rows),
        tiny.word_tokenizer(),
    )
    model = type(base).from_pretrained(tiny.save(folder / "base", base, tokenizer))
    tokenizer.add_tokens(ADDED, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, **WAYS[way])).eval()
        for parameter in filter(lambda own: own.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / "adapter", **saving)
    tokenizer.save_pretrained(folder / "adapter")
    return str(folder / "adapter"), model


def base_with_untrained_end(folder):
    """The model's folder, its tokenizer, and the id of `<end>`, whose row 29 spare ones nearly share."""
    tokenizer, end = tiny.word_tokenizer(), tiny.VOCABULARY
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ eos_token }}", "<end>")
    model = tiny.causal(vocab_size=end + 30)
    with torch.no_grad():
        model.lm_head.weight[end:] = model.lm_head.weight[end] + 1e-4 * torch.randn(30, 32)
    return tiny.save(folder, model, tokenizer), tokenizer, end
