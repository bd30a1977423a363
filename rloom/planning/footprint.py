"""The bytes of one worker's weights, gradients and optimizer under ZeRO, and of its activations and KV cache."""

import math
from dataclasses import dataclass, replace

import torch

from rloom.allocator import can_limit_pinned_rounding
from rloom.config.schema import Quantization, Role
from rloom.models.head import LOGITS_PER_CHUNK
from rloom.planning.models import ModelShape, group_tokens
from rloom.planning.workloads import SequenceLoad
from rloom.rollout.linear_layers import MOST_BYTES

WIDTHS = {"float32": 4, "bfloat16": 2}
_NF4_SCALES = 4 / 64  # per weight: one fp32 scale to a block
_SUB_GROUP = 10**9  # the elements that ZeRO-3 updates at a time

_LOGIT_COPIES = 3  # the fp32 tensors of the logits' size that a softmax and its use have alive together
_PROMPT_STEP = 256  # on GPUs the cache rounds its longest prompt up to this, so that graphs outlast a rollout


@dataclass(frozen=True)
class State:
    """The bytes of a worker's weights, gradients and optimizer, as DeepSpeed lays them out under rloom's settings."""

    weights: int = 0
    gradients: int = 0  # at their most
    optimizer: int = 0  # with the fp32 master weights

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def __add__(self, other: "State") -> "State":
        return State(self.weights + other.weights, self.gradients + other.gradients, self.optimizer + other.optimizer)


@dataclass(frozen=True)
class Layout:
    """How a role holds its model: its settings, dtype, device and optimizer."""

    role: Role  # resolved
    dtype: str
    cuda: bool
    optim: str | None = None  # None if it is frozen

    @property
    def width(self) -> int:
        """The bytes per parameter."""
        return WIDTHS[self.dtype]

    @property
    def workers(self) -> int:
        return self.role.workers or 1


def weight_bytes(shape: ModelShape, width: int, quantization: Quantization | None, shards: int = 1) -> int:
    """Return the bytes of one shard of a model's weights, at `width` bytes per unquantised parameter."""
    quantized = shape.quantizable if quantization else 0
    stored = (shape.parameters - quantized) * width + quantized * (0.5 if quantization == "4bit" else 1)
    return math.ceil(stored / shards) + scale_bytes(shape, quantization)


def scale_bytes(shape: ModelShape, quantization: Quantization | None) -> int:
    """Return the bytes of the 4-bit scales.

    They are not parameters, so are neither sharded nor offloaded while idle.
    """
    return math.ceil(shape.quantizable * _NF4_SCALES) if quantization == "4bit" else 0


def model_state(shape: ModelShape, layout: Layout, quantization: Quantization | None = None) -> tuple[State, State]:
    """Return the state that a worker keeps on its device, and the state that it offloads to the host."""
    role = layout.role
    weights = State(weight_bytes(shape, layout.width, quantization, layout.workers if role.zero_stage == 3 else 1))
    device, host = (State(), State()) if layout.optim is None else _training_state(shape, layout)
    return (device, host + weights) if role.offloads_parameters else (device + weights, host)


def update_bytes(shape: ModelShape, layout: Layout) -> int:
    """The part of the device's gradients that exists only during an update: ZeRO-3 hands its optimizer a copy."""
    if layout.role.zero_stage != 3 or layout.role.offloads_optimizer:
        return 0
    return 4 * min(math.ceil(shape.trainable / layout.workers), _SUB_GROUP)


def pinned_rounding(shape: ModelShape, layout: Layout, quantization: Quantization | None = None) -> int:
    """The host memory that is lost where torch rounds each of DeepSpeed's pinned buffers up to a power of two."""
    if not layout.cuda or can_limit_pinned_rounding(torch.__version__):
        return 0
    role, shard, sizes = layout.role, math.ceil(shape.trainable / layout.workers), list[int]()
    if role.offloads_parameters:
        sizes.append(weight_bytes(shape, layout.width, quantization, layout.workers))
    if role.offloads_optimizer and layout.optim is not None:  # Adam's moments are not pinned
        if role.zero_stage == 3:  # the gradients' sum, and each sub-group's master weights and gradients
            sizes += [4 * shard, *2 * [4 * min(_SUB_GROUP, shard - start) for start in range(0, shard, _SUB_GROUP)]]
        else:  # the master weights, their gradients, and the new weights on their way back
            sizes += [4 * shard, 4 * shard, layout.width * shard]
    return sum(2 ** (size - 1).bit_length() - size for size in sizes)


def microbatch_tokens(shape: ModelShape, load: SequenceLoad, budget: int, workers: int) -> int:
    """Return the tokens of the largest micro-batch.

    A sequence over the budget goes through alone, and a small step does not fill the budget.
    """
    tokens = max(budget, load.longest)
    return min(tokens, math.ceil(load.groups / workers) * _group_tokens(shape, load)) if load.groups else tokens


