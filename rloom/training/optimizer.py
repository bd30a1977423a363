"""The optimizer and its schedule. Torch's own, because DeepSpeed's need a compiler."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from rloom.config.schema import TrainingSettings
from rloom.training.zero import whole_shape

MOMENTS = ("exp_avg", "exp_avg_sq")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(module: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    trained = list(trained_parameters(module).values())
    groups = [{"params": trained, "weight_decay": 0.0}]
    if settings.weight_decay:
        matrices = [p for p in trained if len(whole_shape(p)) > 1]
        others = [p for p in trained if len(whole_shape(p)) <= 1]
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


def build_schedule(
    optimizer: torch.optim.Optimizer, settings: TrainingSettings, updates_per_step: int
) -> Callable[[int], float]:
    """From the count of updates so far to the next one's learning rate. The settings count in steps."""
    assert settings.max_steps is not None
    # The `constant` of transformers ignores a warm-up.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    warmup, total = settings.warmup_steps * updates_per_step, settings.max_steps * updates_per_step
    share = get_scheduler(name, optimizer, warmup, total).lr_lambdas[0]
    return lambda updates: settings.learning_rate * share(updates)


def adam_step(optimizer: torch.optim.Optimizer) -> int:
    """The count behind Adam's bias correction. It is 0 where there are no moments: with SGD, or before an update."""
    [step] = {int(state["step"]) for state in optimizer.state.values() if state} or {0}
    return step


def start_moments(optimizer: torch.optim.Optimizer, weights: Tensor, step: int) -> dict[str, Tensor]:
    """Make the state that Adam would make in its first update, and return the moments to be filled. SGD has none."""
    if not step or not isinstance(optimizer, torch.optim.AdamW):
        return {}
    moments = {name: torch.zeros_like(weights) for name in MOMENTS}
    device = weights.device if optimizer.defaults["fused"] else "cpu"  # only the fused kernel counts on the device
    optimizer.state[weights] = {"step": torch.tensor(step, dtype=torch.float32, device=device), **moments}
    return moments
