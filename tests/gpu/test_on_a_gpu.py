import subprocess
import sys

import pytest
import torch
import yaml

from benchmarks import one_device
from rloom.models import varlen
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from tests import tiny
from tests.rloom.models.hosted import hosted
from tests.rloom.sampling.test_sampler import PROMPTS, sampler_of, tokens_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
GPU = torch.device("cuda:0")


def on_gpu(**changes):
    """A sampler on the CPU, and its twin."""
    plain = sampler_of(tiny.causal(), **changes)
    module = hosted(tiny.causal()).model.to(GPU)
    return plain, Sampler(module, tiny.word_tokenizer(), plain._config, plain._stop_ids, GPU)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logprobs_and_gradients_are_those_of_plain_transformers(dtype, checkpointing, setup_of):
    checks = one_device.parity(setup_of(dtype=dtype, gradient_checkpointing=checkpointing), PROMPTS, GPU)
    assert all(check.passed for check in checks), checks


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(12, 12, 64), (32, 8, 128)])
def test_the_variable_length_kernel_passes_its_trial(heads, key_heads, width):
    if not varlen._has_kernel(GPU, torch.bfloat16):
        pytest.skip("needs compute capability 8")
    assert varlen._passes_trial(GPU, torch.bfloat16, heads, key_heads, width)


@pytest.mark.parametrize("graphs", [False, True])
def test_the_gpu_draws_the_completions_of_the_cpu(graphs):
    samplers = on_gpu(**{"rollout.cuda_graphs": graphs, "rollout.max_batch_size": 8})
    expected, actual = (tokens_of(own.sample(list(enumerate(PROMPTS * 2)), 4, Stream(0, 1))) for own in samplers)
    assert actual == expected


@torch.no_grad()
def test_the_host_does_not_wait_for_a_token():
    _, sampler = on_gpu()
    prompts = [prompt.token_ids for prompt in PROMPTS]
    decoder, noise = sampler._decoder(prompts, 4), torch.ones(16, 3, 3, device=GPU)
    logits = decoder.admit(prompts)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            logits = decoder.step(sampler._draw(logits, noise)[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@pytest.mark.parametrize("stage", [2, 3])
def test_the_one_device_command_runs(stage, base, tmp_path, monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(base | {"policy": {"zero_stage": stage}}))
    command = [sys.executable, "-m", "benchmarks.one_device", "--config", tmp_path / "run.yaml"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Peak memory" in finished.stdout
