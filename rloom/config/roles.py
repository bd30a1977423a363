"""Resolving what a config leaves open about its roles, once their devices are known."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from rloom.config.distill import DistillConfig
from rloom.config.dpo import DpoConfig
from rloom.config.generation import GeneratingConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import JobConfig, Role, TrainingConfig
from rloom.config.scoring import RewardRole
from rloom.errors import UserError

log = logging.getLogger(__name__)

Trained = TypeVar("Trained", bound=TrainingConfig)
Job = TypeVar("Job", bound=JobConfig)
ComparingConfig = RlooConfig | DpoConfig  # of the jobs that may have a reference


@dataclass(frozen=True)
class Hardware:
    """The devices that a role was given: its number of workers, and what they support."""

    workers: int
    cuda: bool = False
    bfloat16: bool = False


class SamplingRole(Role):
    """The placement settings of samplers that train nothing.

    They have no ZeRO stage: each engine holds a whole copy.
    """

    tensor_parallel_size: int = 1

    @property
    def stride(self) -> int:
        return self.tensor_parallel_size


def vllm_role(config: JobConfig) -> str | None:
    """The role whose workers hold vLLM's engines, if the job samples with them."""
    if not isinstance(config, GeneratingConfig) or config.rollout.engine != "vllm":
        return None
    return "rollout" if isinstance(config, RlooConfig) else "policy"


def role_of(config: JobConfig, name: str) -> Role:
    """The settings by which a role's workers are placed."""
    role = getattr(config, name)
    if name not in ("rollout", vllm_role(config)):
        return role
    assert isinstance(config, GeneratingConfig)
    return SamplingRole(
        workers=role.workers or None,
        zero_stage=0,
        gpus_per_worker=role.gpus_per_worker,
        tensor_parallel_size=config.rollout.tensor_parallel_size,
    )


def resolve_trained(config: Trained, name: str, hardware: Hardware) -> Trained:
    """Resolve the precision, gradient checkpointing, and the role that is trained."""
    dtype = _dtype(config, hardware)
    checkpointing = hardware.cuda if config.gradient_checkpointing is None else config.gradient_checkpointing
    role = getattr(config, name)
    role = _resolved_role(role, hardware, _trained_stage(role, hardware.workers, dtype))
    return config.model_copy(update={"dtype": dtype, "gradient_checkpointing": checkpointing, name: role})


def resolve_frozen(config: Job, hardware: Mapping[str, Hardware]) -> Job:
    """Resolve the precision, and the roles in `hardware`, none of which is trained."""
    if not hardware:
        return config
    resolved: dict[str, Any] = {"dtype": _dtype(config, hardware.get("policy") or next(iter(hardware.values())))}
    for name in hardware:
        role = getattr(config, name)
        resolved[name] = _resolved_role(role, hardware[name], 3 if role.offloads_parameters else role.zero_stage or 0)
        if isinstance(role, RewardRole) and role.dtype == "auto":
            reward_dtype = resolved["dtype"] if hardware[name].bfloat16 else "float32"
            resolved[name] = resolved[name].model_copy(update={"dtype": reward_dtype})
    return config.model_copy(update=resolved)


def resolve_roles(config: Trained, hardware: Mapping[str, Hardware]) -> Trained:
    """Resolve all roles of a training job. `hardware` has an entry for each role that has workers."""
    trained = config.trained_role
    frozen = {name: devices for name, devices in hardware.items() if name not in (trained, "rollout")}
    if "rollout" in hardware:
        assert isinstance(config, RlooConfig)
        samplers = config.rollout.model_copy(update={"workers": hardware["rollout"].workers})
        config = config.model_copy(update={"rollout": samplers})
    return resolve_frozen(resolve_trained(config, trained, hardware[trained]), frozen)


def has_reference_workers(config: ComparingConfig, adapter_alters_base: bool) -> bool:
    """Whether the reference model needs workers. It does not if there is none, or if the policy's serve for it."""
    if isinstance(config, DistillConfig):
        return True
    role = config.reference
    if not config.has_reference or (isinstance(config, DpoConfig) and config.precompute_ref_log_probs):
        return False
    can_share = config.use_peft and role.model_name_or_path is None and not adapter_alters_base
    if role.workers == 0 and not can_share:
        otherwise = "precompute_ref_log_probs: true" if isinstance(config, DpoConfig) else "beta: 0"
        raise UserError(
            "`reference.workers` is 0, but only a LoRA policy that leaves its base weights alone can be its own "
            f"reference. Give the reference a worker, or set `{otherwise}`."
        )
    wants_workers = role.workers or (role.workers is None and (role.zero_stage == 3 or role.offloads_parameters))
    return bool(wants_workers) or not can_share


def _dtype(config: JobConfig, hardware: Hardware) -> str:
    return config.dtype if config.dtype != "auto" else "bfloat16" if hardware.bfloat16 else "float32"


def _resolved_role(role: Role, hardware: Hardware, stage: int) -> Role:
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
