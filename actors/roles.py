"""The coordinator's handle on a job's roles: loading their models, timing their work, and replacing lost workers."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from actors.starting import resolve_sizes
from actors.tools import ToolWorkers
from actors.trainer import TrainerActor
from cluster.checks import check_shared_folder
from cluster.failures import NodeLoss, OutOfMemory, RecoverableError
from cluster.group import CallLog, WorkerGroup, gather
from cluster.placement import WorkerBounds
from cluster.worker import TorchWorker, Worker, WorkerInfo
from rloom.config.roles import Hardware, resolve_roles
from rloom.config.schema import JobConfig, SupervisedConfig, TrainingConfig
from rloom.errors import RunError, UserError
from rloom.runs.folder import RunFolder
from rloom.runs.recoveries import RecoveryLog
from rloom.runs.reports import Report
from rloom.runs.timeline import COORDINATOR, PhaseTimer, Span, Trace, workload

if TYPE_CHECKING:
    from upath import UPath

    from rloom.algorithms.supervised import SupervisedAlgorithm
    from rloom.checkpoints.folder import Checkpoint

log = logging.getLogger("rloom.roles")

_MODEL_ROLES = ("policy", "reference", "reward", "eval_reward", "rollout")

Value = TypeVar("Value")

# The `busy/*` metrics and the trace are named after actors' methods. These keep the names that they were released with.
_RELEASED_NAMES: dict[tuple[str | None, str], str] = {
    ("policy", "forward_backward"): "accumulate",
    ("policy", "train_step"): "learn",
    ("policy", "eval_step"): "surprise",
    ("reward", "train_step"): "learn",
    ("reward", "eval_step"): "score",
    (None, "set_manifest"): "follow",  # of any role
    (None, "capabilities"): "abilities",
    (None, "start_heartbeat"): "start_beating",
}


class ModelActor(Protocol):
    """An actor that hosts a model."""

    def load(self, setup: Any) -> str | None:
        """Load the model. Returns why it is not packed, if it is not."""


class ModelRoles:
    """The roles of any job that hosts models."""

    config: JobConfig  # resolved for `hardware`
    tools: ToolWorkers | None = None

    def __init__(self, config: JobConfig, groups: Mapping[str, WorkerGroup], longest: int | None) -> None:
        """`longest` is the data's longest sequence in tokens, with a whole completion."""
        self._groups = groups
        for group in groups.values():
            group.detect_hangs(config.hang_timeout)
        self._models = {name: group for name, group in groups.items() if name in _MODEL_ROLES}
        self.hardware = {name: hardware_of(name, group) for name, group in self._models.items()}
        self.config = resolve_sizes(config, self._models, longest)

    @property
    def workers(self) -> list[WorkerInfo]:
        return [info for group in self._groups.values() for info in group.infos]

    def worker_list(self) -> list[dict[str, Any]]:
        """Return the content of `workers.json`. Ray replaces tool workers by itself, so those are asked each time."""
        return list(map(asdict, self.workers + (self.tools.describe() if self.tools else [])))

    def _announce(self) -> None:
        for name, group in self._models.items():
            devices = ", ".join(sorted({info.device for info in group.infos}))
            stage = getattr(getattr(self.config, name), "zero_stage", None)
            log.info("%s: %d x %s on %s", name, len(group), "sampler" if stage is None else f"ZeRO-{stage}", devices)

    def _load(self, setups: Mapping[str, object]) -> None:
        """Give each of these roles' workers its setup, all at once."""
        disabled = self.config.disabled_fast_paths
        gather(self._models[name].call(Worker.disable_fast_paths, disabled) for name in setups).get()
        loading = {name: self._models[name].call(ModelActor.load, setup) for name, setup in setups.items()}
        gather(loading.values()).get()
        if self.tools:
            self.tools.wait_until_loaded()
        for name, pending in loading.items():
            reasons = pending.get()
            if len({reason is None for reason in reasons}) > 1:  # they would cut their micro-batches differently
                raise RunError(f"The {name} ranks disagree on whether the model can be packed: {reasons}")
            if reasons[0]:
                log.warning("The %s %s. That is slower, and as exact.", name, reasons[0])


