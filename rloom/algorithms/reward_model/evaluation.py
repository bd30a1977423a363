"""Evaluating a reward model on held-out rows, in the coordinator."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from transformers import EvalPrediction

from rloom.algorithms.reward_model.dataset import Data, PreferenceDataset
from rloom.algorithms.reward_model.objective import evaluation_metrics
from rloom.algorithms.reward_model.pairs import Pairs, Values, worst_gap
from rloom.algorithms.supervised import EvalStep
from rloom.config.reward import RewardConfig
from rloom.data.conversations import plain_text
from rloom.errors import RunError
from rloom.records import Example
from rloom.rewards.formatting import ScoreSpread
from rloom.rewards.lookup import users_traceback
from rloom.runs.reports import Report, prompt_excerpt, response_excerpt

_ROWS_PER_CALL = 1024
_TRAINING_ROWS_FOR_SPREAD = 256
_MISTAKES_WITH_TEXT = 50


@dataclass(frozen=True)
class RankingReport(Report):
    """The report of a reward model's evaluation: its metrics, and the score of each held-out response."""

    sets: Mapping[str, PreferenceDataset]
    scores: Mapping[str, Values]  # for each set, one score per response, through all its rows
    lengths: Mapping[str, Values]  # likewise, in tokens
    decode: Callable[[Any], str]

    def rows(self) -> Iterator[tuple[str, Example, Values, Values]]:
        """Yield each row with the name of its set, and the scores and lengths of its responses."""
        for name, rows in self.sets.items():
            responses = slice(0, 0)
            for example, ranking in rows.entries():
                responses = slice(responses.stop, responses.stop + len(ranking.texts))
                yield name, example, self.scores[name][responses], self.lengths[name][responses]

    def headline(self, prefix: str = "eval_") -> str:
        def line(prefix: str) -> str:
            metrics = {
                name.removeprefix(prefix): value for name, value in self.metrics.items() if name.startswith(prefix)
            }
            text = (
                "accuracy {accuracy:.3f} ({accuracy_low:.3f} to {accuracy_high:.3f}) on {pairs} pairs, {ties} ties; "
                "longer wins {longer_wins_accuracy:.3f}; margin {margin:.3f}  ece {ece:.3f}"
            ).format(**metrics)
            correlation = metrics["length_correlation"]
            return text if np.isnan(correlation) else f"{text}  length correlation {correlation:.2f}"

        each = [f"\n  {name}: {line(f'{prefix}{name}_')}" for name in self.sets if len(self.sets) > 1]
        return line(prefix) + "".join(each)

    def samples(self, count: int) -> list[dict[str, str]]:
        samples = []
        for _, (_, example, scores, _) in zip(range(count), self.rows(), strict=False):
            texts = self._texts(example)
            best, worst = (int(pick(np.array(example.scores))) for pick in (np.argmax, np.argmin))
            chosen, rejected = (response_excerpt(texts[index], scores[index]) for index in (best, worst))
            samples.append(
                {"prompt": prompt_excerpt(example.prompt), "(score) chosen": chosen, "(score) rejected": rejected}
            )
        return samples

    def logged_rows(self) -> dict[str, Iterator[dict[str, Any]]]:
        return {"scores.jsonl": self._lines()}

    def _lines(self) -> Iterator[dict[str, Any]]:
        """Yield a log line for each row.

        Only the worst mistakes have their texts, or each evaluation would copy the held-out data.
        """
        gaps = [worst_gap(example.scores or (), scores.tolist()) for _, example, scores, _ in self.rows()]
        worst = set(heapq.nsmallest(_MISTAKES_WITH_TEXT, range(len(gaps)), key=gaps.__getitem__))
        for number, (name, example, scores, lengths) in enumerate(self.rows()):
            line = {"step": self.step, "set": name, "origin": example.origin, "labels": example.scores}
            line |= {"scores": scores, "lengths": lengths.astype(int)}
            shown = number in worst and gaps[number] < 0
            yield line | ({"prompt": example.prompt, "responses": self._texts(example)} if shown else {})

    def _texts(self, example: Example) -> list[str]:
        return [*map(plain_text, example.responses), *map(self.decode, example.token_ids or ())]


class Evaluator:
    """The evaluator of a reward model: it has the workers score the held-out sets, and computes the metrics."""

    def __init__(self, data: Data, config: RewardConfig) -> None:
        self._data, self._config = data, config
        self._latest: dict[int, Values] = {}  # by step

    def evaluate(self, step: int, score: EvalStep) -> RankingReport:
        sets = self._data.held_out
        scores = {name: _scores(score, rows, np.arange(len(rows))) for name, rows in sets.items()}
        self._latest = {step: np.concatenate(list(scores.values()))}
        # The metrics without a set's name are those of all sets together.
        groups = {"eval_": list(sets)} | {f"eval_{name}_": [name] for name in sets if len(sets) > 1}
        metrics: dict[str, float] = {}
        for prefix, names in groups.items():
            pairs = Pairs.of(ranking for name in names for _, ranking in sets[name].entries())
            values, lengths = (np.concatenate([part[name] for name in names]) for part in (scores, self._lengths))
            set_metrics = evaluation_metrics(values, lengths, pairs, self._config)
            custom = self._custom_metrics(values, pairs)
            set_metrics |= {f"custom_{name}" if name in set_metrics else name: value for name, value in custom.items()}
            metrics |= {prefix + name: value for name, value in set_metrics.items()}
        return RankingReport(step, metrics, sets, scores, self._lengths, self._data.tokenizer.decode)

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


def _scores(score: EvalStep, rows: PreferenceDataset, numbers: Any) -> Values:
    starts = range(0, len(numbers), _ROWS_PER_CALL)
    scores = np.concatenate([score(rows.rankings(numbers[start : start + _ROWS_PER_CALL])) for start in starts])
    if not np.isfinite(scores).all():
        raise RunError("The model gives scores that are not finite. Lower `learning_rate`.")
    return scores
