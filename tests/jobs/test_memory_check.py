"""What a job makes of the planner's verdict, on a cluster that is only described."""

import re

import pytest

from actors import starting
from actors.policy import PolicyActor
from actors.reference import ReferenceActor
from actors.reward import RewardActor
from cluster.placement import Supply
from cluster.worker import Worker
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError
from rloom.planning.supply import GIB, Cluster, Node
from tests.rloom.planning.published import folder_of

ACTORS = {"policy": PolicyActor, "reference": ReferenceActor, "reward": RewardActor}


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns each role's GPUs, and the roles that idle. All three models have 3.5 GiB of weights or nearly."""
    model = folder_of(tmp_path, "llama-2-7b", num_hidden_layers=8)

    def launch(plan, classes, *_):
        idling = [name for name, kind in classes.items() if getattr(kind, "short_of_memory", False)]
        return [len(seats) for seats in plan.seats.values()], idling

    def run(gpus, gib, free=None, longest=600, host=None, grows_to=0, **settings):
        def describe(gpus, free):
            whole = Cluster((Node(gpus, host),), gib and int(gib * GIB))
            monkeypatch.setattr(starting, "cluster_supply", lambda: Supply(16, gpus))
            monkeypatch.setattr(starting, "free_supply", lambda: Supply(16, free))
            monkeypatch.setattr(starting, "survey", lambda: (whole, whole.with_gpus(free)))

        def grow_to(asked, deadline):
            if asked <= grows_to:
                describe(asked, asked)
            return asked <= grows_to

        describe(gpus, gpus if free is None else free)
        monkeypatch.setattr(starting, "grow_to", grow_to)
        named = {"model_name_or_path": model, "reward_model_name_or_path": model, "autoscale_timeout": 0}
        config = load_config(RlooConfig, named, settings)
        actors = ACTORS | ({"rollout": Worker} if config.rollout.workers else {})
        return starting.start_roles(config, actors, longest=longest)

    monkeypatch.setattr(starting, "launch", launch)
    return run


def test_a_job_that_fits_starts_without_a_word(start, caplog):
    assert start(4, 80) == ([2, 1, 1], [])
    assert caplog.text == ""


def test_models_that_cannot_fit_are_refused_with_need_supply_a_proposal_and_a_way_out(start):
    message = r"needs [\d.]+ GiB, and has 15.2 GiB usable of 16.0.*fits: --.*--check_memory false"
    with pytest.raises(UserError, match=re.compile(message, re.DOTALL)):
        start(1, 16)
    assert start(1, 16, check_memory=False) == start(1, None) == ([1, 1, 1], [])


def test_models_that_exceed_a_cpu_nodes_memory_are_refused(start):
    with pytest.raises(UserError, match=r"host memory, and has 16\.0 GiB"):
        start(0, None, host=16 * GIB)


def test_a_peak_that_the_datas_length_takes_over_the_limit_only_warns(start, caplog):
    settings = {"placement": "separate", "prompts_per_step": 64}
    start(4, 30, **settings)
    assert caplog.text == ""
    assert start(4, 30, longest=8000, **settings) == ([2, 1, 1], [])
    assert re.search(r"may run out of memory.*needs.*fits: --rollout.max_batch_size", caplog.text, re.DOTALL)


def test_auto_colocates_if_only_that_fits_and_a_stated_placement_stands(start, caplog):
    assert start(3, 28) == ([3, 3, 3], [])
    assert "the job takes --placement colocated." in caplog.text
    with pytest.raises(UserError, match="--placement colocated"):
        start(3, 28, placement="separate")


def test_frozen_models_idle_if_memory_needs_it_unless_their_offload_is_stated(start, caplog):
    assert start(1, 44) == ([1, 1, 1], ["reference"])
    assert start(1, 44, reference={"offload": "none"}) == ([1, 1, 1], ["reward"])
    assert "the job takes --reference.offload idle." in caplog.text
    caplog.clear()
    assert start(1, 44, reference={"offload": "none"}, reward={"offload": "none"}) == ([1, 1, 1], [])
    assert re.search("fits: .*offload idle", caplog.text)


def test_a_job_takes_the_free_gpus_unless_its_models_need_more(start):
    assert start(8, 80, free=3)[0] == [1, 1, 1]
    assert start(8, 16, free=1)[0] == [6, 1, 1]


def test_an_architecture_that_the_planner_cannot_build_goes_on(start, monkeypatch, caplog):
    monkeypatch.setattr("rloom.planning.catalogue.shape_of", lambda model, longest: model.no_such_thing)
    assert start(1, 1) == ([1, 1, 1], [])
    assert "Memory is not checked" in caplog.text


def test_a_checkpoint_that_is_stored_quantised_is_not_refused_for_its_full_size(start, tmp_path, caplog):
    model = folder_of(tmp_path, "llama-3.1-70b", quantization_config={"quant_method": "awq"})
    assert start(4, 80, reward_model_name_or_path=model, placement="separate") == ([2, 1, 1], [])
    assert "may run out of memory" in caplog.text


def test_engines_that_do_not_divide_the_heads_are_refused(start):
    with pytest.raises(UserError, match="does not divide the policy's 32 attention heads"):
        start(8, None, rollout={"engine": "vllm", "tensor_parallel_size": 3})


def test_a_cluster_that_can_grow_is_asked_for_the_gpus_that_the_models_need(start, caplog):
    with pytest.raises(UserError, match="With more GPUs it would fit: --nodes 1 --gpus_per_node 2"):
        start(1, 30)
    assert start(1, 30, grows_to=8)[0] == [2, 2, 2]
    assert "models need 2 GPUs" in caplog.text


def test_a_cluster_is_not_grown_for_a_job_that_would_need_other_settings_too(start, caplog):
    with pytest.raises(UserError, match=r"With more GPUs it would fit: .*--policy\."):
        start(1, 30, grows_to=512, policy={"workers": 1})
    assert "has grown" not in caplog.text


def test_a_vllm_cache_that_cannot_be_allocated_refuses_the_job_unless_vllm_sizes_it(start):
    rollout, settings = {"engine": "vllm", "max_batch_size": 1024}, {"prompts_per_step": 512, "longest": 8000}
    with pytest.raises(UserError, match=r"(?s)counting vLLM's cache.*fits: --rollout.max_batch_size"):
        start(8, 80, rollout=rollout, **settings)
    assert start(8, 80, rollout=rollout | {"gpu_memory_utilization": 0.9}, **settings)[0] == [5, 1, 1, 1]
