"""The Triton kernels of paged attention: their numbers in Triton's interpreter, and that they compile for an H100."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rloom import fast_paths
from rloom.models.attention import AttentionOptions
from rloom.models.packing import Row
from rloom.rollout import paged_attention
from rloom.rollout.kv_cache import CacheSize, PagedCache, Sequences, StepInputs
from rloom.rollout.paged_attention import Heads, PlainPagedAttention, attend_with_kernel

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

# Each prompt's length, and the tokens that each of its sequences has. Some have more parts than one block of the merge.
ROWS = [(150, [0, 9, 32, 70]), (1, [5]), (40, [3]), (2100, [31])]
RUNNING, PAUSED = [2, 4, 0, 6, 3], [5, 1]  # in the order of their last replies
CASES = {
    "grouped heads": (Heads(4, 2, 16, 16), AttentionOptions(), torch.float32),
    "odd widths and a soft cap": (Heads(7, 1, 24, 40), AttentionOptions(softcap=1.5), torch.float32),
    "a window and sinks": (Heads(2, 2, 8, 8), AttentionOptions(40, None, torch.tensor([4.0, -1.0])), torch.float32),
    "half precision": (Heads(2, 1, 32, 32), AttentionOptions(window=200), torch.float16),
}


def paged_case(heads, options, dtype, device):
    """Return the arguments of paged attention, its tables and positions, and the result by the definition."""
    generator = torch.Generator().manual_seed(0)

    def random(tokens, count, width):
        return torch.randn(tokens, count, width, generator=generator).to(dtype)

    def write(pool, owner, length):
        key, value = random(length, heads.keys, heads.key_width), random(length, heads.keys, heads.value_width)
        addresses = pool.addresses(np.arange(length), np.full(length, owner), np.arange(length))
        tokens, pages, columns = torch.from_numpy(addresses).to(device)
        if not pool.layers:
            pool.add_layer(0, key.to(device), value.to(device))
            for tensor in pool.layers[0]:
                tensor.fill_(50)  # what an earlier owner left behind
        pool.write(0, pages, columns, key.to(device)[tokens], value.to(device)[tokens])
        return key, value

    rows = [Row(np.ones(prompt), [np.ones(length) for length in lengths]) for prompt, lengths in ROWS]
    held, batch = Sequences.of(rows, 0).select(RUNNING + PAUSED), np.array([0, 1, 2, 3, 4, 0])
    cache = PagedCache(CacheSize.of(rows, 8, 9, static=True), options.window, StepInputs(device, True), lambda: None)
    cache.update(held, len(RUNNING), batch)
    sequences = held.select(np.arange(len(RUNNING)))
    query, prompts, expected = random(5, heads.queries, heads.key_width), {}, []
    for line, (owner, prompt, length, position) in enumerate(zip(*sequences, strict=True)):
        if prompt not in prompts:
            prompts[prompt] = write(cache.prompts, prompt, length)
        pairs = zip(prompts[prompt], write(cache.completions, owner, position + 1 - length), strict=True)
        key, value = (torch.cat(pair)[-(options.window or 0) :].double() for pair in pairs)
        key, value = (x.repeat_interleave(heads.queries // heads.keys, dim=1) for x in (key, value))
        scores = 0.3 * torch.einsum("hd,thd->th", query[line].double(), key)
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        sinks = [] if options.sinks is None else [options.sinks[None]]
        expected.append(torch.einsum("th,thd->hd", torch.cat([scores, *sinks]).softmax(0)[: len(key)], value))
    options = AttentionOptions(options.window, options.softcap, *(x[0].to(device) for x in sinks))
    arguments = query[batch].to(device), cache.completions.layers[0], cache.prompts.layers[0], 0.3, options
    positions = torch.from_numpy(sequences.positions[batch]).to(device)
    return arguments, cache.tables, positions, torch.stack(expected)[batch]


def assert_attends_by_definition(case, device, kernel):
    arguments, tables, positions, expected = paged_case(*CASES[case], device)
    attend = partial(attend_with_kernel, tables=tables, positions=positions)
    heads, options, dtype = CASES[case]
    actual = (attend if kernel else PlainPagedAttention(tables, positions, heads, options.window))(*arguments)
    assert actual.dtype == dtype
    tolerance = 1e-5 if actual.dtype == torch.float32 else 2e-3
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_plain_paged_attention_is_attention(case):
    assert_attends_by_definition(case, CPU, kernel=False)


def interpret():
    for case in CASES:
        assert_attends_by_definition(case, CPU, kernel=True)
    assert paged_attention._trial_fault(CPU, torch.float32, Heads(1, 1, 16, 16)) is None


@pytest.mark.slow
def test_the_kernels_are_attention_and_pass_their_trial_in_tritons_interpreter():
    """The interpreter is chosen when Triton is imported, so it needs a process of its own."""
    pytest.importorskip("triton")
    command = [sys.executable, "-c", "from tests.gpu.test_paged_kernels import interpret; interpret()"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "options", "dtype"),
    [
        (Heads(32, 8, 128, 128), AttentionOptions(), torch.bfloat16),
        (Heads(2, 1, 512, 80), AttentionOptions(40, 30.0, torch.zeros(2, dtype=torch.bfloat16)), torch.bfloat16),
        (Heads(4, 2, 8, 8), AttentionOptions(), torch.float32),
    ],
)
def test_the_kernels_compile_for_an_h100(heads, options, dtype, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from rloom.rollout import paged_kernels

    def compile_instead(kernel, *arguments, grid, warmup, num_stages=3, **constants):
        signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
        signature = {name: "i32" if kind == "constexpr" else kind for name, kind in signature.items()}
        source = triton.compiler.ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": num_stages}))

    compiled = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(paged_kernels._merge_parts), "run", compile_instead)
    arguments, tables, positions, _ = paged_case(heads, options, dtype, CPU)
    attend_with_kernel(*arguments, tables, positions)
    assert len(compiled) == 3
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 99 * 1024 for kernel in compiled)  # an RTX's limit


@pytest.mark.parametrize("fault", ["No module named 'triton'", "Its results differ"])
def test_a_kernel_that_fails_its_trial_is_not_used(fault, monkeypatch, caplog):
    def faulty(query, completions, prompts, scale, options, tables, positions):
        if "triton" in fault:
            raise ModuleNotFoundError(fault)
        return PlainPagedAttention(tables, positions, heads, None)(query, completions, prompts, scale, options)

    heads = Heads(2, 1, 16, 16)
    monkeypatch.setattr(paged_attention, "attend_with_kernel", faulty)
    assert fault in paged_attention._trial_fault.__wrapped__(CPU, torch.float32, heads)
    assert "Decoding attends in plain torch" in caplog.text


def test_the_kernel_can_be_disabled(monkeypatch):
    monkeypatch.setattr(fast_paths, "_disabled", {"paged_attention"})
    assert "disabled_fast_paths" in paged_attention.obstacle(GPU, torch.bfloat16, Heads(2, 1, 16, 16))


@pytest.mark.parametrize("case", [pytest.param(case, marks=needs_gpu) for case in CASES])
@pytest.mark.parametrize("kernel", [False, True])
def test_paged_attention_on_a_gpu_is_attention(case, kernel):
    assert_attends_by_definition(case, GPU, kernel)


@pytest.mark.parametrize("width", [pytest.param(width, marks=needs_gpu) for width in (64, 80, 128, 256)])
def test_the_kernels_pass_their_trial_on_a_gpu(width):
    assert paged_attention.obstacle(GPU, torch.bfloat16, Heads(32, 8, width, width)) is None
