"""The report of an evaluation on held-out preferences."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rloom.algorithms.preferences.dataset import PreferenceDataset
from rloom.algorithms.preferences.pairs import Values, worst_gap
from rloom.data.conversations import plain_text
from rloom.records import Example
from rloom.runs.reports import Report, prompt_excerpt, response_excerpt

_MISTAKES_WITH_TEXT = 50


@dataclass(frozen=True)
class PreferenceReport(Report):
    """The report of an evaluation on preferences: its metrics, and the score of each held-out response."""

    sets: Mapping[str, PreferenceDataset]
    scores: Mapping[str, Values]  # for each set, one score per response, through all its rows
    lengths: Mapping[str, Values]  # likewise, in tokens
    decode: Callable[[Any], str]
    summary_line: Callable[[Mapping[str, float]], str]  # from one set's metrics, without their prefix

    def rows(self) -> Iterator[tuple[str, Example, Values, Values]]:
        """Yield each row with the name of its set, and the scores and lengths of its responses."""
        for name, rows in self.sets.items():
            responses = slice(0, 0)
            for example, ranking in rows.entries():
                responses = slice(responses.stop, responses.stop + len(ranking.texts))
                yield name, example, self.scores[name][responses], self.lengths[name][responses]

    def headline(self, prefix: str = "eval_") -> str:
        each = [f"\n  {name}: {self._summary(f'{prefix}{name}_')}" for name in self.sets if len(self.sets) > 1]
        return self._summary(prefix) + "".join(each)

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

    def _summary(self, prefix: str) -> str:
        return self.summary_line(
            {name.removeprefix(prefix): value for name, value in self.metrics.items() if name.startswith(prefix)}
        )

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


def sets_by_prefix(sets: Mapping[str, PreferenceDataset]) -> dict[str, list[str]]:
    """Map the prefix of each group of metrics to its sets. The metrics without a set's name are those of all."""
    return {"eval_": list(sets)} | {f"eval_{name}_": [name] for name in sets if len(sets) > 1}
