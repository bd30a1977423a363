"""Settling what a config leaves open about its roles, once their devices are known."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rloom.config.loading import Config
from rloom.config.rloo import RlooConfig
from rloom.config.schema import Role

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    workers: int
    cuda: bool = False
    bfloat16: bool = False


def settle_trained(config: Config, name: str, hardware: Hardware) -> Config:
    """Settle the precision, and the role that is trained."""
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if hardware.bfloat16 else "float32"
    checkpointing = hardware.cuda if config.gradient_checkpointing is None else config.gradient_checkpointing
    role = getattr(config, name)
    role = _settled(role, hardware, _trained_stage(role, hardware.workers, dtype))
    return config.model_copy(update={"dtype": dtype, "gradient_checkpointing": checkpointing, name: role})


def settle_roles(config: RlooConfig, hardware: Mapping[str, Hardware]) -> RlooConfig:
    """`hardware` has an entry for each of policy, reference and reward that has workers."""
    config = settle_trained(config, "policy", hardware["policy"])
    settled: dict[str, Any] = {}
    for name in hardware.keys() & {"reference", "reward"}:
        role = getattr(config, name)
        settled[name] = _settled(role, hardware[name], 3 if role.offloads_parameters else role.zero_stage or 0)
    if "reward" in hardware and config.reward.dtype == "auto":
        reward_dtype = config.dtype if hardware["reward"].bfloat16 else "float32"
        settled["reward"] = settled["reward"].model_copy(update={"dtype": reward_dtype})
    return config.model_copy(update=settled)


def _settled(role: Role, hardware: Hardware, stage: int) -> Role:
    return role.model_copy(update={"workers": hardware.workers, "zero_stage": stage})


def _trained_stage(role: Role, workers: int, dtype: str) -> int:
    if role.zero_stage == 0 and dtype != "float32":
        log.info("DeepSpeed's stage 0 cannot accumulate bfloat16 gradients in fp32, so training runs at stage 1.")
        return 1
    if role.zero_stage is not None:
        return role.zero_stage
    if role.offloads_parameters:
        return 3
    return 0 if workers == 1 and dtype == "float32" and not role.offloads_optimizer else 2
