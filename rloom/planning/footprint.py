"""The bytes of one worker's weights, gradients and optimizer under ZeRO."""

import math
from dataclasses import dataclass

import torch

from rloom.allocator import can_limit_pinned_rounding
from rloom.config.schema import Quantization, Role
from rloom.planning.models import ModelShape

WIDTHS = {"float32": 4, "bfloat16": 2}
_NF4_SCALES = 4 / 64  # per weight: one fp32 scale to a block
_SUB_GROUP = 10**9  # the elements that ZeRO-3 updates at a time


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
    stored = (shape.parameters - quantized) * width + quantized * (1 if quantization == "8bit" else 0.5)
    return math.ceil(stored / shards) + scale_bytes(shape, quantization)


def scale_bytes(shape: ModelShape, quantization: Quantization | None) -> int:
    """Return the bytes of the 4-bit scales.

    They are not parameters, so are neither sharded nor offloaded while idle.
    """
    return math.ceil(shape.quantizable * _NF4_SCALES) if quantization not in (None, "8bit") else 0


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
