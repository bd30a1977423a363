"""The total memory of one worker of a role, including a worker that holds a share of a vLLM engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rloom.config.generation import GeneratingConfig, RolloutRole
from rloom.config.rloo import RlooConfig
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.engine import zero
from rloom.errors import UserError
from rloom.planning import working
from rloom.planning.footprint import (
    Layout,
    State,
    model_state,
    pinned_rounding,
    scale_bytes,
    update_bytes,
    weight_bytes,
)
from rloom.planning.layers import RecurrentLayers
from rloom.planning.models import ModelShape
from rloom.planning.supply import CUDA_CONTEXT, GIB, gib
from rloom.planning.workloads import RoleWorkload
from rloom.rollout.graphs import KEPT_CACHE_SHARE
from rloom.rollout.vllm_arguments import cache_bytes

_PREFILL_TOKENS = 16384  # the most that vLLM takes in one pass unless it is told otherwise

_PROCESS = GIB  # a process's libraries in host memory: an allowance, not a measurement
_PARKED_ROUNDING = 1.5  # on average: torch rounds each of the buffers that vLLM sleeps in up to a power of two
_LIVE_PARAMETERS = 10**9  # what ZeRO-3 keeps gathered during a pass, to use it again


class EngineCannotStart(UserError):
    """The error for a vLLM engine that cannot start with its settings, whatever else is on its GPUs."""


@dataclass(frozen=True)
class Floor:
    """The part of a worker's memory that is no guess: weights, gradients and optimizer, or vLLM's fixed cache."""

    resident: int = 0
    peak: int = 0
    host: int = 0


@dataclass(frozen=True)
class HostCopies:
    """The bytes of host memory that copies of a role's trained state take."""

    snapshot: int = 0  # on each rank, while it writes a checkpoint
    export: int = 0  # on the first rank, while it writes the model
    kept: int = 0  # on the first rank all the time, for samplers that run ahead
    stored: int = 0  # in Ray's object store, on the first rank's node and on each that has a sampler
    room: int = 0  # what a rank's `host` has to spare for them, once its weights have loaded


@dataclass(frozen=True)
class Memory:
    """One worker's memory in bytes, on its device unless a field says otherwise."""

    state: State
    buffers: int  # the CUDA context, and DeepSpeed's bucket for gradients or vLLM's room for new weights
    activations: int
    kv_cache: int
    gathered: int  # the whole weights that a sharded model needs to sample, or to be quantised as it loads
    resident: int  # what stays between the role's turns
    peak: int
    whole_weights: int  # of one unsharded copy, wherever it is; or the worker's share of a vLLM engine's
    host: int  # of its node's memory, at most
    floor: Floor
    copies: HostCopies = HostCopies()


@dataclass(frozen=True)
class RolePlan:
    """One role's workload, layout, memory and placement."""

    workload: RoleWorkload
    layout: Layout
    memory: Memory  # of each worker
    gpus: Sequence[int | None]  # by rank
    nodes: Sequence[int]


