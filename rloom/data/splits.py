"""Which data a run trains on, and which it is evaluated on."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.config.inference import InferenceConfig
from rloom.config.prepare import PrepareConfig
from rloom.config.schema import TrainingConfig
from rloom.data.sources import Part, Source, dataset_part, open_source, source_label
from rloom.errors import UserError

log = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.05
_MOST_UNASKED = 2000  # rows
_TEST_SPLITS = ("validation", "test", "dev")


@dataclass(frozen=True)
class Splits:
    train: list[Part]
    held_out: dict[str, list[Part]]  # by name
    carves: bool = False  # the held-out rows have yet to be taken from the training data

    @property
    def name(self) -> str:
        return self.train[0].name + (f" and {len(self.train) - 1} more" if len(self.train) > 1 else "")


def find_splits(config: TrainingConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None) -> Splits:
    """The data sets, if given, take the place of those that the config names. `eval_dataset` may map names to some."""
    sources = []
    if train_dataset is not None:
        train = [dataset_part(train_dataset, "train_dataset")]
    elif config.dataset_name is not None:
        sources = [open_source(name, config.dataset_config) for name in _listed(config.dataset_name)]
        train = [part for source in sources for part in source.parts(config.dataset_train_split, "dataset_train_split")]
    else:
        raise UserError("`dataset_name` is not set. Give a file, a folder or a Hub id that holds the training data.")
    if config.eval_steps == 0:
        return Splits(train, {})
    held_out = _held_out(config, sources, eval_dataset)
    return Splits(train, held_out, not held_out and (config.eval_dataset_size, config.eval_steps) != (None, None))


def find_split(
    config: InferenceConfig | PrepareConfig, usual: Sequence[str], dataset: Iterable[Any] | None = None
) -> list[Part]:
    """The rows of a job that reads one split: the one named, or the only one, or else the first of the `usual`."""
    if dataset is not None:
        return [dataset_part(dataset, "dataset")]
    if config.dataset_name is None:
        raise UserError("`dataset_name` is not set. Give a file, a folder or a Hub id that holds the data.")
    parts = []
    for source in (open_source(name, config.dataset_config) for name in _listed(config.dataset_name)):
        candidates = [*source.splits] if len(source.splits) == 1 else [name for name in usual if name in source.splits]
        parts += source.parts(config.dataset_split or (candidates or usual)[0], "dataset_split")
    return parts


def choose_held_out(prompts: NDArray[Any], config: TrainingConfig, most: int = _MOST_UNASKED) -> NDArray[np.bool_]:
    """A seeded part of the rows, given a key for each one's prompt. `most` caps the part that nobody asked for."""
    keys, owners = np.unique(prompts, return_inverse=True)
    distinct, size = len(keys), config.eval_dataset_size
    if size is None:
        size = min(_DEFAULT_SHARE, most / len(prompts))
        log.info("No held-out data is named, so %.2g%% of the training data is set aside for evaluation.", 100 * size)
    random = np.random.default_rng(config.seed)
    count = _count(size, distinct)
    if count < distinct and (size >= 1 or size * distinct >= 0.5 or distinct == len(prompts)):
        return np.isin(owners, random.permutation(distinct)[:count])
    count = _count(size, len(prompts))
    if count >= len(prompts):
        raise UserError(
            f"Holding out {count} of {len(prompts)} rows leaves none to train on. "
            "Lower `eval_dataset_size`, or set `eval_dataset_name`."
        )
    log.warning("There are too few distinct prompts (%d) to hold some out, so the data is split by row.", distinct)
    return np.isin(np.arange(len(prompts)), random.permutation(len(prompts))[:count])


def _count(size: float, total: int) -> int:
    return int(size) if size >= 1 else max(1, math.floor(size * total + 0.5))


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _held_out(config: TrainingConfig, sources: list[Source], dataset: Any) -> dict[str, list[Part]]:
    if isinstance(dataset, Mapping):
        return {str(name): [dataset_part(rows, f"eval_dataset {name}")] for name, rows in dataset.items()}
    if dataset is not None:
        return {"eval": [dataset_part(dataset, "eval_dataset")]}
    if config.eval_dataset_name is not None:
        return {label: _test_parts(name, config) for label, name in _labelled(config.eval_dataset_name).items()}
    if not sources or config.eval_dataset_size is not None:
        return {}
    if (split := config.dataset_test_split) is not None:
        having = [source for source in sources if split in source.splits] or sources
        return {split: [part for source in having for part in source.parts(split, "dataset_test_split")]}
    for split in _TEST_SPLITS if config.eval_steps is not None else ():
        parts = [part for source in sources for part in source.splits.get(split, [])]
        if parts and split != config.dataset_train_split:
            return {split: parts}
    return {}


def _labelled(names: str | list[str] | dict[str, str]) -> dict[str, str]:
    if isinstance(names, dict):
        return names
    labelled = {source_label(name): name for name in _listed(names)}
    if len(labelled) < len(_listed(names)):
        raise UserError("Two sources in `eval_dataset_name` have the same name. Name them: `{a: FILE, b: FILE}`.")
    return labelled


def _test_parts(name: str, config: TrainingConfig) -> list[Part]:
    source = open_source(name, config.dataset_config if name in _listed(config.dataset_name or []) else None)
    if list(source.splits) == ["train"]:
        return source.splits["train"]
    split = config.dataset_test_split or next((name for name in _TEST_SPLITS if name in source.splits), "test")
    return source.parts(split, "dataset_test_split")
