"""Reserving resources and starting actors on them. Whatever happens, nothing stays reserved."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.autoscaling import Patience, wait_for
from cluster.checks import check_versions, wait_for_collective
from cluster.group import Pending, WorkerGroup
from cluster.placement import Plan, Seat, by_node
from cluster.survey import cluster_supply as cluster_supply
from cluster.worker import TorchWorker, Worker, forwarded_environment
from rloom.errors import UserError


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    seats: dict[str, list[Seat]]  # by role, with ranks numbered node by node


@contextmanager
def launch(
    plan: Plan,
    classes: Mapping[str, type[Worker]],
    timeout: float,
    environments: Mapping[str, dict[str, Any]] | None = None,
    autoscale_timeout: float = 0,
) -> Iterator[dict[str, WorkerGroup]]:
    """One group of actors for each role of the plan."""
    with (
        reserve(plan, Patience(timeout, autoscale_timeout)) as reservation,
        start(reservation, {role: classes[role] for role in plan.seats}, environments or {}) as groups,
    ):
        yield groups


@contextmanager
def reserve(plan: Plan, patience: Patience) -> Iterator[Reservation]:
    group = placement_group(plan.bundles, strategy="PACK")
    try:
        need = f"{plan.need.gpus} GPUs and {plan.need.cpus:g} CPUs"
        if not wait_for(group, need, patience):
            free = ray.available_resources()
            raise UserError(
                f"The job needs {need}, with some CPU beside each GPU. "
                f"After {patience.held:g} s, {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free. "
                "Wait for other jobs with a larger `placement_timeout`, or ask for fewer `workers`."
            )
        nodes = placement_group_table(group)["bundles_to_node_id"]
        yield Reservation(group, by_node(plan, [nodes[bundle] for bundle in range(len(plan.bundles))]).seats)
    finally:
        remove_placement_group(group)


@contextmanager
def start(
    reservation: Reservation, classes: Mapping[str, type[Worker]], environments: Mapping[str, dict[str, Any]]
) -> Iterator[dict[str, WorkerGroup]]:
    """The roles in `classes`, which need not be all. The ranks of a torch role have joined their process group.

    A role in `environments` lives in that Ray runtime environment, and may have other libraries.
    """
    with ExitStack() as stack:
        groups = {}
        for role, kind in classes.items():
            seats = reservation.seats[role]
            actors = [
                _start(kind, environments.get(role, {}), reservation.group, seat, role, rank, len(seats))
                for rank, seat in enumerate(seats)
            ]
            for actor in actors:
                stack.callback(ray.kill, actor)
            groups[role] = WorkerGroup(role, actors)
        for group in groups.values():
            group.identify()
        check_versions(group for role, group in groups.items() if role not in environments)
        joining = [
            _join(group, reservation.seats[role])
            for role, group in groups.items()
            if issubclass(classes[role], TorchWorker)
        ]
        wait_for_collective(sum(joining, Pending([], [])))
        yield groups


def _start(
    kind: type[Worker],
    environment: dict[str, Any],
    reservation: PlacementGroup,
    seat: Seat,
    role: str,
    rank: int,
    size: int,
) -> ray.actor.ActorHandle:
    strategy = PlacementGroupSchedulingStrategy(reservation, placement_group_bundle_index=seat.bundle)
    actor_class: Any = ray.remote(
        num_cpus=seat.cpus, num_gpus=seat.gpus, scheduling_strategy=strategy, runtime_env=environment
    )(kind)
    return actor_class.remote(role, rank, size, forwarded_environment())


def _join(group: WorkerGroup, seats: list[Seat]) -> Pending:
    [rendezvous] = group.call_each("open_rendezvous", lambda rank: (), ranks=1).get()
    on_node = Counter(info.node for info in group.infos)
    return group.call_each("join", lambda rank: (rendezvous, on_node[group.infos[rank].node], seats[rank].gpus < 1))
