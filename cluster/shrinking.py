"""Fitting a running job to a cluster that has lost nodes. Pure arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

from cluster.placement import Plan, Request, Supply, plan_placement
from rloom.errors import UserError


@dataclass(frozen=True)
class Bounds:
    """On a role's count of workers."""

    least: int = 1
    stride: int = 1


def shrunk(plan: Plan, supply: Supply, bounds: Mapping[str, Bounds]) -> Plan | None:
    """The roles on GPUs give up workers in proportion. Each keeps its share of a GPU, and so its room."""
    before = {role: len(seats) for role, seats in plan.seats.items()}
    counts, limits = dict(before), {role: bounds.get(role, Bounds()) for role in before}
    while True:
        try:
            return plan_placement({role: Request(counts[role], plan.seats[role][0].gpus) for role in counts}, supply)
        except UserError:
            able = [r for r in counts if plan.seats[r][0].gpus and counts[r] - limits[r].stride >= limits[r].least]
        if not able:
            return None
        role = max(able, key=lambda role: (counts[role] / before[role], counts[role]))
        counts[role] -= limits[role].stride
