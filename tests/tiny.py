"""Two-layer random models and small tokenizers. Nothing is downloaded."""

import itertools
import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from rloom.records import Completion, Group, Prompt

WORDS = "the a film soup was is good bad very not and but cold warm long short I we liked hated it user assistant"
BOS, EOS = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
PROMPTS = ["the film was", "I liked the very long film but the soup", "we", "a cold soup is not", "it was warm and"]

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = _GROUPED | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_num_value_heads": 4, "linear_value_head_dim": 6}
_CONVOLUTIONAL = _GROUPED | {"layer_types": ["conv", "full_attention"]}
RECURRENT = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_next": _DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": _CONVOLUTIONAL,
    "lfm2_moe": _CONVOLUTIONAL | EXPERTS | {"num_dense_layers": 1, "conv_bias": True},
}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SHAPE | {"max_position_embeddings": 64},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    **RECURRENT,
    "nemotron": _GROUPED,
    "bert": _SHAPE | {"max_position_embeddings": 64},
    "deberta-v2": _SHAPE | {"max_position_embeddings": 64, "pooler_hidden_size": 32},
}


def word_tokenizer(adds_bos=True, chat=False):
    """SentencePiece-like: a word carries its leading space. It has no pad token."""
    tokens = ["<unk>", "<s>", "</s>", *(f"\u2581{word}" for word in WORDS.split())]
    core = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def encoder_tokenizer():
    """BERT-like, and with other ids for the same words."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *reversed(WORDS.split())]
    core = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


VOCABULARY = len(word_tokenizer())


def _build(auto_class, architecture, seed, **changes):
    torch.manual_seed(seed)
    settings = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    # Large weights, so that a wrong attention pattern is far from a rounding error.
    settings |= {"initializer_range": 0.2} | ARCHITECTURES[architecture] | changes
    return with_long_memory(auto_class.from_config(AutoConfig.for_model(architecture, **settings))).eval()


@torch.no_grad()
def with_long_memory(model):
    """A new recurrent layer forgets within a token or two, which would hide a state that is lost or that leaks."""
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            parameter.copy_(torch.linspace(-6, 0, len(parameter)))
        elif name.endswith("conv.conv.bias"):
            parameter.normal_(std=0.2)
    return model


def causal(architecture="llama", seed=0, **changes):
    return _build(AutoModelForCausalLM, architecture, seed, **changes)


def classifier(architecture="bert", seed=1, **changes):
    if architecture in ("bert", "deberta-v2"):
        changes = {"vocab_size": len(encoder_tokenizer()), "pad_token_id": 0} | changes
    return _build(AutoModelForSequenceClassification, architecture, seed, **{"num_labels": 1} | changes)


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return str(folder)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def group(prompt_ids, completions, position=0, content="", texts=None, **columns):
    texts = texts or [""] * len(completions)
    return Group(
        position,
        Prompt(position, content, np.array(prompt_ids, np.int32), columns),
        tuple(
            Completion(np.array(ids, np.int32), text, ids[-1] == EOS, np.zeros(len(ids), np.float32))
            for ids, text in zip(completions, texts, strict=True)
        ),
    )


def text_group(prompt, texts, position=0, **columns):
    return group([BOS], [[3, EOS]] * len(texts), position, prompt, texts, **columns)


def random_groups(shapes, seed=0):
    """`shapes` holds each prompt's length with the lengths of its completions."""
    random = np.random.default_rng(seed)

    def tokens(length):
        return random.integers(3, VOCABULARY, length).tolist()

    return [group(tokens(prompt), [tokens(n) for n in lengths], at) for at, (prompt, lengths) in enumerate(shapes)]


def prompt_rows(count):
    """With distinct prompts of one to three words."""
    openings = (" ".join(words) for size in (1, 2, 3) for words in itertools.permutations(WORDS.split()[:8], size))
    return [{"prompt": prompt} for prompt in itertools.islice(openings, count)]
