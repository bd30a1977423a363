"""Starting the actors of a job's roles, sized as its config says or as the cluster allows."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from cluster.group import WorkerGroup
from cluster.launch import cluster_supply, launch
from cluster.placement import Request, plan_placement
from cluster.worker import Worker
from rloom.config.schema import JobConfig
from rloom.config.scoring import ScoringConfig

Workers = AbstractContextManager[dict[str, WorkerGroup]]

_MOST_FUNCTION_WORKERS = 8


def start_roles(config: JobConfig, actors: Mapping[str, type[Worker]], groups: int = 1) -> Workers:
    """The first role gets the spare GPUs. Reward functions get no more workers than they get `groups` at a time."""
    if not actors:
        return nullcontext({})
    supply = cluster_supply()
    roles = {name: getattr(config, name) for name in actors if name != "reward_funcs"}
    requests = {name: Request(role.workers, role.gpus_per_worker) for name, role in roles.items()}
    if "reward_funcs" in actors:
        assert isinstance(config, ScoringConfig)
        fitted = max(1, min(int(supply.cpus), groups, _MOST_FUNCTION_WORKERS))
        requests["reward_funcs"] = Request(config.reward_func_workers or fitted, gpus_per_worker=0)
    plan = plan_placement(requests, supply, getattr(config, "placement", "auto"))
    environments = {name: role.runtime_env for name, role in roles.items() if getattr(role, "runtime_env", None)}
    return launch(plan, actors, config.placement_timeout, environments)
