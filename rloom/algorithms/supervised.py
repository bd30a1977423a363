"""The interface of a supervised algorithm: one side in the coordinator, and a trainer on each rank.

`jobs/supervised.py` runs any of them, with checkpoints, recovery and a report.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rloom.config.schema import SupervisedConfig
from rloom.runs.model_card import CardText
from rloom.runs.reports import Report
from rloom.runs.state import BestMetric

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rloom.data.reader import Reader
    from rloom.data.rows import RowCounts
    from rloom.engine.engine import TrainingEngine
    from rloom.engine.ranks import Ranks
    from rloom.models.spec import ModelSpec
    from rloom.runs.export_record import ExportRecord

# Runs `SupervisedTrainer.eval_step` on some rows, and returns the sum of all ranks' results.
EvalStep = Callable[[Sequence[Any]], NDArray[np.float64]]


class SupervisedTrainer(Protocol):
    """The trainer of one rank's share of the model. Every rank gets all rows of a call, and works on its share."""

    engine: TrainingEngine
    fallback_reason: str | None  # why the model is not packed
    warnings: Sequence[str]  # what only the weights could show, for the coordinator to print

    def __init__(self, setup: SupervisedSetup, ranks: Ranks) -> None: ...

    def train_step(self, rows: Sequence[Any]) -> dict[str, float]:
        """Make one update. All ranks return the same metrics, with `loss`, `grad_norm` and `tokens` among them."""

    def eval_step(self, rows: Sequence[Any]) -> ArrayLike:
        """Return this rank's share of an evaluation's result, such that the shares add up."""

    def export(self, folder: Path) -> None: ...


@dataclass(frozen=True, kw_only=True)
class SupervisedSetup:
    """The resolved config and model spec that workers are built from. It is small, and holds no data."""

    config: SupervisedConfig
    model: ModelSpec
    longest_text: int  # in tokens
    stop_ids: tuple[int, ...] = ()  # these two go into the saved model's configs
    saved_pad_id: int | None = None
    skipped_id: int | None = None  # a classifier is read at the last token that is not this one


class SupervisedData(Protocol):
    """The training and held-out data of a supervised run, and its tokenizer. They stay with the coordinator."""

    @property
    def train(self) -> Sized: ...

    @property
    def held_out(self) -> Sized | None: ...

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def checksum(self) -> str: ...

    @property
    def held_out_checksum(self) -> str | None: ...

    def row_counts(self) -> dict[str, RowCounts]:
        """Say what became of the rows of the training data and of each held-out set, by its name."""

    def row_summary(self) -> dict[str, Any]:
        """Count the rows that were read, used and skipped, for `summary.json`."""


class SupervisedAlgorithm(ABC):
    """The coordinator's side of an algorithm. Building it reads and checks the data, before any worker starts."""

    trainer: ClassVar[type[SupervisedTrainer]]
    reader: Callable[[Mapping[str, str]], Reader]  # from the setting `columns`
    card: ClassVar[CardText]
    best_metric: ClassVar[BestMetric]
    setup: SupervisedSetup
    data: SupervisedData
    evaluates_first = True  # whether an evaluation before training means anything

    @abstractmethod
    def __init__(self, config: Any, train_dataset: Any = None, eval_dataset: Any = None) -> None: ...

    @property
    def models(self) -> tuple[ModelSpec | None, ...]:
        """The models that decide the result."""
        return (self.setup.model,)

    @abstractmethod
    def rows(self, numbers: NDArray[np.int64]) -> Sequence[Any]:
        """Return the training rows with these numbers, as the trainer takes them."""

    @abstractmethod
    def evaluate(self, step: int, eval_step: EvalStep) -> Report: ...

    def save_extras(self, folder: Path, step: int, eval_step: EvalStep) -> dict[str, float]:
        """Write what the final model needs besides weights and a tokenizer. Returns metrics for the summary."""
        return {}

    def export_record(self) -> ExportRecord:
        from rloom.runs.export_record import ExportRecord

        return ExportRecord.of(self.data.tokenizer, stop_ids=self.setup.stop_ids, pad_id=self.setup.saved_pad_id)

    def trainer_setup(self, config: SupervisedConfig) -> _TrainerSetup:
        """Bundle what a worker needs to build its trainer."""
        return _TrainerSetup(config, self.setup, self.trainer)


@dataclass(frozen=True)
class _TrainerSetup:
    config: SupervisedConfig  # as resolved for the workers' devices
    setup: SupervisedSetup
    trainer: type[SupervisedTrainer]

    def load_trainer(self, ranks: Ranks) -> SupervisedTrainer:
        return self.trainer(replace(self.setup, config=self.config), ranks)
