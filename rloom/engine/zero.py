"""Everything that is particular to DeepSpeed: its config, its start-up, and where it keeps the fp32 weights."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from rloom.config.schema import Role
from rloom.installation import without_trackers

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default is ten times this, and it allocates them whatever the model's size


@dataclass(frozen=True)
class Span:
    """A range of a parameter within a master tensor, in terms that do not depend on the ZeRO layout.

    The elements `start` to `stop` of the flattened parameter lie in the master from `offset` on.
    """

    name: str
    start: int
    stop: int
    offset: int

    def within(self, tensor: Tensor) -> Tensor:
        """Return a view of these elements in the master's weights, or in one of its moments."""
        return tensor.detach().view(-1).narrow(0, self.offset, self.stop - self.start)

    def share(self, rank: int, size: int) -> "Span":
        """Return this rank's part of the span, when `size` ranks divide it evenly."""
        first, end = ((self.stop - self.start) * number // size for number in (rank, rank + 1))
        return Span(self.name, self.start + first, self.start + end, self.offset + first)


@dataclass(frozen=True)
class MasterWeights:
    """A tensor of the fp32 weights that the optimizer updates, with the parameter ranges that it holds."""

    weights: Tensor  # also the key of its state in the optimizer
    spans: list[Span]  # what they leave out is padding


def import_deepspeed() -> Any:
    """Import DeepSpeed, with its logging quietened and without its shared-memory operator."""
    with without_trackers():
        import deepspeed

    # On a CPU the first start would compile a shared-memory operator that training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if deepspeed.utils.logger.level != logging.ERROR:  # setting it goes through every logger of the process
        deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls collectives that torch has renamed, and users can do nothing about it.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


def zero_config(role: Role, dtype: str, device: torch.device, overlap_comm: bool = False) -> dict[str, Any]:
    """Build the DeepSpeed config for a role."""
    host = {"device": "cpu", "pin_memory": device.type == "cuda"}
    zero: dict[str, Any] = {
        "stage": role.zero_stage,
        "overlap_comm": overlap_comm,  # stages 0 and 1 refuse it together with unmanaged accumulation
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "stage3_param_persistence_threshold": 0 if device.type == "cpu" else 10_000,
    }
    if role.offloads_optimizer:
        zero["offload_optimizer"] = host
    if role.offloads_parameters:
        zero["offload_param"] = host
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": dtype == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # The number of micro-batches varies from update to update, and the loss is already a global mean.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,  # the engine clips; if left out, DeepSpeed would clip at 1
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def partitioned_loading(role: Role, dtype: str, device: torch.device, whole: bool = False) -> Iterator[None]:
    """At stage 3, have `from_pretrained` shard each weight as it loads, so that no rank holds the whole model.

    Quantising and some adapters work on `whole` tensors. The engine shards such a model afterwards.
    """
    if role.zero_stage != 3 or whole:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    import_deepspeed().init_distributed(dist_init_required=False)
    switch = HfDeepSpeedConfig(zero_config(role, dtype, device))  # on for as long as the object lives
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del switch


def fuse_linear_bias() -> None:
    """Have stage 3's replacement for torch's `linear` add a bias before it rounds, as torch's does.

    By itself it does so only for a 2-D input, and a bfloat16 policy with biases would differ from its reference.
    """
    sharded_linear = import_deepspeed().runtime.zero.linear.zero3_linear_wrap

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None or input.dim() < 3:
            return sharded_linear(input, weight, bias)
        return sharded_linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])

    if nn.functional.linear is sharded_linear:
        nn.functional.linear = linear


@contextmanager
def gathered(engine: Any) -> Iterator[None]:
    """Make a stage-3 module whole on every rank, and free of collectives, so that ranks may run it unequally often."""
    shards = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    shards.partition_all_parameters()  # ends prefetches that are still in flight
    zero_hook_ids = {handle.id for handle in (*shards.forward_hooks, *shards.backward_hooks, shards.fwd_pre_hook)}
    tables = [table for m in engine.module.modules() for table in (m._forward_pre_hooks, m._forward_hooks)]
    saved, sharded_linear = [dict(table) for table in tables], nn.functional.linear
    with import_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        for table in tables:
            for key in zero_hook_ids.intersection(table):
                del table[key]
        nn.functional.linear = torch._C._nn.linear  # the one for sharded weights is slower
        try:
            yield
        finally:
            nn.functional.linear = sharded_linear
            for table, hooks in zip(tables, saved, strict=True):
                table.clear()
                table.update(hooks)


