"""The plain delta rule against its definition, and the calls of the GPU kernels against stand-ins for them."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from rloom import fast_paths
from rloom.models import recurrent_kernels
from rloom.models.recurrent_kernels import DeltaInputs, Segments, delta_rule
from tests import oracles, tiny
from tests.rloom.models.test_recurrent import CPU, assert_matches_plain, packed


def token_by_token(query, key, value, log_decay, beta, state):
    """The definition, for one sequence."""
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query, key))
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        state = g.exp()[:, None, None] * state
        state = state + torch.einsum("hk,hv->hkv", k, b[:, None] * (v - torch.einsum("hk,hkv->hv", k, state)))
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def each_segment(inputs, starts, lengths, states):
    runs = zip(starts, lengths, states, strict=True)
    outputs, finals = zip(*(token_by_token(*(x[at : at + n] for x in inputs), s) for at, n, s in runs), strict=True)
    return torch.cat(outputs), torch.stack(finals)


@pytest.mark.parametrize("chunk", [4, 32, 64])
@pytest.mark.parametrize("forgetting", [0.0, 0.05, 30.0], ids=["no decay", "slow decay", "decay that underflows"])
def test_the_chunked_rule_equals_the_definition_in_double_precision(chunk, forgetting, monkeypatch):
    monkeypatch.setattr(recurrent_kernels, "_CPU_CHUNK", chunk)
    torch.manual_seed(0)
    starts, lengths = np.array([2, 5, 70, 75, 107]), np.array([1, 65, 3, 32, 9])
    keys, gates = (120, 2, 8), (120, 4)
    decay = -forgetting * torch.rand(gates) * (torch.rand(gates) < 0.2)
    inputs = torch.randn(keys), torch.randn(keys), torch.randn(*gates, 6), decay, torch.rand(gates)
    leaves = [x.requires_grad_() for x in (*inputs, torch.randn(5, 4, 8, 6))]
    actual = delta_rule(DeltaInputs(*leaves[:-1]), Segments(starts, lengths, CPU), leaves[-1])
    expected = each_segment([x.double() for x in leaves[:-1]], starts, lengths, leaves[-1].double())
    ours, theirs = (
        [*(x.detach() for x in results), *torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)]
        for results in (actual, expected)
    )
    assert max(map(oracles.relative_error, ours, theirs)) < 1e-5


def test_short_branches_are_not_padded_to_a_long_one():
    lengths = np.array([3, 1000, 40, 1])
    chunks = Segments(np.cumsum(lengths) - lengths, lengths, CPU).chunks
    assert chunks.real.numel() < lengths.sum() + len(lengths) * chunks.size


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """It checks and computes what flash-linear-attention's does."""
    assert output_final_state and use_qk_l2norm_in_kernel and cu_seqlens.equal(cu_seqlens_cpu)
    assert (len(q), len(initial_state), initial_state.dtype) == (1, len(cu_seqlens) - 1, torch.float32)
    assert (cu_seqlens[0], cu_seqlens[-1], beta.shape) == (0, q.shape[1], v.shape[:3])
    inputs = [x[0].float() for x in (q, k, v, g, beta)]
    output, final = each_segment(inputs, cu_seqlens[:-1], cu_seqlens.diff(), initial_state)
    return output[None].to(q.dtype), final


def causal_conv1d_fn(x, weight, bias=None, *, activation=None):
    """It checks and computes what causal-conv1d's does."""
    assert x.stride(1) == 1 and x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0
    output = functional.conv1d(functional.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return functional.silu(output) if activation else output


@pytest.fixture
def install(monkeypatch):
    """Take the CPU for a GPU, and return a function that installs a stand-in for each kernel and lists their calls."""
    monkeypatch.setattr(recurrent_kernels, "has_kernels", lambda *_: True)
    calls = []

    def counted(name, kernel):
        return SimpleNamespace(**{name: lambda *args, **kwargs: calls.append(name) or kernel(*args, **kwargs)})

    def installed(rule=chunk_gated_delta_rule, convolution=causal_conv1d_fn):
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rule and counted("chunk_gated_delta_rule", rule))
        monkeypatch.setitem(sys.modules, "causal_conv1d", convolution and counted("causal_conv1d_fn", convolution))
        return calls

    for architecture in tiny.RECURRENT:  # transformers looks for the packages as it imports a model
        tiny.causal(architecture)
    yield installed
    recurrent_kernels._delta_rule_fault.cache_clear()
    recurrent_kernels._convolution_fault.cache_clear()
    fast_paths.set_disabled([])


def obstacles(dtype=torch.bfloat16):
    return (
        recurrent_kernels.delta_rule_obstacle(CPU, dtype, 2, 8, 4, 6),
        recurrent_kernels.convolution_obstacle(CPU, dtype, 16, 4, True, "silu"),
    )


@pytest.mark.parametrize(("architecture", "rules"), [("qwen3_5_text", 2), ("lfm2_moe", 0)])
def test_a_layer_calls_the_convolution_once_and_the_rule_for_prompts_and_for_branches(install, architecture, rules):
    calls, module = install(), packed(tiny.causal(architecture))
    calls.clear()
    assert_matches_plain(module, tiny.causal(architecture))
    assert calls == ["causal_conv1d_fn", *itertools.repeat("chunk_gated_delta_rule", rules)]


def test_the_trials_allow_for_bfloat16_and_can_be_switched_off(install):
    install()
    assert obstacles() == (None, None)
    fast_paths.set_disabled(["recurrent_kernels"])
    assert all("disabled_fast_paths" in obstacle for obstacle in obstacles())


@pytest.mark.parametrize("spoil", [torch.zeros_like, torch.Tensor.detach], ids=["the state", "its gradient"])
@pytest.mark.parametrize("end", ["initial", "final"])
def test_a_kernel_that_loses_a_state_fails_its_trial(install, spoil, end):
    def rule(*args, initial_state, **kwargs):
        state = spoil(initial_state) + 0 * initial_state if end == "initial" else initial_state
        output, final = chunk_gated_delta_rule(*args, initial_state=state, **kwargs)
        return output, spoil(final) + 0 * final if end == "final" else final

    install(rule, lambda x, weight, *args, **kwargs: causal_conv1d_fn(x, weight.flip(1), *args, **kwargs))
    assert obstacles() == ("Its results differ from plain torch's.",) * 2


def test_without_the_packages_plain_torch_is_used_and_each_is_named_once(install, caplog):
    install(None, None)
    assert_matches_plain(packed(tiny.causal("qwen3_5_text")), tiny.causal("qwen3_5_text"))
    assert [caplog.text.count(f"kernel of {name}") for name in ("flash-linear-attention", "causal-conv1d")] == [1, 1]
