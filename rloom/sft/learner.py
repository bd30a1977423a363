"""What a worker of `rloom sft` does, in one process and without Ray."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rloom.models.causal import CausalLM, Route
from rloom.models.loading import load_policy, loading_causal
from rloom.models.packing import pack_passages
from rloom.models.routing import choose_route
from rloom.records import Passage
from rloom.sft.setup import Setup
from rloom.training import microbatches
from rloom.training.engine import TrainingEngine
from rloom.training.export import export
from rloom.training.microbatches import Footprint
from rloom.training.ranks import Ranks

# What a rank runs, at zero weight, to stay in step with the others.
_FILLER = Passage(np.zeros(3, np.int32), np.array([False, True, True]))


class Learner:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        self._setup, self._ranks = setup, ranks
        with loading_causal(setup.model, config, config.policy, ranks):
            self._weights = load_policy(setup.model, config, ranks.device, config.seed, keeps_initial_adapter=False)
        self.module = CausalLM(self._weights, temperature=1.0, checkpointing=bool(config.gradient_checkpointing))
        self.engine = TrainingEngine(self.module, config.policy, config.dtype, ranks, config)
        self.slow_route = choose_route(self.module, self.engine, setup.longest_text, ranks.device)

    def learn(self, passages: Sequence[Passage]) -> dict[str, float]:
        """loss = the mean of -log p over all learned tokens of the step, whichever rank or micro-batch has them."""
        learned = sum(int(passage.learned.sum()) for passage in passages)
        losses = []
        for surprise in self._surprises(passages):
            self.engine.backward((surprise / learned).float())
            losses.append(surprise.detach())
        update = self.engine.step()
        return {
            "loss": self._total(losses) / learned,
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "tokens": sum(len(passage.token_ids) for passage in passages),
            "learned_tokens": learned,
        }

    @torch.no_grad()
    def surprise(self, passages: Sequence[Passage]) -> float:
        """The sum of -log p over all learned tokens. All ranks return the same."""
        return self._total(list(self._surprises(passages)))

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.model, folder, self._ranks.rank == 0, self._setup.stop_ids)

    def _surprises(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        """That sum for each of this rank's micro-batches."""
        packed, ranks = self.module.route is Route.PACKED, self._ranks
        footprints = [Footprint(len(passage.token_ids) - 1) for passage in passages]
        filling = microbatches.filling(self._setup.config.token_budget, ranks.device.type)
        for numbers in microbatches.plan(footprints, filling, ranks.size, not packed)[ranks.rank]:
            batch = pack_passages([passages[number] for number in numbers] or [_FILLER], ranks.device, packed)
            logprobs, _ = self.engine(batch=batch)
            yield -(logprobs if numbers else logprobs[:0]).double().sum()

    def _total(self, sums: list[Tensor]) -> float:
        return float(self._ranks.sum(np.array([torch.stack(sums).sum().item()]))[0])
