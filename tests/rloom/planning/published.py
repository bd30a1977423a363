"""The shapes of published models, as folders that hold nothing but a config."""

import json

from rloom.planning.supply import GIB, Cluster, Node, find_gpu


def _shape(kind, vocabulary, hidden, inner, layers, heads, key_heads=None, tied=False, **more):
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        **({"num_key_value_heads": key_heads} if key_heads else {}),
        **more,
    }


SHAPES = {
    "llama-3.2-1b": _shape("llama", 128256, 2048, 8192, 16, 32, 8, tied=True),
    "llama-2-7b": _shape("llama", 32000, 4096, 11008, 32, 32, 32),
    "llama-3.1-8b": _shape("llama", 128256, 4096, 14336, 32, 32, 8),
    "llama-3.1-70b": _shape("llama", 128256, 8192, 28672, 80, 64, 8),
    "qwen2.5-1.5b": _shape("qwen2", 151936, 1536, 8960, 28, 12, 2, tied=True),
    "qwen2.5-7b": _shape("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "qwen2.5-72b": _shape("qwen2", 152064, 8192, 29568, 80, 64, 8),
    "qwen3-32b": _shape("qwen3", 151936, 5120, 25600, 64, 64, 8, head_dim=128),
    "pythia-1b": _shape("gpt_neox", 50304, 2048, 8192, 16, 8),
    "pythia-6.9b": _shape("gpt_neox", 50432, 4096, 16384, 32, 32),
    "pythia-12b": _shape("gpt_neox", 50688, 5120, 20480, 36, 40),
}


# Transformers' defaults give the rest of each.
RECENT = {
    "qwen3.5-9b": _shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4),
    "gemma-3-12b": _shape("gemma3_text", 262208, 3840, 15360, 48, 16, 8, tied=True, sliding_window=1024),
    "gpt-oss-20b": _shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, num_local_experts=32),
}


def folder_of(parent, name, **changes):
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps((SHAPES | RECENT)[name] | changes), encoding="utf-8")
    return str(folder)


def cluster_of(gpus=8, nodes=1, gib=80, kind=None):
    return Cluster((Node(gpus),) * nodes, gib and int(gib * GIB), gpu=kind and find_gpu(kind))
