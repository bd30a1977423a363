"""The engines that run a module under ZeRO, frozen or trained, with the optimizer and its schedule.

Their results do not depend on the stage or on the number of ranks. The optimizers are torch's own, because
DeepSpeed's need a compiler.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from rloom.config.schema import Role, TrainingSettings
from rloom.engine import zero
from rloom.engine.overlap import overlaps_comm
from rloom.engine.ranks import Ranks
from rloom.engine.zero import MasterWeights, full_shape
from rloom.errors import RunError

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine:
    """A module on its device or under ZeRO, for forward passes. At stage 3 all ranks must call it equally often."""

    def __init__(
        self, module: nn.Module, role: Role, dtype: str, ranks: Ranks, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.module, self.ranks = module, ranks
        self.stage = role.zero_stage
        self._deepspeed: Any = None
        if optimizer is None and self.stage != 3:
            module.to(ranks.device)  # a frozen replica has nothing for DeepSpeed to do
            return
        config = zero.zero_config(role, dtype, ranks.device, overlaps_comm(role, dtype, ranks))
        self._deepspeed, *_ = zero.import_deepspeed().initialize(model=module, optimizer=optimizer, config=config)
        zero.fuse_linear_bias()

    def __call__(self, **inputs: Any) -> Any:
        return (self.module if self._deepspeed is None else self._deepspeed)(**inputs)

    def close(self) -> None:
        """Destroy the DeepSpeed engine, whose hooks would keep the module alive."""
        if self._deepspeed is not None:
            self._deepspeed.destroy()

    def gathered(self) -> AbstractContextManager[None]:
        """Return a context in which the weights are gathered, so that each rank may use `module` by itself."""
        return zero.gathered(self._deepspeed) if self.stage == 3 else nullcontext()


@dataclass(frozen=True)
class Update:
    """The metrics of one optimizer step."""

    grad_norm: float  # before clipping; if it is not finite, the update was skipped
    learning_rate: float


class TrainingEngine(Engine):
    """An engine that trains its module, with the optimizer, the schedule and gradient clipping.

    An update is any number of `backward` calls, the same on every rank, and then one `step`.
    """

    def __init__(
        self,
        module: nn.Module,
        role: Role,
        dtype: str,
        ranks: Ranks,
        settings: TrainingSettings,
        updates_per_step: int = 1,
    ) -> None:
        self.trained = trained_parameters(module)
        self.optimizer = build_optimizer(module, settings)
        self.updates_per_step = updates_per_step
        self.updates = 0  # skipped ones too: this is the schedule's position
        self._schedule = build_schedule(self.optimizer, settings, updates_per_step)
        super().__init__(module, role, dtype, ranks, self.optimizer)
        if self.stage == 0:
            for parameter in self.trained.values():
                parameter.data = parameter.data.contiguous()  # as at the other stages, so that it has flat ranges
            if ranks.size == 1:
                self._deepspeed.enable_backward_allreduce = False  # it would only copy the gradient there and back
        self._max_norm = settings.max_grad_norm
        self._scale = 1.0
        self._norm = math.nan
        self._updating = False
        self._withheld: list[tuple[Tensor, Tensor | None]] = []
        self.optimizer.register_step_pre_hook(self._scale_and_clip)
        self.optimizer.register_step_post_hook(self._return_withheld)

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of this micro-batch's share of the global loss."""
        self._deepspeed.backward(loss * self.ranks.size)  # DeepSpeed averages over ranks; the shares must add up

    def step(self, scale: float = 1.0) -> Update:
        """Multiply the accumulated gradient by `scale`, clip it, and update the weights.

        A gradient that is not finite is dropped, on all ranks alike, and only the schedule moves.
        """
        learning_rate = self._schedule(self.updates)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        zero.count_unused_as_zero(self._deepspeed, self.trained.values())
        self._scale, self._norm = scale, math.nan  # stages 1 to 3 skip by themselves, and then no hook runs
        self._updating = True
        self._deepspeed.step()
        self._updating = False
        self.updates += 1
        return Update(self._norm, learning_rate)

    def masters(self) -> list[MasterWeights]:
        """Return this rank's fp32 master weights.

        Only `step` changes them, so a failed forward or backward pass leaves them valid.
        """
        if self._updating:
            raise RunError("An update failed half-way, so these weights and their optimizer state cannot be saved.")
        return zero.masters(self._deepspeed, self.trained, self.ranks.rank)

    def resume(self, updates: int) -> None:
        """Resume from master weights that have been overwritten. All ranks must call this together."""
        zero.copy_masters_to_model(self._deepspeed)
        self.updates = updates

    def _scale_and_clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Scale and clip the gradients, or withhold them if they are not finite.

        This hook is the one point where every stage has its fp32 gradients reduced and not yet applied.

        ZeRO steps the optimizer once for each of its partitions, and each time shows it only that one.
        """
        weights = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = [p.grad for p in weights]
        norm = _norm(gradients) if self.stage == 0 else float(self._deepspeed.optimizer._global_grad_norm)
        self._norm = self._scale * norm
        factor = self._scale * (min(1.0, self._max_norm / (self._norm + 1e-6)) if self._max_norm else 1.0)
        if not math.isfinite(self._norm):
            self._withheld = list(zip(weights, gradients, strict=True))
            optimizer.zero_grad(set_to_none=True)  # torch passes over weights that have no gradient
        elif factor != 1.0:
            torch._foreach_mul_(gradients, factor)

    def _return_withheld(self, *_: Any) -> None:
        """Put the withheld gradients back.

        With offloading, they are pinned buffers that DeepSpeed makes once and fills for each update.
        """
        for weights, gradient in self._withheld:
            weights.grad = gradient
        self._withheld = []


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(module: nn.Module, settings: TrainingSettings) -> torch.optim.Optimizer:
    """Build SGD or AdamW over the trained parameters. Only matrices get weight decay."""
    trained = list(trained_parameters(module).values())
    groups = [{"params": trained, "weight_decay": 0.0}]
    if settings.weight_decay:
        matrices = [p for p in trained if len(full_shape(p)) > 1]
        others = [p for p in trained if len(full_shape(p)) <= 1]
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
    """Return a function from the number of updates so far to the next learning rate. The settings count in steps."""
    assert settings.max_steps is not None
    # The `constant` of transformers ignores a warm-up.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    total = settings.max_steps * updates_per_step
    warmup = math.ceil(settings.warmup_steps * (total if settings.warmup_steps < 1 else updates_per_step))
    share = get_scheduler(name, optimizer, warmup, total, settings.lr_scheduler_kwargs).lr_lambdas[0]
    return lambda updates: settings.learning_rate * share(updates)


def adam_step(optimizer: torch.optim.Optimizer) -> int:
    """Return the step count of Adam's bias correction. It is 0 without moments: with SGD, or before an update."""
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


def _norm(gradients: list[Tensor]) -> float:
    """Return the gradients' total norm, computed by rows and then in double precision.

    On a CPU, the fp32 norm of a whole embedding matrix loses its later digits.
    """
    rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
    return float(torch.linalg.vector_norm(torch.cat(rows).double()))
