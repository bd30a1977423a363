"""The search for the fastest layout that fits, over the settings that a config leaves open."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from rloom.config.loading import Changes, as_flags, changed
from rloom.config.roles import role_of
from rloom.config.schema import JobConfig
from rloom.errors import UserError
from rloom.planning.deployment import RankGpus
from rloom.planning.estimate import Estimate, Planner
from rloom.planning.supply import Cluster

# Factors on a layout's time, so that a gain within the model's error does not buy a less plain layout.
_HANDICAP = 1.05  # for sharing GPUs, and for each role that idles
_SHARDING_HANDICAP = 1.15  # for each role that goes to stage 3, whose many small collectives the model leaves out
# The share of a GPU that a frozen model must take for stage 3 to be tried: on a GPU of its own, and on a shared one.
_WORTH_SHARDING, _WORTH_SHARDING_SHARED = 1 / 2, 1 / 8
_LEAST_GAIN = 1.005  # the speed-up that justifies moving GPUs from one role to another


@dataclass(frozen=True)
class Choice:
    """A layout: the settings that the planner chose, and the estimate that they give."""

    estimate: Estimate
    changes: Changes  # of settings that were `auto` or unset, apart from `estimate.sizes`

    @property
    def notice(self) -> str:
        return f"By estimated step time and memory, the job takes {as_flags(self.changes)}."


def choose(planner: Planner, cluster: Cluster) -> Choice:
    """Choose the fastest layout that fits; or else the nearest whose model state does; or else the default one.

    Without the GPUs' size there is no telling what fits, so the default one stays.
    """
    config, default = planner.config, Choice(planner.estimate(cluster), {})
    if not (config.check_memory and cluster.gpu_memory and default.estimate.gpus):
        return default
    choices, placement = [choose_memory_settings(planner, cluster)], getattr(config, "placement", None)
    shares = [role.layout.role.gpus_per_worker for role in default.estimate.roles.values() if role.layout.cuda]
    # Stated shares of a GPU say already which roles go together.
    if len(shares) > 1 and (placement == "separate" or (placement == "auto" and set(shares) <= {None, 1})):
        with suppress(UserError):  # there are too few GPUs
            choices.append(_GpuSplitSearch(planner, cluster).fastest())
        if placement == "auto":
            with suppress(UserError):
                choices.append(choose_memory_settings(planner, cluster, {"placement": "colocated"}))
    best = min(choices, key=_rank)
    return best if best.estimate.model_state_fits else default


def choose_memory_settings(
    planner: Planner, cluster: Cluster, given: Changes | None = None, rank_gpus: RankGpus | None = None
) -> Choice:
    """Choose ZeRO stages and idle offloading for one placement of the workers, only as far as memory requires."""
    given = given or {}

    def attempt(changes: Changes) -> Choice:
        return Choice(planner.estimate(cluster, changed(planner.config, changes), rank_gpus), changes)

    best = attempt(given)
    for savings in _savings(planner.config, best.estimate):
        if best.estimate.fits and not best.estimate.memory_bound:
            break
        with suppress(UserError):  # such as int8 weights at stage 3
            best = min(best, attempt(given | savings), key=_rank)
    return best


def _savings(config: JobConfig, plain: Estimate) -> list[Changes]:
    """List the combinations of memory-saving settings, those with the fewest changes first.

    Offloaded weights cross the bus at every turn, and the held-out reward model has the fewest turns.
    """
    options: list[list[Changes]] = []
    shared = {name for use in plain.gpus if len(use.roles) > 1 for name in use.roles}
    for name, role in sorted(
        plain.roles.items(), key=lambda entry: (entry[1].workload.trained, entry[0] != "eval_reward")
    ):
        stated, role_options = role_of(config, name), list[Changes]()
        if (
            not role.layout.cuda
            or role.layout.role.zero_stage == 3
            or (role.workload.sampling and not role.workload.trained)
        ):
            continue
        if stated.offload == "auto" and name in shared:
            role_options.append({f"{name}.offload": "idle"})
        if stated.zero_stage is None and role.layout.workers > 1 and not stated.offloads_when_idle:
            share = _WORTH_SHARDING_SHARED if name in shared else _WORTH_SHARDING
            if role.workload.trained or plain.exceeds_a_gpu(int(role.memory.whole_weights / share)):
                role_options.append({f"{name}.zero_stage": 3})
        options.append([{}, *role_options])
    combined = (
        {key: value for pick in picks for key, value in pick.items()} for picks in itertools.product(*options[::-1])
    )
    return sorted(filter(None, combined), key=lambda changes: (list(changes.values()).count(3), len(changes)))


def _rank(choice: Choice) -> tuple[bool, bool, float]:
    """Return a layout's sort key, lowest for the best.

    Of layouts that do not fit, the best is the one that lacks least.
    """
    estimate = choice.estimate
    if not estimate.fits or estimate.timing is None:
        return True, not estimate.model_state_fits, estimate.excess
    keys = [key.partition(".")[2] for key in choice.changes]
    departures = keys.count("offload") + any(len(use.roles) > 1 for use in estimate.gpus)
    handicap = _HANDICAP**departures * _SHARDING_HANDICAP ** keys.count("zero_stage")
    return False, False, estimate.timing.per_row * handicap


class _GpuSplitSearch:
    """The search for the fastest split of the GPUs among roles that do not share any.

    It starts from shares in proportion to each role's work. Then GPUs move between roles, many at a time and later
    single ones, for as long as that helps. So it tries about as many layouts on a thousand GPUs as on a hundred.
    """

    def __init__(self, planner: Planner, cluster: Cluster) -> None:
        config = planner.config
        self._planner, self._cluster = planner, cluster
        self._given: Changes = {} if getattr(config, "placement", None) == "separate" else {"placement": "separate"}
        self._default = choose_memory_settings(planner, cluster, self._given)
        on_gpus = {name: role for name, role in self._default.estimate.roles.items() if role.layout.cuda}
        requested = {name: role_of(config, name) for name in on_gpus}
        self._counts = {name: len(role.gpus) for name, role in on_gpus.items() if not requested[name].workers}
        self._gpus = cluster.gpus - sum(role.workers or 0 for role in requested.values())  # for the roles of open size
        self._strides = {name: requested[name].stride for name in self._counts}
        self._least = self._strides | ({"policy": config.min_workers} if hasattr(config, "min_workers") else {})
        self._tried = {tuple(self._counts.values()): self._default}

    def fastest(self) -> Choice:
        counts, best = self._counts, self._default
        if not counts:
            return best
        if self._is_better(start := self._in_proportion(), best):
            counts, best = start, self._choice(start)
        for size in (2**power for power in reversed(range(max(1, (self._gpus // 4).bit_length())))):
            while better := next((moved for moved in self._moves(counts, size) if self._is_better(moved, best)), None):
                counts, best = better, self._choice(better)
        return best

    def _in_proportion(self) -> dict[str, int]:
        timing = self._default.estimate.timing
        assert timing is not None
        work = {name: count * (1 - timing.idle[name]) for name, count in self._counts.items()}
        counts = {name: self._least[name] for name in work}
        while stages_with_key := [
            name for name in work if work[name] and sum(counts.values()) + self._strides[name] <= self._gpus
        ]:
            busiest = max(stages_with_key, key=lambda name: work[name] / counts[name])
            counts[busiest] += self._strides[busiest]
        return counts

    def _moves(self, counts: Mapping[str, int], size: int) -> Iterator[dict[str, int]]:
        """Yield the counts after moving `size` GPUs to each role: from the spare GPUs, and from each other role."""
        for taker, giver in itertools.product(counts, repeat=2):
            moved = {**counts, taker: counts[taker] + self._rounded_up(size, taker)}
            if giver != taker:
                moved[giver] -= self._rounded_up(max(0, sum(moved.values()) - self._gpus), giver)
                if self._strides[taker] == 1 < self._strides[giver]:  # it takes all of an engine that is given up
                    moved[taker] += self._gpus - sum(moved.values())
            yield moved

    def _rounded_up(self, count: int, name: str) -> int:
        return math.ceil(count / self._strides[name]) * self._strides[name]

    def _is_better(self, counts: dict[str, int], best: Choice) -> bool:
        if sum(counts.values()) > self._gpus or any(count < self._least[name] for name, count in counts.items()):
            return False
        does_not_fit, overfull, cost = _rank(self._choice(counts))
        return (does_not_fit, overfull, cost * (1 if does_not_fit else _LEAST_GAIN)) < _rank(best)

    def _choice(self, counts: dict[str, int]) -> Choice:
        if (key := tuple(counts.values())) not in self._tried:
            workers = {f"{name}.workers": count for name, count in counts.items()}
            self._tried[key] = choose_memory_settings(self._planner, self._cluster, self._given | workers)
        return self._tried[key]
