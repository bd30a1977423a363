"""The optimizer and its schedule. Torch's own, because DeepSpeed's need a compiler."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_scheduler

from rloom.config.schema import TrainingSettings


def build_optimizer(module: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [{"params": trained, "weight_decay": 0.0}]
    if settings.weight_decay:
        # A parameter that ZeRO-3 has partitioned is flat; `ds_shape` is its real shape.
        matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
        others = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) <= 1]
        groups = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    if settings.optim == "sgd":
        return torch.optim.SGD(groups, lr=settings.learning_rate)
    return torch.optim.AdamW(
        groups,
        lr=settings.learning_rate,
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        fused=settings.optim == "adamw_torch_fused" or None,
    )


def build_schedule(optimizer: torch.optim.Optimizer, settings: TrainingSettings, updates_per_step: int) -> LRScheduler:
    """The schedule moves with every update; the settings count in steps."""
    assert settings.max_steps is not None
    # The `constant` of transformers ignores a warm-up.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    return get_scheduler(
        name, optimizer, settings.warmup_steps * updates_per_step, settings.max_steps * updates_per_step
    )
