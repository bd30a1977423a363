"""Reserving resources and starting actors on them, at first and after a failure. In the end nothing stays reserved."""

import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.autoscaling import WaitLimits, wait_for
from cluster.checks import check_gpus, check_own_versions, check_versions, wait_for_collective
from cluster.failures import NodeLoss
from cluster.group import CallLog, CallTimeout, Pending, WorkerGroup, gather
from cluster.nodes import free_resources, wait_for_exit
from cluster.placement import Plan, WorkerBounds, WorkerPlacement, by_node, shrink_plan
from cluster.worker import TorchWorker, Worker, forwarded_environment
from rloom.errors import RunError, UserError

log = logging.getLogger("rloom.cluster")

_START_SECONDS = 900  # Ray itself allows 600 for building a runtime environment


@contextmanager
def launch(
    plan: Plan,
    classes: Mapping[str, type[Worker]],
    timeout: float,
    environments: Mapping[str, dict[str, Any]] | None = None,
    autoscale_timeout: float = 0,
) -> Iterator[dict[str, WorkerGroup]]:
    """Start one group of actors for each role of the plan. The ranks of a torch role have joined their process group.

    A role in `environments` lives in that Ray runtime environment, and may have other libraries.
    """
    pool = WorkerPool({role: classes[role] for role in plan.placements}, environments or {}, timeout)
    try:
        if not pool.reserve(plan, WaitLimits(timeout, autoscale_timeout)):
            free = ray.available_resources()
            raise UserError(
                f"The job needs {_need(plan)}, with some CPU beside each GPU. "
                f"After the wait, {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free. "
                "Wait for other jobs with a larger `placement_timeout`, or ask for fewer `workers`."
            )
        pool.start(pool.groups)
        yield pool.groups
    finally:
        pool.release()