def layer_bytes(shape: ModelShape, load: SequenceLoad, width: int, cuda: bool = False) -> float:
    """Return the bytes that one layer keeps of one token for the backward pass."""
    norms = 2 * (2 * width + 4 * shape.rms_norms) * shape.hidden  # an RMS norm also keeps its input in fp32
    keys: float = shape.key_value
    if cuda and width == 2 and shape.packs and load.completion:  # FlashAttention copies the prompt's for each branch
        keys *= load.samples * load.longest / _group_tokens(shape, load)
    return norms + width * (2 * shape.attention + 2 * keys + shape.feed_forward)


def activation_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, budget: int, checkpointing: bool) -> int:
    """Return the peak activation bytes of one micro-batch, with its backward pass if the model is trained."""
    tokens, width = microbatch_tokens(shape, load, budget, layout.workers), layout.width
    layer = layer_bytes(shape, load, width, layout.cuda)
    logits = 4 * _LOGIT_COPIES * min(LOGITS_PER_CHUNK, tokens * shape.vocabulary)
    if layout.optim is None:
        return math.ceil(tokens * layer + logits)
    kept = shape.layers * width * shape.hidden + layer if checkpointing else shape.layers * layer
    output_gradient = (4 + width) * shape.trainable_output  # its own, and at most fp32 for an embedding tied to it
    return math.ceil(tokens * (kept + layer) + logits + output_gradient)  # one more layer's worth is its gradients


def token_bytes(shape: ModelShape, width: int, workers: int = 1) -> int:
    """Return the bytes of one token's keys and values, on each of the workers that hold a model between them."""
    return shape.layers * 2 * width * shape.key_value // max(1, min(workers, shape.key_value_heads))


def cache_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, max_batch_size: int) -> int:
    """Return the bytes of the native sampler's KV cache on one worker."""
    if layout.cuda and shape.packs:
        load = replace(load, prompt=math.ceil(load.prompt / _PROMPT_STEP) * _PROMPT_STEP)
    tokens = _decoded_groups(load, layout, max_batch_size) * _group_tokens(shape, load)
    return tokens * token_bytes(shape, layout.width)


def decoding_bytes(shape: ModelShape, load: SequenceLoad, layout: Layout, max_batch_size: int, budget: int) -> int:
    """The activations of the prefill, the logits of one token of each sequence, and a CPU's copy of the weights."""
    groups = _decoded_groups(load, layout, max_batch_size)
    prefilled = min(groups * load.prompt, max(budget, load.prompt)) if shape.packs else groups * load.prompt
    logits = 4 * _LOGIT_COPIES * groups * load.samples * shape.vocabulary
    prepacked = min(4 * shape.parameters, MOST_BYTES) if shape.packs and layout.width == 4 and not layout.cuda else 0
    return math.ceil(prefilled * layer_bytes(shape, SequenceLoad(load.prompt), layout.width) + logits + prepacked)


def _training_state(shape: ModelShape, layout: Layout) -> tuple[State, State]:
    role, width, whole = layout.role, layout.width, shape.trainable
    shard = math.ceil(whole / layout.workers)
    moments = 0 if layout.optim == "sgd" else 8
    if role.zero_stage == 0:
        return State(gradients=4 * whole, optimizer=moments * whole), State()
    optimizer = (4 + moments) * shard

    if role.zero_stage == 3:
        if role.offloads_optimizer:  # one shard accumulates, and the optimizer reads another
            return State(), State(gradients=8 * shard, optimizer=optimizer)
        if width == 4 and not (role.offloads_parameters and layout.cuda):
            optimizer = moments * shard  # the weights are their own master
        return State(gradients=4 * shard + update_bytes(shape, layout), optimizer=optimizer), State()

    accumulated = 4 * (whole if role.zero_stage == 1 else shard)
    if role.offloads_optimizer:
        staging = width * shape.largest_trainable  # on each side, for gradients on their way
        host = State(gradients=4 * shard + staging, optimizer=optimizer + width * shard)
        if role.zero_stage == 2 and width == 4:
            return State(gradients=staging), host + State(gradients=accumulated)
        return State(gradients=accumulated + staging), host  # the others accumulate on the device all the same
    if role.zero_stage == 1 and width == 2:
        accumulated += width * whole  # its bf16 optimizer keeps autograd's gradients beside their sum
    return State(gradients=accumulated, optimizer=optimizer), State()


def _decoded_groups(load: SequenceLoad, layout: Layout, max_batch_size: int) -> int:
    groups = max(1, max_batch_size // load.samples)
    return min(groups, math.ceil(load.groups / layout.workers)) if load.groups else groups


def _group_tokens(shape: ModelShape, load: SequenceLoad) -> int:
    return int(group_tokens(shape, load.prompt, load.completion, load.samples))
