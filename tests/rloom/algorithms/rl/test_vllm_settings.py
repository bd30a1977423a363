"""What can be checked of the vLLM sampler without vLLM."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rloom.algorithms.rl.setup import vllm_setup
from rloom.algorithms.rl.state import RLState
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet
from rloom.errors import RunError, UserError
from rloom.records import TrainStepOutput
from rloom.rewards.functions import ScoredGroups, Scores
from tests import tiny
from tests.clusters import ROOT

VLLM = {"rollout.engine": "vllm", "rollout.runtime_env": {"py_executable": "python"}}
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.tensor_parallel_size": 2}, "needs `rollout.engine: vllm`"),
        (VLLM | {"rollout.workers": 3, "rollout.tensor_parallel_size": 2}, "whole engines"),
        (VLLM | {"rollout.gpus_per_worker": 4}, "tensor_parallel_size: 4"),
        (VLLM | {"rollout.sleep": True, "max_staleness": 1}, "cannot run ahead"),
        (VLLM | LORA | {"load_in_4bit": True}, "quantised"),
        (VLLM | {"rollout.engine_kwargs": {"dtype": "float16"}}, "Use the key `dtype`"),
        (VLLM | {"rollout.engine_kwargs": {"logprobs_mode": "raw_logprobs"}}, "sets itself"),
        (VLLM | {"rollout.runtime_env": {"env_vars": {"HF_TOKEN": "hidden"}}}, "`HF_TOKEN` would be saved"),
        (VLLM | LORA | {"lora_target_modules": ["q_proj", "lm_head"]}, "LoRA on lm_head"),
        (VLLM | {"temperature": 0.001}, "its lowest"),
        (VLLM | {"temperature": 2.5}, "takes 2 at most"),
        (VLLM | {"rollout.kv_cache_gib": 4, "rollout.gpu_memory_utilization": 0.5}, "Set only one"),
        (VLLM | {"rollout.engine_kwargs": {"hf_overrides": "x"}}, "as a mapping"),
    ],
)
def test_a_run_that_vllm_could_not_follow_is_refused(setup_of, changes, message):
    with pytest.raises(UserError, match=message) as refusal:
        setup_of(**changes)
    assert "hidden" not in str(refusal.value)


def test_vllm_gets_workers_of_its_own_and_sleeps_only_where_it_can_and_has_to(setup_of):
    setup = setup_of(**VLLM, **LORA, **{"rollout.tensor_parallel_size": 2, "lora_r": 12})
    role = setup.config.rollout
    assert (role.workers, role.dedicated) == (0, True)
    assert [role.sleeps(*case) for case in ((True, 0), (False, 0), (True, 1))] == [True, False, False]
    assert vllm_setup(setup, cuda=False, sleeps=False).arguments["max_lora_rank"] == 16
    with pytest.raises(UserError, match="no LoRA in float32"):
        vllm_setup(setup, cuda=True, sleeps=False)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    ("architecture", "method"), [("llama", {}), ("llama", LORA), ("mixtral", {}), ("gpt_neox", {})]
)
def test_vllm_is_sent_what_a_saved_model_holds(policy_of, tmp_path, architecture, method, stage):
    model = tiny.save(tmp_path / "model", tiny.causal(architecture), tiny.word_tokenizer())
    policy = policy_of(**VLLM, **method, model_name_or_path=model, **{"policy.zero_stage": stage})
    policy.export(tmp_path / "saved")
    [saved] = map(load_file, (tmp_path / "saved").glob("*.safetensors"))
    entries = policy.weight_sender.manifest.entries
    assert sorted(entry.name for entry in entries) == sorted(saved)
    for entry, tensor in zip(entries, policy.weight_sender.tensors(), strict=True):
        assert (entry.shape, entry.dtype) == (tensor.shape, tensor.dtype)
        assert torch.equal(tensor, saved[entry.name])


@pytest.mark.ray
def test_a_vllm_worker_needs_none_of_the_training_libraries():
    absent = "import sys; sys.modules |= dict.fromkeys(['deepspeed', 'peft', 'trl', 'datasets', 'pyarrow', 'upath'])"
    modules = "actors.sampler, cluster.transfer, rloom.rollout.vllm_engine, rloom.engine.ranks"
    subprocess.run([sys.executable, "-c", f"{absent}; import {modules}"], check=True)


def test_trls_keys_for_vllm_are_taken(base):
    role = load_config(RlooConfig, base, {"use_vllm": "true", "vllm_tensor_parallel_size": 2}).rollout
    assert (role.engine, role.tensor_parallel_size) == ("vllm", 2)


def test_both_sets_of_constraints_have_one_ray():
    pins = [
        re.search(r"^ray==.*", (ROOT / name).read_text(), re.M)[0]
        for name in ("constraints.txt", "constraints-vllm.txt")
    ]
    assert pins[0] == pins[1]


def test_a_vllm_that_does_not_follow_the_policy_stops_the_run(setup_of):
    state = RLState(setup_of(**VLLM).config, PromptSet(), evaluates=False)
    zeros = np.zeros((1, 2))
    parts = [ScoredGroups(tiny.random_groups([(2, [3, 1])]), Scores(zeros, {}, {}, {}))]
    first = state.step_report(1, parts, TrainStepOutput(zeros, {"sampling/sampling_logp_difference/mean": 0.1}))
    state.summary |= first.metrics
    state.step_report(2, parts, TrainStepOutput(zeros, {"sampling/sampling_logp_difference/mean": 1.4}))  # it is stale
    with pytest.raises(RunError, match=r"differ by 1\.4 per token"):
        state.step_report(1, parts, TrainStepOutput(zeros, {"sampling/sampling_logp_difference/mean": 1.4}))