def memory_of(workload: RoleWorkload, layout: Layout, config: JobConfig, gpu_memory: int | None = None) -> Memory:
    """Estimate the memory of one worker of a role that does not run vLLM."""
    shape, role, budget = workload.shape, layout.role, config.token_budget
    state, offloaded = model_state(shape, layout, workload.quantization)
    whole, sharded = weight_bytes(shape, layout.width, workload.quantization), role.zero_stage == 3
    # A lone worker's shard is the whole weight, and is used where it lies.
    gathers = sharded and (layout.workers > 1 or (role.offloads_parameters and layout.cuda))
    bucket = 4 * zero.BUCKET_ELEMENTS if workload.trained and role.zero_stage in (2, 3) else 0
    if role.zero_stage == 2 and overlaps_comm(layout, config):  # one bucket fills while the other is reduced
        bucket += layout.width * zero.BUCKET_ELEMENTS
    buffers = bucket + CUDA_CONTEXT * layout.cuda

    activations = 0
    if workload.passes:
        checkpointing = bool(getattr(config, "gradient_checkpointing", False))
        activations = working.activation_bytes(shape, workload.passes, layout, budget, checkpointing)
        activations += min(whole, layout.width * max(_LIVE_PARAMETERS, 2 * shape.largest)) * gathers
    gathered = whole if gathers and (workload.sampling or workload.quantization) else 0
    kv_cache, decoding, kept_cache = _sampling_bytes(workload, layout, config, gpu_memory)

    # Stages 0 and 2 free their gradients with each update, so sampling has that room, unless it goes on within a step.
    redraws = isinstance(config, RlooConfig) and config.dynamic_sampling and config.max_sampling_rounds > 1
    freed, update = state.gradients if role.zero_stage in (0, 2) and not redraws else 0, update_bytes(shape, layout)
    kept = state.total - freed - update
    peak = kept + buffers + max(kept_cache + max(freed + activations, update), gathered + kv_cache + decoding)
    least = kept + max(freed, update, gathered)
    if role.offloads_when_idle and layout.cuda:
        kept = scale_bytes(shape, workload.quantization)
        offloaded = State(state.weights - kept)

    # Weights that are neither sharded nor quantised as they load pass through the host, before anything is offloaded.
    loading = 0 if sharded or workload.quantization else whole
    held = offloaded.total + pinned_rounding(shape, layout, workload.quantization)
    host = _PROCESS + (max(held, loading) if layout.cuda else held + peak)
    room = max(0, loading - held) * layout.cuda
    copies = _host_copies(workload, layout, config, room) if workload.trained else HostCopies()
    floor = Floor() if shape.stored_quantized else Floor(kept, least, offloaded.total + least * (not layout.cuda))
    activations, resident = max(activations, decoding), kept + buffers + kept_cache
    return Memory(state, buffers, activations, kv_cache, gathered, resident, peak, whole, host, floor, copies)


def vllm_memory(
    workload: RoleWorkload, layout: Layout, config: JobConfig, sleeps: bool, gpu_memory: int | None
) -> Memory:
    """Estimate the memory of one vLLM worker. `sleeps` says whether the engine frees its GPU between turns."""
    assert isinstance(config, GeneratingConfig)
    share, context = engine_share(workload, layout, config, gpu_memory), CUDA_CONTEXT * layout.cuda
    awake = context + share.weights + share.kv_cache
    peak, parked = awake + max(share.activations, share.update), share.parked * sleeps
    # vLLM allocates the whole of a cache whose size it is given. One that fills a share takes what is left.
    least = share.weights + share.kv_cache * (config.rollout.gpu_memory_utilization is None)
    floor = Floor(0 if sleeps else least, least, parked if layout.cuda else least)
    return Memory(
        State(share.weights),
        buffers=context + share.update,
        activations=share.activations,
        kv_cache=share.kv_cache,
        gathered=0,
        resident=context if sleeps else awake,
        peak=peak,
        whole_weights=share.weights,
        host=_PROCESS + (int(parked * _PARKED_ROUNDING) if layout.cuda else peak),
        floor=Floor() if workload.shape.stored_quantized else floor,
    )


@dataclass(frozen=True)
class EngineShare:
    """One worker's share of a vLLM engine's memory, in bytes."""

    weights: int
    kv_cache: int
    activations: int
    update: int  # the room that new weights pass through
    parked: int  # in host memory, if it sleeps


def sequence_bytes(workload: RoleWorkload, config: GeneratingConfig) -> int:
    """Return the smallest KV cache that vLLM starts with: that of one sequence at full length."""
    alone = {"num_generations": 1, "rollout": config.rollout.model_copy(update={"max_batch_size": 1})}
    return cache_bytes(config.model_copy(update=alone), workload.shape.config, workload.sampling[0].longest)


def sizes_its_cache(role: RolloutRole) -> bool:
    """Whether the config itself sets the size of vLLM's KV cache."""
    return bool(role.gpu_memory_utilization or _stated_cache(role))


def splits_into(shape: ModelShape, workers: int) -> bool:
    """Whether tensor parallelism can split the model over this many workers.

    Attention is split by heads. Key-value heads that are fewer than the workers are replicated.
    """
    heads = shape.attention.key_value_heads
    return shape.attention.heads % workers == 0 and (heads % workers == 0 or workers % heads == 0)


