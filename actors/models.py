"""The coordinator's handle on the roles that host models, as far as it is the same in every job."""

import logging
from collections.abc import Mapping

from actors.sizing import with_sizes
from cluster.group import Pending, WorkerGroup
from cluster.worker import WorkerInfo
from rloom.config.roles import Hardware
from rloom.config.schema import JobConfig
from rloom.errors import RunError

log = logging.getLogger("rloom.roles")

_MODEL_ROLES = ("policy", "reference", "reward", "eval_reward", "rollout")


class ModelRoles:
    config: JobConfig  # settled for `hardware`

    def __init__(self, config: JobConfig, groups: Mapping[str, WorkerGroup], longest: int | None) -> None:
        """`longest` is the data's longest sequence in tokens, with a whole completion."""
        self._groups = groups
        for group in groups.values():
            group.watch(config.hang_timeout)
        self._models = {name: group for name, group in groups.items() if name in _MODEL_ROLES}
        self.hardware = {name: hardware_of(name, group) for name, group in self._models.items()}
        self.config = with_sizes(config, self._models, longest)

    @property
    def workers(self) -> list[WorkerInfo]:
        return [info for group in self._groups.values() for info in group.infos]

    def _announce(self) -> None:
        for name, group in self._models.items():
            devices = ", ".join(sorted({info.device for info in group.infos}))
            stage = getattr(getattr(self.config, name), "zero_stage", None)
            log.info("%s: %d x %s on %s", name, len(group), "sampler" if stage is None else f"ZeRO-{stage}", devices)

    def _load(self, setups: Mapping[str, object]) -> None:
        """Give each of these roles' workers its setup, all at once."""
        disabled = self.config.disabled_fast_paths
        sum((self._models[name].call("disable_fast_paths", disabled) for name in setups), Pending([], [])).get()
        loading = {name: self._models[name].call("load", setup) for name, setup in setups.items()}
        sum(loading.values(), Pending([], [])).get()
        for name, pending in loading.items():
            slow_routes = pending.get()
            if len({route is None for route in slow_routes}) > 1:  # they would cut their micro-batches differently
                raise RunError(f"The {name} ranks disagree on whether the model can be packed: {slow_routes}")
            if slow_routes[0]:
                log.warning("The %s %s. That is slower, and as exact.", name, slow_routes[0])


def hardware_of(name: str, group: WorkerGroup) -> Hardware:
    abilities = group.call("abilities").get()
    if any(rank.unusable_gpu for rank in abilities):
        log.warning("The GPUs that Ray gave the %s are only logical ones, so it runs on the CPU.", name)
    return Hardware(len(group), all(rank.cuda for rank in abilities), all(rank.bfloat16 for rank in abilities))
