"""Reward-model training on one rank, without Ray."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rloom.algorithms.preferences.pairs import Pairs
from rloom.algorithms.reward_model.objective import ranking_loss, step_metrics
from rloom.algorithms.supervised import SupervisedSetup
from rloom.config.reward import RewardConfig
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks
from rloom.models.classifier import Classifier, ClassifierRunner, ScoringPlan
from rloom.models.dropout import LoraDropout
from rloom.models.export import export
from rloom.models.loading import load_trainable_classifier
from rloom.records import Ranking


class RewardTrainer:
    """One rank's share of the reward model that is trained."""

    def __init__(self, setup: SupervisedSetup, ranks: Ranks) -> None:
        config = setup.config
        assert isinstance(config, RewardConfig)
        self._setup, self._config, self._ranks = setup, config, ranks
        module = Classifier(
            load_trainable_classifier(setup.model, config, config.reward, ranks.device),
            bool(config.gradient_checkpointing),
            setup.skipped_id,
        )
        self._dropout = LoraDropout(module.model, config.lora_dropout, config.seed, setup.longest_text)
        self.engine = TrainingEngine(module, config.reward, config.dtype, ranks, config)
        self.model = ClassifierRunner(module, self.engine, config.token_budget, setup.longest_text)
        self.fallback_reason = self.model.fallback_reason
        self.warnings: Sequence[str] = ()

    def train_step(self, rows: Sequence[Ranking]) -> dict[str, float]:
        """Make one update. Every rank gets the whole step, works on its share, and returns the same metrics.

        Each micro-batch takes the gradient of the whole step's loss with respect to its own scores. That depends only
        on scores of the same rows, which are in the micro-batch too or were measured beforehand.
        """
        config, device = self._config, self._ranks.device
        plan, pairs = self.model.plan([row.texts for row in rows]), Pairs.of(rows)
        twins = torch.tensor(plan.twins, device=device)
        local_scores = np.zeros(len(plan.texts))
        with self._dropout.in_step(self.engine.updates):
            split_scores = torch.tensor(self._split_scores(rows, plan), device=device)
            for microbatch in plan.microbatches:
                numbers, microbatch_scores = self.model.forward(plan, microbatch)
                scores = split_scores.index_copy(
                    0, torch.tensor(numbers, dtype=torch.int64, device=device), microbatch_scores
                )
                self.engine.backward(ranking_loss(scores[twins], pairs, config).float())
                local_scores[numbers] = microbatch_scores.detach().cpu().numpy()
        update = self.engine.step()
        return step_metrics(self._ranks.sum(local_scores)[plan.twins], pairs, config) | {
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "tokens": sum(len(text.token_ids) for text in plan.texts),
        }

    def eval_step(self, rows: Sequence[Ranking]) -> NDArray[np.float64]:
        """Return the scores of this rank's share of the texts, and 0 for the others."""
        return self.model.scores([row.texts for row in rows])

    def _split_scores(self, rows: Sequence[Ranking], plan: ScoringPlan) -> NDArray[np.float64]:
        """Return the scores of rows that are too large for one micro-batch, and 0 for the others."""
        scores = np.zeros(len(plan.texts))
        if plan.split_rows:
            owners = np.repeat(np.arange(len(rows)), [len(row.texts) for row in rows])
            share = self.model.scores([rows[number].texts for number in plan.split_rows])
            scores[np.isin(owners, plan.split_rows)] = self._ranks.sum(share)
        return scores

    def export(self, folder: Path) -> None:
        self.model.module.config.pad_token_id = self._setup.saved_pad_id
        export(self.model.module.model, self._setup.model, folder, self._ranks.rank == 0)
