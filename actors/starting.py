"""Starting the actors of a job's roles, and sizing them by the config, the cluster and the GPUs' free memory."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TypeVar, cast

from cluster.autoscaling import Deadline, WaitLimits, grow_for, grow_to
from cluster.group import WorkerGroup
from cluster.nodes import check_drivers, cluster_resources, free_resources, survey
from cluster.placement import Request, Resources, place, plan_placement, share_of
from cluster.pool import launch
from cluster.worker import TorchWorker, Worker
from rloom.config.generation import GeneratingConfig
from rloom.config.loading import Changes, as_flags, changed
from rloom.config.roles import role_of, vllm_role
from rloom.config.schema import JobConfig
from rloom.config.scoring import ScoringConfig
from rloom.planning.supply import CUDA_CONTEXT, GIB, Cluster, Node

log = logging.getLogger("rloom.roles")

Workers = AbstractContextManager[dict[str, WorkerGroup]]
Config = TypeVar("Config", bound=JobConfig)
Gpu = tuple[str, str]  # its node and its device

_MAX_FUNCTION_WORKERS = 8
_ALL_FREE = 0.97  # a GPU with this share free counts as empty, as `rloom plan` takes it to be


def start_roles(
    config: JobConfig, actors: Mapping[str, type[Worker]], groups: int = 1, longest: int | None = None
) -> Workers:
    """Size, place and start the actors of a job's roles. The first role is the main one.

    Reward functions get no more workers than they get `groups` at a time. `longest` is the data's longest sequence in
    tokens, with a whole completion.
    """
    if not actors:
        return nullcontext({})
    roles = [name for name in actors if not name.endswith("_funcs")]
    requests = _requests(config, roles)
    placement = getattr(config, "placement", "auto")
    deadline = Deadline(WaitLimits(config.placement_timeout, config.autoscale_timeout))
    grow_for(requests, placement, deadline)
    if any(request.gpus_per_worker != 0 for request in requests.values()):
        check_drivers()

    whole = cluster_resources()
    for name in (name for name in actors if name not in roles):
        assert isinstance(config, ScoringConfig)
        default_workers = max(1, min(int(whole.cpus), groups, _MAX_FUNCTION_WORKERS))
        requests[name] = Request(config.reward_func_workers or default_workers, gpus_per_worker=0)
    resources, changes = share_of(whole, free_resources(), requests, placement), Changes()
    if roles and config.check_memory:
        resources, changes = _fit_before_start(config, roles, resources, longest, deadline)
    if resources.gpus < whole.gpus:
        log.info("Other jobs hold GPUs, so this one is fitted to %d of the cluster's %d.", resources.gpus, whole.gpus)

    # Of the planner's choice, only the placement counts here. `resolve_sizes` chooses the rest again, by the same rule,
    # once the workers can tell how much memory is free.
    chosen = changed(config, changes)
    plan = plan_placement(requests | _requests(chosen, roles), resources, getattr(chosen, "placement", placement))
    environments = {}
    if isinstance(config, GeneratingConfig) and config.rollout.runtime_env and (engine_role := vllm_role(config)):
        environments[engine_role] = config.rollout.runtime_env
    wait_limits = deadline.left()
    return launch(plan, actors, wait_limits.held, environments, wait_limits.growth)


def resolve_sizes(config: Config, groups: Mapping[str, WorkerGroup], longest: int | None) -> Config:
    """Resolve what a config leaves to the GPUs' memory, once the workers have their devices.

    That is its batch sizes, and on GPUs also its placement, checkpointing, ZeRO stages and idle offloading. `groups`
    are the roles that host models, and `longest` is the data's longest sequence in tokens.
    """
    sizes: Changes = {"max_tokens_per_microbatch": config.token_budget}
    if isinstance(config, GeneratingConfig):
        sizes["rollout.max_batch_size"] = config.rollout.batch_size
        if config.placement == "auto":
            sizes["placement"] = _placement_of(groups)
    if config.check_memory and (fitted := _fit_after_start(config, groups, longest)):
        log.info("Fitted to the GPUs' free memory: %s", as_flags(fitted))
        sizes |= fitted
    return cast(Config, changed(config, sizes))


def _requests(config: JobConfig, roles: Iterable[str]) -> dict[str, Request]:
    return {name: Request.of(role_of(config, name)) for name in roles}


def _fit_before_start(
    config: JobConfig, roles: Iterable[str], resources: Resources, longest: int | None, deadline: Deadline
) -> tuple[Resources, Changes]:
    """Return the resources and the config changes with which the job's models fit in memory.

    A job whose models need more than the free GPUs waits for the whole cluster, or has it grow.
    """
    # It imports torch, and a worker has to set its environment first.
    from rloom.planning.choice import ModelsTooLarge, check_job

    whole, free = survey()
    share = free if free.gpus == resources.gpus else whole.with_gpus(resources.gpus)
    try:
        choice = check_job(config, place, longest, list(dict.fromkeys((share, whole))))
    except ModelsTooLarge as refusal:
        if refusal.enough_gpus is None or not grow_to(refusal.enough_gpus, deadline):
            raise
        log.info("The job's models need %d GPUs, and the cluster has grown for them.", refusal.enough_gpus)
        (whole, free), resources = survey(), free_resources()
        choice = check_job(config, place, longest, list(dict.fromkeys((free, whole))))
    if choice and (unplanned := set(roles) - set(choice.estimate.roles)):  # its memory would go unchecked
        raise NotImplementedError(f"rloom.planning.workloads lacks the roles {unplanned} of `rloom {config.command}`.")
    return (Resources(resources.cpus, choice.estimate.cluster.gpus), choice.changes) if choice else (resources, {})


def _placement_of(groups: Mapping[str, WorkerGroup]) -> str:
    """Return the `placement` setting that puts these workers where they are again, given their counts."""
    by_role = [{(info.node, info.device) for info in group.infos if info.device != "cpu"} for group in groups.values()]
    counts, total = [len(gpus) for gpus in by_role if gpus], len(set().union(*by_role))
    if len(counts) < 2:
        return "auto"
    return "separate" if total == sum(counts) else "colocated" if total == max(counts) else "auto"


def _fit_after_start(config: JobConfig, groups: Mapping[str, WorkerGroup], longest: int | None) -> Changes:
    """Return the config changes that fit the job to the free memory that its started workers measure."""
    readings: dict[Gpu, list[int]] = defaultdict(list)  # one from each of its workers
    for group in (group for group in groups.values() if group.infos[0].device != "cpu"):
        for info, free in zip(group.infos, group.call(TorchWorker.free_gpu_memory).get(), strict=True):
            if free is not None:
                readings[info.node, info.device].append(free)
    if not readings:
        return {}
    # It imports torch, and a worker has to set its environment first.
    from rloom.planning.choice import fit_started_job

    numbers = {gpu: number for number, gpu in enumerate(sorted(readings))}
    placements = {
        name: [numbers.get((info.node, info.device)) for info in group.infos] for name, group in groups.items()
    }
    return fit_started_job(config, place, longest, _measured_cluster(readings), placements)


def _measured_cluster(readings: Mapping[Gpu, list[int]]) -> Cluster:
    """Describe the job's GPUs as a cluster, each as large as the room that the fullest of them has for the job."""
    whole, _ = survey()
    room = min(min(free) + len(free) * CUDA_CONTEXT for free in readings.values())  # the planner counts those itself
    size = whole.gpu_memory
    if size is None or not min(map(min, readings.values())) <= size <= room / _ALL_FREE:
        size = max(1, room // GIB) * GIB
        log.info("The job is sized for %d GiB a GPU, which is what the fullest one has free.", size // GIB)
    host = min((node.host_memory for node in whole.nodes if node.gpus and node.host_memory), default=None)
    nodes = tuple(Node(gpus, host) for gpus in Counter(node for node, _ in sorted(readings)).values())
    return replace(whole, nodes=nodes, gpu_memory=size)
