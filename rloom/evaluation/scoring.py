"""The rows and the summary of `rloom score`."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rloom.algorithms.preferences.pairs import Pairs, calibration_curve
from rloom.config.inference import InferenceConfig
from rloom.config.reward import LossSettings
from rloom.data.cells import Cells
from rloom.data.layouts import Layout
from rloom.data.reader import Reader
from rloom.evaluation.items import Item, ItemReader, given_responses
from rloom.records import Example, Ranking, digest
from rloom.rewards.functions import nothing_scored

log = logging.getLogger(__name__)


def reading(config: InferenceConfig) -> ItemReader:
    """Return the item reader of `rloom score`."""

    def make(layout: Layout, cells: Cells, example: Example) -> Item:
        return Item(example, given_responses(cells, example), values=cells.values)

    return ItemReader(Reader.of_candidates(config.columns), make)


def scored_row(item: Item, scores: Sequence[float]) -> dict[str, Any]:
    """Return the row as it came, with its scores. A column that had their name gets `input_` before it."""
    listed: list[float | None] = list(scores)
    for place in item.example.gaps:
        listed.insert(place, None)
    name, value = ("reward", listed[0]) if item.example.single else ("rewards", listed)
    free = name
    while free in item.values:
        free = f"input_{free}"
    return {free if key == name else key: cell for key, cell in item.values.items()} | {name: value}


def summarise(items: Iterable[Item], notes: Iterable[Sequence[float | None]]) -> dict[str, Any]:
    """Return the job's summary. `notes` hold each row's scores."""
    parts: list[float] = []
    lists: dict[bytes | int, list[tuple[float, float, int]]] = {}  # label, score and length of each response
    for item, note in zip(items, notes, strict=True):
        parts += (np.nan if score is None else score for score in note)
        if (labels := item.example.scores) is not None:
            key = digest(item.example.prompt) if item.example.single else item.example.number
            entries = zip(labels, note, item.given, strict=True)
            lists.setdefault(key, []).extend((y, score, len(c.text)) for y, score, c in entries if score is not None)
    scores = np.array(parts)
    known = scores[~np.isnan(scores)]
    if len(scores) and not len(known):
        raise nothing_scored(len(scores))
    if len(known) < len(scores):
        log.warning("%d responses got no reward at all, and their score is null.", len(scores) - len(known))
    summary = {"responses": len(scores), "unscored": len(scores) - len(known)}
    spread = {"reward": known.mean(), "reward_std": known.std(ddof=len(known) > 1)} if len(known) else {}
    return summary | spread | _agreement([entries for entries in lists.values() if len({e[0] for e in entries}) > 1])


def _agreement(lists: Sequence[Sequence[tuple[float, float, int]]]) -> dict[str, Any]:
    """Measure how well the scores agree with the labels, as `rloom reward` does."""
    from rloom.algorithms.reward_model.objective import evaluation_metrics  # it imports torch

    if not lists:
        return {}
    pairs = Pairs.of(Ranking((), [label for label, _, _ in entries]) for entries in lists)
    _, scores, lengths = np.array([entry for entries in lists for entry in entries], dtype=float).T
    metrics = evaluation_metrics(scores, lengths, pairs, LossSettings())
    kept = {name: value for name, value in metrics.items() if not name.endswith("_reward") and name != "loss"}
    return kept | {"calibration": calibration_curve(scores[pairs.better] - scores[pairs.worse])}
