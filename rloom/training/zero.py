"""Everything that is particular to DeepSpeed: its config, its start-up and its internals."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from rloom.config.schema import Role
from rloom.installation.hiding import without_trackers
from rloom.training.masters import Master, Span

BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default is ten times this, and it allocates them whatever the model's size


def import_deepspeed() -> Any:
    with without_trackers():
        import deepspeed

    # On a CPU the first start would compile a shared-memory operator that training does not use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls collectives that torch has renamed, and users can do nothing about it.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


def zero_config(role: Role, dtype: str, device: torch.device, overlap_comm: bool = False) -> dict[str, Any]:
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


@contextmanager
def gathered(engine: Any) -> Iterator[None]:
    """Make a stage-3 module whole on every rank, and free of collectives, so that ranks may run it unequally often."""
    shards = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    shards.partition_all_parameters()  # ends prefetches that are still in flight
    ours = {handle.id for handle in (*shards.forward_hooks, *shards.backward_hooks, shards.fwd_pre_hook)}
    tables = [table for m in engine.module.modules() for table in (m._forward_pre_hooks, m._forward_hooks)]
    saved = [dict(table) for table in tables]
    with import_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        for table in tables:
            for key in ours.intersection(table):
                del table[key]
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.clear()
                table.update(hooks)


@torch.no_grad()
def overwrite(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """If the parameter is sharded, all ranks must call this together."""
    sharded = hasattr(parameter, "ds_id")
    with import_deepspeed().zero.GatheredParameters([parameter], modifier_rank=0) if sharded else nullcontext():
        parameter.copy_(value)


def whole_size(parameter: nn.Parameter) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def whole_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def one_at_a_time(parameters: Iterable[nn.Parameter]) -> Iterator[torch.Tensor]:
    """Each parameter whole, until the next is asked for. If they are sharded, all ranks must go through them."""
    for parameter in parameters:
        with import_deepspeed().zero.GatheredParameters([parameter]) if hasattr(parameter, "ds_id") else nullcontext():
            yield parameter.detach()


def whole_copy(parameter: nn.Parameter, wanted: bool) -> torch.Tensor | None:
    """A parameter's full value in host memory. If it is sharded, all ranks must ask, though few may want it."""
    [copy] = [whole.to("cpu", copy=True) if wanted else None for whole in one_at_a_time([parameter])]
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


def masters(engine: Any, trained: dict[str, nn.Parameter], rank: int) -> list[Master]:
    """Where this rank keeps its fp32 weights.

    DeepSpeed's public accessors gather each parameter on every rank, or serve only stage 3, so this reads its layouts.
    """
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        return [Master(own, [Span(name, 0, own.numel(), 0)]) for name, own in trained.items()]
    names = {id(parameter): name for name, parameter in trained.items()}
    if stage == 3:
        pairs = zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True)
        return [Master(flat, list(_cut_then_joined(group, names, rank))) for flat, group in pairs]
    if hasattr(optimizer, "bf16_groups"):  # stage 1 in bfloat16, without offloading, has an optimizer of its own
        flats, groups = optimizer.fp32_groups_flat_partition, optimizer.bf16_groups
        offsets = [[0, *accumulate(map(whole_size, group[:-1]))] for group in groups]
    else:
        flats, groups = optimizer.single_partition_of_fp32_groups, optimizer.round_robin_bit16_groups
        offsets = optimizer.round_robin_bit16_offsets
    return [
        Master(flat, list(_joined_then_cut(group, own, names, rank * len(flat), (rank + 1) * len(flat))))
        for flat, group, own in zip(flats, groups, offsets, strict=True)
    ]


def _cut_then_joined(group: list[Any], names: dict[int, str], rank: int) -> Iterator[Span]:
    """Stage 3 pads each parameter and gives every rank an equal part of it."""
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
    """Stages 1 and 2 lay a group's parameters in a row, of which this rank has `first` to `end`."""
    for parameter, offset in zip(group, offsets, strict=True):
        start, stop = max(first, offset), min(end, offset + parameter.numel())
        if start < stop:
            yield Span(names[id(parameter)], start - offset, stop - offset, start - first)


def spread_masters(engine: Any) -> None:
    """Make the working weights follow the masters, as the end of an update does. All ranks must call this together."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        optimizer.checkpoint_event_prologue()  # drops whole copies, which small parameters keep between passes
        for number in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(number)
        optimizer.checkpoint_event_epilogue()
    elif stage > 0:
        optimizer.update_lp_params()
