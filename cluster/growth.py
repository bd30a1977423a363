"""Having an autoscaling cluster grow to the sizes that a job states."""

from collections.abc import Mapping

from cluster.autoscaling import Patience, ask_for, may_grow, would_add
from cluster.placement import Request, fewest_gpus
from cluster.survey import cluster_supply, free_supply
from rloom.errors import UserError

_GPU = {"GPU": 1.0, "CPU": 0.01}


def grow_for(requests: Mapping[str, Request], placement: str, patience: Patience) -> None:
    """The stated roles get GPUs of their own if the cluster will grow that far, and else the fewest that seat all."""
    if not patience.growth or not may_grow():
        return
    on_gpus = {role: request for role, request in requests.items() if request.gpus_per_worker != 0}
    if on_gpus:
        least = fewest_gpus(on_gpus, placement)
        stated = {role: request for role, request in on_gpus.items() if request.workers}
        wanted = max(least, fewest_gpus(stated, placement, apart=True))
        for gpus in dict.fromkeys((wanted, least)):
            if gpus <= free_supply().gpus or ask_for([_GPU] * gpus, f"{gpus} GPUs", patience):
                return
        present = cluster_supply().gpus
        if present >= least:  # others hold them
            return
        # A role that does not ask for GPUs runs on the CPU only if the cluster can have none at all.
        asks = any(request.gpus_per_worker for request in on_gpus.values())
        if present or asks or (least > 1 and would_add(_GPU, patience)):
            raise UserError(
                f"The job needs {least} GPUs, and the cluster has {present} and will not grow that far. "
                "Lower `workers`, or raise the autoscaler's limit on nodes."
            )
    for cpus in sorted({1, sum(request.workers or 0 for request in requests.values())}):
        if cpus > cluster_supply().cpus and not ask_for([{"CPU": 1.0}] * cpus, f"{cpus} CPUs", patience):
            return  # CPU workers can share cores
