"""A module under ZeRO, frozen or trained. Its results do not depend on the stage or on the number of ranks."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rloom.config.schema import Role, TrainingSettings
from rloom.errors import RunError
from rloom.training import zero
from rloom.training.masters import Master
from rloom.training.optimizer import build_optimizer, build_schedule, trained_parameters
from rloom.training.overlap import overlaps_comm
from rloom.training.ranks import Ranks


class Engine:
    """Runs a module forward. At stage 3 all ranks must call it equally often."""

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

    def __call__(self, **inputs: Any) -> Any:
        return (self.module if self._deepspeed is None else self._deepspeed)(**inputs)

    def close(self) -> None:
        """DeepSpeed's hooks would keep the module alive."""
        if self._deepspeed is not None:
            self._deepspeed.destroy()

    def gathered(self) -> AbstractContextManager[None]:
        """While this is open, each rank may use `module` by itself."""
        return zero.gathered(self._deepspeed) if self.stage == 3 else nullcontext()


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping; if it is not finite, the update was skipped
    learning_rate: float


class TrainingEngine(Engine):
    """Any number of `backward` calls, the same on every rank, and then one `step`."""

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

    def masters(self) -> list[Master]:
        """This rank's fp32 weights. Only `step` changes them, so a failed forward or backward pass leaves them good."""
        if self._updating:
            raise RunError("An update failed half-way, so these weights and their optimizer state cannot be saved.")
        return zero.masters(self._deepspeed, self.trained, self.ranks.rank)

    def resume(self, updates: int) -> None:
        """Go on from masters that have been overwritten. All ranks must call this together."""
        zero.spread_masters(self._deepspeed)
        self.updates = updates

    def _scale_and_clip(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """The one point where every stage has its fp32 gradients reduced and not yet applied.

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
        """With offloading, these gradients are pinned buffers that DeepSpeed makes once and fills for each update."""
        for weights, gradient in self._withheld:
            weights.grad = gradient
        self._withheld = []


def _norm(gradients: list[Tensor]) -> float:
    """By rows and then in double: on a CPU, the fp32 norm of a whole embedding matrix loses its later digits."""
    rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
    return float(torch.linalg.vector_norm(torch.cat(rows).double()))
