"""DeepSpeed's `overlap_comm`: ZeRO's collectives on a stream of their own, beside the passes, after a trial."""

import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from rloom import fast_paths
from rloom.config.schema import Role
from rloom.engine import zero
from rloom.engine.ranks import Ranks
from rloom.errors import first_line

log = logging.getLogger(__name__)

_TRIAL_WIDTHS = (128, 128, 128, 1024, 128, 128)
_TRIAL_BUCKET = 40_000  # several buckets to a pass, and weights that exceed one, as an embedding does
_TRIAL_TOLERANCE = 1e-4  # of the gradient's norm


def overlaps_comm(role: Role, dtype: str, ranks: Ranks) -> bool:
    """Whether to turn on `overlap_comm`. All ranks must ask together, and get the same answer.

    It is off with offloading, where the copies to the host set the pace.
    """
    if role.zero_stage not in (2, 3) or role.offloads_optimizer or role.offloads_parameters:
        return False
    return overlap_obstacle(role.zero_stage, dtype, ranks) is None


def overlap_obstacle(stage: int, dtype: str, ranks: Ranks) -> str | None:
    """Return why these ranks do not overlap at stage 2 or 3, or None if they do. All must ask together."""
    if not fast_paths.is_enabled("overlap_comm"):
        return "`disabled_fast_paths` names it."
    if ranks.size == 1 or not _has_streams(ranks.device):
        return "It needs several GPUs."
    return _trial_fault(stage, dtype, ranks)


def _has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _trial_fault(stage: int, dtype: str, ranks: Ranks) -> str | None:
    """Compare a small model's gradient with and without overlap, and return what is wrong on any rank, or None."""
    try:
        plain, overlapped = (_trial_gradient(stage, dtype, ranks, overlap) for overlap in (False, True))
    except Exception as error:  # fall back to no overlap, whatever this release of DeepSpeed raises
        fault = first_line(error)
    else:
        agrees = (overlapped - plain).norm() <= _TRIAL_TOLERANCE * plain.norm()
        fault = "" if agrees else "Its gradient differs from the plain one."
    if not ranks.sum(np.array([float(bool(fault))]))[0]:
        return None
    fault = fault or "It failed on another rank."
    log.warning("ZeRO's collectives do not overlap the passes, since that failed its trial. %s", fault)
    return fault


def _trial_gradient(stage: int, dtype: str, ranks: Ranks, overlap: bool) -> Tensor:
    """Return this rank's shard of the gradient of two micro-batches, measured as the step that SGD takes."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = nn.Sequential(*map(nn.Linear, _TRIAL_WIDTHS, _TRIAL_WIDTHS[1:])).to(getattr(torch, dtype))
        torch.default_generator.manual_seed(1 + ranks.rank)
        microbatches = torch.randn(2, 512, _TRIAL_WIDTHS[0]).to(ranks.device, getattr(torch, dtype))
    config = zero.zero_config(Role(zero_stage=stage), dtype, ranks.device, overlap)
    config["zero_optimization"]["reduce_bucket_size"] = _TRIAL_BUCKET
    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    engine, *_ = zero.import_deepspeed().initialize(model=module, optimizer=optimizer, config=config)

    def masters() -> Tensor:
        shards = zero.masters(engine, dict(module.named_parameters()), ranks.rank)
        return torch.cat([shard.weights.detach() for shard in shards])

    before = masters()
    for inputs in microbatches:
        engine.backward(engine(inputs).float().square().sum())
    engine.step()
    gradient = before - masters()
    engine.destroy()
    return gradient
