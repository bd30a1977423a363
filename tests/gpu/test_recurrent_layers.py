"""Recurrent layers as a GPU runs them: on fake CUDA tensors, in traced graphs, and where there is one, on a GPU."""

import pytest
import torch

from rloom.installation import is_installed
from rloom.models import recurrent_kernels
from rloom.models.packing import pack
from rloom.models.recurrent import PackedRecurrence, accept_recurrence
from tests import oracles, tiny
from tests.gpu.fake_cuda import OneDevice
from tests.gpu.test_devices import _trials_pass, decode, measure, packed  # noqa: F401
from tests.gpu.test_graphs import SHARE, assert_sample_alike, train, twins
from tests.gpu.test_on_a_gpu import GPU, on_gpu
from tests.rloom.models import test_recurrent

ARCHITECTURES = pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
WITHOUT_A_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests marked `gpu` use the real one")
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@WITHOUT_A_GPU
@ARCHITECTURES
def test_passes_and_decoding_stay_on_the_gpu_and_never_wait_for_it(architecture, monkeypatch):
    monkeypatch.setattr(recurrent_kernels, "has_kernels", lambda *_: False)
    measure(packed(architecture), monkeypatch)
    decode(packed(architecture))


def test_a_backward_pass_keeps_to_one_device():
    meta, model = torch.device("meta"), tiny.causal("qwen3_5_text")
    accept_recurrence(model)
    layer = model.model.layers[0].linear_attn.to(meta)
    with OneDevice():
        recurrence = PackedRecurrence([(70, [0, 3, 65]), (1, [2])], meta)
        layer(torch.ones(1, 141, 32, device=meta), recurrence=recurrence).sum().backward()
    assert all(parameter.grad.is_meta for parameter in layer.parameters())


def test_graphs_advance_each_state_once_a_token_and_start_each_rollout_afresh():
    model = tiny.causal("qwen3_5_text")
    plain, graphed = twins(model)
    for step in (1, 2):
        assert_sample_alike(plain, graphed, step, SHARE[:3], tolerance=2e-5)
        train(model)
    assert graphed.graphs.obstacle is None
    assert graphed.graphs.replays > graphed.graphs.captures


@pytest.mark.gpu
@NEEDS_A_GPU
@ARCHITECTURES
def test_the_gpu_draws_the_completions_of_the_cpu_with_graphs(architecture):
    plain, twin = on_gpu(lambda: tiny.causal(architecture))
    assert_sample_alike(plain, twin, tolerance=1e-3)
    assert twin.graphs.obstacle is None


@pytest.mark.gpu
@NEEDS_A_GPU
@ARCHITECTURES
def test_the_gpu_gives_the_gradient_of_the_cpu(architecture):
    gradients, rows = [], test_recurrent.rows_of(test_recurrent.SHAPES)
    for device in (GPU, test_recurrent.CPU):
        module = test_recurrent.packed(tiny.causal(architecture)).to(device)
        module(batch=pack(rows, device))[0].sum().backward()
        gradients.append(oracles.gradient(module).cpu())
    assert oracles.relative_error(*gradients) < 1e-4


@pytest.mark.gpu
@NEEDS_A_GPU
@pytest.mark.parametrize("package", ["fla", "causal_conv1d"])
def test_an_installed_kernel_passes_its_trial_at_the_sizes_of_qwen3_5(package):
    if not is_installed(package):
        pytest.skip(f"needs {package}")
    if package == "fla":
        assert recurrent_kernels.delta_rule_obstacle(GPU, torch.bfloat16, 16, 128, 32, 128) is None
    else:
        assert recurrent_kernels.convolution_obstacle(GPU, torch.bfloat16, 8192, 4, False, "silu") is None
