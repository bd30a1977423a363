"""Which rows a run trains on, which it holds out, and which a step takes. All follow from the seed and the step."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.config.inference import InferenceConfig, PrepareConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import SupervisedConfig, TrainingConfig
from rloom.data.folders import source_label
from rloom.data.sources import Part, Source, dataset_part, open_source, with_files_passed_over
from rloom.errors import UserError
from rloom.records import Prompt

log = logging.getLogger(__name__)

_DEFAULT_SHARE = 0.05
_DEFAULT_MAX_HELD_OUT = 2000  # rows
_TEST_SPLITS = ("validation", "test", "dev")


@dataclass(frozen=True)
class Splits:
    """The parts that a run trains on, and those that it is evaluated on."""

    train: list[Part]
    sources: dict[str, int]  # how many of those parts each source has, by its name
    held_out: dict[str, list[Part]]  # by name
    needs_split: bool = False  # the held-out rows have yet to be taken from the training data

    @property
    def name(self) -> str:
        return self.train[0].name + (f" and {len(self.train) - 1} more" if len(self.train) > 1 else "")


def find_splits(config: TrainingConfig, train_dataset: Iterable[Any] | None = None, eval_dataset: Any = None) -> Splits:
    """Find a run's training and held-out data.

    The data sets, if given, take the place of those that the config names. `eval_dataset` may map names to data sets.
    """
    sources = []
    if train_dataset is not None:
        by_source = [("train_dataset", [dataset_part(train_dataset, "train_dataset")])]
    elif config.dataset_name is not None:
        sources = [open_source(name, config.dataset_config) for name in _listed(config.dataset_name)]
        by_source = [
            (source.name, source.parts(config.dataset_train_split, "dataset_train_split")) for source in sources
        ]
    else:
        raise UserError("`dataset_name` is not set. Give a file, a folder or a Hub id that holds the training data.")
    held_out = {} if config.eval_steps == 0 else _held_out(config, sources, eval_dataset)
    train, sizes = [], Counter[str]()
    for name, parts in by_source:
        train += parts
        sizes[name if name not in sizes else f"{name} ({len(sizes) + 1})"] = len(parts)
    train = with_files_passed_over(train, sources, [part for parts in held_out.values() for part in parts])
    asks_for_split = config.eval_steps != 0 and (config.eval_dataset_size, config.eval_steps) != (None, None)
    return Splits(train, sizes, held_out, not held_out and asks_for_split)


def find_split(
    config: InferenceConfig | PrepareConfig, default_splits: Sequence[str], dataset: Iterable[Any] | None = None
) -> list[Part]:
    """Find the rows of a job that reads one split: the one named, the only one, or the first of `default_splits`."""
    if dataset is not None:
        return [dataset_part(dataset, "dataset")]
    if config.dataset_name is None:
        raise UserError("`dataset_name` is not set. Give a file, a folder or a Hub id that holds the data.")
    parts, sources = [], [open_source(name, config.dataset_config) for name in _listed(config.dataset_name)]
    for source in sources:
        candidates = (
            [*source.splits] if len(source.splits) == 1 else [name for name in default_splits if name in source.splits]
        )
        parts += source.parts(config.dataset_split or (candidates or default_splits)[0], "dataset_split")
    return with_files_passed_over(parts, sources)


def choose_held_out(
    prompts: NDArray[Any], config: TrainingConfig, most: int = _DEFAULT_MAX_HELD_OUT
) -> NDArray[np.bool_]:
    """Return a seeded mask of the rows to hold out, given a key for each row's prompt.

    `most` caps their number when `eval_dataset_size` is not set.
    """
    keys, key_indices = np.unique(prompts, return_inverse=True)
    distinct, size = len(keys), config.eval_dataset_size
    if size is None:
        size = min(_DEFAULT_SHARE, most / len(prompts))
        log.info("No held-out data is named, so %.2g%% of the training data is set aside for evaluation.", 100 * size)
    random = np.random.default_rng(config.seed)
    count = _count(size, distinct)
    if count < distinct and (size >= 1 or size * distinct >= 0.5 or distinct == len(prompts)):
        return np.isin(key_indices, random.permutation(distinct)[:count])
    count = _count(size, len(prompts))
    if count >= len(prompts):
        raise UserError(
            f"Holding out {count} of {len(prompts)} rows leaves none to train on. "
            "Lower `eval_dataset_size`, or set `eval_dataset_name`."
        )
    log.warning("There are too few distinct prompts (%d) to hold some out, so the data is split by row.", distinct)
    return np.isin(np.arange(len(prompts)), random.permutation(len(prompts))[:count])


def prompts_for_step(prompts: Sequence[Prompt], step: int, config: RlooConfig) -> list[Prompt]:
    """Return the prompts of a step. Steps count from 1.

    A step that crosses the end of an epoch continues into the next, so no prompt is dropped.
    """
    per_step, seed, shuffle = config.prompts_per_step, config.seed, config.shuffle_dataset
    places = (divmod(index, len(prompts)) for index in range((step - 1) * per_step, step * per_step))
    return [prompts[epoch_order(len(prompts), seed, epoch)[place] if shuffle else place] for epoch, place in places]


def steps_per_epoch(count: int, config: SupervisedConfig) -> int:
    return math.ceil(count / config.batch_size)


def steps_of_run(count: int, config: SupervisedConfig) -> int:
    return config.max_steps or math.ceil(config.num_train_epochs * steps_per_epoch(count, config))


def rows_for_step(count: int, step: int, config: SupervisedConfig) -> NDArray[np.int64]:
    """Return the indices, below `count`, of a step's rows.

    An epoch's last step may be short, so that the epoch takes each row exactly once.
    """
    epoch, place = divmod(step - 1, steps_per_epoch(count, config))
    places = np.arange(place * config.batch_size, min(count, (place + 1) * config.batch_size))
    return epoch_order(count, config.seed, epoch)[places] if config.shuffle_dataset else places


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
        names = _labelled(config.eval_dataset_name)
        return {label: _test_parts(name, config, sources) for label, name in names.items()}
    if not sources or config.eval_dataset_size is not None:
        return {}
    if (split := config.dataset_test_split) is not None:
        with_split = [source for source in sources if split in source.splits] or sources
        return {split: [part for source in with_split for part in source.parts(split, "dataset_test_split")]}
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


def _test_parts(name: str, config: TrainingConfig, sources: list[Source]) -> list[Part]:
    """Return the held-out parts of a source, which joins the job's `sources`."""
    source = open_source(name, config.dataset_config if name in _listed(config.dataset_name or []) else None)
    sources.append(source)
    if list(source.splits) == ["train"]:
        return source.splits["train"]
    split = config.dataset_test_split or next((name for name in _TEST_SPLITS if name in source.splits), "test")
    return source.parts(split, "dataset_test_split")


@lru_cache(maxsize=32)
def epoch_order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the order in which an epoch takes its rows."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))).permutation(count)
