"""Fitting roles to a cluster, and to one that has lost nodes. It is pure arithmetic, and never talks to Ray."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from rloom.config.schema import Role
from rloom.errors import UserError

Occupants = list[tuple[str, float]]  # the workers in one bundle: role, and share of its GPU


@dataclass(frozen=True)
class Resources:
    """An amount of CPUs and GPUs."""

    cpus: float
    gpus: int


@dataclass(frozen=True)
class Request:
    """What a role asks for: its number of workers, and each one's share of a GPU. None is fitted to the cluster."""

    workers: int | None = None
    gpus_per_worker: float | None = None
    stride: int = 1  # an open count of workers is a multiple of this

    @classmethod
    def of(cls, role: Role) -> "Request":
        return cls(role.workers, role.gpus_per_worker, role.stride)

    def count(self, offered: int = 0) -> int:
        """The number of workers: as stated, or else as many of those `offered` as make whole strides, at least one."""
        return self.workers or max(1, offered // self.stride) * self.stride


@dataclass(frozen=True)
class WorkerPlacement:
    """Where one worker goes: its bundle of the placement group, and what it takes from it."""

    bundle: int
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Plan:
    """The bundles of a job's placement group, and where each worker goes in them."""

    bundles: list[dict[str, float]]
    placements: dict[str, list[WorkerPlacement]]  # by role, in the order of ranks

    @property
    def need(self) -> Resources:
        return Resources(sum(b["CPU"] for b in self.bundles), int(sum(b.get("GPU", 0) for b in self.bundles)))


@dataclass(frozen=True)
class WorkerBounds:
    """The limits on shrinking a role: its fewest workers, and the number that its size is a multiple of."""

    least: int = 1
    stride: int = 1


def plan_placement(requests: Mapping[str, Request], resources: Resources, placement: str = "auto") -> Plan:
    """Place the roles' workers on these resources.

    The first role is the main one: if its size is open, it gets the GPUs that the others leave.

    A bundle holds one whole GPU or one CPU worker. Workers that share a bundle share its GPU.
    """
    if resources.cpus <= 0:
        raise UserError("The job needs CPUs, and the cluster offers none. Add a worker node, or raise `--num-cpus`.")
    on_gpus = {
        role: request
        for role, request in requests.items()
        if request.gpus_per_worker or (request.gpus_per_worker is None and resources.gpus)
    }
    gpus = _share_out_gpus(on_gpus, resources.gpus, placement) if on_gpus else []
    on_cpus = [
        [(role, 0.0)] for role, request in requests.items() if role not in on_gpus for _ in range(request.count())
    ]

    # Roles mostly take turns, so more workers than cores is no reason to refuse a job. Half of the cluster is left
    # over, so that fractions always fit on its nodes and a second job can start.
    occupants = gpus + on_cpus
    cpus = min(1.0, _rounded_down(resources.cpus / 2 / sum(map(len, occupants))))
    bundles, placements = [], {role: list[WorkerPlacement]() for role in requests}
    for bundle, workers in enumerate(occupants):
        bundles.append({"CPU": round(cpus * len(workers), 3)} | ({"GPU": 1.0} if bundle < len(gpus) else {}))
        for role, share in workers:
            placements[role].append(WorkerPlacement(bundle, cpus, share))
    return Plan(bundles, placements)


def place(roles: Mapping[str, Role], gpus: int, placement: str) -> dict[str, list[int | None]]:
    """For the planner: each rank's GPU, or None for the CPU, as a job would place it."""
    requests = tuple((name, Request.of(role)) for name, role in roles.items())
    return _gpus_by_role(requests, gpus, placement)


def share_of(whole: Resources, free: Resources, requests: Mapping[str, Request], placement: str) -> Resources:
    """The resources to fit a job to: all that is free, or if that is too little, the least that it must wait for."""
    plan_placement(requests, whole, placement)  # refuses a job that no wait would help
    gpus = max(free.gpus, fewest_gpus(requests, placement)) if whole.gpus else 0
    return Resources(free.cpus if free.cpus >= 1 else whole.cpus, gpus)


def fewest_gpus(requests: Mapping[str, Request], placement: str, apart: bool = False) -> int:
    """The fewest GPUs that hold the roles. With `apart`, only roles that are told to share a GPU do."""
    sized = {
        role: replace(request, workers=request.count())
        for role, request in requests.items()
        if request.gpus_per_worker != 0
    }
    if not sized:
        return 0
    shares = placement != "separate" and not apart
    return len(_share_out_gpus(sized, sys.maxsize, "colocated" if shares else placement))


def by_node(plan: Plan, nodes: Sequence[str]) -> Plan:
    """Rearrange a plan so that each role is on as few nodes as possible, with its ranks numbered node by node.

    `nodes` has the node that Ray gave each bundle. Bundles that hold the same resources can trade places. The largest
    role chooses first.
    """
    kinds = [tuple(sorted(bundle.items())) for bundle in plan.bundles]
    free, moved = list(range(len(nodes))), dict[int, int]()
    for placements in sorted(plan.placements.values(), key=len, reverse=True):
        while waiting := [worker.bundle for worker in placements if worker.bundle not in moved]:
            wanted = Counter(kinds[bundle] for bundle in waiting)
            offers = {
                node: Counter(kinds[index] for index in free if nodes[index] == node) for node in dict.fromkeys(nodes)
            }
            # The node that takes most of them; of those, the one with least to spare.
            node = max(offers, key=lambda node: ((offers[node] & wanted).total(), -offers[node].total()))
            for bundle in waiting:
                place = next((index for index in free if nodes[index] == node and kinds[index] == kinds[bundle]), None)
                if place is not None:
                    moved[bundle] = place
                    free.remove(place)

    def numbered(placements: list[WorkerPlacement]) -> list[WorkerPlacement]:
        placed = (replace(worker, bundle=moved[worker.bundle]) for worker in placements)
        return sorted(placed, key=lambda worker: (nodes.index(nodes[worker.bundle]), worker.bundle))

    return Plan(plan.bundles, {role: numbered(placements) for role, placements in plan.placements.items()})


def shrink_plan(plan: Plan, resources: Resources, bounds: Mapping[str, WorkerBounds]) -> Plan | None:
    """Fit a running job's plan to fewer resources, or return None if it cannot fit.

    The roles on GPUs give up workers in proportion. Each worker keeps its share of a GPU, and so its memory.
    """
    before = {role: len(placements) for role, placements in plan.placements.items()}
    counts, limits = dict(before), {role: bounds.get(role, WorkerBounds()) for role in before}
    while True:
        try:
            return plan_placement(
                {role: Request(counts[role], plan.placements[role][0].gpus) for role in counts}, resources
            )
        except UserError:
            shrinkable = [
                r for r in counts if plan.placements[r][0].gpus and counts[r] - limits[r].stride >= limits[r].least
            ]
        if not shrinkable:
            return None
        role = max(shrinkable, key=lambda role: (counts[role] / before[role], counts[role]))
        counts[role] -= limits[role].stride


@lru_cache(maxsize=64)  # the search for a change that fits varies much else
def _gpus_by_role(requests: tuple[tuple[str, Request], ...], gpus: int, placement: str) -> dict[str, list[int | None]]:
    plan = plan_placement(dict(requests), Resources(cpus=1, gpus=gpus), placement)  # CPUs decide no placement
    return {
        name: [worker.bundle if worker.gpus else None for worker in placements]
        for name, placements in plan.placements.items()
    }


def _share_out_gpus(requests: Mapping[str, Request], gpus: int, placement: str) -> list[Occupants]:
    """For each GPU in use, the roles on it and their shares."""
    main = next(iter(requests))
    counts = {role: request.count() for role, request in requests.items()}
    stated = {role: request.gpus_per_worker for role, request in requests.items() if request.gpus_per_worker}

    if placement == "separate":
        alone = [[(role, stated.get(role, 1.0))] for role in requests for _ in range(counts[role])]
    else:
        alone = _on_fewest_gpus(counts, {role: stated.get(role, 1.0) for role in requests})
    if placement != "colocated" and len(alone) <= gpus:
        spare = requests[main].count(counts[main] + gpus - len(alone)) - counts[main]
        return [[(main, stated.get(main, 1.0))] for _ in range(spare)] + alone
    if placement == "separate":
        raise _shortage(counts, len(alone), gpus, "Lower `workers`, or set `placement: colocated`.")

    # Roles of open size follow the main one onto as many GPUs as fit, and split what the stated shares leave.
    left_over = 1 - sum(share for share in stated.values() if share < 1)
    open_share = _rounded_down(left_over / max(1, len(requests) - len(stated)))
    shares = {role: stated.get(role, open_share) for role in requests}
    for width in range(requests[main].workers or max(1, gpus), 0, -1):
        counts = {role: request.count(width) for role, request in requests.items()}
        shared = _on_fewest_gpus(counts, shares)
        if len(shared) <= gpus:
            return shared if placement == "colocated" else _fit_on_gpus(counts, shares, gpus) or shared
    fix = "Lower `workers` or `gpus_per_worker`." if gpus else "Add GPU nodes, or leave `gpus_per_worker` unset."
    raise _shortage(counts, len(shared), gpus, fix)


def _on_fewest_gpus(counts: Mapping[str, int], shares: Mapping[str, float]) -> list[Occupants]:
    least = max(*counts.values(), int(sum(counts[role] * shares[role] for role in counts)))
    return next(layout for gpus in itertools.count(least) if (layout := _fit_on_gpus(counts, shares, gpus)))


def _fit_on_gpus(counts: Mapping[str, int], shares: Mapping[str, float], gpus: int) -> list[Occupants] | None:
    """Put each role on the emptiest GPUs, one rank to a GPU since NCCL allows no more. None if they do not fit."""
    slots: list[Occupants] = [[] for _ in range(gpus)]
    for role in sorted(shares, key=lambda role: -shares[role]):
        emptiest = sorted(slots, key=_load)[: counts[role]]
        if len(emptiest) < counts[role] or _load(emptiest[-1]) + shares[role] > 1 + 1e-9:
            return None
        for slot in emptiest:
            slot.append((role, shares[role]))
    return [slot for slot in slots if slot]


def _load(slot: Occupants) -> float:
    return sum(share for _, share in slot)


def _rounded_down(amount: float) -> float:
    """Round down to thousandths. Ray counts resources in fixed point, so thirds must not be rounded up."""
    return max(0.001, math.floor(amount * 1000) / 1000)


def _shortage(workers: Mapping[str, int], need: int, available: int, fix: str) -> UserError:
    roles = ", ".join(f"{role} {count}" for role, count in workers.items())
    return UserError(f"The job needs {need} GPUs (workers: {roles}), and the cluster has {available}. {fix}")
