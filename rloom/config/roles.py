"""Settling what a config leaves open about its roles, once their devices are known."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rloom.config.schema import RlooConfig, Role

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    workers: int
    cuda: bool = False
    bfloat16: bool = False


def settle_roles(config: RlooConfig, hardware: Mapping[str, Hardware]) -> RlooConfig:
    """`hardware` has an entry for each of policy, reference and reward that has workers."""
    policy = hardware["policy"]
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if policy.bfloat16 else "float32"
    settled: dict[str, Any] = {
        "dtype": dtype,
        "gradient_checkpointing": policy.cuda
        if config.gradient_checkpointing is None
        else config.gradient_checkpointing,
        "policy": _settled(config.policy, policy, _policy_stage(config.policy, policy.workers, dtype)),
    }
    for name in hardware.keys() & {"reference", "reward"}:
        role = getattr(config, name)
        settled[name] = _settled(role, hardware[name], 3 if role.offloads_parameters else role.zero_stage or 0)
    if "reward" in hardware and config.reward.dtype == "auto":
        reward_dtype = dtype if hardware["reward"].bfloat16 else "float32"
        settled["reward"] = settled["reward"].model_copy(update={"dtype": reward_dtype})
    return config.model_copy(update=settled)


def _settled(role: Role, hardware: Hardware, stage: int) -> Role:
    return role.model_copy(update={"workers": hardware.workers, "zero_stage": stage})


def _policy_stage(role: Role, workers: int, dtype: str) -> int:
    if role.zero_stage == 0 and dtype != "float32":
        log.info("DeepSpeed's stage 0 cannot accumulate bfloat16 gradients in fp32, so the policy runs at stage 1.")
        return 1
    if role.zero_stage is not None:
        return role.zero_stage
    if role.offloads_parameters:
        return 3
    return 0 if workers == 1 and dtype == "float32" and not role.offloads_optimizer else 2
