"""rloom's arguments, through vLLM's own classes, as they would be resolved on an H100."""

from dataclasses import replace

import pytest
import torch

from rloom.algorithms.rl.setup import vllm_setup
from rloom.errors import UserError
from tests.real_vllm import environment
from tests.real_vllm.models import checkpoint

pytestmark = [pytest.mark.ray, environment.needs_vllm]

VLLM = {"rollout.engine": "vllm", "rollout.runtime_env": {"py_executable": environment.PYTHON}, "dtype": "bfloat16"}
ALWAYS = {
    "model_config.logprobs_mode": "processed_logprobs",
    "model_config.head_dtype": torch.float32,
    "parallel_config.distributed_executor_backend": "external_launcher",
    "parallel_config.disable_custom_all_reduce": True,
    "compilation_config.pass_config.fuse_allreduce_rms": False,
    "cache_config.enable_prefix_caching": True,
    "cache_config.enable_extensible_kv_cache": False,
}


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    if environment.is_cpu_build():
        pytest.skip("this is a CPU build of vLLM")
    folder = tmp_path_factory.mktemp("plugin")
    with environment.worker(folder, "h100_platform", **environment.driver_without_devices(folder)) as call:
        yield call


@pytest.fixture
def on_gpu(setup_of, files, tmp_path):
    def build(architecture="llama", **changes):
        model = {"model_name_or_path": checkpoint(tmp_path, architecture), "tokenizer_name_or_path": files.policy}
        return vllm_setup(setup_of(**VLLM | model | changes), cuda=True, sleeps=changes.get("rollout.sleep", False))

    return build


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rollout.kv_cache_gib": 1.5}, {"cache_config.kv_cache_memory_bytes": 3 * 2**29}),
        ({"rollout.gpu_memory_utilization": 0.4}, {"cache_config.gpu_memory_utilization": 0.4}),
        ({"use_peft": True, "lora_r": 12}, {"lora_config.max_lora_rank": 16, "lora_config.lora_dtype": torch.bfloat16}),
        ({"rollout.tensor_parallel_size": 2}, {"parallel_config.tensor_parallel_size": 2}),
        (
            {"rollout.sleep": True},
            {"model_config.enable_sleep_mode": True, "model_config.enable_cumem_allocator": True},
        ),
        (
            {"architecture": "qwen3_5"},
            {"model_config.supports_multimodal_inputs": False, "model_config.is_hybrid": True},
        ),
    ],
    ids=["cache", "utilization", "lora", "tensor_parallel", "sleep", "vision_tower"],
)
def test_vllm_takes_the_arguments_and_keeps_what_rloom_depends_on(in_vllm, on_gpu, changes, expected):
    assert in_vllm("configure", on_gpu(**changes), list(ALWAYS | expected)) == ALWAYS | expected


@pytest.mark.parametrize(
    ("changes", "sampling", "message"),
    [
        ({"rollout.engine_kwargs": {"enforce_eagre": True}}, {}, "enforce_eagre"),
        ({"rollout.tensor_parallel_size": 3}, {}, "divisible"),
        ({}, {"temperature": 2.5}, r"temperature must be in \[0, 2\]"),
    ],
)
def test_vllms_own_refusals_are_clear_errors(in_vllm, on_gpu, changes, sampling, message):
    setup = on_gpu(**changes)
    with pytest.raises(UserError, match=message):
        in_vllm("configure", replace(setup, sampling=setup.sampling | sampling), [])


def test_rloom_refuses_just_the_sampling_values_that_vllm_would_refuse_or_change(in_vllm, on_gpu, setup_of):
    def passes(changes):
        try:
            setup_of(**VLLM, **changes, model_name_or_path=model)
        except UserError:
            return False
        return True

    model = checkpoint(on_gpu().arguments["model"], vocab_size=200)
    cases = [{"temperature": value} for value in (0.0099, 0.01, 2.0, 2.01)] + [{"top_k": 10**6}, {"top_p": 1e-9}]
    stops = [list(range(count)) for count in (128, 129)]
    ours = [passes(changes) for changes in (*cases, *({"stop_token_id": ids} for ids in stops))]
    assert ours == in_vllm("accepted", [*cases, *({"stop_token_ids": ids} for ids in stops)])
    assert ours.count(False) == 3
