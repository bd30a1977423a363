"""Scoring completions with a reward model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rloom.classifiers.hosting import HostedClassifier
from rloom.classifiers.loading import load_frozen
from rloom.classifiers.module import Classifier
from rloom.config.rloo import RewardRole
from rloom.errors import RunError
from rloom.records import Group
from rloom.rewards.scores import ModelScores
from rloom.rewards.spec import RewardModelSpec
from rloom.training.engine import Engine
from rloom.training.ranks import Ranks


class Scorer:
    def __init__(self, spec: RewardModelSpec, role: RewardRole, budget: int, ranks: Ranks) -> None:
        self._spec, self._formatter = spec, spec.formatter()
        module = Classifier(load_frozen(spec.model, spec.outputs, spec.quantization, role, role.dtype, ranks.device))
        self._independent = spec.outputs == 1 or module.config.problem_type == "multi_label_classification"
        self.engine = Engine(module, role, role.dtype, ranks)
        self.model = HostedClassifier(module, self.engine, budget, spec.format.max_length, self._read_out)

    def score(self, groups: Sequence[Group]) -> ModelScores:
        """This rank's share of the scores; the other samples hold 0."""
        texts = [self._formatter.render(g.prompt.content, c.text) for g in groups for c in g.completions]
        inputs = self._formatter.tokenize(texts, [c.ended for group in groups for c in group.completions])
        samples = len(groups[0].completions)
        scores = self.model.measure([inputs[start : start + samples] for start in range(0, len(inputs), samples)])
        if np.isinf(scores).any():
            raise RunError("The reward model gave an infinite score. Try `reward.dtype: float32`.")
        truncated = sum(entry.truncated for entry in inputs) if self.engine.ranks.rank == 0 else 0
        return ModelScores(scores.reshape(len(groups), samples), truncated)

    def _read_out(self, logits: Tensor) -> Tensor:
        if self._spec.label is not None:
            return (logits.sigmoid() if self._independent else logits.softmax(dim=-1))[:, self._spec.label]
        spread = self._spec.standardized_by
        return logits[:, 0] if spread is None else (logits[:, 0] - spread.mean) / spread.std
