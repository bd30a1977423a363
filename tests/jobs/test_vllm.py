"""rloom against the real vLLM: the installed one, or that of the Python which `RLOOM_TEST_VLLM_PYTHON` names."""

import importlib.util
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from cluster.connection import private_ray
from jobs import rloo
from tests import oracles, tiny
from tests.clusters import ROOT
from tests.jobs.conftest import Run

PYTHON = os.environ.get("RLOOM_TEST_VLLM_PYTHON")
pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not (PYTHON or importlib.util.find_spec("vllm")), reason="vLLM is not installed"),
]

CUDA = torch.cuda.is_available()
VLLM = {"rollout.engine": "vllm", "dtype": "float32"}
VLLM |= {"rollout.runtime_env": {"py_executable": PYTHON, "env_vars": {"PYTHONPATH": str(ROOT)}}} if PYTHON else {}
MISMATCH = "sampling/sampling_logp_difference/mean"
# vLLM has kernels only for heads of usual sizes, and shares a prompt only in whole blocks of up to 128 tokens.
SHAPE = {"hidden_size": 256, "intermediate_size": 128, "max_position_embeddings": 256, "initializer_range": 0.08}
PROMPTS = [*tiny.PROMPTS, "the film was very long and " * 28]


# vLLM has its own code for Llama in some versions, and runs that of transformers in others.
@pytest.fixture(params=["auto", "transformers"])
def run_with_vllm(request, base, tmp_path):
    engine = {"rollout.engine_kwargs": {"enforce_eager": True, "model_impl": request.param}}

    def run(architecture="llama", tied=False, **changes):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        model = tiny.save(
            folder / "model", tiny.causal(architecture, tie_word_embeddings=tied, **SHAPE), tiny.word_tokenizer()
        )
        settings = {"model_name_or_path": model, "reward_model_name_or_path": None, "prompts_per_step": 6}
        settings |= {"max_steps": 4, "beta": 0, "temperature": 0.7, "learning_rate": 0.002}
        record = Run(folder / "run")
        rloo.run(
            base,
            settings | VLLM | engine | changes | {"output_dir": record.folder},
            train_dataset=[{"prompt": prompt} for prompt in PROMPTS],
            reward_funcs=[lambda completions: [text.count("o") for text in completions]],
            callbacks=[record],
        )
        record.model = changes.get("model_name_or_path", model)
        return record

    if CUDA:
        with private_ray():
            yield run
    else:
        request.getfixturevalue("cluster")
        yield run


def assert_follows(run, temperature=0.7, tolerance=1e-3):
    """It agrees with the trainer in every step, and by the last it is far from the weights that it started with."""
    assert max(run.metric(MISMATCH)) < tolerance
    start, gaps = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32), []
    for group in run.steps[-1].groups:
        for own in group.completions:
            with torch.no_grad():
                logprobs = oracles.token_logprobs(start, group.prompt.token_ids, own.token_ids, temperature)
            gaps += np.abs(own.sampler_logprobs - logprobs.numpy()).tolist()
    assert np.mean(gaps) > 10 * tolerance


def test_it_follows_full_training_and_draws_by_the_runs_settings_alone(run_with_vllm):
    run = run_with_vllm(tied=True, stop_token=["eos", "\u2581cold"], eval_dataset_size=1, eval_steps=2)
    assert_follows(run)
    stops = {tiny.EOS, tiny.word_tokenizer().convert_tokens_to_ids("\u2581cold")}
    completions = [own for step in run.steps for group in step.groups for own in group.completions]
    assert {own.ended for own in completions} == {True, False}
    for own in completions:
        *body, last = own.token_ids.tolist()
        assert not stops & set(body) and own.ended == (last in stops) and (own.ended or len(body) == 7)
    assert all(len(set(map(tuple, group))) > 1 for group in run.completions[0])
    assert run.metric("sampling/importance_ess") == pytest.approx([1] * 4, abs=1e-3)
    assert [{group.version for group in report.groups} for report in run.evaluations] == [{0}, {2}, {4}]


def test_it_follows_an_adapter_and_wakes_with_it(run_with_vllm):
    lora = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear", "learning_rate": 0.005}
    run = run_with_vllm(**lora, **{"rollout.sleep": True}, dtype="bfloat16" if CUDA else "float32")
    assert_follows(run, tolerance=0.03 if CUDA else 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="an engine of two workers needs two GPUs")
def test_an_engine_of_two_workers_follows_a_sharded_policy_and_draws_what_two_engines_draw(run_with_vllm):
    sharded = {"policy.workers": 2, "policy.zero_stage": 3, "rollout.workers": 2}
    run = run_with_vllm(**sharded, **{"rollout.tensor_parallel_size": 2, "rollout.sleep": True})
    assert_follows(run)
    assert run.completions[0] == run_with_vllm(**{"rollout.workers": 2}, max_steps=1).completions[0]


def test_it_follows_smollm2_over_several_updates(run_with_vllm):
    from huggingface_hub import try_to_load_from_cache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"run `hf download {name}` first")
    run = run_with_vllm(model_name_or_path=name, optim="adamw_torch", learning_rate=2e-5, max_completion_length=16)
    print("Mismatch per token, by step:", run.metric(MISMATCH))
    assert_follows(run)
