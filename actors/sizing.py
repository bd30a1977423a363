"""Resolving what a config leaves to the GPUs' memory, once the workers have their devices."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar, cast

from cluster.group import WorkerGroup
from cluster.placement import place
from cluster.survey import survey
from rloom.config.generating import GeneratingConfig
from rloom.config.schema import JobConfig
from rloom.planning.changes import Changes, as_flags, changed
from rloom.planning.supply import CUDA_CONTEXT, GIB, Cluster, Node

log = logging.getLogger("rloom.roles")

Config = TypeVar("Config", bound=JobConfig)
Gpu = tuple[str, str]  # its node and its device

_ALL_FREE = 0.97  # a GPU with this share free counts as empty, as `rloom plan` takes it to be


def with_sizes(config: Config, groups: Mapping[str, WorkerGroup], longest: int | None) -> Config:
    """With its batch sizes, and on GPUs also with its placement, checkpointing, ZeRO stages and idle offloading.

    `groups` are the roles that host models, and `longest` is the data's longest sequence in tokens.
    """
    sizes: Changes = {"max_tokens_per_microbatch": config.token_budget}
    if isinstance(config, GeneratingConfig):
        sizes["rollout.max_batch_size"] = config.rollout.batch_size
        if config.placement == "auto":
            sizes["placement"] = _placement_of(groups)
    if config.check_memory and (fitted := _fitted(config, groups, longest)):
        log.info("Fitted to the GPUs' free memory: %s", as_flags(fitted))
        sizes |= fitted
    return cast(Config, changed(config, sizes))


def _placement_of(groups: Mapping[str, WorkerGroup]) -> str:
    """The setting that seats these workers again as they are, given their counts."""
    by_role = [{(info.node, info.device) for info in group.infos if info.device != "cpu"} for group in groups.values()]
    counts, in_all = [len(gpus) for gpus in by_role if gpus], len(set().union(*by_role))
    if len(counts) < 2:
        return "auto"
    return "separate" if in_all == sum(counts) else "colocated" if in_all == max(counts) else "auto"


def _fitted(config: JobConfig, groups: Mapping[str, WorkerGroup], longest: int | None) -> Changes:
    readings: dict[Gpu, list[int]] = defaultdict(list)  # one from each of its workers
    for group in (group for group in groups.values() if group.infos[0].device != "cpu"):
        for info, free in zip(group.infos, group.call("free_gpu_memory").get(), strict=True):
            if free is not None:
                readings[info.node, info.device].append(free)
    if not readings:
        return {}
    # It imports torch, and a worker has to set its environment first.
    from rloom.planning.choice import fit_started_job

    numbers = {gpu: number for number, gpu in enumerate(sorted(readings))}
    seating = {name: [numbers.get((info.node, info.device)) for info in group.infos] for name, group in groups.items()}
    return fit_started_job(config, place, longest, _as_found(readings), seating)


def _as_found(readings: Mapping[Gpu, list[int]]) -> Cluster:
    """The job's own GPUs, each as large as the room that the fullest of them has for it."""
    whole, _ = survey()
    room = min(min(free) + len(free) * CUDA_CONTEXT for free in readings.values())  # the planner counts those itself
    size = whole.gpu_memory
    if size is None or not min(map(min, readings.values())) <= size <= room / _ALL_FREE:
        size = max(1, room // GIB) * GIB
        log.info("The job is sized for %d GiB a GPU, which is what the fullest one has free.", size // GIB)
    host = min((node.host_memory for node in whole.nodes if node.gpus and node.host_memory), default=None)
    nodes = tuple(Node(gpus, host) for gpus in Counter(node for node, _ in sorted(readings)).values())
    return replace(whole, nodes=nodes, gpu_memory=size)
