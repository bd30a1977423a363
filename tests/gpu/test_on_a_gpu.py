"""Quick tests on a real GPU, in this process. `rloom doctor` has the ones that need Ray, NCCL or DeepSpeed."""

import pytest
import torch

from rloom.doctor.parity import CHECKS, run_check
from rloom.engine.ranks import Ranks
from rloom.models import attention_kernels, head, varlen
from rloom.rollout.sampler import Sampler
from tests import tiny
from tests.gpu.test_graphs import assert_sample_alike, train, with_lora
from tests.gpu.test_head_kernels import assert_equals_a_whole_softmax
from tests.rloom.models.hosted import hosted
from tests.rloom.models.test_attention import assert_exact
from tests.rloom.rollout.test_decoders import rows_of
from tests.rloom.rollout.test_sampler import PROMPTS, sampler_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
GPU = torch.device("cuda:0")


def on_gpu(build=tiny.causal, **changes):
    """A sampler on the CPU, and its twin."""
    plain = sampler_of(build(), **changes)
    module = hosted(build()).model.to(GPU)
    return plain, Sampler(module, tiny.word_tokenizer(), plain._config, plain._stop_ids, GPU)


@pytest.mark.parametrize(
    "check", [name for name in CHECKS if name not in ("traced_decoding", "cuda_graphs", "quantization", "zero")]
)
def test_a_fast_path_gives_the_results_of_plain_transformers(check):
    result = run_check(check, Ranks.alone("cuda:0"))
    if result.status == "skipped":
        pytest.skip(result.findings[0].text)
    assert result.status == "passed", [finding for finding in result.findings if finding.status != "passed"]


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 12, 64), (32, 8, 128), (8, 8, 256)])
def test_the_kernels_for_bfloat16_pass_their_trials(heads, key_heads, width):
    if not varlen.has_kernel(GPU, torch.bfloat16):
        pytest.skip("needs compute capability 8")
    for window, sinks in ((False, False), (True, False), (False, True), (True, True)):
        assert varlen.obstacle(GPU, torch.bfloat16, heads, key_heads, width, window, sinks) is None
    assert attention_kernels.efficient_obstacle(GPU, torch.bfloat16, heads, key_heads, width, width) is None
    assert head.fp32_product_obstacle(GPU, torch.bfloat16) is None


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (1100, None), (100, None), (300, 2.0)])
def test_packed_attention_with_windows_sinks_and_caps_equals_each_sequences_own(window, softcap, dtype, tolerance):
    assert attention_kernels.efficient_obstacle(GPU, torch.float32, 4, 2, 8, 8) is None
    rows = [(1300, [1200, 3, 40]), (5, [700, 20, 21])]
    assert_exact(rows, window, softcap, tolerance=tolerance, sinks=True, dtype=dtype, device=GPU)


def test_the_output_layers_kernels_equal_a_whole_softmax():
    assert_equals_a_whole_softmax(GPU)


@pytest.mark.parametrize("build", [tiny.causal, lambda: tiny.causal("gpt2"), with_lora], ids=["llama", "gpt2", "LoRA"])
@pytest.mark.parametrize("graphs", [False, None])
def test_the_gpu_draws_the_completions_of_the_cpu_through_several_rollouts(graphs, build):
    plain, twin = on_gpu(build, **{"rollout.cuda_graphs": graphs, "rollout.max_batch_size": 8})
    for step in range(1, 4):
        assert_sample_alike(plain, twin, step, tolerance=1e-4)
        train(plain._model)
        twin._model.load_state_dict(plain._model.state_dict())
    if graphs is None:
        assert twin.graphs.obstacle is None
        assert twin.graphs.replays > twin.graphs.captures >= len(twin.graphs._graphs) > 0


def test_a_model_that_waits_for_the_gpu_decodes_without_graphs():
    def wait(_, inputs):
        inputs[0].sum().item()

    plain, twin = on_gpu()
    twin._model.backbone.norm.register_forward_pre_hook(wait)
    assert_sample_alike(plain, twin, tolerance=1e-4)
    assert "waits for the GPU" in twin.graphs.obstacle


def test_sampling_goes_on_after_a_real_out_of_memory_error(caplog):
    def allocate(_, inputs):
        if len(inputs[0]) > 8:
            torch.empty(2**50, device=GPU)

    plain, twin = on_gpu()
    twin._model.backbone.norm.register_forward_pre_hook(allocate)
    assert_sample_alike(plain, twin, tolerance=1e-4)
    assert "goes on with 8 sequences" in caplog.text
    assert twin.graphs.obstacle is None


@torch.no_grad()
def test_the_host_does_not_wait_for_a_token():
    _, sampler = on_gpu(**{"rollout.cuda_graphs": False})
    rows, noise = rows_of(PROMPTS, 4), torch.ones(16, 3, 3, device=GPU)
    with sampler.decoders.open(rows, 12) as decoder:
        logits = decoder.admit(rows)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(4):
                logits = decoder.step(sampler._draw(logits, noise)[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
