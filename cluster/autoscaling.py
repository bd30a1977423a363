"""Waiting for resources on a cluster that may grow.

Ray publishes neither an autoscaler's node types nor their limits. So a job asks for what it needs, by a placement
group, and watches whether nodes are started for it.
"""

import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rloom.errors import UserError

log = logging.getLogger("rloom.cluster")

_ANSWER_SECONDS = 12  # an autoscaler looks at the demand every 5 s
_SHORTEST_WAIT = 6  # even past a deadline, so that what is free can be reserved and an autoscaler has one look
_STATUS_SECONDS = 10


class Answer(Enum):
    NONE = auto()
    GROWING = auto()
    DECLINED = auto()


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    held: float  # for resources that others hold
    growth: float = 0  # for nodes that are being started


class Deadline:
    """One allowance of `patience.held` for all the waits of a job's start. It begins anew whenever nodes are coming."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self.renew()

    def renew(self) -> None:
        self._end = time.monotonic() + self._patience.held

    def left(self, most: float = math.inf) -> Patience:
        seconds = max(_SHORTEST_WAIT, round(self._end - time.monotonic()))
        return Patience(min(seconds, most, self._patience.held), self._patience.growth)


class NodesPending(UserError):
    """Nodes were still starting at the end of `autoscale_timeout`."""


def may_grow() -> bool:
    """`ray up` and KubeRay give their nodes a type, and a plain `ray start` does not."""
    return any(node.ray_node_type_name or node.instance_id for node in _status().cluster_resource_state.node_states)


def ask_for(bundles: list[dict[str, float]], need: str, deadline: Deadline) -> bool:
    """Have the cluster grow until these are free. False if it will not. Nothing stays reserved."""
    request = placement_group(bundles, strategy="PACK")
    try:
        return wait_for(request, need, deadline.left(_ANSWER_SECONDS), heeds_no=True, on_growth=deadline.renew)
    finally:
        remove_placement_group(request)


def would_add(bundle: dict[str, float], deadline: Deadline) -> bool:
    """Without waiting for the node."""
    request, end = placement_group([bundle]), time.monotonic() + deadline.left(_ANSWER_SECONDS).held
    try:
        while not request.wait(1):
            if (answer := _answer_to(request)) is not Answer.NONE or time.monotonic() >= end:
                return answer is Answer.GROWING
        return True
    finally:
        remove_placement_group(request)


def wait_for(
    request: PlacementGroup,
    need: str,
    patience: Patience,
    heeds_no: bool = False,
    on_growth: Callable[[], None] = lambda: None,
) -> bool:
    """False once no node has been on its way for `patience.held`. Nodes that take too long are an error."""
    started = last_growth = time.monotonic()
    nodes, announced = len(ray.nodes()), False
    while not request.wait(min(1.0, patience.held)):
        answer, now = _answer_to(request) if patience.growth else Answer.NONE, time.monotonic()
        before, nodes = nodes, len(ray.nodes())
        if answer is Answer.GROWING or (patience.growth and nodes > before):
            on_growth()
            if now - started > patience.growth:
                raise NodesPending(
                    f"The job needs {need}, and after {patience.growth:g} s the cluster has {_present()}, with nodes "
                    "still starting. `ray status` shows them. Raise `autoscale_timeout`, or ask for fewer `workers`."
                )
            if not announced:
                log.info(
                    "The job needs %s, and the cluster has %s. Waiting up to %g s (`autoscale_timeout`) for new nodes.",
                    *(need, _present(), patience.growth),
                )
            last_growth, announced = now, True
        elif now - last_growth >= patience.held or (heeds_no and answer is Answer.DECLINED):
            return False
    return True


def _answer_to(request: PlacementGroup) -> Answer:
    state = _status().autoscaling_state
    if any(request.id.hex() in gang.details for gang in state.infeasible_gang_resource_requests):
        return Answer.DECLINED
    # The older autoscaler, which KubeRay may run, reports its launches only as JSON.
    older = json.loads(internal_kv_get_gcs_client().internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    report = older.get("autoscaler_report") or {}
    starting = report.get("pending_nodes") or any(report.get("pending_launches", {}).values())
    return Answer.GROWING if state.pending_instance_requests or state.pending_instances or starting else Answer.NONE


def _status() -> Any:
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=_STATUS_SECONDS)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def _present() -> str:
    resources = ray.cluster_resources()
    return f"{resources.get('GPU', 0):g} GPUs and {resources.get('CPU', 0):g} CPUs"
