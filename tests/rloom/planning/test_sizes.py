import pytest

from rloom.config.inference import ScoreConfig
from rloom.config.sft import SftConfig
from rloom.planning.supply import GIB
from tests.rloom.planning.published import cluster_of

STEP = {"prompts_per_step": 64, "num_generations": 8, "max_completion_length": 2048, "beta": 0}
TOKENS, BATCH, CACHE = "max_tokens_per_microbatch", "rollout.max_batch_size", "rollout.kv_cache_gib"


def test_sizes_grow_with_memory_and_leave_a_margin(planner_of):
    planner = planner_of("qwen2.5-1.5b", **STEP)
    small, large = estimates = [planner.estimate(cluster_of(1, gib=gib)) for gib in (36, 140)]
    assert small.sizes[TOKENS] < large.sizes[TOKENS]
    assert small.sizes[BATCH] < large.sizes[BATCH]
    assert [own.sizes["gradient_checkpointing"] for own in estimates] == [True, False]
    for use in (own.gpus[0] for own in estimates):
        assert use.supply - use.need >= (use.need - use.floor) / 4


def test_a_little_noise_in_memory_seldom_changes_the_sizes(planner_of):
    planner = planner_of("qwen2.5-1.5b", **STEP)
    assert len({str(planner.estimate(cluster_of(1, gib=70 + tenths / 10)).sizes) for tenths in range(100)}) <= 3


def test_sizes_stop_where_more_gains_nothing(planner_of):
    sizes = planner_of("pythia-1b", beta=0).estimate(cluster_of(1, gib=1000)).sizes
    assert sizes[BATCH] == 16  # the whole step
    assert sizes[TOKENS] <= 16384


def test_a_slow_reduction_buys_larger_microbatches_with_checkpointing(planner_of):
    planner = planner_of(schema=SftConfig, batch_size=1024, max_length=1024)
    near, far = (planner.estimate(cluster_of(8 // nodes, nodes, gib=140)).sizes for nodes in (1, 2))
    assert (near["gradient_checkpointing"], far["gradient_checkpointing"]) == (False, True)
    assert near[TOKENS] < far[TOKENS]


def test_stated_sizes_stand(planner_of):
    stated = {TOKENS: 512, BATCH: 8, "gradient_checkpointing": True}
    estimate = planner_of("qwen2.5-1.5b", **STEP, **stated).estimate(cluster_of(1))
    assert (estimate.sizes, estimate.config.token_budget, estimate.config.rollout.batch_size) == ({}, 512, 8)


def test_a_job_that_only_scores_has_its_microbatch_fitted(planner_of):
    planner = planner_of(None, "llama-3.1-8b", schema=ScoreConfig)
    assert [planner.estimate(cluster_of(1, gib=gib)).sizes for gib in (16.5, 80)] == [{TOKENS: 1024}, {TOKENS: 4096}]


def test_sizes_that_bear_on_a_cpu_are_left_alone(planner_of):
    planner = planner_of("pythia-1b", "pythia-1b", policy={"gpus_per_worker": 0})
    assert planner.estimate(cluster_of(2)).sizes == planner.estimate(cluster_of(0)).sizes == {}


def test_an_overfull_gpu_does_not_shrink_the_batch_on_another(planner_of):
    planner = planner_of("pythia-1b", "pythia-12b", beta=0, prompts_per_step=16, use_peft=True)
    estimate = planner.estimate(cluster_of(2, gib=22))
    assert (estimate.fits, estimate.sizes[BATCH]) == (False, 32)


def test_a_cache_that_is_kept_for_its_graphs_stays_beside_the_passes(planner_of):
    def policy(batch, graphs=None):
        rollout = {"max_batch_size": batch, "cuda_graphs": graphs}
        planner = planner_of("qwen2.5-1.5b", **STEP, rollout=rollout, gradient_checkpointing=False, **{TOKENS: 8192})
        return planner.estimate(cluster_of(1)).roles["policy"].memory

    kept, dropped, large = policy(64), policy(64, graphs=False), policy(256)
    assert kept.resident - dropped.resident == kept.peak - dropped.peak == kept.kv_cache
    assert large.kv_cache > 8 * GIB
    assert large.resident == dropped.resident


@pytest.mark.parametrize(
    ("model", "gib_each"),
    [
        ("qwen3.5-9b", (8 * 4096 * 16384 + 24 * 2**21) / GIB),  # eight layers attend, and the others have a state
        ("gemma-3-12b", 8192 * (8 * 16384 + 40 * 1024) / GIB),
        ("gpt-oss-20b", 2048 * (12 * 16384 + 12 * 128) / GIB),
    ],
)
def test_a_recent_model_is_packed_and_caches_only_what_its_layers_keep(planner_of, model, gib_each):
    settings = STEP | {"max_completion_length": 16384, "max_prompt_length": 256, "use_peft": True}
    estimate = planner_of(model, **settings).estimate(cluster_of())
    policy = estimate.roles["policy"]
    assert estimate.fits and policy.workload.shape.packs
    assert policy.memory.kv_cache / GIB == pytest.approx(estimate.sizes[BATCH] * gib_each, rel=0.1)


def test_a_window_keeps_only_the_end_of_a_long_prompt(planner_of):
    settings = STEP | {"max_prompt_length": 16384, "max_completion_length": 64, BATCH: 64, "use_peft": True}
    whole = 8 * 48 * 8192 * 16384  # eight prompts in all layers, of which one in six has no window
    assert planner_of("gemma-3-12b", **settings).estimate(cluster_of()).roles["policy"].memory.kv_cache < whole / 3


def test_a_job_that_turns_packing_off_is_planned_for_padded_batches(planner_of):
    packed, padded = (
        planner_of("qwen2.5-1.5b", **STEP, disabled_fast_paths=paths).estimate(cluster_of()).roles["policy"].memory
        for paths in ([], ["packing"])
    )
    assert padded.kv_cache > 1.3 * packed.kv_cache


def test_a_partial_rollout_gets_a_batch_for_the_groups_that_it_carries(planner_of):
    whole, partial = (
        planner_of("qwen2.5-1.5b", **STEP, rollout={"tokens_per_step": tokens}).estimate(cluster_of()).sizes[BATCH]
        for tokens in (None, 512)
    )
    assert (whole, partial) == (64, 256)


def test_vllms_cache_is_the_worst_case_or_else_the_memory_that_is_left(planner_of):
    planner = planner_of(use_vllm=True, **STEP)
    roomy, tight = (planner.estimate(cluster_of(gib=gib)) for gib in (140, 60))
    worst, left = (own.roles["rollout"].memory.kv_cache for own in (roomy, tight))
    assert (roomy.config.rollout.kv_cache_gib, tight.fits) == (None, True)
    assert 0.7 * (57 - 14.2) * GIB < tight.config.rollout.kv_cache_gib * GIB == left < worst


@pytest.mark.parametrize("stated", [{"kv_cache_gib": 3}, {"engine_kwargs": {"kv_cache_memory_bytes": 3 * GIB}}])
def test_a_stated_cache_is_counted_as_it_is(planner_of, stated):
    estimate = planner_of(rollout={"engine": "vllm", **stated}, **STEP).estimate(cluster_of())
    assert (CACHE in estimate.sizes, estimate.roles["rollout"].memory.kv_cache) == (False, 3 * GIB)
