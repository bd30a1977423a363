"""Reserving resources and starting actors on them, at first and after a failure. In the end nothing stays reserved."""

import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.autoscaling import Patience, wait_for
from cluster.calls import CallLog
from cluster.checks import check_gpus, check_own_versions, check_versions, wait_for_collective
from cluster.failures import NodeLoss
from cluster.group import CallTimeout, Pending, WorkerGroup
from cluster.nodes import wait_for_exit
from cluster.placement import Plan, Seat, by_node
from cluster.shrinking import Bounds, shrunk
from cluster.survey import free_supply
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
    """One group of actors for each role of the plan. The ranks of a torch role have joined their process group.

    A role in `environments` lives in that Ray runtime environment, and may have other libraries.
    """
    crew = Crew({role: classes[role] for role in plan.seats}, environments or {}, timeout)
    try:
        if not crew.reserve(plan, Patience(timeout, autoscale_timeout)):
            free = ray.available_resources()
            raise UserError(
                f"The job needs {_need(plan)}, with some CPU beside each GPU. "
                f"After the wait, {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free. "
                "Wait for other jobs with a larger `placement_timeout`, or ask for fewer `workers`."
            )
        crew.start(crew.groups)
        yield crew.groups
    finally:
        crew.release()


class Crew:
    def __init__(
        self, classes: Mapping[str, type[Worker]], environments: Mapping[str, dict[str, Any]], timeout: float
    ) -> None:
        self._classes, self._environments, self._timeout = classes, environments, timeout
        self.groups = {role: WorkerGroup(role, self) for role in classes}
        self._reservation: PlacementGroup | None = None
        self.chore: Callable[[], None] = lambda: None  # done every few seconds of a wait for the workers
        self.calls: CallLog | None = None

    def reserve(self, plan: Plan, patience: Patience) -> bool:
        self._reservation = placement_group(plan.bundles, strategy="PACK")
        if not wait_for(self._reservation, _need(plan), patience):
            self.release()
            return False
        nodes = placement_group_table(self._reservation)["bundles_to_node_id"]
        self._nodes = [nodes[bundle] for bundle in range(len(plan.bundles))]
        self._plan, self._seats = plan, by_node(plan, self._nodes).seats
        return True

    def start(self, roles: Collection[str]) -> None:
        """New actors for these roles, in the seats of any old ones. A survivor's process group would be of no use."""
        self.check_nodes()
        groups = [group for role, group in self.groups.items() if role in roles]
        self._dismiss(groups)
        for group in groups:
            seats = self._seats[group.role]
            group.take_on([self._actor(group.role, seat, rank, len(seats)) for rank, seat in enumerate(seats)])
        for group in groups:
            self._identify(group)
            group.watch(group.hang_timeout)
        check_versions(group for group in groups if group.role not in self._environments)
        for group in (group for group in groups if group.role in self._environments):
            check_own_versions(group)
        torch_groups = [group for group in groups if issubclass(self._classes[group.role], TorchWorker)]
        for group in torch_groups:
            check_gpus(group)
        wait_for_collective(sum(map(self._join, torch_groups), Pending([], [])))

    def check_nodes(self) -> None:
        if lost := [node for node in ray.nodes() if node["NodeID"] in self._nodes and not node["Alive"]]:
            raise NodeLoss(f"The node {lost[0]['NodeManagerAddress']} is lost.")

    def move(self, timeout: float, bounds: Mapping[str, Bounds]) -> None:
        """End all workers, and reserve anew: as much as before if that comes within `timeout`, or else less."""
        self.release()
        log.info("Waiting up to %g s (`recovery_timeout`) for %s.", timeout, _need(self._plan))
        if self.reserve(self._plan, Patience(max(timeout, 1.0))):
            return
        supply = free_supply()
        plan = shrunk(self._plan, supply, bounds)
        if plan is None or not self.reserve(plan, Patience(self._timeout)):
            raise RunError(
                f"The job had {_need(self._plan)}, and after {timeout:g} s only {supply.gpus} GPUs and "
                f"{supply.cpus:g} CPUs are free, which is too few for `min_workers` and the other roles. "
                "Run the same command again once there are more."
            )
        counts = ", ".join(f"{role} {len(seats)}" for role, seats in plan.seats.items())
        log.warning("The cluster has not grown back, so the job goes on with these workers: %s.", counts)

    def release(self) -> None:
        try:
            self._dismiss(self.groups.values())
        finally:
            if self._reservation is not None:
                remove_placement_group(self._reservation)
                self._reservation = None

    def _dismiss(self, groups: Collection[WorkerGroup]) -> None:
        """Kill these workers, and wait until their memory is free for the next."""
        pids = defaultdict(list)
        for group in groups:
            for info in group.infos:
                pids[self._nodes[self._seats[group.role][info.rank].bundle]].append(info.pid)
            group.dismiss()
        wait_for_exit(pids)

    def _actor(self, role: str, seat: Seat, rank: int, size: int) -> ray.actor.ActorHandle:
        assert self._reservation is not None
        strategy = PlacementGroupSchedulingStrategy(self._reservation, placement_group_bundle_index=seat.bundle)
        environment = self._environments.get(role, {})
        actor_class: Any = ray.remote(
            num_cpus=seat.cpus, num_gpus=seat.gpus, scheduling_strategy=strategy, runtime_env=environment
        )(self._classes[role])
        name = f"{role}-{rank}-{os.urandom(4).hex()}"  # for Ray's dashboard; no two actors may have the same
        return actor_class.options(name=name).remote(role, rank, size, forwarded_environment())

    def _identify(self, group: WorkerGroup) -> None:
        """Ray notices a lost node only after a while, and an actor that is meant for it would wait for ever."""
        pending, deadline = group.call("describe"), time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            with suppress(CallTimeout):  # in waits too short to be taken for a hang
                group.take_on([member.actor for member in group.members], pending.get(0.5))
                return
            self.check_nodes()
        raise RunError(f"The {group.role} workers did not start within {_START_SECONDS} s. Ray's logs may say why.")

    def _join(self, group: WorkerGroup) -> Pending:
        [rendezvous] = group.call_rank(0, "open_rendezvous").get()
        on_node, seats = Counter(info.node for info in group.infos), self._seats[group.role]
        return group.call_each("join", lambda rank: (rendezvous, on_node[group.infos[rank].node], seats[rank].gpus < 1))


def _need(plan: Plan) -> str:
    return f"{plan.need.gpus} GPUs and {plan.need.cpus:g} CPUs"
