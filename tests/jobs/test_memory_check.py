"""What a job makes of the planner's verdict, on a cluster that is only described."""

import logging
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

from actors import starting
from actors.reference import ReferenceActor
from actors.reward import RewardActor
from actors.trainer import TrainerActor
from cluster.placement import Resources, place
from cluster.worker import Worker
from rloom.config.inference import SampleConfig
from rloom.config.loading import dump_config, load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_roles
from rloom.errors import UserError
from rloom.planning.estimate import Planner
from rloom.planning.search import choose
from rloom.planning.supply import GIB, Cluster, Node
from tests.rloom.planning.published import folder_of

ACTORS = {"policy": TrainerActor, "reference": ReferenceActor, "reward": RewardActor}
LONG = {"use_vllm": True, "num_generations": 16, "max_completion_length": 4096, "prompts_per_step": 128}


class SeatedGroup(list):
    """Stands for the workers in some seats, on GPUs that each have `free` bytes before their workers' contexts."""

    def __init__(self, placements, plan, free):
        super().__init__(placements)
        self.infos = [
            SimpleNamespace(node="a", device=f"cuda:{seat.bundle}" if seat.gpus else "cpu") for seat in placements
        ]
        tenants = Counter(seat.bundle for own in plan.placements.values() for seat in own)
        self._free = [free and free - tenants[seat.bundle] * 700 * 2**20 for seat in placements]

    def call(self, method):
        assert method.__name__ == "free_gpu_memory"
        return SimpleNamespace(get=lambda: self._free)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns each role's GPUs, and the roles that idle. All three models have 3.5 GiB of weights or nearly.

    `start.asked` is then the job's config, `start.resolved` what its workers get, and `start.launch` Ray's orders.
    """
    model = folder_of(tmp_path, "llama-2-7b", num_hidden_layers=8)

    def run(gpus, gib, free=None, longest=600, host=None, grows_to=0, free_gib=None, **settings):
        def describe(gpus, free):
            whole = Cluster((Node(gpus, host),), gib and int(gib * GIB))
            monkeypatch.setattr(starting, "cluster_resources", lambda: Resources(16, gpus))
            monkeypatch.setattr(starting, "free_resources", lambda: Resources(16, free))
            monkeypatch.setattr(starting, "survey", lambda: (whole, whole.with_gpus(free)))

        def grow_to(asked, deadline):
            if asked <= grows_to:
                describe(asked, asked)
            return asked <= grows_to

        describe(gpus, gpus if free is None else free)
        monkeypatch.setattr(starting, "grow_to", grow_to)
        named = {"model_name_or_path": model, "reward_model_name_or_path": model, "autoscale_timeout": 0}
        schema = SampleConfig if settings.pop("job", None) == "sample" else RlooConfig
        run.asked = config = load_config(schema, named, settings)
        actors = {name: kind for name, kind in ACTORS.items() if hasattr(config, name)}
        actors |= {"rollout": Worker} if schema is RlooConfig and config.rollout.dedicated else {}
        run.launch = starting.start_roles(config, actors, longest=longest)
        plan, room = run.launch.plan, int((free_gib or gib or 0) * GIB) or None
        groups = {name: SeatedGroup(placements, plan, room) for name, placements in plan.placements.items()}
        run.resolved = starting.resolve_sizes(config, groups, longest)
        idling = [name for name in groups if getattr(getattr(run.resolved, name), "offload", None) == "idle"]
        return [len(placements) for placements in plan.placements.values()], idling

    def launch(plan, classes, timeout, environments, growth):
        return SimpleNamespace(plan=plan, environments=environments)

    monkeypatch.setattr(starting, "launch", launch)
    monkeypatch.setattr(starting, "check_drivers", lambda: None)
    return run


def test_a_job_that_fits_starts_without_a_warning(start, caplog):
    assert start(4, 80, placement="separate") == ([2, 1, 1], [])
    assert max(record.levelno for record in caplog.records) == logging.INFO


@pytest.mark.parametrize(("gib", "placement"), [(80, "auto"), (24, "auto"), (24, "separate")])
def test_a_job_takes_the_layout_and_sizes_that_rloom_plan_shows_and_its_config_repeats_them(start, gib, placement):
    counts, _ = start(8, gib, longest=5000, placement=placement, **LONG)
    planned = choose(Planner(start.asked, place, 5000), Cluster((Node(8),), gib * GIB)).estimate
    hardware = {name: Hardware(count, True, True) for name, count in zip(planned.roles, counts, strict=True)}
    resolved = resolve_roles(start.resolved, hardware)
    assert resolved == planned.config
    assert resolved.rollout.workers >= 4
    assert resolved.rollout.kv_cache_gib

    placements = start.launch.plan.placements
    start(8, gib, longest=5000, **yaml.safe_load(dump_config(resolved)))
    assert (start.launch.plan.placements, start.resolved) == (placements, resolved)


def test_sizes_go_by_the_memory_that_is_free(start):
    def sizes(gib, free_gib):
        start(1, gib, free_gib=free_gib, prompts_per_step=256)
        return start.resolved.rollout.max_batch_size, start.resolved.gradient_checkpointing

    assert sizes(80, 79) == sizes(80, 80) == (384, False)
    assert sizes(80, 46) == sizes(None, 46) < sizes(80, 80)  # the second, where nvidia-smi tells nothing


@pytest.mark.parametrize(("gpus", "settings"), [(0, {}), (1, {"check_memory": False})])
def test_without_gpus_or_the_check_the_sizes_are_the_defaults(start, gpus, settings):
    start(gpus, 80, **settings)
    resolved = start.resolved
    assert (resolved.max_tokens_per_microbatch, resolved.rollout.max_batch_size) == (4096, 128)
    assert resolved.gradient_checkpointing is None  # and so on for GPUs, and off for CPUs


def test_vllm_in_sample_makes_whole_engines_of_the_policy_in_its_environment(start):
    environment = {"py_executable": "/opt/vllm/bin/python"}
    rollout = {"engine": "vllm", "tensor_parallel_size": 2, "runtime_env": environment}
    assert start(6, 80, job="sample", placement="separate", check_memory=False, rollout=rollout)[0] == [4, 1]
    assert start.launch.environments == {"policy": environment}


def test_models_that_cannot_fit_are_refused_with_need_supply_a_proposal_and_a_way_out(start):
    message = r"needs [\d.]+ GiB, and has 15.2 GiB usable of 16.0.*fits: --.*--check_memory false"
    with pytest.raises(UserError, match=re.compile(message, re.DOTALL)):
        start(1, 16)
    assert start(1, 16, check_memory=False) == start(1, None) == ([1, 1, 1], [])


def test_models_that_exceed_a_cpu_nodes_memory_are_refused(start):
    with pytest.raises(UserError, match=r"host memory, and has 16\.0 GiB"):
        start(0, None, host=16 * GIB)


def test_a_peak_that_the_datas_length_takes_over_the_limit_only_warns(start, caplog):
    settings = {"placement": "separate", "prompts_per_step": 64, "rollout.max_batch_size": 128}
    start(4, 30, **settings)
    assert "may run out" not in caplog.text
    assert start(4, 30, longest=8000, **settings) == ([2, 1, 1], [])
    assert re.search(r"may run out of memory.*needs.*fits: --rollout.max_batch_size", caplog.text, re.DOTALL)


def test_auto_colocates_if_only_that_fits_and_a_stated_placement_stands(start, caplog):
    assert start(3, 28)[0] == [3, 3, 3]
    assert "the job takes --placement colocated" in caplog.text
    with pytest.raises(UserError, match="--placement colocated"):
        start(3, 28, placement="separate")


def test_frozen_models_idle_if_memory_needs_it_unless_their_offload_is_stated(start, caplog):
    assert start(1, 80) == ([1, 1, 1], [])
    assert start(1, 44, reward={"offload": "none"}) == ([1, 1, 1], ["reference"])
    assert start(1, 44, reference={"offload": "none"}) == ([1, 1, 1], ["reward"])
    assert "the job takes --reference.offload idle." in caplog.text
    caplog.clear()
    assert start(1, 44, reference={"offload": "none"}, reward={"offload": "none"}) == ([1, 1, 1], [])
    assert re.search("fits: .*offload idle", caplog.text)


def test_a_job_takes_the_free_gpus_unless_its_models_need_more(start):
    start(8, 80, free=3)
    assert start.launch.plan.need.gpus == 3
    start(8, 16, free=1)
    assert start.launch.plan.need.gpus == 8


def test_an_architecture_that_the_planner_cannot_build_goes_on(start, monkeypatch, caplog):
    monkeypatch.setattr("rloom.planning.models.shape_of", lambda model, longest: model.no_such_thing)
    assert start(1, 1) == ([1, 1, 1], [])
    assert "Memory is not checked" in caplog.text


def test_a_checkpoint_that_is_stored_quantised_is_not_refused_for_its_full_size(start, tmp_path, caplog):
    model = folder_of(tmp_path, "llama-3.1-70b", quantization_config={"quant_method": "awq"})
    assert start(3, 80, reward_model_name_or_path=model, placement="separate") == ([1, 1, 1], [])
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


def test_vllms_cache_refuses_a_job_only_if_it_is_stated_too_large_or_cannot_hold_one_sequence(start):
    rollout = {"engine": "vllm", "max_batch_size": 1024, "workers": 1}
    settings = {"prompts_per_step": 512, "longest": 8000, "placement": "separate"}
    start(8, 80, rollout=rollout, **settings)
    assert 48 <= start.resolved.rollout.kv_cache_gib < 72
    with pytest.raises(UserError, match=r"(?s)counting vLLM's cache.*fits: --rollout.kv_cache_gib null"):
        start(8, 80, rollout=rollout | {"kv_cache_gib": 100}, **settings)
    with pytest.raises(UserError, match="counting vLLM's cache"):  # 3.5 GiB of weights, and 1 of one sequence
        start(1, 4.2, job="sample", rollout={"engine": "vllm"}, reward={"gpus_per_worker": 0}, longest=8000)


def test_a_role_that_the_planner_knows_nothing_of_does_not_start(start):
    with pytest.raises(NotImplementedError, match=r"lacks the roles \{'reference'\}"):
        start(4, 80, beta=0)  # the fixture asks for a reference, which such a run has no workload for
