import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rloom.config.sft import SftConfig
from rloom.planning.models import forward_flops, shape_of, training_factor
from rloom.planning.supply import GPU_KINDS, find_gpu
from tests import tiny
from tests.rloom.planning.published import cluster_of

STEP = {"prompts_per_step": 64, "num_generations": 4, "max_tokens_per_microbatch": 8192, "gradient_checkpointing": True}


@pytest.fixture
def timing(planner_of):
    def of(cluster=None, **settings):
        return planner_of("qwen2.5-1.5b", "qwen2.5-1.5b", **STEP | settings).estimate(cluster or cluster_of()).timing

    return of


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIe 40GB"),
        ("NVIDIA A10G", "A10G"),
        ("Tesla V100-SXM2-32GB", "V100 32GB"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_found_by_the_name_of_its_device(device, kind):
    assert getattr(find_gpu(device), "name", None) == kind


def test_every_kind_of_gpu_is_found_by_its_own_name():
    assert [find_gpu(kind.name) for kind in GPU_KINDS] == list(GPU_KINDS)


@pytest.mark.parametrize("tied", [False, True])
def test_the_flops_are_those_that_torch_counts(tied):
    model, tokens = tiny.causal(tie_word_embeddings=tied), 40
    model.set_attn_implementation("eager")
    shape, ids = shape_of(model, tokens), torch.ones(1, tokens, dtype=torch.int64)
    with FlopCounterMode(display=False) as forward:
        loss = model(ids).logits.sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    masked = 2 * shape.layers * shape.attention.queries * tokens**2  # eager attention computes the future half too
    assert forward_flops(shape, tokens) == pytest.approx(forward.get_total_flops() - masked, rel=0.03)
    assert training_factor(shape) == pytest.approx(1 + backward.get_total_flops() / forward.get_total_flops(), rel=0.01)


def test_a_token_takes_only_the_flops_of_its_own_experts():
    two, eight = (shape_of(tiny.causal("mixtral", num_local_experts=n, num_experts_per_tok=2), 40) for n in (2, 8))
    assert eight.parameters > 1.5 * two.parameters
    assert eight.active == pytest.approx(two.active, rel=0.03)


def test_a_job_without_gpus_has_no_timing(timing):
    assert timing(cluster_of(0)) is None


def test_roles_that_share_gpus_take_turns(timing):
    shared = timing(placement="colocated")
    assert shared.step == pytest.approx(sum(shared.phases.values()))
    assert sum(1 - idle for idle in shared.idle.values()) == pytest.approx(1)


def test_streaming_hides_the_frozen_roles_behind_the_policy(timing):
    streamed, whole = (timing(rollout={"stream_parts": parts, "max_batch_size": 8}) for parts in (4, 1))
    own, phases = whole.phases["sample"] + whole.phases["train"], whole.phases
    assert whole.step == pytest.approx(own + max(phases["reference"], phases["reward"]))
    assert streamed.idle["policy"] < 0.01 < whole.idle["policy"]
    assert streamed.step < whole.step


def test_samplers_that_run_ahead_hide_all_but_the_slowest_phase(timing):
    in_turn, ahead = (timing(max_staleness=lag, rollout={"workers": 1}) for lag in (0, 1))
    assert ahead.step == pytest.approx(ahead.phases["sample"], rel=0.02)
    assert ahead.step < in_turn.step < sum(in_turn.phases.values())


def test_sampling_goes_by_bandwidth_and_passes_by_flops(timing):
    h100, h200 = (timing(cluster_of(kind=kind)).phases for kind in ("H100", "H200"))
    assert h200["sample"] < 0.95 * h100["sample"]
    assert h200["reference"] == pytest.approx(h100["reference"], rel=0.02)


def test_the_longest_completion_bounds_sampling_however_many_gpus_there_are(timing):
    few, many = (timing(cluster_of(nodes=nodes), placement="colocated").phases for nodes in (2, 8))
    assert many["reference"] < 0.3 * few["reference"]
    assert many["sample"] > 0.8 * few["sample"]


def test_a_smaller_batch_or_cache_samples_more_slowly(timing):
    def sample(**rollout):
        return timing(rollout={"workers": 1, **rollout}).phases["sample"]

    assert sample(max_batch_size=16) > 4 * sample(max_batch_size=256)
    assert sample(engine="vllm", kv_cache_gib=0.125) > 4 * sample(engine="vllm")


def test_a_partial_rollout_shortens_sampling_until_its_prefills_outweigh_that(timing):
    def phases(tokens):
        rollout = {"tokens_per_step": tokens, "max_batch_size": 512}
        return timing(max_completion_length=8192, placement="colocated", rollout=rollout).phases

    whole, unlimited, partial, tiny_steps = map(phases, (None, 9000, 2048, 16))
    assert whole == unlimited
    assert partial["sample"] < 0.5 * whole["sample"]
    assert tiny_steps["sample"] > partial["sample"]
    assert partial["train"] == whole["train"]


def test_samplers_two_steps_ahead_do_not_wait_for_the_update_and_their_weights_take_host_memory(planner_of):
    one, two = (
        planner_of("qwen2.5-1.5b", **STEP, max_staleness=lag, rollout={"workers": 4}).estimate(cluster_of(4, nodes=3))
        for lag in (1, 2)
    )
    assert two.timing.idle["rollout"] == pytest.approx(0, abs=1e-9) != one.timing.idle["rollout"]
    weights, nodes = two.roles["policy"].memory.whole_weights, {0, *two.roles["rollout"].nodes}
    more = [later.need - earlier.need for earlier, later in zip(one.hosts, two.hosts, strict=True)]
    assert more == [3 * weights * (node in nodes) for node in range(3)]
    assert 0 in more


def test_a_window_spares_the_flops_of_the_keys_behind_it():
    whole, windowed = (shape_of(tiny.causal("mistral", sliding_window=window), 60) for window in (None, 8))
    seen = torch.ones(60, 60).tril()
    spared = 4 * 2 * 32 * float(seen.tril(-8).sum())
    assert forward_flops(whole, 20, 40) - forward_flops(windowed, 20, 40) == pytest.approx(spared, rel=0.03)


def test_zero_2_pays_for_each_microbatch_and_most_across_nodes(planner_of):
    def train(nodes, tokens, stage=2):
        settings = {"batch_size": 512, "max_tokens_per_microbatch": tokens, "policy.zero_stage": stage}
        planner = planner_of(schema=SftConfig, gradient_checkpointing=True, **settings)
        return planner.estimate(cluster_of(8 // nodes, nodes)).timing.step

    assert train(2, 2048) > 4 * train(2, 16384)
    assert train(2, 2048) > 4 * train(1, 2048)
    assert train(2, 2048, stage=1) < 1.3 * train(2, 16384, stage=1)


def test_offloading_and_a_sync_through_the_host_take_time(timing):
    plain = timing(rollout={"workers": 1}).phases
    slow = timing(
        rollout={"workers": 1, "weight_sync": "host"}, policy={"offload": "optimizer"}, reference={"offload": "idle"}
    ).phases
    assert [phase for phase in plain if slow[phase] > plain[phase]] == ["reference", "train", "weight_sync"]
