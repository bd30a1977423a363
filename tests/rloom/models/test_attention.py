"""Packed attention against each prompt and branch as a sequence of its own, in double precision."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rloom.models import attention_kernels, tiles, varlen
from rloom.models.attention import PackedAttention
from tests import oracles
from tests.gpu import kernels_by_definition as defined
from tests.gpu.fake_cuda import OneDevice
from tests.rloom.models.test_forward_modes import LargestTensor

CPU = torch.device("cpu")
ROWS = st.lists(st.tuples(st.integers(1, 24), st.lists(st.integers(0, 24), max_size=4)), min_size=1, max_size=3)
SIZES = st.builds(tiles.TileSizes, st.integers(1, 12), st.integers(1, 80), st.integers(1, 12))
WINDOWS = st.none() | st.integers(1, 30)
READ = st.sampled_from(["all", "branches", "ends"])


def sequence_by_sequence(rows, query, key, value, sinks, window, softcap):
    """The inputs are [1, heads, tokens, width], and the result is [tokens, heads, width]."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    outputs, start = [], 0
    for prompt, branches in rows:
        shared = list(range(start, start + prompt))
        for before, length in [([], prompt), *((shared, length) for length in branches)]:
            tokens = [*before, *range(start, start + length)]
            start += length
            scores = 0.4 * query[0, :, tokens] @ key[0, :, tokens].mT
            scores = scores if softcap is None else softcap * (scores / softcap).tanh()
            visible = torch.ones(len(tokens), len(tokens)).tril().triu(1 - (window or len(tokens)))
            weights = scores.exp() * visible.to(scores.device)
            mass = weights.sum(dim=-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
            outputs.append((weights / mass @ value[0, :, tokens])[:, len(before) :])
    return torch.cat(outputs, dim=1).transpose(0, 1)


def inputs_for(rows, key_heads=2, value_width=8, sinks=False, dtype=torch.float32, device=CPU):
    torch.manual_seed(0)
    tokens = sum(prompt + sum(branches) for prompt, branches in rows)
    shapes = [(1, 4, tokens, 8), (1, key_heads, tokens, 8), (1, key_heads, tokens, value_width)] + [(4,)] * sinks
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def packed(rows, inputs, window=None, softcap=None, read="all"):
    """Return the output and the tokens at which it is wanted."""
    attention = PackedAttention(rows, inputs[0].device, None if read == "all" else 0, read == "ends")
    extras = {"layer": 0, "sliding_window": window, "softcap": softcap, "s_aux": next(iter(inputs[3:]), None)}
    return attention.attend(*inputs[:3], 0.4, extras)[0], slice(None) if read == "all" else attention.read


def assert_exact(rows, window=None, softcap=None, read="all", tolerance=1e-5, **shape):
    inputs = inputs_for(rows, **shape)
    actual, wanted = packed(rows, inputs, window, softcap, read)
    assert actual.isfinite().all()
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = sequence_by_sequence(rows, *exact[:3], next(iter(exact[3:]), None), window, softcap)[wanted]
    assert oracles.relative_error(actual[wanted].detach().double(), expected.detach()) < tolerance
    upstream = torch.randn(expected.shape).to(actual)
    theirs = torch.autograd.grad(expected, exact, upstream.double())
    for ours, gradient in zip(torch.autograd.grad(actual[wanted], inputs, upstream), theirs, strict=True):
        assert (ours - gradient).norm() < tolerance * (gradient.norm() + 1)  # with one key, a query has no gradient


@settings(max_examples=150)
@given(ROWS, SIZES, WINDOWS, st.sampled_from([None, None, 1.5]), st.booleans(), READ, st.sampled_from([1, 2, 4]))
def test_any_rows_in_any_tiles_attend_as_their_sequences_do_alone(rows, sizes, window, softcap, sinks, read, key_heads):
    with (
        mock.patch.object(tiles, "_CPU_SIZES", sizes),
        mock.patch.object(attention_kernels, "SCORES_PER_CHUNK", 1),
        mock.patch.object(torch, "get_num_threads", lambda: 2),  # so that some key heads divide evenly, and some do not
    ):
        assert_exact(rows, window, softcap, read, sinks=sinks, key_heads=key_heads)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (600, None), (100, None), (300, 2.0)])
def test_rows_longer_than_the_kernels_own_blocks_attend_alike(window, softcap):
    assert_exact([(700, [650, 3, 40]), (5, [700, 20, 21])], window, softcap, sinks=True)


def test_values_may_have_another_width_than_keys():
    assert_exact([(40, [9, 3]), (2, [5, 6])], window=7, value_width=4)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_bfloat16_is_rounded_no_more_than_its_own_precision_explains(softcap):
    assert_exact([(40, [30] * 16), (2, [5, 6])], 50, softcap, tolerance=8e-3, sinks=True, dtype=torch.bfloat16)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1000, None), (None, 2.0), (1000, 2.0)])
def test_memory_does_not_grow_with_the_square_of_a_long_sequence(window, softcap):
    rows, saved = [(1500, [1500, 10])], []
    inputs = inputs_for(rows, sinks=True)
    with (
        LargestTensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x),
    ):
        packed(rows, inputs, window, softcap)[0].sum().backward()
    assert largest.elements < 1500**2 / 4
    assert sum(saved) < 4 * inputs[0].numel()


