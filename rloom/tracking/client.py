"""What a tracker's process is told, and what each tracker has to do with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Outcome = Literal["finished", "stopped", "failed"]


class Tracker(NamedTuple):
    title: str
    extra: str
    client: str  # `module:class`


TRACKERS = {
    "tensorboard": Tracker("TensorBoard", "tensorboard", "rloom.tracking.tensorboard:TensorBoard"),
    "wandb": Tracker("Weights & Biases", "wandb", "rloom.tracking.wandb:Wandb"),
    "mlflow": Tracker("MLflow", "mlflow", "rloom.tracking.mlflow:Mlflow"),
    "comet_ml": Tracker("Comet", "comet", "rloom.tracking.comet:Comet"),
}
# The clients read these when they are imported. The user's own settings go first.
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_REPORTING": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}
PROJECT = "rloom"  # unless the tracker's own variable names another


@dataclass(frozen=True)
class Run:
    id: str  # the same whenever the run goes on
    name: str
    command: str
    settings: dict[str, Any]  # by dotted key, and without secrets
    folder: Path  # local, and this tracker's alone
    timeout: float


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Entry:
    """All that there is to say of one step."""

    step: int
    metrics: dict[str, float]  # finite
    tables: dict[str, Table]

    @property
    def metrics_in_sections(self) -> dict[str, float]:
        """As TRL names them for the trackers that group their charts by prefix."""
        return {
            f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
            for name, value in self.metrics.items()
        }


class Client(Protocol):
    link: str | None  # to the run's page, if it has one

    def __init__(self, run: Run) -> None: ...

    def log(self, entry: Entry) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


@dataclass(frozen=True)
class Reply:
    link: str | None = None
    error: str | None = None
