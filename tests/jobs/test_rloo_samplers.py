"""Dedicated samplers, streaming and staleness."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import oracles, tiny
from tests.jobs.interruptions import After, assert_unharmed, signal_worker
from tests.jobs.test_recovery import recoveries
from tests.jobs.test_rloo_layouts import SHARDED, SMALL_BATCHES, assert_agree
from tests.oracles import saved

pytestmark = pytest.mark.ray

DEDICATED = {"rollout.workers": 1}  # the pool's size decides
RUN = {"prompts_per_step": 7, "max_steps": 3, "learning_rate": 0.05}
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}


@pytest.mark.parametrize(
    "method",
    [
        {},
        {"normalize_advantages": True, "max_grad_norm": 0.05},
        {"num_iterations": 2},
        LORA,
        LORA | {"load_in_4bit": True},
    ],
    ids=["full", "normalised and clipped", "two passes", "LoRA", "QLoRA"],
)
def test_streaming_from_dedicated_samplers_agrees_with_one_worker(train, method):
    settings = RUN | method | {"eval_dataset_size": 1, "eval_steps": 1}
    start = saved(train(**settings | {"learning_rate": 0, "max_steps": 1}).folder / "final")
    expected = train(**settings)
    for stage in (2, 3):
        run = train(2, **settings, **DEDICATED, **SMALL_BATCHES, **{"policy.zero_stage": stage})
        assert_agree(run, expected, start, 1e-3)
        assert run.metric("staleness") == expected.metric("staleness") == [0, 0, 0]
        assert max(run.metric("sampling/sampling_logp_difference/mean")) < 1e-4
        np.testing.assert_allclose(run.steps[-1].advantages, expected.steps[-1].advantages, atol=1e-3)


def test_what_functions_log_stays_with_its_completion(train):
    def echo(completions, log_extra, log_metric):
        log_extra("text", completions)
        log_metric("length", np.mean(list(map(len, completions))))
        return list(map(len, completions))

    run = train(**RUN, **DEDICATED, reward_funcs=[echo], reward_max_length=8)
    for row in tiny.read_jsonl(run.folder / "completions.jsonl"):
        assert (row["extra"]["text"], row["rewards"]["echo"]) == (row["completion"], len(row["completion"]))
    assert run.metric("length") == pytest.approx(run.metric("rewards/echo/mean"))
    expected = train(**RUN, reward_funcs=[echo], reward_max_length=8).metric("reward_model/truncated")
    assert run.metric("reward_model/truncated") == expected


@pytest.mark.parametrize("staleness", [1, 2])
def test_a_stale_step_is_sampled_by_exactly_the_weights_it_names_in_any_layout(train, files, staleness):
    settings = RUN | DEDICATED | {"max_staleness": staleness, "max_steps": 5}
    expected = train(**settings, **{"rollout.stream_parts": 1})
    assert_agree(
        train(2, **settings, **SHARDED), expected, saved(train(max_steps=1, learning_rate=0).folder / "final"), 1e-3
    )
    assert expected.metric("staleness") == [min(step, staleness) for step in range(5)]
    assert expected.metric("sampling/importance_ess")[0] == pytest.approx(1)
    assert expected.metric("sampling/importance_ess")[-1] < 0.999

    version = 4 - staleness
    model = AutoModelForCausalLM.from_pretrained(train(**settings | {"max_steps": version}).folder / "final")
    for group in expected.steps[-1].groups:
        assert group.version == version
        for completion in group.completions:
            with torch.no_grad():
                logprobs = oracles.token_logprobs(model, group.prompt.token_ids, completion.token_ids)
            np.testing.assert_allclose(completion.sampler_logprobs, logprobs, atol=1e-4)


def test_at_a_staleness_of_two_the_policy_trains_on_while_a_sampler_stands_still(train, files, tmp_path):
    """By the end of step 3 the sampler has been given two more rollouts, and then it is killed before it starts any."""
    settings = RUN | DEDICATED | {"max_staleness": 2, "max_steps": 6, "beta": 0}

    def stop_once_idle():
        train.pools[1]["rollout"].ping()
        signal_worker(tmp_path, "rollout", number=signal.SIGSTOP)

    faults = After({1: stop_once_idle, 3: lambda: signal_worker(tmp_path, "rollout")})
    train(**settings, output_dir=tmp_path, callbacks=[faults], hang_timeout=20)
    assert recoveries(tmp_path) == [("died", "rollout", 0)]
    assert_unharmed(tmp_path, train(**settings).folder, saved(Path(files.policy)))


def test_bfloat16_weights_reach_the_samplers_and_there_may_be_more_samplers_than_prompts(train):
    run = train(2, **RUN | {"prompts_per_step": 1, "learning_rate": 0.2}, **DEDICATED, **SHARDED, dtype="bfloat16")
    assert abs(run.metric("kl")[-1]) > 0.2
    assert max(run.metric("sampling/sampling_logp_difference/mean")) < 0.05
