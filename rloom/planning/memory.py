"""All the memory of one worker of a role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rloom.config.generating import GeneratingConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.planning import working
from rloom.planning.duties import Duty
from rloom.planning.shape import ModelShape
from rloom.planning.state import Layout, State, model_state, pinned_rounding, scale_bytes, update_bytes, weight_bytes
from rloom.planning.supply import CUDA_CONTEXT, GIB
from rloom.planning.vllm import engine_share
from rloom.sampling.graphs import KEPT_CACHE_SHARE
from rloom.training import zero

_PROCESS = GIB  # its libraries in host memory: an allowance, not a measurement
_PARKED_ROUNDING = 1.5  # on average: torch rounds each of the buffers that vLLM sleeps in up to a power of two
_LIVE_PARAMETERS = 10**9  # what ZeRO-3 keeps gathered during a pass, to use it again


@dataclass(frozen=True)
class Floor:
    """The part that is weights, gradients and optimizer, or vLLM's fixed cache, and so is no guess."""

    resident: int = 0
    peak: int = 0
    host: int = 0


@dataclass(frozen=True)
class HostCopies:
    """Of what a role trains, in host memory."""

    snapshot: int = 0  # on each rank, while it writes a checkpoint
    export: int = 0  # on the first rank, while it writes the model
    kept: int = 0  # on the first rank all the time, for samplers that run ahead
    room: int = 0  # what a rank's `host` has to spare for them, once its weights have loaded


@dataclass(frozen=True)
class Memory:
    """In bytes, on the worker's device unless it says otherwise."""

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
    duty: Duty
    layout: Layout
    memory: Memory  # of each worker
    gpus: Sequence[int | None]  # by rank
    nodes: Sequence[int]


def memory_of(duty: Duty, layout: Layout, config: JobConfig, gpu_memory: int | None = None) -> Memory:
    shape, role, budget = duty.shape, layout.role, config.token_budget
    state, offloaded = model_state(shape, layout, duty.quantization)
    whole, sharded = weight_bytes(shape, layout.width, duty.quantization), role.zero_stage == 3
    # A lone worker's shard is the whole weight, and is used where it lies.
    gathers = sharded and (layout.workers > 1 or (role.offloads_parameters and layout.cuda))
    bucket = 4 * zero.BUCKET_ELEMENTS if duty.trained and role.zero_stage in (2, 3) else 0
    if role.zero_stage == 2 and overlaps_comm(layout, config):  # one bucket fills while the other is reduced
        bucket += layout.width * zero.BUCKET_ELEMENTS
    buffers = bucket + CUDA_CONTEXT * layout.cuda

    activations = 0
    if duty.passes:
        checkpointing = bool(getattr(config, "gradient_checkpointing", False))
        activations = working.activation_bytes(shape, duty.passes, layout, budget, checkpointing)
        activations += min(whole, layout.width * max(_LIVE_PARAMETERS, 2 * shape.largest)) * gathers
    gathered = whole if gathers and (duty.sampling or duty.quantization) else 0
    kv_cache, decoding, kept_cache = _sampling_bytes(duty, layout, config, gpu_memory)

    # Stages 0 and 2 free their gradients with each update, so sampling has that room.
    freed, update = state.gradients if role.zero_stage in (0, 2) else 0, update_bytes(shape, layout)
    kept = state.total - freed - update
    peak = kept + buffers + max(kept_cache + max(freed + activations, update), gathered + kv_cache + decoding)
    least = kept + max(freed, update, gathered)
    if role.offloads_when_idle and layout.cuda:
        kept = scale_bytes(shape, duty.quantization)
        offloaded = State(state.weights - kept)

    # Weights that are neither sharded nor quantised as they load pass through the host, before anything is offloaded.
    loading = 0 if sharded or duty.quantization else whole
    held = offloaded.total + pinned_rounding(shape, layout, duty.quantization)
    host = _PROCESS + (max(held, loading) if layout.cuda else held + peak)
    room = max(0, loading - held) * layout.cuda
    copies = _host_copies(duty, layout, config, room) if duty.trained else HostCopies()
    floor = Floor() if shape.stored_quantized else Floor(kept, least, offloaded.total + least * (not layout.cuda))
    activations, resident = max(activations, decoding), kept + buffers + kept_cache
    return Memory(state, buffers, activations, kv_cache, gathered, resident, peak, whole, host, floor, copies)


def vllm_memory(duty: Duty, layout: Layout, config: JobConfig, sleeps: bool, gpu_memory: int | None) -> Memory:
    assert isinstance(config, GeneratingConfig)
    share, context = engine_share(duty, layout, config, gpu_memory), CUDA_CONTEXT * layout.cuda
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
        floor=Floor() if duty.shape.stored_quantized else floor,
    )


def overlaps_comm(layout: Layout, config: JobConfig) -> bool:
    """Whether gradients are reduced while their backward pass goes on."""
    role = layout.role
    sharded = layout.optim is not None and role.zero_stage in (2, 3) and layout.workers > 1
    return sharded and layout.cuda and role.offload == "none" and "overlap_comm" not in config.disabled_fast_paths


def uses_graphs(shape: ModelShape, layout: Layout, config: GeneratingConfig) -> bool:
    """Whether the native sampler replays CUDA graphs."""
    return layout.cuda and shape.packs and not shape.has_experts and config.rollout.cuda_graphs is not False


def _host_copies(duty: Duty, layout: Layout, config: JobConfig, room: int) -> HostCopies:
    assert isinstance(config, TrainingConfig)
    trained = duty.shape.trainable
    saved = 0 if config.save_strategy == "no" else 4 if layout.optim == "sgd" else 12
    keeps = isinstance(config, RlooConfig) and config.max_staleness > 0 and config.updates_per_step > 1
    weights = layout.width * trained
    return HostCopies(saved * math.ceil(trained / layout.workers), weights, weights * keeps, room)


def _sampling_bytes(duty: Duty, layout: Layout, config: JobConfig, gpu_memory: int | None) -> tuple[int, int, int]:
    """The cache and the activations of whichever load needs most, and the cache that stays for its CUDA graphs."""
    if not duty.sampling:
        return 0, 0, 0
    assert isinstance(config, GeneratingConfig)
    batch, budget = config.rollout.batch_size, config.token_budget
    needs = [
        (
            working.cache_bytes(duty.shape, load, layout, batch),
            working.decoding_bytes(duty.shape, load, layout, batch, budget),
        )
        for load in duty.sampling
    ]
    room = KEPT_CACHE_SHARE * (gpu_memory or 0) * uses_graphs(duty.shape, layout, config)
    kept = [cache for cache, _ in needs if cache <= room]
    return *max(needs, key=sum), max(kept, default=0)
