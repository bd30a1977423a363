"""Which rows a step takes. It follows from the seed and the step alone."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rloom.config.rloo import RlooConfig
from rloom.config.schema import SupervisedConfig
from rloom.records import Prompt


def prompts_for_step(prompts: Sequence[Prompt], step: int, config: RlooConfig) -> list[Prompt]:
    """Steps count from 1. One that crosses the end of an epoch goes on into the next, so no prompt is dropped."""
    per_step, seed, shuffle = config.prompts_per_step, config.seed, config.shuffle_dataset
    places = (divmod(index, len(prompts)) for index in range((step - 1) * per_step, step * per_step))
    return [prompts[_order(len(prompts), seed, epoch)[place] if shuffle else place] for epoch, place in places]


def steps_per_epoch(count: int, config: SupervisedConfig) -> int:
    return math.ceil(count / config.batch_size)


def steps_of_run(count: int, config: SupervisedConfig) -> int:
    return config.max_steps or math.ceil(config.num_train_epochs * steps_per_epoch(count, config))


def rows_for_step(count: int, step: int, config: SupervisedConfig) -> NDArray[np.int64]:
    """Indices below `count`. An epoch's last step may be short, so that the epoch takes each row exactly once."""
    epoch, place = divmod(step - 1, steps_per_epoch(count, config))
    places = np.arange(place * config.batch_size, min(count, (place + 1) * config.batch_size))
    return _order(count, config.seed, epoch)[places] if config.shuffle_dataset else places


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch,))).permutation(count)
