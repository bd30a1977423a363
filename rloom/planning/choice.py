"""Settling `placement: auto` and `offload: auto` by memory, and a job's verdict on the outcome."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from rloom.config.schema import JobConfig
from rloom.errors import UserError, first_line
from rloom.planning.advice import Proposal, as_advice, proposals
from rloom.planning.changes import Changes, as_flags, changed
from rloom.planning.estimate import Estimate, Placer, Planner
from rloom.planning.supply import Cluster
from rloom.planning.vllm import EngineCannotStart
from rloom.runs.terminal import quietly

log = logging.getLogger(__name__)


class ModelsTooLarge(UserError):
    def __init__(self, message: str, enough_gpus: int | None = None) -> None:
        super().__init__(message)
        self.enough_gpus = enough_gpus  # the proposed count, if it takes no change of settings


@dataclass(frozen=True)
class Choice:
    estimate: Estimate
    changes: Changes  # of settings that were `auto`

    @property
    def notice(self) -> str:
        return f"The usual layout would not fit in memory, so the job takes {as_flags(self.changes)}."


def choose(planner: Planner, cluster: Cluster) -> Choice:
    """The first layout that fits; or else the first whose model state does; or else the usual one."""
    choices = [Choice(planner.estimate(cluster), {})]
    for changes in _alternatives(planner.config, choices[0].estimate):
        if choices[-1].estimate.fits:
            break
        with suppress(UserError):
            choices.append(Choice(planner.estimate(cluster, changed(planner.config, changes)), changes))
    return max(choices, key=lambda choice: (choice.estimate.fits, choice.estimate.holds_its_models))


def check_job(config: JobConfig, place: Placer, longest: int | None, clusters: list[Cluster]) -> Choice | None:
    """On the first of `clusters` that holds its models. Only those have been measured, so only they refuse a job.

    None if the planner cannot model it.
    """
    try:
        with quietly("rloom", logging.ERROR):  # the job itself says what it makes of its settings
            planner = Planner(config, place, longest)
            for cluster in clusters:
                if (choice := choose(planner, cluster)).estimate.holds_its_models:
                    break
            estimate = choice.estimate
            found = [] if estimate.fits else proposals(planner, estimate)
            explanation = [] if estimate.fits else [*estimate.shortfalls(), *as_advice(found)]
            enough_gpus = None if estimate.holds_its_models else _enough_gpus(planner, found)
    except EngineCannotStart:
        raise
    except Exception as error:  # any architecture may come; a true fault will meet the workers too
        log.info("Memory is not checked, since the planner cannot model the job: %s", first_line(error))
        return None
    if not estimate.holds_its_models:
        escape = "To start all the same, set `--check_memory false`."
        lines = ["The job does not fit: its models alone are too large.", *explanation, escape]
        raise ModelsTooLarge("\n".join(lines), enough_gpus)
    if choice.changes:
        log.info("%s", choice.notice)
    if explanation:
        log.warning("%s", "\n".join(["By the planner's estimate, the job may run out of memory.", *explanation]))
    if estimate.gpus and estimate.cluster.gpu_memory is None:
        log.info("GPU memory is not checked, since `nvidia-smi` did not tell its size.")
    return choice


def _enough_gpus(planner: Planner, found: list[Proposal]) -> int | None:
    """A proposal's other changes may be ones that `auto` makes anyway, or that only spare the job a warning."""
    larger = next((proposal.cluster for proposal in found if proposal.cluster), None)
    return larger.gpus if larger and choose(planner, larger).estimate.holds_its_models else None


def _alternatives(config: JobConfig, usual: Estimate) -> Iterator[Changes]:
    """The least slowing first. Idle weights cross the bus at every turn, and a judge has the fewest turns."""
    if not usual.gpus or len(usual.roles) < 2:
        return
    idle = [
        f"{name}.offload"
        for name, role in sorted(usual.roles.items(), key=lambda entry: entry[0] != "eval_reward")
        if role.layout.cuda and role.layout.role.offload == "auto" and role.layout.role.zero_stage == 0
    ]
    seatings: list[Changes] = [{}]
    if getattr(config, "placement", None) == "auto":
        seatings.append({"placement": "colocated"})
        yield seatings[-1]
    for count in range(1, len(idle) + 1):
        for keys in itertools.combinations(idle, count):
            yield from (seating | dict.fromkeys(keys, "idle") for seating in seatings)