@torch.no_grad()
def overwrite(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """Set a parameter's value. If it is sharded, all ranks must call this together."""
    sharded = hasattr(parameter, "ds_id")
    with import_deepspeed().zero.GatheredParameters([parameter], modifier_rank=0) if sharded else nullcontext():
        parameter.copy_(value)


def full_size(parameter: nn.Parameter) -> int:
    """Return the parameter's number of elements before sharding."""
    return getattr(parameter, "ds_numel", parameter.numel())


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return the parameter's shape before sharding."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def full_meta_tensor(parameter: torch.Tensor) -> torch.Tensor:
    """Return a tensor on the meta device with the parameter's type, and its shape before sharding."""
    return torch.empty(full_shape(parameter), dtype=parameter.dtype, device="meta")


def iter_gathered(parameters: Iterable[nn.Parameter]) -> Iterator[torch.Tensor]:
    """Yield each parameter, gathered until the next is asked for. If they are sharded, all ranks must iterate."""
    for parameter in parameters:
        with import_deepspeed().zero.GatheredParameters([parameter]) if hasattr(parameter, "ds_id") else nullcontext():
            yield parameter.detach()


def full_copy(parameter: nn.Parameter, wanted: bool) -> torch.Tensor | None:
    """Copy a parameter's full value to host memory, if `wanted`. If it is sharded, all ranks must call this."""
    [copy] = [whole.to("cpu", copy=True) if wanted else None for whole in iter_gathered([parameter])]
    return copy


def count_unused_as_zero(engine: Any, trained: Iterable[nn.Parameter]) -> None:
    """Before an update, give a zero gradient to parameters that this rank's passes missed, as most layouts do."""
    if engine.zero_optimization_stage() == 0:
        # On a lone rank Adam would pass over them, and their moments and counts would fall behind.
        for parameter in trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
    # Stage 1 in bfloat16 would leave them out of this rank's norm, so ranks would clip and skip differently.
    for used in getattr(engine.optimizer, "fp32_groups_has_gradients", ()):
        used[:] = [True] * len(used)


def masters(engine: Any, trained: dict[str, nn.Parameter], rank: int) -> list[MasterWeights]:
    """Return the fp32 master weights that this rank keeps.

    DeepSpeed's public accessors gather each parameter on every rank, or serve only stage 3, so this reads its layouts.
    """
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        return [MasterWeights(weights, [Span(name, 0, weights.numel(), 0)]) for name, weights in trained.items()]
    names = {id(parameter): name for name, parameter in trained.items()}
    if stage == 3:
        pairs = zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True)
        return [MasterWeights(flat, list(_cut_then_joined(group, names, rank))) for flat, group in pairs]
    if hasattr(optimizer, "bf16_groups"):  # stage 1 in bfloat16, without offloading, has an optimizer of its own
        flats, groups = optimizer.fp32_groups_flat_partition, optimizer.bf16_groups
        offsets = [[0, *accumulate(map(full_size, group[:-1]))] for group in groups]
    else:
        flats, groups = optimizer.single_partition_of_fp32_groups, optimizer.round_robin_bit16_groups
        offsets = optimizer.round_robin_bit16_offsets
    return [
        MasterWeights(
            flat, list(_joined_then_cut(group, group_offsets, names, rank * len(flat), (rank + 1) * len(flat)))
        )
        for flat, group, group_offsets in zip(flats, groups, offsets, strict=True)
    ]


def copy_masters_to_model(engine: Any) -> None:
    """Copy the master weights to the working ones, as an update does. All ranks must call this together."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        optimizer.checkpoint_event_prologue()  # drops whole copies, which small parameters keep between passes
        for number in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(number)
        optimizer.checkpoint_event_epilogue()
    elif stage > 0:
        optimizer.update_lp_params()


def _cut_then_joined(group: list[Any], names: dict[int, str], rank: int) -> Iterator[Span]:
    """Yield this rank's spans at stage 3, which pads each parameter and gives every rank an equal part of it."""
    offset = 0
    for parameter in group:
        length = parameter.partition_numel()
        start, stop = rank * length, min((rank + 1) * length, parameter.ds_numel)
        if start < stop:
            yield Span(names[id(parameter)], start, stop, offset)
        offset += length


def _joined_then_cut(
    group: list[nn.Parameter], offsets: list[int], names: dict[int, str], first: int, end: int
) -> Iterator[Span]:
    """Yield this rank's spans at stages 1 and 2, which lay a group's parameters in a row; it has `first` to `end`."""
    for parameter, offset in zip(group, offsets, strict=True):
        start, stop = max(first, offset), min(end, offset + parameter.numel())
        if start < stop:
            yield Span(names[id(parameter)], start - offset, stop - offset, start - first)
