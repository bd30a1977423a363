"""The planner's checks at the start of a job: which layout the job takes, and whether it starts at all."""

import logging

from rloom.config.loading import Changes
from rloom.config.schema import JobConfig
from rloom.errors import UserError, first_line
from rloom.planning.advice import Proposal, as_advice, proposals
from rloom.planning.deployment import RankGpus
from rloom.planning.estimate import Placer, Planner
from rloom.planning.memory import EngineCannotStart
from rloom.planning.search import Choice, choose, choose_memory_settings
from rloom.planning.supply import Cluster
from rloom.runs.terminal import quietly

log = logging.getLogger(__name__)


class ModelsTooLarge(UserError):
    """The error for a job whose model state alone exceeds the cluster's memory."""

    def __init__(self, message: str, enough_gpus: int | None = None) -> None:
        super().__init__(message)
        self.enough_gpus = enough_gpus  # the proposed count, if it takes no change of settings


def check_job(config: JobConfig, place: Placer, longest: int | None, clusters: list[Cluster]) -> Choice | None:
    """Choose the job's layout on the first of `clusters` that holds its models, or refuse the job.

    Only the sizes of the models have been measured, so only they refuse a job. Returns None if the planner cannot model
    it.
    """
    try:
        with quietly("rloom", logging.ERROR):  # the job itself logs how it resolves its settings
            planner = Planner(config, place, longest)
            for cluster in clusters:
                if (choice := choose(planner, cluster)).estimate.model_state_fits:
                    break
            estimate = choice.estimate
            proposed = [] if estimate.fits else proposals(planner, estimate)
            explanation = [] if estimate.fits else [*estimate.shortfalls(), *as_advice(proposed)]
            enough_gpus = None if estimate.model_state_fits else _enough_gpus(planner, proposed)
    except EngineCannotStart:
        raise
    except Exception as error:  # any architecture may come, and the workers will hit a real error too
        log.info("Memory is not checked, since the planner cannot model the job: %s", first_line(error))
        return None
    if not estimate.model_state_fits:
        escape = "To start all the same, set `--check_memory false`."
        lines = ["The job does not fit: its models alone are too large.", *explanation, escape]
        raise ModelsTooLarge("\n".join(lines), enough_gpus)
    if choice.changes:
        log.info("%s", choice.notice)
    if explanation:
        log.warning("%s", "\n".join(["By the planner's estimate, the job may run out of memory.", *explanation]))
    if estimate.gpus and estimate.cluster.gpu_memory is None:
        log.info(
            "GPU memory is not checked, and the layout is the default one, since `nvidia-smi` did not tell its size."
        )
    return choice


def fit_started_job(
    config: JobConfig, place: Placer, longest: int | None, cluster: Cluster, rank_gpus: RankGpus
) -> Changes:
    """Return the memory-dependent settings for workers that have their GPUs.

    Empty if the planner cannot model the job.
    """
    try:
        with quietly("rloom", logging.ERROR):
            choice = choose_memory_settings(Planner(config, place, longest), cluster, rank_gpus=rank_gpus)
    except EngineCannotStart:
        raise
    except Exception as error:  # as in `check_job`, which has said so
        log.debug("Sizes are not fitted, since the planner cannot model the job: %s", first_line(error))
        return {}
    return choice.changes | choice.estimate.sizes


def _enough_gpus(planner: Planner, proposed: list[Proposal]) -> int | None:
    """Return the proposed GPU count, if it holds the models with no change of settings.

    A proposal's other changes may be ones that `auto` makes anyway, or that only spare the job a warning.
    """
    larger = next((proposal.cluster for proposal in proposed if proposal.cluster), None)
    return larger.gpus if larger and choose(planner, larger).estimate.model_state_fits else None
