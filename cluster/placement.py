"""Fitting roles to a cluster. Pure arithmetic: nothing here talks to Ray."""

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
class Supply:
    cpus: float
    gpus: int


@dataclass(frozen=True)
class Request:
    workers: int | None = None
    gpus_per_worker: float | None = None
    stride: int = 1  # an open count of workers is a multiple of this

    @classmethod
    def of(cls, role: Role) -> "Request":
        return cls(role.workers, role.gpus_per_worker, role.stride)

    def count(self, offered: int = 0) -> int:
        """Of workers: as stated, or else as many of those `offered` as make whole strides, and at least one stride."""
        return self.workers or max(1, offered // self.stride) * self.stride


@dataclass(frozen=True)
class Seat:
    """Where one worker goes: its bundle of the placement group, and what it takes from it."""

    bundle: int
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Plan:
    bundles: list[dict[str, float]]
    seats: dict[str, list[Seat]]  # by role, in the order of ranks

    @property
    def need(self) -> Supply:
        return Supply(sum(b["CPU"] for b in self.bundles), int(sum(b.get("GPU", 0) for b in self.bundles)))


def plan_placement(requests: Mapping[str, Request], supply: Supply, placement: str = "auto") -> Plan:
    """The first role is the main one: if its size is open, it gets the GPUs that the others leave.

    A bundle holds one whole GPU or one CPU worker. Workers that share a bundle share its GPU.
    """
    if supply.cpus <= 0:
        raise UserError("The job needs CPUs, and the cluster offers none. Add a worker node, or raise `--num-cpus`.")
    on_gpus = {
        role: request
        for role, request in requests.items()
        if request.gpus_per_worker or (request.gpus_per_worker is None and supply.gpus)
    }
    gpus = _share_out_gpus(on_gpus, supply.gpus, placement) if on_gpus else []
    on_cpus = [
        [(role, 0.0)] for role, request in requests.items() if role not in on_gpus for _ in range(request.count())
    ]

    # Roles mostly take turns, so more workers than cores is no reason to refuse a job. Half of the cluster is left
    # over, so that fractions always fit on its nodes and a second job can start.
    occupants = gpus + on_cpus
    cpus = min(1.0, _rounded_down(supply.cpus / 2 / sum(map(len, occupants))))
    bundles, seats = [], {role: list[Seat]() for role in requests}
    for bundle, workers in enumerate(occupants):
        bundles.append({"CPU": round(cpus * len(workers), 3)} | ({"GPU": 1.0} if bundle < len(gpus) else {}))
        for role, share in workers:
            seats[role].append(Seat(bundle, cpus, share))
    return Plan(bundles, seats)


def place(roles: Mapping[str, Role], gpus: int, placement: str) -> dict[str, list[int | None]]:
    """For the planner: each rank's GPU, or None for the CPU, as a job would seat it."""
    requests = tuple((name, Request.of(role)) for name, role in roles.items())
    return _seating(requests, gpus, placement)


@lru_cache(maxsize=64)  # the search for a change that fits varies much else
def _seating(requests: tuple[tuple[str, Request], ...], gpus: int, placement: str) -> dict[str, list[int | None]]:
    plan = plan_placement(dict(requests), Supply(cpus=1, gpus=gpus), placement)  # CPUs decide no seat
    return {name: [seat.bundle if seat.gpus else None for seat in seats] for name, seats in plan.seats.items()}


def share_of(whole: Supply, free: Supply, requests: Mapping[str, Request], placement: str) -> Supply:
    """What to fit a job to: all that is free, or if that is too little, the least that it must wait for."""
    plan_placement(requests, whole, placement)  # refuses a job that no wait would help
    gpus = max(free.gpus, fewest_gpus(requests, placement)) if whole.gpus else 0
    return Supply(free.cpus if free.cpus >= 1 else whole.cpus, gpus)


def fewest_gpus(requests: Mapping[str, Request], placement: str, apart: bool = False) -> int:
    """On which the roles can be seated. With `apart`, only those that are told to share a GPU do."""
    sized = {role: replace(own, workers=own.count()) for role, own in requests.items() if own.gpus_per_worker != 0}
    if not sized:
        return 0
    shares = placement != "separate" and not apart
    return len(_share_out_gpus(sized, sys.maxsize, "colocated" if shares else placement))


def by_node(plan: Plan, nodes: Sequence[str]) -> Plan:
    """Once Ray has given each bundle a node: each role on as few nodes as may be, and its ranks numbered node by node.

    Bundles that hold the same resources can trade places. The largest role chooses first.
    """
    kinds = [tuple(sorted(bundle.items())) for bundle in plan.bundles]
    free, moved = list(range(len(nodes))), dict[int, int]()
    for seats in sorted(plan.seats.values(), key=len, reverse=True):
        while waiting := [seat.bundle for seat in seats if seat.bundle not in moved]:
            wanted = Counter(kinds[bundle] for bundle in waiting)
            offers = {node: Counter(kinds[at] for at in free if nodes[at] == node) for node in dict.fromkeys(nodes)}
            # The node that takes most of them; of those, the one with least to spare.
            node = max(offers, key=lambda node: ((offers[node] & wanted).total(), -offers[node].total()))
            for bundle in waiting:
                place = next((at for at in free if nodes[at] == node and kinds[at] == kinds[bundle]), None)
                if place is not None:
                    moved[bundle] = place
                    free.remove(place)

    def numbered(seats: list[Seat]) -> list[Seat]:
        placed = (replace(seat, bundle=moved[seat.bundle]) for seat in seats)
        return sorted(placed, key=lambda seat: (nodes.index(nodes[seat.bundle]), seat.bundle))

    return Plan(plan.bundles, {role: numbered(seats) for role, seats in plan.seats.items()})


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
            return shared if placement == "colocated" else _seated(counts, shares, gpus) or shared
    fix = "Lower `workers` or `gpus_per_worker`." if gpus else "Add GPU nodes, or leave `gpus_per_worker` unset."
    raise _shortage(counts, len(shared), gpus, fix)


def _on_fewest_gpus(counts: Mapping[str, int], shares: Mapping[str, float]) -> list[Occupants]:
    least = max(*counts.values(), int(sum(counts[role] * shares[role] for role in counts)))
    return next(seating for gpus in itertools.count(least) if (seating := _seated(counts, shares, gpus)))


def _seated(counts: Mapping[str, int], shares: Mapping[str, float], gpus: int) -> list[Occupants] | None:
    """Each role on the emptiest GPUs, one rank to a GPU since NCCL allows no more. None if they do not fit."""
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
    """Ray counts resources in fixed point, so thirds must not be rounded up."""
    return max(0.001, math.floor(amount * 1000) / 1000)


def _shortage(workers: Mapping[str, int], need: int, supply: int, fix: str) -> UserError:
    roles = ", ".join(f"{role} {count}" for role, count in workers.items())
    return UserError(f"The job needs {need} GPUs (workers: {roles}), and the cluster has {supply}. {fix}")
