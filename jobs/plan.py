"""Show a job's placement and memory, and start nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import psutil

from cluster.placement import Request, Supply, plan_placement
from rloom.config.loading import ConfigSource, load_config
from rloom.config.schema import Role
from rloom.errors import UserError
from rloom.planning.flags import ClusterSettings, cluster_settings, schema_of
from rloom.planning.supply import GIB, Cluster, Node
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from rloom.planning.estimate import Estimate, Seating


def run(job: str, cluster: Mapping[str, Any], config: ConfigSource, *overrides: ConfigSource) -> Estimate:
    """`cluster` has the keys of the flags that describe one, or none for the present one.

    Raises a `UserError` if the job does not fit.
    """
    settings, described = load_config(schema_of(job), config, *overrides), cluster_settings(cluster)

    # Torch takes seconds to import, and a mistake in the config should not wait for it.
    from rloom.planning.advice import explain_shortfall
    from rloom.planning.display import show_estimate
    from rloom.planning.estimate import Planner

    planner = Planner(settings, place)
    estimate = planner.estimate(find_cluster(described))
    show_estimate(estimate)
    if not estimate.fits:
        raise UserError(explain_shortfall(planner, estimate))
    if all(use.supply is not None for use in estimate.gpus or estimate.hosts):
        say("The job fits.", "bold")
    return estimate


def place(roles: Mapping[str, Role], gpus: int, placement: str) -> Seating:
    """Seat the roles as a job would."""
    requests = tuple((name, Request(role.workers, role.gpus_per_worker)) for name, role in roles.items())
    return _seating(requests, gpus, placement)


@lru_cache(maxsize=64)  # the search for a change that fits varies much else
def _seating(requests: tuple[tuple[str, Request], ...], gpus: int, placement: str) -> Seating:
    plan = plan_placement(dict(requests), Supply(cpus=1, gpus=gpus), placement)  # CPUs decide no seat
    return {name: [seat.bundle if seat.gpus else None for seat in seats] for name, seats in plan.seats.items()}


def find_cluster(described: ClusterSettings) -> Cluster:
    if described.gpus_per_node is not None:
        cluster = Cluster((Node(described.gpus_per_node),) * (described.nodes or 1))
    else:
        cluster = _ray_cluster() if os.environ.get("RAY_ADDRESS") else _this_machine()
    if described.host_memory:
        nodes = tuple(replace(node, host_memory=int(described.host_memory * GIB)) for node in cluster.nodes)
        cluster = replace(cluster, nodes=nodes)
    return replace(cluster, gpu_memory=int(described.gpu_memory * GIB)) if described.gpu_memory else cluster


def _this_machine() -> Cluster:
    import torch

    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    node = Node(len(gpus), psutil.virtual_memory().total)
    return Cluster((node,), min((gpu.total_memory for gpu in gpus), default=None), all(gpu.major >= 8 for gpu in gpus))


def _ray_cluster() -> Cluster:
    """Ray does not tell a GPU's size. Where this machine has GPUs, the others are taken to be like them."""
    import ray

    from cluster.connection import connect

    with connect():
        offers = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not offers:
        raise UserError("The job needs CPUs, and the cluster offers none. Add a worker node, or give `--nodes`.")
    nodes = [Node(int(offer.get("GPU", 0)), int(offer.get("memory", 0)) or None) for offer in offers]
    return replace(_this_machine(), nodes=tuple(sorted(nodes, key=lambda node: -node.gpus)))


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("plan")
