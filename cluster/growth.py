"""Having an autoscaling cluster grow to the sizes that a job states, or that its models need."""

import logging
from collections.abc import Mapping

from cluster.autoscaling import Deadline, NodesPending, ask_for, may_grow, would_add
from cluster.placement import Request, fewest_gpus
from cluster.survey import cluster_supply, free_supply
from rloom.errors import UserError

log = logging.getLogger("rloom.cluster")

_GPU = {"GPU": 1.0, "CPU": 0.01}


def grow_for(requests: Mapping[str, Request], placement: str, deadline: Deadline) -> None:
    """The stated roles get GPUs of their own if the cluster will grow that far, and else the fewest that seat all."""
    if not _can_wait_for_nodes(deadline):
        return
    on_gpus = {role: request for role, request in requests.items() if request.gpus_per_worker != 0}
    if on_gpus:
        least = fewest_gpus(on_gpus, placement)
        stated = {role: request for role, request in on_gpus.items() if request.workers}
        wanted = max(least, fewest_gpus(stated, placement, apart=True))
        try:
            if wanted > least and _comes_free(wanted, deadline):
                return
        except NodesPending:
            log.warning(
                "The nodes for %d GPUs have not come within `autoscale_timeout`, so the job goes on with fewer. "
                "Its roles can share %d.",
                *(wanted, least),
            )
        if _comes_free(least, deadline):
            return
        present = cluster_supply().gpus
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
        if cpus > cluster_supply().cpus and not ask_for([{"CPU": 1.0}] * cpus, f"{cpus} CPUs", deadline):
            return  # CPU workers can share cores


def grow_to(gpus: int, deadline: Deadline) -> bool:
    """False if the cluster will not grow until so many are free."""
    return _can_wait_for_nodes(deadline) and _comes_free(gpus, deadline)


def _can_wait_for_nodes(deadline: Deadline) -> bool:
    return deadline.left().growth > 0 and may_grow()


def _comes_free(gpus: int, deadline: Deadline) -> bool:
    return gpus <= free_supply().gpus or ask_for([_GPU] * gpus, f"{gpus} GPUs", deadline)
