"""The coordinator's handle on the roles of a training job, which it keeps alive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from actors.models import ModelRoles, hardware_of
from actors.timing import timing
from cluster.checks import check_shared_folder
from cluster.failures import NodeLoss, OutOfMemory, Setback
from cluster.group import WorkerGroup
from cluster.shrinking import Bounds
from rloom.config.schema import TrainingConfig
from rloom.errors import RunError
from rloom.runs.recoveries import Recoveries

if TYPE_CHECKING:
    from upath import UPath

    from rloom.checkpoints.manifest import Checkpoint
    from rloom.runs.folder import RunFolder

Value = TypeVar("Value")


class TrainedRoles(ModelRoles):
    """A role without state is replaced where it failed. For the trained one, the run goes back to a checkpoint."""

    config: TrainingConfig
    setup: Any  # a dataclass with the `config`: what each worker's `load` is given

    def __init__(self, config: TrainingConfig, groups: Mapping[str, WorkerGroup], trained: str, longest: int) -> None:
        super().__init__(config, groups, longest)
        self.trained = groups[trained]
        self._unloaded, self._broken = set(self._models), set[str]()
        self._has_lost_a_node = False
        self._may_checkpoint = config.gradient_checkpointing is None and self.hardware[trained].cuda
        self.steps_learned = 0

    @contextmanager
    def working_in(self, folder: RunFolder[UPath], chore: Callable[[], None]) -> Iterator[None]:
        """`chore` is done now and then while the coordinator waits."""
        self._folder, self.recoveries = folder, Recoveries(folder, self.config.max_restarts)
        self._announce()
        crew = self.trained.crew
        usual, crew.chore = crew.chore, chore
        try:
            with timing(self._groups, folder, self.config.trace) as self.timing:
                yield
        finally:
            crew.chore = usual

    @property
    def is_trained_role_loaded(self) -> bool:
        return self.trained.role not in self._unloaded | self._broken

    def load_models(self) -> None:
        """Into the workers that lack them, after starting new ones in the place of any that were given up."""
        if self._broken:
            self._restart()
        self._folder.write_json("workers.json", [asdict(worker) for worker in self.workers])
        self._check_folder()
        try:
            self._load_roles(self._unloaded)
        except OutOfMemory as error:
            raise RunError(
                f"{error}\nIt was only loading its model. `rloom plan` proposes a layout that fits."
            ) from None
        self._unloaded = set()

    def mended(self, attempt: Callable[[], Value]) -> Value:
        """The attempt's result, made again whenever a role that is not trained has had to be replaced."""
        while True:
            try:
                if self._broken:
                    self.load_models()
                    self.recoveries.recovered(self.steps_learned)
                return attempt()
            except Setback as setback:
                if setback.role in (None, self.trained.role):
                    raise
                self._give_up(setback)

    def start_over(self, setback: Setback) -> None:
        """Give up the trained role too. `load_models` and `restore` come next."""
        self._give_up(setback)
        # Samplers may be left in the middle of a transfer, or of a step that is yet to come.
        self._broken |= {self.trained.role} | ({"rollout"} & set(self._groups))

    def restore(self, checkpoint: Checkpoint | None, same_run: bool) -> None:
        """Into freshly loaded models. Unless it is of the `same_run`, only its weights and optimizer count."""
        if checkpoint is not None:
            self.trained.call("restore", checkpoint).get()
        self.steps_learned = checkpoint.step if checkpoint else 0

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        """Once training is over. The optimizer stays as it is, so they are good only to score with and to export."""
        self.steps_learned = checkpoint.step  # first, so that a failure half-way gets nothing saved
        self.trained.call("restore_weights", checkpoint).get()

    def in_flight(self) -> dict[str, bytes]:
        """Files for a checkpoint, with work that later weights could not do again."""
        return {}

    def export(self, destination: UPath) -> None:
        self.trained.call("export", destination).get()

    def _check_folder(self) -> None:
        file = self._folder.path / "workers.json"
        if isinstance(file, Path):
            check_shared_folder(self._groups.values(), Path(file))
        else:  # samplers write nothing, and in an environment of their own they may lack the store's client
            check_shared_folder((group for name, group in self._groups.items() if name != "rollout"), file)

    def _load_roles(self, roles: set[str]) -> None:
        self._load({name: self.setup for name in self._models if name in roles})

    def _bounds(self) -> dict[str, Bounds]:
        return {self.trained.role: Bounds(self.config.min_workers)}

    def _give_up(self, setback: Setback) -> None:
        remedy = self._lighten(setback) if isinstance(setback, OutOfMemory) else ""
        self.recoveries.failed(setback.kind, setback.role, f"{setback} {remedy}".strip(), self.steps_learned)
        self._has_lost_a_node |= isinstance(setback, NodeLoss)
        # One that was still loading would load twice.
        self._broken |= self._unloaded | (set(self._groups) if setback.role is None else {setback.role})

    def _lighten(self, shortage: OutOfMemory) -> str:
        budget = max(1, self.config.token_budget // 2)
        self._change(max_tokens_per_microbatch=budget)
        remedy = f"`max_tokens_per_microbatch` is halved to {budget}."
        if shortage.role == self.trained.role and self._may_checkpoint and not self.config.gradient_checkpointing:
            self._change(gradient_checkpointing=True)  # no budget cuts a single long sequence
            remedy += " `gradient_checkpointing` is turned on."
        return remedy

    def _change(self, **settings: Any) -> None:
        self.config = self.config.model_copy(update=settings)
        self.setup = replace(self.setup, config=self.config)

    def _restart(self) -> None:
        crew = self.trained.crew
        if self._has_lost_a_node:
            crew.move(self.config.recovery_timeout, self._bounds())
            self._has_lost_a_node = False
        self._unloaded |= self._broken
        crew.start(self._broken)
        for name in self._broken & set(self._models):
            if hardware_of(name, self._models[name]).cuda != self.hardware[name].cuda:
                raise RunError(f"Torch cannot use the GPUs of the new {name} workers. Check their nodes' drivers.")
        self._broken = set()
