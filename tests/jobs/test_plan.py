import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from actors.rl import start_workers
from cluster.nodes import sizes_here
from jobs import plan
from jobs.cli import main
from jobs.commands import JOB_SCHEMAS
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.planning.estimate import Planner
from rloom.planning.flags import cluster_settings, parse_plan_flags, schema_of
from rloom.planning.supply import GIB, Cluster, Node
from tests.rloom.planning.published import folder_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Few layers build quickly, and a GPU can be as small as they need."""
    parent = tmp_path_factory.mktemp("configs")
    return {
        "small": folder_of(parent, "pythia-1b", num_hidden_layers=2),
        "large": folder_of(parent, "llama-2-7b", num_hidden_layers=8),
    }


@pytest.fixture
def command(models, capsys):
    def run(line):
        code = main(["plan", *shlex.split(line.format(**models))])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def estimate(models):
    def of(gpus, nodes=1, **settings):
        named = {"model_name_or_path": models["large"], "reward_model_name_or_path": models["small"]}
        return Planner(load_config(RlooConfig, named, settings), plan.place).estimate(Cluster((Node(gpus),) * nodes))

    return of


RLOO = "--model_name_or_path {large} --reward_model_name_or_path {small}"


def test_it_shows_each_roles_place_and_memory_from_configs_alone(command):
    roles = "--placement separate --reference.workers 1 --reward.workers 1"
    code, out, _ = command(f"{RLOO} {roles} --nodes 2 --gpus-per-node=4 --gpu_memory 80 --host_memory 500")
    assert code == 0
    assert re.search(r"policy +1,881,214,976 +6 +0-1 +0-5 +2 +bfloat16", out)
    assert re.search(r"reference +1,881,214,976 +1 +1 +6 +0 +bfloat16", out)
    assert re.search(r"weights +3\.5 +3\.5 +0\.4", out)
    assert all(part in out for part in ("gradients", "optimizer", "activations", "KV cache", "host memory", "job fits"))


def test_it_shows_the_seconds_of_each_phase_and_each_roles_idle_share_as_estimates(command, models):
    settings = {"model_name_or_path": models["large"], "reward_model_name_or_path": models["small"], "use_vllm": True}
    timing = plan.run("rloo", {"gpus_per_node": 8, "gpu": "A100"}, settings).timing
    code, out, _ = command(f"{RLOO} --use_vllm --gpus_per_node 8 --gpu a100")
    assert (code, "8 GPUs of 80.0 GiB" in out, "speed of the A100." in out) == (0, True, True)
    seconds = " +".join(f"{own:.2f}" for own in (*timing.phases.values(), timing.step))
    assert re.search(rf"sample +reference +reward +train +weight sync +step\W+{seconds}", out)
    assert re.search(
        r"policy +reference +reward +rollout\W+" + " +".join(map("{:.0%}".format, timing.idle.values())), out
    )
    assert "no GPU has checked" in out
    assert "H100 (`--gpu` names another kind)" in command(f"{RLOO} --gpus_per_node 8")[1]
    assert "seconds" not in command(f"{RLOO} --gpus_per_node 0")[1]


@pytest.mark.parametrize(
    ("recipe", "policy", "cluster"),
    [
        ("1b-lora", "qwen2.5-1.5b", "--gpus_per_node 1 --gpu_memory 24"),
        ("7b-one-node", "qwen2.5-7b", "--gpus_per_node 8 --gpu_memory 80"),
        ("7b-two-nodes", "qwen2.5-7b", "--nodes 2 --gpus_per_node 8 --gpu_memory 80"),
        ("70b", "llama-3.1-70b", "--nodes 6 --gpus_per_node 8 --gpu_memory 80 --host_memory 500"),
    ],
)
def test_the_gpu_recipes_fit_even_with_a_reward_model_as_large_as_the_policy_up_to_8b(
    command, tmp_path, recipe, policy, cluster
):
    model, reward = folder_of(tmp_path, policy), folder_of(tmp_path, policy.replace("70b", "8b"))
    code, _, error = command(
        f"--config {ROOT}/configs/rloo-{recipe}.yaml {RLOO.format(large=model, small=reward)} {cluster}"
    )
    assert (code, error) == (0, "")
    assert "lora" in recipe or "placement: separate" in (ROOT / f"configs/rloo-{recipe}.yaml").read_text("utf-8")


def test_dedicated_samplers_take_the_cache_and_the_whole_weights_from_the_policy(estimate, command):
    in_place, dedicated = (estimate(8, **{"policy.zero_stage": 3, "rollout.workers": count}).roles for count in (0, 2))
    policy, rollout = dedicated["policy"], dedicated["rollout"]
    assert (len(policy.gpus), len(rollout.gpus), policy.memory.kv_cache, policy.memory.gathered) == (4, 2, 0, 0)
    assert (rollout.memory.state.total, rollout.memory.gathered) == (in_place["policy"].memory.gathered, 0)
    assert rollout.memory.kv_cache > in_place["policy"].memory.kv_cache > 0
    code, _, error = command(f"{RLOO} --rollout.workers 1 --gpus_per_node 4 --gpu_memory 24")
    assert code == 2
    assert "The smallest change that fits" in error


@pytest.mark.parametrize(
    ("line", "roles"),
    [
        ("sft --model_name_or_path {small}", ["policy"]),
        ("reward --model_name_or_path {small}", ["reward"]),
        ("score --reward_model_name_or_path {small}", ["reward"]),
        ("score --reward_funcs a:b", []),
        ("sample --model_name_or_path {small} --reward_funcs a:b", ["policy"]),
        ("evaluate --policies a={small} b={large} --reward_model_name_or_path {small}", ["policy", "reward"]),
    ],
)
def test_every_job_can_be_planned(command, line, roles):
    code, out, _ = command(f"{line} --gpus_per_node 2 --gpu_memory 80")
    assert code == 0
    assert re.findall(r"^ +(\w+) +[\d,]{9,} ", out, re.MULTILINE) == roles
    assert ("1,881,214,976" in out) == line.startswith("evaluate")  # the larger policy decides


@pytest.mark.parametrize(
    ("line", "first"),
    [
        (
            f"{RLOO} --gpus_per_node 4 --gpu_memory 24 --max_tokens_per_microbatch 16384 --prompts_per_step 16 "
            "--placement separate",
            "--max_t",
        ),
        (
            f"{RLOO} --gpus_per_node 4 --gpu_memory 30 --prompts_per_step 256 --max_completion_length 2048 "
            "--rollout.max_batch_size 128 --placement separate",
            "--rollout.",
        ),
        ("sft --model_name_or_path {large} --gpus_per_node 8 --gpu_memory 20 --policy.zero_stage 1", "zero_stage 2"),
        ("sft --model_name_or_path {large} --gpus_per_node 1 --gpu_memory 20", "--policy.offload optimizer"),
        ("sft --model_name_or_path {large} --gpus_per_node 1 --gpu_memory 20 --host_memory 16", "--use_peft true"),
    ],
)
def test_a_job_that_does_not_fit_is_told_need_supply_and_changes_that_do(command, line, first):
    code, _, err = command(line)
    assert code == 2
    assert re.search(r"GPU 0 \(policy\) needs [\d.]+ GiB, and has [\d.]+ GiB usable", err)
    changes = re.findall(r": (--.*)", err)
    assert first in changes[0]
    assert "--gpus_per_node" in changes[-1]
    assert [command(f"{line} {change}")[0] for change in changes] == [0] * len(changes)


def test_no_fewer_gpus_than_proposed_would_do(command):
    line = "sft --model_name_or_path {large} --gpu_memory 16 --policy.zero_stage 3 --max_tokens_per_microbatch 256"
    gpus = int(re.search(r"--nodes 1 --gpus_per_node (\d)\n", command(f"{line} --gpus_per_node 1")[2])[1])
    assert [command(f"{line} --gpus_per_node {count}")[0] for count in (gpus - 1, gpus)] == [2, 0]


def test_a_policy_too_big_to_gather_is_offered_tensor_parallel_samplers(command, tmp_path):
    model = folder_of(tmp_path, "llama-3.1-70b")
    line = f"{RLOO.format(large=model, small='{small}')} --nodes 3 --gpus_per_node 8 --gpu_memory 80"
    code, _, err = command(line)
    assert code == 2
    assert "The policy is too big to gather on one GPU: sampling needs all 131.4 GiB" in err
    changes = re.findall(r": (--.*)", err)
    assert re.match(r"--rollout.engine vllm --rollout.tensor_parallel_size (\d) --rollout.workers \1 ", changes[0])
    assert [command(f"{line} {change}")[0] for change in changes] == [0] * len(changes)


def test_sample_is_offered_tensor_parallel_engines_for_a_policy_too_big_to_gather(command):
    line = "sample --model_name_or_path {large} --reward_funcs a:b --gpus_per_node 8 --gpu_memory 3.5"
    code, _, err = command(line)
    assert (code, "too big to gather" in err) == (2, True)
    changes = re.findall(r": (--.*)", err)
    assert re.match(r"--rollout.engine vllm --rollout.tensor_parallel_size (\d) --policy.workers \1", changes[0])
    assert [command(f"{line} {change}")[0] for change in changes] == [0] * len(changes)


VLLM = {"rollout.engine": "vllm", "rollout.max_batch_size": 8, "max_prompt_length": 100, "max_completion_length": 50}
WEIGHTS = 2 * 1_881_214_976


def test_a_vllm_worker_holds_its_share_of_the_weights_and_of_a_cache_that_shares_prompts(estimate):
    roles = estimate(8, **VLLM, eval_steps=5, **{"rollout.tensor_parallel_size": 4, "policy.zero_stage": 3}).roles
    policy, engine = roles["policy"].memory, roles["rollout"].memory
    assert (policy.gathered, policy.kv_cache) == (0, 0)  # not even to evaluate
    assert engine.state.total == WEIGHTS / 4
    assert engine.kv_cache == (4 * (100 + 2 * (50 + 32)) + 256) * 8 * 2 * 4096 * 2 / 4
    assert engine.buffers == GIB + 2 * (202_383_360 + 32000 * 4096)  # a layer, and the embeddings


def test_key_value_heads_that_are_fewer_than_an_engines_workers_are_replicated(estimate, tmp_path):
    model = folder_of(tmp_path, "qwen2.5-1.5b", num_hidden_layers=2)  # it has two
    plans = (estimate(8, **VLLM, model_name_or_path=model, **{"rollout.tensor_parallel_size": n}) for n in (1, 2, 4))
    one, two, four = (own.roles["rollout"].memory.kv_cache for own in plans)
    assert one == 2 * two == 2 * four


def test_vllm_fills_the_share_of_its_gpu_that_it_is_given(command):
    _, out, _ = command(
        f"{RLOO} --rollout.engine vllm --rollout.gpu_memory_utilization 0.5 --gpus_per_node 8 --gpu_memory 80"
    )
    weights, activations, cache = (
        float(re.search(rf"^ +{row} .* ([\d.]+) *$", out, re.MULTILINE)[1])
        for row in ("weights", "activations", "KV cache")
    )
    assert weights + activations + cache == pytest.approx(40, abs=0.15)


def test_a_sleeping_engine_leaves_only_its_context_and_parks_a_lora_base_on_the_host(estimate):
    asleep, awake, lora = (
        estimate(1, **VLLM, beta=0, **settings) for settings in ({}, {"rollout.sleep": False}, {"use_peft": True})
    )
    policy, reward, engine = (role.memory for role in asleep.roles.values())
    assert (engine.resident, engine.host) == (GIB, GIB)
    assert asleep.gpus[0].need == policy.peak + reward.resident + GIB
    assert awake.gpus[0].need == policy.peak + reward.peak + engine.peak  # streaming has them all at work
    parked = lora.roles["rollout"].memory
    assert parked.floor.host == parked.state.weights > WEIGHTS
    assert parked.host - GIB == 1.5 * parked.state.weights  # its pinned buffers are rounded up


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({}, 6, 6),
        ({"optim": "sgd"}, 2, 2),
        ({"save_strategy": "no"}, 2, 0),  # the export alone
        ({"num_iterations": 2}, 6, 6),
        ({"max_staleness": 1}, 6, 6),
        ({"max_staleness": 1, "num_iterations": 2}, 8, 6),
    ],
)
def test_host_memory_counts_a_snapshot_or_the_export_and_weights_kept_for_samplers(estimate, settings, first, second):
    """In bytes per parameter, on two nodes that each have one policy rank."""
    own = estimate(1, nodes=5, policy={"workers": 2, "zero_stage": 3}, rollout={"workers": 1}, **settings)
    assert [host.need - GIB for host in own.hosts[:2]] == [first * WEIGHTS / 2, second * WEIGHTS / 2]
    assert [host.floor for host in own.hosts[:2]] == [0, 0]


def test_a_snapshot_takes_the_room_that_the_weights_were_loaded_through(estimate):
    assert estimate(1, nodes=3).hosts[0].need - GIB == 6 * WEIGHTS


def test_an_idle_replica_leaves_the_gpu_to_the_policy_for_host_memory(estimate):
    kept, idle = estimate(gpus=1), estimate(gpus=1, reference={"offload": "idle"})
    assert kept.gpus[0].need - idle.gpus[0].need == WEIGHTS == idle.roles["reference"].memory.floor.host
    assert kept.roles["reference"].memory.peak == idle.roles["reference"].memory.peak


def test_roles_that_share_a_gpu_add_up(estimate):
    shared = estimate(gpus=2)
    memories = [role.memory for role in shared.roles.values()]
    assert [use.roles for use in shared.gpus] == [("policy", "reference", "reward")] * 2
    assert shared.gpus[0].need == memories[0].peak + memories[1].resident + memories[2].resident


def test_a_sharded_policy_has_room_for_its_whole_model(estimate):
    memory = estimate(gpus=8, nodes=8, policy={"zero_stage": 3}).roles["policy"].memory
    assert memory.peak > memory.gathered + memory.kv_cache > memory.gathered == 2 * 1_881_214_976 > memory.state.total


def test_offloading_moves_memory_to_the_host_and_checkpointing_saves_it(estimate):
    plain, offloaded, stored = (
        estimate(gpus=3, **settings).roles["policy"].memory
        for settings in ({}, {"policy.offload": "optimizer"}, {"gradient_checkpointing": False})
    )
    assert offloaded.state.optimizer == 0 < plain.state.optimizer < offloaded.host
    assert stored.activations > plain.activations


@pytest.mark.parametrize(
    ("policy", "pinned"),
    [
        ({"offload": "optimizer"}, [2 * WEIGHTS, 2 * WEIGHTS, WEIGHTS]),
        ({"offload": "all"}, [WEIGHTS, 2 * WEIGHTS, *2 * [4 * 10**9, 2 * WEIGHTS - 4 * 10**9]]),
    ],
)
def test_pinned_buffers_count_rounded_up_where_torch_cannot_be_kept_from_it(estimate, monkeypatch, policy, pinned):
    def host(version):
        monkeypatch.setattr("torch.__version__", version)
        return estimate(gpus=3, policy=policy).roles["policy"].memory.host

    assert host("2.11.0+cu130") - host("2.13.0") == sum(2 ** math.ceil(math.log2(size)) - size for size in pinned)


@pytest.mark.parametrize(
    "settings",
    [{}, {"beta": 0}, {"use_peft": True}, {"use_peft": True, "reference.zero_stage": 3}, {"policy.workers": 2}],
)
def test_the_roles_are_those_that_the_job_starts(base, setup_of, monkeypatch, settings):
    monkeypatch.setattr("actors.rl.start_roles", lambda config, actors, *sizes: list(actors))
    planned = Planner(load_config(RlooConfig, base, settings), plan.place).estimate(Cluster((Node(0),)))
    assert list(planned.roles) == start_workers(setup_of(**settings))


def test_a_judge_model_is_planned_and_started_as_a_frozen_role(base, files, setup_of, monkeypatch):
    monkeypatch.setattr("actors.rl.start_roles", lambda config, actors, *sizes: list(actors))
    judged = {"eval_reward_model_name_or_path": files.reward, "eval_steps": 1, "eval_reward.workers": 2}
    planned = Planner(load_config(RlooConfig, base, judged), plan.place).estimate(Cluster((Node(5),))).roles
    assert list(planned) == start_workers(setup_of(**judged)) == ["policy", "reference", "reward", "eval_reward"]
    assert planned["eval_reward"].gpus == [3, 4]
    assert planned["eval_reward"].memory.state == planned["reward"].memory.state


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rlo", "Did you mean `rloo`?"),
        (f"{RLOO} --nodes 2", "needs `--gpus_per_node`"),
        (f"{RLOO} --gpu Z9", "Give the nearest of B200, H200"),
        (f"{RLOO} --gpu_memory 80GB", "`--gpu_memory` is '80GB'"),
        (f"{RLOO} --gpus_per_node 2 --policy.workers 3", "needs 3 GPUs (workers: policy 3"),
        (f"{RLOO} --gpus_per_node 0 --host_memory 4", "GiB of host memory, and has 4.0 GiB"),
        (f"{RLOO} --gpus_per_node 8 --rollout.engine vllm --rollout.tensor_parallel_size 3", "one of 1, 2, 4, 8,"),
        (
            f"{RLOO} --gpus_per_node 8 --gpu_memory 80 --rollout.engine vllm --rollout.gpu_memory_utilization 0.01",
            "gives it 0.8",
        ),
        (f"{RLOO} --reward.offload idle --reward.zero_stage 3", "needs `zero_stage: 0`"),
        (f"{RLOO} --load_in_4bit", "Set `use_peft: true`"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(command, line, message):
    code, _, err = command(line)
    assert code == 2
    assert message in err


def test_memory_of_unknown_size_gets_no_verdict(command):
    code, out, _ = command(f"{RLOO} --gpus_per_node 1")
    assert (code, "Give `--gpu_memory`" in out, "job fits" in out) == (0, True, False)


def test_without_flags_it_plans_for_this_machine_and_starts_no_ray(command, monkeypatch):
    monkeypatch.setattr("ray.init", None)
    code, out, _ = command("score --reward_model_name_or_path {small}")
    assert (code, "rloom score on 1 node" in out, "job fits" in out) == (0, True, True)


@pytest.mark.ray
def test_it_plans_for_the_cluster_of_ray_address(cluster, models, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    estimate = plan.run("score", {"host_memory": 7}, {"reward_model_name_or_path": models["small"]})
    assert (estimate.roles["reward"].gpus, estimate.cluster.nodes) == ([None], (Node(0, 7 * GIB),))
    assert plan.find_cluster(cluster_settings({})).nodes == (Node(0, sizes_here(has_gpus=False).host),)


def test_help_and_config_errors_wait_for_neither_torch_nor_ray():
    script = (
        "import atexit, sys; from jobs.cli import main; "
        "atexit.register(lambda: print('heavy:', {'torch', 'ray'} & sys.modules.keys())); "
        "main(['plan', '--seed', 'x']); main(['plan', '--help'])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT).stdout
    assert "--gpus_per_node" in output
    assert output.endswith("heavy: set()\n")


def test_the_commands_in_the_manual_are_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = Path("docs/clusters.md").read_text(encoding="utf-8").replace("\\\n", "")
    lines = re.findall(r"^rloom plan (.*)", page, re.MULTILINE)
    assert lines
    for job, cluster, *sources in (parse_plan_flags(JOB_SCHEMAS, shlex.split(line)) for line in lines):
        load_config(schema_of(JOB_SCHEMAS, job), *sources)
        cluster_settings(cluster)
