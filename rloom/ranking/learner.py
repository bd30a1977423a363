"""What a worker of `rloom reward` does, in one process and without Ray."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from rloom.classifiers.hosting import HostedClassifier, Work
from rloom.classifiers.loading import load_trainable
from rloom.classifiers.module import Classifier
from rloom.ranking.objective import ranking_loss
from rloom.ranking.pairs import Pairs
from rloom.ranking.setup import Setup
from rloom.ranking.statistics import step_figures
from rloom.records import Ranking
from rloom.training.engine import TrainingEngine
from rloom.training.export import export
from rloom.training.ranks import Ranks


class Learner:
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        self._setup, self._ranks = setup, ranks
        module = Classifier(
            load_trainable(setup.model, config, config.reward, ranks.device), bool(config.gradient_checkpointing)
        )
        self.engine = TrainingEngine(module, config.reward, config.dtype, ranks, config)
        self.model = HostedClassifier(module, self.engine, config.token_budget, setup.longest_text)

    def learn(self, rows: Sequence[Ranking]) -> dict[str, float]:
        """Every rank gets the whole step, works on its share, and returns the same figures.

        Each micro-batch takes the gradient of the whole step's loss with respect to its own scores. That depends only
        on scores of the same rows, which are in the micro-batch too or were measured beforehand.
        """
        config, device = self._setup.config, self._ranks.device
        work, pairs = self.model.plan([row.texts for row in rows]), Pairs.of(rows)
        others = torch.tensor(self._split_scores(rows, work), device=device)
        twins = torch.tensor(work.twins, device=device)
        measured = np.zeros(len(work.texts))
        for microbatch in work.microbatches:
            numbers, own = self.model.forward(work, microbatch)
            scores = others.index_copy(0, torch.tensor(numbers, dtype=torch.int64, device=device), own)
            self.engine.backward(ranking_loss(scores[twins], pairs, config).float())
            measured[numbers] = own.detach().cpu().numpy()
        update = self.engine.step()
        return step_figures(self._ranks.sum(measured)[work.twins], pairs, config) | {
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "tokens": sum(len(text.token_ids) for text in work.texts),
        }

    def _split_scores(self, rows: Sequence[Ranking], work: Work) -> NDArray[np.float64]:
        """The scores of rows that are too large for one micro-batch, and 0 for the others."""
        scores = np.zeros(len(work.texts))
        if work.split_rows:
            owners = np.repeat(np.arange(len(rows)), [len(row.texts) for row in rows])
            share = self.model.measure([rows[number].texts for number in work.split_rows])
            scores[np.isin(owners, work.split_rows)] = self._ranks.sum(share)
        return scores

    def export(self, folder: Path) -> None:
        self.model.module.config.pad_token_id = self._setup.saved_pad_id
        export(self.model.module.model, self._setup.model, folder, self._ranks.rank == 0)