class TrainingRoles(ModelRoles):
    """The roles of a training job, which it keeps alive.

    A role without state is replaced where it failed. For the trained one, the run goes back to a checkpoint.
    """

    config: TrainingConfig
    setup: Any  # a dataclass with the `config`: what each worker's `load` is given

    def __init__(self, config: TrainingConfig, groups: Mapping[str, WorkerGroup], longest: int) -> None:
        super().__init__(config, groups, longest)
        self.trained = groups[config.trained_role]
        self.timer = PhaseTimer()
        self._unloaded, self._failed = set(self._models), set[str]()
        self._has_lost_a_node = False
        self._may_checkpoint = config.gradient_checkpointing is None and self.hardware[config.trained_role].cuda
        self._listed_workers: list[dict[str, Any]] | None = None
        self.steps_trained = 0

    @contextmanager
    def working_in(self, folder: RunFolder[UPath], on_wait: Callable[[], None]) -> Iterator[None]:
        """Attach the roles to a run's folder and profile them. `on_wait` is polled while the coordinator waits."""
        self._folder, self.recoveries = folder, RecoveryLog(folder, self.config.max_restarts)
        self._announce()
        pool = self.trained.pool
        previous_on_wait, pool.on_wait = pool.on_wait, on_wait
        try:
            with _profiling(self._groups, folder, self.config.trace) as self.profiler:
                yield
        finally:
            pool.on_wait = previous_on_wait

    @property
    def is_trained_role_loaded(self) -> bool:
        return self.trained.role not in self._unloaded | self._failed

    def load_models(self) -> None:
        """Load the models into the workers that lack them, after replacing any workers that have failed."""
        if self._failed:
            self._restart()
        self.write_worker_list()
        self._check_folder()
        self._before_loading(self._unloaded)
        try:
            self._load_roles(self._unloaded)
        except OutOfMemory as error:
            raise RunError(
                f"{error}\nIt was only loading its model. `rloom plan` proposes a layout that fits."
            ) from None
        self._unloaded = set()

    def write_worker_list(self) -> None:
        if (workers := self.worker_list()) != self._listed_workers:
            self._folder.write_json("workers.json", workers)
            self._listed_workers = workers

    def with_recovery(self, attempt: Callable[[], Value]) -> Value:
        """Return `attempt()`. Whenever a role that is not trained fails, replace it and try again."""
        while True:
            try:
                if self._failed:
                    self.load_models()
                    self.recoveries.recovered(self.steps_trained)
                return attempt()
            except RecoverableError as failure:
                if failure.role in (None, self.trained.role):
                    raise
                self._mark_failed(failure)

    def mark_for_restart(self, failure: RecoverableError) -> None:
        """Mark the trained role for replacement along with the failed one. `load_models` and `restore` come next."""
        self._mark_failed(failure)
        # Samplers may be left in the middle of a transfer, or of a step that is yet to come.
        self._failed |= {self.trained.role} | ({"rollout"} & set(self._groups))

    def restore(self, checkpoint: Checkpoint | None, changed: Collection[str]) -> None:
        """Load a checkpoint into freshly loaded models. `changed` has the keys in which the saved run differs."""
        if checkpoint is not None:
            self.trained.call(TrainerActor.restore, checkpoint).get()
        self.steps_trained = checkpoint.step if checkpoint else 0

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Load only a checkpoint's weights, once training is over.

        The optimizer stays as it is, so they are good only to score with and to export.
        """
        self.steps_trained = checkpoint.step  # first, so that a failure half-way gets nothing saved
        self.trained.call(TrainerActor.restore_weights, checkpoint).get()

    def in_flight(self) -> dict[str, bytes]:
        """Return extra files for a checkpoint, with work that later weights could not do again."""
        return {}

    def export(self, destination: UPath) -> None:
        self.trained.call(TrainerActor.export, destination).get()

    def _check_folder(self) -> None:
        file = self._folder.path / "workers.json"
        if isinstance(file, Path):
            check_shared_folder(self._groups.values(), Path(file))
        else:  # samplers write nothing, and in an environment of their own they may lack the store's client
            check_shared_folder((group for name, group in self._groups.items() if name != "rollout"), file)

    def _before_loading(self, roles: set[str]) -> None:
        """Do any work that needs these roles' devices while they are empty. Smaller passes may be tried for it."""

    def _load_roles(self, roles: set[str]) -> None:
        self._load({name: self.setup for name in self._models if name in roles})

    def _bounds(self) -> dict[str, WorkerBounds]:
        return {self.trained.role: WorkerBounds(self.config.min_workers)}

    def _mark_failed(self, failure: RecoverableError) -> None:
        """Record a failure, and mark the roles that it affects for a restart."""
        remedy = self._reduce_memory(failure) if isinstance(failure, OutOfMemory) else ""
        self.recoveries.failed(failure.kind, failure.role, f"{failure} {remedy}".strip(), self.steps_trained)
        self._has_lost_a_node |= isinstance(failure, NodeLoss)
        # A role that was still loading would load twice.
        self._failed |= self._unloaded | (set(self._groups) if failure.role is None else {failure.role})

    def _reduce_memory(self, failure: OutOfMemory) -> str:
        """Change the config to need less memory. Returns a message that says what was changed."""
        budget = max(1, self.config.token_budget // 2)
        self._update_config(max_tokens_per_microbatch=budget)
        remedy = f"`max_tokens_per_microbatch` is halved to {budget}."
        if failure.role == self.trained.role and self._may_checkpoint and not self.config.gradient_checkpointing:
            self._update_config(gradient_checkpointing=True)  # no budget cuts a single long sequence
            remedy += " `gradient_checkpointing` is turned on."
        return remedy

    def _update_config(self, **settings: Any) -> None:
        self.config = self.config.model_copy(update=settings)
        self.setup = replace(self.setup, config=self.config)

    def _restart(self) -> None:
        pool = self.trained.pool
        if self._has_lost_a_node:
            pool.move(self.config.recovery_timeout, self._bounds())
            self._has_lost_a_node = False
        self._unloaded |= self._failed
        pool.start(self._failed)
        for name in self._failed & set(self._models):
            if hardware_of(name, self._models[name]).cuda != self.hardware[name].cuda:
                raise RunError(f"Torch cannot use the GPUs of the new {name} workers. Check their nodes' drivers.")
        self._failed = set()


class SupervisedRoles(TrainingRoles):
    """The trained role of a job that trains on given rows, in one call a step."""

    config: SupervisedConfig

    def __init__(self, algorithm: SupervisedAlgorithm, groups: Mapping[str, WorkerGroup]) -> None:
        setup = algorithm.setup
        super().__init__(setup.config, groups, setup.longest_text)
        self.config = resolve_roles(self.config, self.hardware)
        self.setup = algorithm.trainer_setup(self.config)

    def _load(self, setups: Mapping[str, object]) -> None:
        super()._load(setups)
        for warning in self.trained.call(TrainerActor.warnings).get()[0] if self.trained.role in setups else ():
            log.warning("%s", warning)

    def train_step(self, rows: Sequence[Any]) -> dict[str, float]:
        metrics = self.trained.call(TrainerActor.train_step, rows).get()[0]
        self.steps_trained += 1
        return metrics

    def eval_step(self, rows: Sequence[Any]) -> NDArray[np.float64]:
        return np.sum(np.array(self.trained.call(TrainerActor.eval_step, rows).get()), axis=0)


def hardware_of(name: str, group: WorkerGroup) -> Hardware:
    """Ask a role's workers what their devices support."""
    capabilities = group.call(TorchWorker.capabilities).get()
    if any(rank.unusable_gpu for rank in capabilities):
        log.warning("The GPUs that Ray gave the %s are only logical ones, so it runs on the CPU.", name)
    return Hardware(len(group), all(rank.cuda for rank in capabilities), all(rank.bfloat16 for rank in capabilities))


class Profiler:
    """The record of what the workers of a training job did, and when."""

    def __init__(self, groups: Mapping[str, WorkerGroup], trace: Trace | None) -> None:
        self._groups, self._trace, self.calls = groups, trace, CallLog()

    def with_workload(self, report: Report, phases: Sequence[Span]) -> Report:
        """Add busy and idle times to the report of the step that has just ended. `phases` are the coordinator's."""
        end = time.time()
        start, finished = end - report.metrics["step_time"], _as_released(self.calls.finished())
        workers = {role: len(group) for role, group in self._groups.items()}
        shares = workload(finished + _as_released(self.calls.running()), start, end, workers)
        if self._trace:
            self._trace.add([Span(COORDINATOR, 1, f"step {report.step}", start, end), *phases, *finished])
        return replace(report, metrics=report.metrics | shares)

    def close(self) -> None:
        finished = self.calls.finished()  # which also keeps Ray from reporting a failed call a second time
        if self._trace:
            with suppress(RunError, UserError):  # it would hide why the run ended
                self._trace.add(_as_released(finished + self.calls.running()))
                self._trace.write()


@contextmanager
def _profiling(groups: Mapping[str, WorkerGroup], folder: RunFolder[Any], traces: bool) -> Iterator[Profiler]:
    profiler, pool = Profiler(groups, Trace(folder) if traces else None), next(iter(groups.values())).pool
    previous_calls, pool.calls = pool.calls, profiler.calls
    try:
        yield profiler
    finally:
        pool.calls = previous_calls
        profiler.close()


def _as_released(calls: Sequence[Span]) -> list[Span]:
    def name_of(call: Span) -> str:
        return _RELEASED_NAMES.get((call.role, call.name)) or _RELEASED_NAMES.get((None, call.name), call.name)

    return [replace(call, name=name_of(call)) for call in calls]