class Scores(TorchDispatchMode):
    """The calls of the CPU's kernel, with the scores of one head that they compute, and how many lie under a mask."""

    calls = computed = masked = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            scores = args[0].shape[:3].numel() // 4 * args[1].shape[2] / (2 if args[4:] == (True,) else 1)
            self.calls, self.computed = self.calls + 1, self.computed + scores
            self.masked += scores * (kwargs.get("attn_mask") is not None)
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("rows", "calls"), [([(4, [900, 300, 20])], 4), ([(500, [400] * 3)], 5), ([(3, [5, 1, 2])] * 10, 1)]
)
def test_a_pass_takes_few_calls_no_mask_and_no_more_scores_than_a_padded_one(rows, calls):
    with Scores() as scores:
        packed(rows, inputs_for(rows))
    assert scores.calls <= calls
    assert scores.masked == 0
    assert scores.computed <= 1.01 * sum(len(branches) * (p + max(branches)) ** 2 / 2 for p, branches in rows)


@pytest.fixture
def efficient(monkeypatch):
    """Takes the route of a GPU that lacks the variable-length kernel."""
    for name, kernel in (
        ("", defined.efficient_by_definition),
        ("_backward", defined.efficient_backward_by_definition),
    ):
        monkeypatch.setattr(torch.ops.aten, f"_scaled_dot_product_efficient_attention{name}", kernel)
    monkeypatch.setattr(attention_kernels, "CpuFlashKernel", attention_kernels.EfficientKernel)
    monkeypatch.setattr(tiles, "_CPU_SIZES", tiles.TileSizes(8, 64, 8))


@pytest.mark.parametrize("window", [None, 11])
def test_the_memory_efficient_kernel_is_called_as_it_requires(window, efficient):
    assert_exact([(20, [33, 2, 9]), (3, [5, 6, 1])], window, sinks=True)


@pytest.mark.parametrize("fault", [None, "no mask", "log-sum-exp in bits", "raises"])
def test_the_memory_efficient_kernel_is_used_only_if_it_passes_its_trial(fault, efficient, monkeypatch):
    def faulty(query, key, value, bias, *rest, **options):
        bias = None if fault == "no mask" else bias
        output, lse, *seed = defined.efficient_by_definition(query, key, value, bias, *rest, **options)
        return None if fault == "raises" else (output, lse / 0.693 if fault == "log-sum-exp in bits" else lse, *seed)

    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_efficient_attention", faulty)
    trial = attention_kernels._trial_fault.__wrapped__
    assert (trial(attention_kernels.EfficientKernel, CPU, torch.float32, 4, 2, 16, 8) is None) == (fault is None)


@pytest.fixture
def variable_length(monkeypatch):
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    monkeypatch.setattr(varlen, "varlen_attn", defined.varlen_by_definition)
    monkeypatch.setattr(varlen, "_varlen_backward", defined.varlen_backward_by_definition)
    varlen._trial_fault.cache_clear()
    yield
    varlen._trial_fault.cache_clear()


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("window", [None, 1, 11, 25])
def test_the_variable_length_kernel_takes_windows_and_sinks(window, sinks, variable_length, monkeypatch):
    monkeypatch.setattr(tiles.TiledKernel, "forward", None)
    assert_exact([(20, [33, 2, 9]), (3, [5, 0, 1]), (14, [])], window, sinks=sinks)


def test_a_soft_cap_is_never_left_to_the_variable_length_kernel(variable_length):
    assert_exact([(20, [33, 2, 9])], softcap=1.5)


@pytest.mark.parametrize(
    ("window", "sinks", "passes"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_windows_and_sinks_have_trials_of_their_own(window, sinks, passes, variable_length, monkeypatch):
    def faulty(*inputs, window_size, **options):
        reach = window_size[0] + (window_size[0] >= 0), 0
        result = defined.varlen_by_definition(*inputs, window_size=reach, **options)
        return (result[0], result[1] / 0.693) if sinks else result

    monkeypatch.setattr(varlen, "varlen_attn", faulty)
    assert (varlen.obstacle(CPU, torch.float32, 4, 2, 8, window, sinks) is None) == passes
    assert_exact([(20, [33, 2, 9])], 11 if window else None, sinks=sinks)


@pytest.mark.parametrize("route", ["variable length", "memory-efficient", "soft cap"])
def test_a_window_and_sinks_never_wait_for_the_device_and_fit_torchs_own_operators(route, monkeypatch):
    monkeypatch.setattr(varlen, "suits", lambda *_: route == "variable length")
    monkeypatch.setattr(attention_kernels, "efficient_obstacle", lambda *_: None)
    rows = [(2000, [1500, 3]), (5, [7, 9])]
    inputs = inputs_for(rows, sinks=True, dtype=torch.bfloat16, device="meta")
    with OneDevice():
        packed(rows, inputs, 700, 2.0 if route == "soft cap" else None)[0].sum().backward()
    assert [x.grad.shape for x in inputs] == [x.shape for x in inputs]
