"""Starting the actors of a job's roles, sized as its config says or as the cluster and its memory allow."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

from cluster.autoscaling import Deadline, Patience
from cluster.group import WorkerGroup
from cluster.growth import grow_for, grow_to
from cluster.launch import launch
from cluster.nodes import check_drivers
from cluster.placement import Request, Supply, place, plan_placement, share_of
from cluster.survey import cluster_supply, free_supply, survey
from cluster.worker import Worker
from rloom.config.generating import GeneratingConfig
from rloom.config.roles import role_of, vllm_role
from rloom.config.schema import JobConfig
from rloom.config.scoring import ScoringConfig
from rloom.planning.changes import Changes, changed

log = logging.getLogger("rloom.roles")

Workers = AbstractContextManager[dict[str, WorkerGroup]]

_MOST_FUNCTION_WORKERS = 8


def start_roles(
    config: JobConfig, actors: Mapping[str, type[Worker]], groups: int = 1, longest: int | None = None
) -> Workers:
    """The first role is the main one. Reward functions get no more workers than they get `groups` at a time.

    `longest` is the data's longest sequence in tokens, with a whole completion.
    """
    if not actors:
        return nullcontext({})
    roles = [name for name in actors if not name.endswith("_funcs")]
    requests = _requests(config, roles)
    placement = getattr(config, "placement", "auto")
    deadline = Deadline(Patience(config.placement_timeout, config.autoscale_timeout))
    grow_for(requests, placement, deadline)
    if any(request.gpus_per_worker != 0 for request in requests.values()):
        check_drivers()

    whole = cluster_supply()
    for name in (name for name in actors if name not in roles):
        assert isinstance(config, ScoringConfig)
        fitted = max(1, min(int(whole.cpus), groups, _MOST_FUNCTION_WORKERS))
        requests[name] = Request(config.reward_func_workers or fitted, gpus_per_worker=0)
    supply, changes = share_of(whole, free_supply(), requests, placement), Changes()
    if roles and config.check_memory:
        supply, changes = _fitted_to_memory(config, supply, longest, deadline)
    if supply.gpus < whole.gpus:
        log.info("Other jobs hold GPUs, so this one is fitted to %d of the cluster's %d.", supply.gpus, whole.gpus)

    # Of the planner's choice, only the placement counts here. `with_sizes` chooses the rest again, by the same rule,
    # once the workers can tell how much memory is free.
    chosen = changed(config, changes)
    plan = plan_placement(requests | _requests(chosen, roles), supply, getattr(chosen, "placement", placement))
    environments = {}
    if isinstance(config, GeneratingConfig) and config.rollout.runtime_env and (engines := vllm_role(config)):
        environments[engines] = config.rollout.runtime_env
    patience = deadline.left()
    return launch(plan, actors, patience.held, environments, patience.growth)


def _requests(config: JobConfig, roles: Iterable[str]) -> dict[str, Request]:
    return {name: Request.of(role_of(config, name)) for name in roles}


def _fitted_to_memory(
    config: JobConfig, supply: Supply, longest: int | None, deadline: Deadline
) -> tuple[Supply, Changes]:
    """A job whose models need more than the free GPUs waits for the whole cluster, or has it grow."""
    # It imports torch, and a worker has to set its environment first.
    from rloom.planning.choice import ModelsTooLarge, check_job

    whole, free = survey()
    share = free if free.gpus == supply.gpus else whole.with_gpus(supply.gpus)
    try:
        choice = check_job(config, place, longest, list(dict.fromkeys((share, whole))))
    except ModelsTooLarge as refusal:
        if refusal.enough_gpus is None or not grow_to(refusal.enough_gpus, deadline):
            raise
        log.info("The job's models need %d GPUs, and the cluster has grown for them.", refusal.enough_gpus)
        (whole, free), supply = survey(), free_supply()
        choice = check_job(config, place, longest, list(dict.fromkeys((free, whole))))
    return (Supply(supply.cpus, choice.estimate.cluster.gpus), choice.changes) if choice else (supply, {})
