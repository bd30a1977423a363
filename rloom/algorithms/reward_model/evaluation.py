"""Evaluating a reward model on held-out rows, in the coordinator."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from transformers import EvalPrediction

from rloom.algorithms.preferences.dataset import PreferenceDataset
from rloom.algorithms.preferences.evaluation import PreferenceReport, sets_by_prefix
from rloom.algorithms.preferences.pairs import Pairs, Values
from rloom.algorithms.reward_model.dataset import Data
from rloom.algorithms.reward_model.objective import evaluation_metrics
from rloom.algorithms.supervised import EvalStep
from rloom.config.reward import RewardConfig
from rloom.data.conversations import plain_text
from rloom.errors import RunError
from rloom.records import Example
from rloom.rewards.formatting import ScoreSpread
from rloom.rewards.lookup import users_traceback

_ROWS_PER_CALL = 1024
_TRAINING_ROWS_FOR_SPREAD = 256


class Evaluator:
    """The evaluator of a reward model: it has the workers score the held-out sets, and computes the metrics."""

    def __init__(self, data: Data, config: RewardConfig) -> None:
        self._data, self._config = data, config
        self._latest: dict[int, Values] = {}  # by step

    def evaluate(self, step: int, score: EvalStep) -> PreferenceReport:
        sets = self._data.held_out
        scores = {name: _scores(score, rows, np.arange(len(rows))) for name, rows in sets.items()}
        self._latest = {step: np.concatenate(list(scores.values()))}
        metrics: dict[str, float] = {}
        for prefix, names in sets_by_prefix(sets).items():
            pairs = Pairs.of(ranking for name in names for _, ranking in sets[name].entries())
            values, lengths = (np.concatenate([part[name] for name in names]) for part in (scores, self._lengths))
            set_metrics = evaluation_metrics(values, lengths, pairs, self._config)
            custom = self._custom_metrics(values, pairs)
            set_metrics |= {f"custom_{name}" if name in set_metrics else name: value for name, value in custom.items()}
            metrics |= {prefix + name: value for name, value in set_metrics.items()}
        return PreferenceReport(step, metrics, sets, scores, self._lengths, self._data.tokenizer.decode, _summary_line)

    def spread(self, step: int, score: EvalStep) -> ScoreSpread:
        """Measure the mean and deviation of the scores of the held-out responses, or else of some training rows."""
        sets, train = self._data.held_out, self._data.train
        if step in self._latest:
            scores = self._latest[step]
        elif sets:  # the run has resumed from its last step's checkpoint
            scores = np.concatenate([_scores(score, rows, np.arange(len(rows))) for rows in sets.values()])
        else:
            sample = np.random.default_rng(self._config.seed).permutation(len(train))[:_TRAINING_ROWS_FOR_SPREAD]
            scores = _scores(score, train, sample)
        source = "held_out" if sets else "train"
        return ScoreSpread.model_validate(
            {"mean": scores.mean(), "std": scores.std(ddof=1), "responses": len(scores), "measured_on": source}
        )

    @cached_property
    def _lengths(self) -> dict[str, Values]:
        """The length in tokens of each response by itself, or of the whole text if the data came tokenised."""

        def lengths_of(example: Example) -> list[int]:
            texts = [plain_text(response) for response in example.responses]
            tokens = example.token_ids or self._data.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
            return [len(ids) for ids in tokens]

        return {
            name: np.array([length for example, _ in rows.entries() for length in lengths_of(example)], dtype=float)
            for name, rows in self._data.held_out.items()
        }

    def _custom_metrics(self, scores: Values, pairs: Pairs) -> dict[str, float]:
        if self._data.compute_metrics is None:
            return {}
        predictions = np.stack([scores[pairs.better], scores[pairs.worse]], axis=1)
        try:
            metrics = self._data.compute_metrics(EvalPrediction(predictions, np.zeros(len(predictions), dtype=int)))
        except Exception as error:
            raise RunError(f"`compute_metrics` failed:\n{users_traceback(error)}") from None
        try:
            return {str(name): float(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            raise RunError(f"`compute_metrics` must map names to numbers, and returned {metrics!r:.200}.") from None


def _summary_line(metrics: Mapping[str, float]) -> str:
    text = (
        "accuracy {accuracy:.3f} ({accuracy_low:.3f} to {accuracy_high:.3f}) on {pairs} pairs, {ties} ties; "
        "longer wins {longer_wins_accuracy:.3f}; margin {margin:.3f}  ece {ece:.3f}"
    ).format(**metrics)
    correlation = metrics["length_correlation"]
    return text if np.isnan(correlation) else f"{text}  length correlation {correlation:.2f}"


def _scores(score: EvalStep, rows: PreferenceDataset, numbers: Any) -> Values:
    starts = range(0, len(numbers), _ROWS_PER_CALL)
    scores = np.concatenate([score(rows.rankings(numbers[start : start + _ROWS_PER_CALL])) for start in starts])
    if not np.isfinite(scores).all():
        raise RunError("The model gives scores that are not finite. Lower `learning_rate`.")
    return scores
