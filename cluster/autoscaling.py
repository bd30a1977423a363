"""Waiting for resources on a cluster that may grow.

Ray publishes neither an autoscaler's node types nor their limits. So a job asks for what it needs, by a placement
group, and watches whether nodes are started for it.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from cluster import ray_internals
from cluster.nodes import cluster_resources, free_resources
from cluster.placement import Request, fewest_gpus
from rloom.errors import UserError

log = logging.getLogger("rloom.cluster")

_ANSWER_SECONDS = 12  # an autoscaler looks at the demand every 5 s
_SHORTEST_WAIT = 6  # even past a deadline, so that what is free can be reserved and an autoscaler has one look

_GPU = {"GPU": 1.0, "CPU": 0.01}


class AutoscalerResponse(Enum):
    """What the autoscaler has done about a request so far."""

    NONE = auto()
    GROWING = auto()
    DECLINED = auto()


@dataclass(frozen=True)
class WaitLimits:
    """How long to wait for resources, in seconds."""

    held: float  # for resources that others hold
    growth: float = 0  # for nodes that are being started


class Deadline:
    """One allowance of `limits.held` seconds for all the waits of a job's start.

    It restarts whenever nodes are coming.
    """

    def __init__(self, limits: WaitLimits) -> None:
        self._limits = limits
        self.renew()

    def renew(self) -> None:
        self._end = time.monotonic() + self._limits.held

    def left(self, most: float = math.inf) -> WaitLimits:
        """The limits for the next wait, which gets at most `most` seconds for resources that others hold."""
        seconds = max(_SHORTEST_WAIT, round(self._end - time.monotonic()))
        return WaitLimits(min(seconds, most, self._limits.held), self._limits.growth)


class NodesPending(UserError):
    """Nodes were still starting at the end of `autoscale_timeout`."""


def grow_for(requests: Mapping[str, Request], placement: str, deadline: Deadline) -> None:
    """Have an autoscaling cluster grow to the sizes that a job states.

    Roles with a stated `workers` get GPUs of their own if the cluster will grow that far. Otherwise it grows to the
    fewest GPUs that hold all roles.
    """
    if not _can_wait_for_nodes(deadline):
        return
    on_gpus = {role: request for role, request in requests.items() if request.gpus_per_worker != 0}
    if on_gpus:
        least = fewest_gpus(on_gpus, placement)
        stated = {role: request for role, request in on_gpus.items() if request.workers}
        wanted = max(least, fewest_gpus(stated, placement, apart=True))
        try:
            if wanted > least and _wait_for_gpus(wanted, deadline):
                return
        except NodesPending:
            log.warning(
                "The nodes for %d GPUs have not come within `autoscale_timeout`, so the job continues with fewer. "
                "Its roles can share %d.",
                *(wanted, least),
            )
        if _wait_for_gpus(least, deadline):
            return
        present = cluster_resources().gpus
        if present >= least:  # others hold them
            return
        # A role that does not ask for GPUs runs on the CPU only if the cluster can have none at all.
        asks = any(request.gpus_per_worker for request in on_gpus.values())
        if present or asks or (least > 1 and would_add(_GPU, deadline)):
            raise UserError(
                f"The job needs {least} GPUs, and the cluster has {present} and will not grow that far. "
                "Lower `workers`, or raise the autoscaler's limit on nodes."
            )
    for cpus in sorted({1, sum(request.workers or 0 for request in requests.values())}):
        if cpus > cluster_resources().cpus and not ask_for([{"CPU": 1.0}] * cpus, f"{cpus} CPUs", deadline):
            return  # CPU workers can share cores


def grow_to(gpus: int, deadline: Deadline) -> bool:
    """Have the cluster grow until this many GPUs are free. Returns False if it will not."""
    return _can_wait_for_nodes(deadline) and _wait_for_gpus(gpus, deadline)


def may_grow() -> bool:
    """Whether the cluster has an autoscaler.

    `ray up` and KubeRay give their nodes a type, and a plain `ray start` does not.
    """
    return any(
        node.ray_node_type_name or node.instance_id
        for node in ray_internals.cluster_status().cluster_resource_state.node_states
    )


def ask_for(bundles: list[dict[str, float]], need: str, deadline: Deadline) -> bool:
    """Have the cluster grow until these bundles are free. Returns False if it will not. Nothing stays reserved."""
    request = placement_group(bundles, strategy="PACK")
    try:
        return wait_for(request, need, deadline.left(_ANSWER_SECONDS), stop_if_declined=True, on_growth=deadline.renew)
    finally:
        remove_placement_group(request)


def would_add(bundle: dict[str, float], deadline: Deadline) -> bool:
    """Whether this bundle is free or the autoscaler starts a node for it. It does not wait for that node."""
    request, end = placement_group([bundle]), time.monotonic() + deadline.left(_ANSWER_SECONDS).held
    try:
        while not request.wait(1):
            if (answer := _answer_to(request)) is not AutoscalerResponse.NONE or time.monotonic() >= end:
                return answer is AutoscalerResponse.GROWING
        return True
    finally:
        remove_placement_group(request)


def wait_for(
    request: PlacementGroup,
    need: str,
    limits: WaitLimits,
    stop_if_declined: bool = False,
    on_growth: Callable[[], None] = lambda: None,
) -> bool:
    """Wait until the placement group is reserved.

    Returns False once no node has been on its way for `limits.held` seconds. Raises `NodesPending` if nodes take too
    long to start.
    """
    started = last_growth = time.monotonic()
    nodes, announced = len(ray.nodes()), False
    while not request.wait(min(1.0, limits.held)):
        answer, now = _answer_to(request) if limits.growth else AutoscalerResponse.NONE, time.monotonic()
        before, nodes = nodes, len(ray.nodes())
        if answer is AutoscalerResponse.GROWING or (limits.growth and nodes > before):
            on_growth()
            if now - started > limits.growth:
                raise NodesPending(
                    f"The job needs {need}, and after {limits.growth:g} s the cluster has {_capacity()}, with nodes "
                    "still starting. `ray status` shows them. Raise `autoscale_timeout`, or ask for fewer `workers`."
                )
            if not announced:
                log.info(
                    "The job needs %s, and the cluster has %s. Waiting up to %g s (`autoscale_timeout`) for new nodes.",
                    *(need, _capacity(), limits.growth),
                )
            last_growth, announced = now, True
        elif now - last_growth >= limits.held or (stop_if_declined and answer is AutoscalerResponse.DECLINED):
            return False
    return True


def _can_wait_for_nodes(deadline: Deadline) -> bool:
    return deadline.left().growth > 0 and may_grow()


def _wait_for_gpus(gpus: int, deadline: Deadline) -> bool:
    return gpus <= free_resources().gpus or ask_for([_GPU] * gpus, f"{gpus} GPUs", deadline)


def _answer_to(request: PlacementGroup) -> AutoscalerResponse:
    state = ray_internals.cluster_status().autoscaling_state
    if any(request.id.hex() in gang.details for gang in state.infeasible_gang_resource_requests):
        return AutoscalerResponse.DECLINED
    report = ray_internals.legacy_autoscaler_report()
    starting = report.get("pending_nodes") or any(report.get("pending_launches", {}).values())
    return (
        AutoscalerResponse.GROWING
        if state.pending_instance_requests or state.pending_instances or starting
        else AutoscalerResponse.NONE
    )


def _capacity() -> str:
    resources = ray.cluster_resources()
    return f"{resources.get('GPU', 0):g} GPUs and {resources.get('CPU', 0):g} CPUs"
