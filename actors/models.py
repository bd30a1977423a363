"""The coordinator's handle on the roles that host models, as far as it is the same in every job."""

import logging
from collections.abc import Mapping
from pathlib import Path

from cluster.checks import check_shared_folder
from cluster.group import Pending, WorkerGroup
from rloom.config.roles import Hardware
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.errors import RunError, UserError

log = logging.getLogger("rloom.roles")

_MODEL_ROLES = ("policy", "reference", "reward", "rollout")


class ModelRoles:
    config: JobConfig  # settled for `hardware`

    def __init__(self, groups: Mapping[str, WorkerGroup]) -> None:
        self._models = {name: group for name, group in groups.items() if name in _MODEL_ROLES}
        self.hardware = {name: _hardware(name, group) for name, group in self._models.items()}
        self.workers = [info for group in groups.values() for info in group.infos]

    def _announce(self) -> None:
        for name, group in self._models.items():
            devices = ", ".join(sorted({info.device for info in group.infos}))
            stage = getattr(getattr(self.config, name), "zero_stage", None)
            log.info("%s: %d x %s on %s", name, len(group), "sampler" if stage is None else f"ZeRO-{stage}", devices)

    def _load(self, setups: Mapping[str, object]) -> None:
        """Give each of these roles' workers its setup, all at once."""
        loading = {name: self._models[name].call("load", setup) for name, setup in setups.items()}
        sum(loading.values(), Pending([], [])).get()
        for name, pending in loading.items():
            slow_routes = pending.get()
            if len({route is None for route in slow_routes}) > 1:  # they would cut their micro-batches differently
                raise RunError(f"The {name} ranks disagree on whether the model can be packed: {slow_routes}")
            if slow_routes[0]:
                log.warning("The %s %s. That is slower, and as exact.", name, slow_routes[0])


class TrainedRoles(ModelRoles):
    """One of which is trained."""

    config: TrainingConfig
    setup: object  # what each worker's `load` is given

    def __init__(self, groups: Mapping[str, WorkerGroup], trained: str) -> None:
        super().__init__(groups)
        self._trained = groups[trained]
        self.steps_learned = 0

    def load_models(self, run_file: Path) -> None:
        """`run_file` is a file of the run's folder, where a worker will have to write its weights."""
        check_shared_folder(self._models.values(), run_file)
        self._announce()
        for setups in self._setups():
            self._load(setups)

    def _setups(self) -> list[dict[str, object]]:
        """What each role loads, for one set of roles after another."""
        return [dict.fromkeys(self._models, self.setup)]

    def export(self, folder: Path) -> None:
        self._trained.call("export", folder).get()


def _hardware(name: str, group: WorkerGroup) -> Hardware:
    abilities = group.call("abilities").get()
    if any(rank.unusable_gpu for rank in abilities):
        if any(rank.cuda for rank in abilities):
            lacking = next(info for info, rank in zip(group.infos, abilities, strict=True) if not rank.cuda)
            raise UserError(f"Torch cannot use the GPU of the worker {lacking}. Check that node's driver and torch.")
        log.warning("Torch cannot use the GPUs that Ray gave the %s, so it runs on the CPU. Is it a CUDA build?", name)
    return Hardware(len(group), all(rank.cuda for rank in abilities), all(rank.bfloat16 for rank in abilities))
