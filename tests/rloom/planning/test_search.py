import itertools

import pytest

from rloom.config.inference import SampleConfig
from rloom.config.loading import changed
from rloom.config.sft import SftConfig
from rloom.planning.search import choose
from tests.rloom.planning.published import cluster_of

LONG = {"use_vllm": True, "num_generations": 16, "max_completion_length": 8192}


def counts(choice):
    return {name: len(role.gpus) for name, role in choice.estimate.roles.items()}


@pytest.mark.parametrize("policy", ["qwen2.5-7b", "llama-2-7b", "llama-3.1-8b"])
@pytest.mark.parametrize("step", [{}, {"prompts_per_step": 128}])
@pytest.mark.parametrize(("beta", "scored"), [(0, False), (0.05, False), (0.05, True)])
def test_long_completions_give_vllm_at_least_half_of_the_gpus_and_fit(planner_of, policy, step, beta, scored):
    choice = choose(planner_of(policy, policy if scored else None, beta=beta, **LONG, **step), cluster_of())
    assert choice.estimate.fits
    assert counts(choice)["rollout"] >= 4


def test_auto_shares_gpus_where_that_is_clearly_faster(planner_of):
    planner = planner_of("pythia-1b", "pythia-1b", prompts_per_step=128, max_completion_length=53)
    choice = choose(planner, cluster_of())
    assert choice.changes == {"placement": "colocated"}
    assert choice.estimate.timing.step < planner.estimate(cluster_of()).timing.step / 1.05


def test_auto_keeps_roles_apart_where_sharing_gains_nothing(planner_of):
    choice = choose(planner_of("pythia-1b", "pythia-1b", prompts_per_step=4), cluster_of())
    assert all(len(use.roles) == 1 for use in choice.estimate.gpus)


@pytest.mark.parametrize("lag", [0, 1])
def test_separate_roles_get_the_division_that_trying_all_would_find(planner_of, lag):
    planner = planner_of("qwen2.5-1.5b", placement="separate", prompts_per_step=64, max_staleness=lag, **LONG)
    choice, keys = choose(planner, cluster_of()), ("policy.workers", "reference.workers", "rollout.workers")
    divisions = (own for own in itertools.product(range(1, 7), repeat=3) if sum(own) == 8)
    configs = (changed(planner.config, dict(zip(keys, own, strict=True))) for own in divisions)
    fastest = min(planner.estimate(cluster_of(), config).timing.step for config in configs)
    assert choice.estimate.timing.step == pytest.approx(fastest, rel=0.01)
    assert choice.estimate.timing.step < planner.estimate(cluster_of()).timing.step / 2
    assert all(len(use.roles) == 1 for use in choice.estimate.gpus)


def test_a_large_reward_model_gets_more_gpus_than_a_small_reference(planner_of):
    planner = planner_of("qwen2.5-1.5b", "llama-3.1-8b", placement="separate", prompts_per_step=1024)
    workers = counts(choose(planner, cluster_of(nodes=2)))
    assert workers["reward"] > workers["reference"]
    assert sum(workers.values()) == 16


@pytest.mark.parametrize("placement", ["auto", "separate", "colocated"])
def test_stated_values_stand(planner_of, placement):
    stated = {"rollout.workers": 1, "reference.workers": 2, "policy.zero_stage": 2, "reference.offload": "none"}
    choice = choose(planner_of(placement=placement, prompts_per_step=128, **LONG, **stated), cluster_of())
    assert not choice.changes.keys() & stated.keys()
    assert (counts(choice)["rollout"], counts(choice)["reference"]) == (1, 2)
    assert choice.changes.get("placement", placement) == placement or placement == "auto"


def test_stated_shares_of_a_gpu_keep_their_roles_together(planner_of):
    halves = {"reference.gpus_per_worker": 0.5, "reward.gpus_per_worker": 0.5}
    choice = choose(planner_of("pythia-1b", "pythia-1b", prompts_per_step=128, **halves), cluster_of())
    assert [use.roles for use in choice.estimate.gpus] == [("policy",)] * 7 + [("reference", "reward")]


def test_the_policy_keeps_min_workers(planner_of):
    planner = planner_of("qwen2.5-1.5b", placement="separate", prompts_per_step=64, min_workers=6, **LONG)
    assert counts(choose(planner, cluster_of()))["policy"] == 6


@pytest.mark.parametrize("placement", ["separate", "colocated"])
def test_workers_make_whole_engines(planner_of, placement):
    planner = planner_of("qwen2.5-1.5b", placement=placement, prompts_per_step=64, vllm_tensor_parallel_size=2, **LONG)
    assert counts(choose(planner, cluster_of(7)))["rollout"] in ((6,) if placement == "colocated" else (2, 4))


def test_sample_gives_its_policy_whole_engines_that_never_sleep(planner_of):
    planner = planner_of("llama-3.1-70b", schema=SampleConfig, use_vllm=True, vllm_tensor_parallel_size=4)
    estimate = choose(planner, cluster_of(5, nodes=2)).estimate
    policy = estimate.roles["policy"]
    assert (estimate.fits, len(policy.gpus)) == (True, 8)
    assert policy.memory.state.weights == policy.workload.shape.parameters * 2 / 4
    assert policy.memory.resident > policy.memory.state.weights + policy.memory.kv_cache


def test_stage_3_is_taken_only_if_memory_calls_for_it(planner_of):
    planner = planner_of(schema=SftConfig)
    assert [choose(planner, cluster_of(gib=gib)).changes for gib in (80, 32)] == [{}, {"policy.zero_stage": 3}]


@pytest.mark.parametrize(("settings", "gib"), [({"check_memory": False}, 80), ({}, None)])
def test_without_a_memory_check_the_usual_layout_and_sizes_stay(planner_of, settings, gib):
    choice = choose(planner_of(**LONG, **settings), cluster_of(gib=gib))
    assert counts(choice) == {"policy": 6, "reference": 1, "rollout": 1}
    assert (choice.changes, choice.estimate.sizes, choice.estimate.config.gradient_checkpointing) == ({}, {}, True)


def test_the_search_tries_few_layouts_on_hundreds_of_gpus(planner_of, monkeypatch):
    planner, tried = planner_of("qwen2.5-7b", "qwen2.5-7b", placement="separate", prompts_per_step=2048, **LONG), []
    estimate = planner.estimate
    monkeypatch.setattr(planner, "estimate", lambda *arguments: tried.append(0) or estimate(*arguments))
    choice = choose(planner, cluster_of(nodes=64))
    assert len(tried) < 400
    assert choice.estimate.fits
    assert min(counts(choice).values()) > 16
