"""Time a training pass over packed rows against the same pass over padded batches, for several shapes of a step.

    python -m benchmarks.packed_pass [--window 256] [--softcap] [--device cuda] [--disable varlen_attention]

The model is a small random Qwen2, or with `--softcap` a Gemma 2, so that attention is a large share of a pass.
"""

import argparse
import time
from collections.abc import Callable
from typing import get_args

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rloom import allocator, fast_paths
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.packing import Row, pack, pad

_VOCABULARY, _LAYERS = 1024, 4
# For each group: its prompt's length, and the lengths of its completions.
SHAPES = {
    "long completions": [(16, [4096] * 8)],
    "a long tail": [(4, [2048, 1300, 800, 600, 450, 300, 250, 200, 150, 120, 90, 60, 40, 20, 10, 3])],
    "long prompts and completions": [(1024, [1024] * 4)],
    "middling": [(64, [512] * 4)] * 2,
    "long prompts": [(500, [50] * 4)] * 2,
    "one completion a prompt": [(100, [400])] * 4,
    "short": [(4, [20] * 4)] * 16,
    "many tiny groups": [(1, [2, 3])] * 256,
}


def build(window: int | None, softcap: bool, device: torch.device, dtype: torch.dtype) -> CausalLM:
    config = AutoConfig.for_model(
        "gemma2" if softcap else "qwen2",
        vocab_size=_VOCABULARY,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=_LAYERS,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=32,
        use_sliding_window=window is not None,
        sliding_window=window or 2**20,
        layer_types=["sliding_attention" if window else "full_attention"] * _LAYERS,
    )
    torch.manual_seed(0)
    return CausalLM(AutoModelForCausalLM.from_config(config).to(device, dtype).eval(), 1.0)


def seconds(model: CausalLM, mode: ForwardMode, rows: list[Row], clock: Callable[[], float]) -> float:
    """Time the making of the batch, the forward pass and the backward pass."""
    device = model.pretrained.device
    model.set_mode(mode)
    model.zero_grad()
    start = clock()
    batch = pack(rows, device, model.last_layer) if mode is ForwardMode.PACKED else pad(rows, device)
    model(batch=batch)[0].sum().backward()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--window", type=int, help="a sliding window for every layer")
    parser.add_argument("--softcap", action="store_true")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--disable", nargs="+", choices=get_args(fast_paths.FastPath), default=[])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of so many passes counts")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, on a busy machine")
    options = parser.parse_args()
    allocator.keep_freed_memory()  # as a worker does
    if options.cpu_time:
        torch.set_num_threads(1)
    fast_paths.set_disabled(options.disable)
    clock = time.process_time if options.cpu_time else time.perf_counter
    model = build(options.window, options.softcap, options.device, getattr(torch, options.dtype))
    random, modes = np.random.default_rng(0), (ForwardMode.PACKED, ForwardMode.PADDED)

    def tokens(length: int) -> np.ndarray:
        return random.integers(_VOCABULARY, size=length, dtype=np.int32)

    print(f"{'Shape':30}{'packed, s':>10}{'padded, s':>11}{'speed-up':>10}")
    for name in options.shapes:
        rows = [Row(tokens(prompt), list(map(tokens, lengths))) for prompt, lengths in SHAPES[name]]
        times = [[seconds(model, mode, rows, clock) for mode in modes] for _ in range(options.repeats)]
        packed, padded = np.min(times, axis=0)
        print(f"{name:30}{packed:10.3f}{padded:11.3f}{padded / packed:10.2f}", flush=True)


if __name__ == "__main__":
    main()