class WorkerPool:
    """A job's placement group and the worker groups on it. It starts, restarts and releases the actors."""

    def __init__(
        self, classes: Mapping[str, type[Worker]], environments: Mapping[str, dict[str, Any]], timeout: float
    ) -> None:
        self._classes, self._environments, self._timeout = classes, environments, timeout
        self.groups = {role: WorkerGroup(role, self) for role in classes}
        self._reservation: PlacementGroup | None = None
        self.on_wait: Callable[[], None] = lambda: None  # called every few seconds of a wait for the workers
        self.calls: CallLog | None = None

    def reserve(self, plan: Plan, limits: WaitLimits) -> bool:
        """Reserve the plan's bundles. Returns False if they do not come free within the limits."""
        self._reservation = placement_group(plan.bundles, strategy="PACK")
        if not wait_for(self._reservation, _need(plan), limits):
            self.release()
            return False
        nodes = placement_group_table(self._reservation)["bundles_to_node_id"]
        self._nodes = [nodes[bundle] for bundle in range(len(plan.bundles))]
        self._plan, self._placements = plan, by_node(plan, self._nodes).placements
        return True

    def start(self, roles: Collection[str]) -> None:
        """Start new actors for these roles, in the places of any old ones.

        All of a role's ranks are replaced, since a survivor's process group would be of no use.
        """
        self.check_nodes()
        groups = [group for role, group in self.groups.items() if role in roles]
        self._kill_workers(groups)
        for group in groups:
            placements = self._placements[group.role]
            group.attach(
                [self._actor(group.role, placement, rank, len(placements)) for rank, placement in enumerate(placements)]
            )
        for group in groups:
            self._wait_until_started(group)
            group.detect_hangs(group.hang_timeout)
        check_versions(group for group in groups if group.role not in self._environments)
        for group in (group for group in groups if group.role in self._environments):
            check_own_versions(group)
        torch_groups = [group for group in groups if issubclass(self._classes[group.role], TorchWorker)]
        for group in torch_groups:
            check_gpus(group)
        wait_for_collective(gather(map(self._join, torch_groups)))

    def check_nodes(self) -> None:
        """Raise `NodeLoss` if a node of the reservation has died."""
        if lost := [node for node in ray.nodes() if node["NodeID"] in self._nodes and not node["Alive"]]:
            raise NodeLoss(f"The node {lost[0]['NodeManagerAddress']} is lost.")

    def move(self, timeout: float, bounds: Mapping[str, WorkerBounds]) -> None:
        """End all workers, and reserve anew: as much as before if that comes within `timeout`, or else less."""
        self.release()
        log.info("Waiting up to %g s (`recovery_timeout`) for %s.", timeout, _need(self._plan))
        if self.reserve(self._plan, WaitLimits(max(timeout, 1.0))):
            return
        free = free_resources()
        plan = shrink_plan(self._plan, free, bounds)
        if plan is None or not self.reserve(plan, WaitLimits(self._timeout)):
            raise RunError(
                f"The job had {_need(self._plan)}, and after {timeout:g} s only {free.gpus} GPUs and "
                f"{free.cpus:g} CPUs are free, which is too few for `min_workers` and the other roles. "
                "Run the same command again once there are more."
            )
        counts = ", ".join(f"{role} {len(placements)}" for role, placements in plan.placements.items())
        log.warning("The cluster has not grown back, so the job continues with these workers: %s.", counts)

    def release(self) -> None:
        """Kill all workers, and give up the reservation."""
        try:
            self._kill_workers(self.groups.values())
        finally:
            if self._reservation is not None:
                remove_placement_group(self._reservation)
                self._reservation = None

    def _kill_workers(self, groups: Collection[WorkerGroup]) -> None:
        """Kill these workers, and wait until their memory is free for the next."""
        pids = defaultdict(list)
        for group in groups:
            for info in group.infos:
                pids[self._nodes[self._placements[group.role][info.rank].bundle]].append(info.pid)
            group.kill()
        wait_for_exit(pids)

    def _actor(self, role: str, placement: WorkerPlacement, rank: int, size: int) -> ray.actor.ActorHandle:
        assert self._reservation is not None
        strategy = PlacementGroupSchedulingStrategy(self._reservation, placement_group_bundle_index=placement.bundle)
        worker: type = self._classes[role]
        actor_class = _actor_class(worker).options(
            name=f"{role}-{rank}-{os.urandom(4).hex()}",  # for Ray's dashboard; no two actors may have the same
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            scheduling_strategy=strategy,
            runtime_env=self._environments.get(role, {}),
        )
        return actor_class.remote(role, rank, size, forwarded_environment())

    def _wait_until_started(self, group: WorkerGroup) -> None:
        """Wait until every actor has described itself, and check the nodes meanwhile.

        Ray notices a lost node only after a while, and an actor that is meant for it would wait for ever.
        """
        pending, deadline = group.call(Worker.describe), time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            with suppress(CallTimeout):  # in waits too short to be taken for a hang
                group.attach([member.actor for member in group.members], pending.get(0.5))
                return
            self.check_nodes()
        raise RunError(f"The {group.role} workers did not start within {_START_SECONDS} s. Ray's logs may say why.")

    def _join(self, group: WorkerGroup) -> Pending[None]:
        [rendezvous] = group[0].call(TorchWorker.open_rendezvous).get()
        ranks_on_node = Counter(info.node for info in group.infos)
        return gather(
            worker.call(TorchWorker.join, rendezvous, ranks_on_node[info.node], shares_gpu=placement.gpus < 1)
            for worker, info, placement in zip(group, group.infos, self._placements[group.role], strict=True)
        )


@cache
def _actor_class(worker: type) -> Any:
    """The Ray actor class of a worker class. Ray pickles and disassembles each new one, so all ranks share it."""
    return ray.remote(worker)


def _need(plan: Plan) -> str:
    return f"{plan.need.gpus} GPUs and {plan.need.cpus:g} CPUs"