def engine_share(
    workload: RoleWorkload, layout: Layout, config: GeneratingConfig, gpu_memory: int | None
) -> EngineShare:
    """Estimate one worker's share of a vLLM engine. Raises `EngineCannotStart` if the settings cannot work."""
    shape, width, role, step = workload.shape, layout.width, config.rollout, workload.sampling[0]
    workers = role.tensor_parallel_size
    if not splits_into(shape, workers):
        heads, key_value_heads = shape.attention.heads, shape.attention.key_value_heads
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if splits_into(shape, size))
        raise EngineCannotStart(
            f"`rollout.tensor_parallel_size` is {workers}, which does not divide the policy's {heads} attention "
            f"heads and {key_value_heads} key-value heads evenly. Use one of {sizes}."
        )
    weights = math.ceil(width * shape.parameters / workers)
    cache = _stated_cache(role) or cache_bytes(config, shape.config, step.longest)
    of_an_engine = replace(step, groups=step.groups and step.groups * workers)
    fused = replace(shape, recurrent=RecurrentLayers())  # its kernels for those layers take less than attention
    activations = working.decoding_bytes(fused, of_an_engine, layout, role.batch_size, _PREFILL_TOKENS)
    if role.gpu_memory_utilization and gpu_memory and layout.cuda:
        budget, least = int(role.gpu_memory_utilization * gpu_memory), sequence_bytes(workload, config)
        if budget < weights + least:
            raise EngineCannotStart(
                f"vLLM needs {gib(weights + least)} GiB on each GPU for its weights and one sequence, and "
                f"`rollout.gpu_memory_utilization` gives it {gib(budget)}. Raise that, or the `tensor_parallel_size`."
            )
        cache = max(least, budget - weights - activations)
    if workload.shape.trainable == 0:  # nothing trains it
        return EngineShare(weights, cache, activations, update=0, parked=0)
    if getattr(config, "use_peft", False):  # only the adapter is sent, so the base has to outlast a sleep
        return EngineShare(weights, cache, activations, width * shape.trainable, parked=weights)
    return EngineShare(weights, cache, activations, width * (shape.layer + shape.largest), parked=0)


def overlaps_comm(layout: Layout, config: JobConfig) -> bool:
    """Whether gradients are reduced while their backward pass is still running."""
    role = layout.role
    sharded = layout.optim is not None and role.zero_stage in (2, 3) and layout.workers > 1
    return sharded and layout.cuda and role.offload == "none" and "overlap_comm" not in config.disabled_fast_paths


def uses_graphs(shape: ModelShape, layout: Layout, config: GeneratingConfig) -> bool:
    """Whether the native sampler replays CUDA graphs."""
    return layout.cuda and shape.packs and not shape.has_experts and config.rollout.cuda_graphs is not False


def _stated_cache(role: RolloutRole) -> int:
    return int(role.engine_kwargs.get("kv_cache_memory_bytes") or (role.kv_cache_gib or 0) * GIB)


def _host_copies(workload: RoleWorkload, layout: Layout, config: JobConfig, room: int) -> HostCopies:
    assert isinstance(config, TrainingConfig)
    trained = workload.shape.trainable
    saved = 0 if config.save_strategy == "no" else 4 if layout.optim == "sgd" else 12
    weights, kept, stored = layout.width * trained, 0, 0
    if isinstance(config, RlooConfig) and config.stores_weights:
        stored = (config.max_staleness + 1) * weights  # a version for each rollout that is requested
    elif isinstance(config, RlooConfig) and config.max_staleness and config.updates_per_step > 1:
        kept = weights
    return HostCopies(saved * math.ceil(trained / layout.workers), weights, kept, stored, room)


def _sampling_bytes(
    workload: RoleWorkload, layout: Layout, config: JobConfig, gpu_memory: int | None
) -> tuple[int, int, int]:
    """Return the KV cache and the activations of the largest load, and the cache that is kept for CUDA graphs."""
    if not workload.sampling:
        return 0, 0, 0
    assert isinstance(config, GeneratingConfig)
    batch, budget = config.rollout.batch_size, config.token_budget
    needs = [
        (
            working.cache_bytes(workload.shape, load, layout, batch),
            working.decoding_bytes(workload.shape, load, layout, batch, budget),
        )
        for load in workload.sampling
    ]
    room = KEPT_CACHE_SHARE * (gpu_memory or 0) * uses_graphs(workload.shape, layout, config)
    kept = [cache for cache, _ in needs if cache <= room]
    return *max(needs, key=sum), max(kept, default=0)
