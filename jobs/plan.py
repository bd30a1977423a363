"""Show a job's placement, memory and step time, and start nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import psutil

from cluster.placement import place
from jobs.commands import JOB_SCHEMAS
from rloom.config.loading import ConfigSource, load_config
from rloom.errors import UserError
from rloom.planning.flags import ClusterSettings, cluster_settings, schema_of
from rloom.planning.supply import GIB, Cluster, Node, find_gpu
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from rloom.planning.estimate import Estimate


def run(job: str, cluster: Mapping[str, Any], config: ConfigSource, *overrides: ConfigSource) -> Estimate:
    """Show and return the estimate for the command `job`. Raises a `UserError` if the job does not fit.

    `cluster` has the keys of the flags that describe a cluster, or no keys for the present one.
    """
    settings, described = load_config(schema_of(JOB_SCHEMAS, job), config, *overrides), cluster_settings(cluster)

    # Torch takes seconds to import, and a mistake in the config should not wait for it.
    from rloom.planning.advice import explain_shortfall
    from rloom.planning.display import show_estimate
    from rloom.planning.estimate import Planner
    from rloom.planning.search import choose

    planner = Planner(settings, place)
    choice = choose(planner, find_cluster(described))
    show_estimate(estimate := choice.estimate)
    if choice.changes:
        say(choice.notice)
    if not estimate.fits:
        raise UserError(explain_shortfall(planner, estimate))
    if all(use.supply is not None for use in estimate.gpus or estimate.hosts):
        say("The job fits.", "bold")
    return estimate


def find_cluster(described: ClusterSettings) -> Cluster:
    """Return the cluster to plan for: as described, or else Ray's or this machine, with the described sizes."""
    if described.gpus_per_node is not None:
        cluster = Cluster((Node(described.gpus_per_node),) * (described.nodes or 1))
    else:
        cluster = _ray_cluster() if os.environ.get("RAY_ADDRESS") else _this_machine()
    if described.gpu and (kind := find_gpu(described.gpu)):
        cluster = replace(cluster, gpu=kind, gpu_memory=int(kind.gib * GIB), bfloat16=bool(kind.bf16_flops))
    if described.host_memory:
        nodes = tuple(replace(node, host_memory=int(described.host_memory * GIB)) for node in cluster.nodes)
        cluster = replace(cluster, nodes=nodes)
    return replace(cluster, gpu_memory=int(described.gpu_memory * GIB)) if described.gpu_memory else cluster


def _this_machine() -> Cluster:
    import torch

    if not (gpus := torch.cuda.device_count()):
        return Cluster((Node(0, psutil.virtual_memory().total),))
    from cluster.nodes import sizes_here

    sizes = sizes_here(has_gpus=True)  # measured as a job does, so that both choose alike
    return Cluster((Node(gpus, sizes.host),), sizes.gpu, sizes.bfloat16, find_gpu(sizes.gpu_name))


def _ray_cluster() -> Cluster:
    from cluster.connection import connect
    from cluster.nodes import survey

    with connect():
        cluster, _ = survey()
    if not cluster.nodes:
        raise UserError("The job needs CPUs, and the cluster offers none. Add a worker node, or give `--nodes`.")
    return cluster


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("plan")
