"""Byte-level tokenizers under the real chat templates of reasoning models, which TRL carries."""

from pathlib import Path

import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

THINK = ["<think>", "</think>"]
_QWEN = ["<|im_end|>", "<|im_start|>"]
_R1 = [f"<\uff5c{name}\uff5c>" for name in ("end\u2581of\u2581sentence", "User", "Assistant")]
# By template: the special tokens, with EOS first, and the other added tokens.
TOKENS = {
    "deepseek_r1_distill": (_R1, THINK),
    "qwen3": (_QWEN, THINK),
    "qwen3_5_think": (_QWEN, THINK),
    "qwen3_thinking_2507": (_QWEN + THINK, []),
    "olmo3_think": (_QWEN, []),
    "gptoss": (["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"], []),
    "mistral_medium_3_5": (["</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]"], []),
}


def tokenizer(template):
    special, plain = TOKENS[template]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    core.add_tokens([AddedToken(token, normalized=False) for token in plain])
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[0])
    made.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text("utf-8")
    return made


def save(folder, template, seed=0):
    """A tiny random policy with that tokenizer."""
    made = tokenizer(template)
    shape = {"vocab_size": len(made), "eos_token_id": made.eos_token_id, "max_position_embeddings": 512}
    return tiny.save(folder, tiny.causal(seed=seed, bos_token_id=None, **shape), made)
