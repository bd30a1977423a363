"""The coordinator's handle on the roles of a DPO run: the policy, and wherever the reference's log-probs come from."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from actors.reference import ReferenceActor
from actors.roles import SupervisedRoles
from actors.starting import Workers, start_roles
from actors.trainer import TrainerActor
from cluster.group import Pending, WorkerGroup
from cluster.worker import Worker
from rloom.algorithms.dpo.algorithm import ROWS_PER_CALL, Dpo
from rloom.algorithms.dpo.dataset import as_groups
from rloom.algorithms.dpo.reference_cache import ReferenceCache
from rloom.algorithms.dpo.trainer import Preference, Setup, response_logps
from rloom.config.dpo import DpoConfig
from rloom.records import Ranking, TokenLogprobs
from rloom.runs.terminal import ProgressBar

_SAVE_SECONDS = 60


def actors_needed(setup: Setup) -> dict[str, type[Worker]]:
    has_workers = setup.reference and not setup.config.precompute_ref_log_probs
    return {"policy": TrainerActor} | ({"reference": ReferenceActor} if has_workers else {})


def start_workers(setup: Setup) -> Workers:
    """Start the actors that the run needs, as yet without models."""
    return start_roles(setup.config, actors_needed(setup), longest=setup.longest_text)


def share_devices(one: WorkerGroup, other: WorkerGroup) -> bool:
    first, second = ({(info.node, info.device) for info in group.infos} for group in (one, other))
    return not first.isdisjoint(second)


class DpoRoles(SupervisedRoles):
    """The roles of a DPO run. The reference is a role of its own, a cache of its results, or a LoRA policy's base."""

    config: DpoConfig

    def __init__(self, algorithm: Dpo, groups: Mapping[str, WorkerGroup]) -> None:
        super().__init__(algorithm, groups)
        self._algorithm, self._reference = algorithm, groups.get("reference")
        self._cache: ReferenceCache | None = None
        self._ahead: dict[int, Pending[TokenLogprobs]] = {}  # by step

    def with_reference(self, rows: Sequence[Preference], step: int = 0) -> Sequence[Preference]:
        """Give the rows the reference's log-probs. Name their `step`, if `start_reference` may have been told of it."""
        rankings = [row.ranking for row in rows]
        if self._cache is not None:
            return [replace(row, ref_logps=self._cache[row.ranking]) for row in rows]
        if (reference := self._reference) is None:
            return rows

        def attempt() -> TokenLogprobs:
            pending = self._ahead.pop(step) if step in self._ahead else self._start(reference, rankings)
            return TokenLogprobs.join(pending.get())

        logps = response_logps(self.with_recovery(attempt), as_groups(rankings))
        each = np.split(logps, np.cumsum([len(ranking.texts) for ranking in rankings])[:-1])
        return list(map(Preference, rankings, each))

    def start_reference(self, rows: Sequence[Preference], step: int) -> None:
        """Have the reference work on a later step meanwhile, unless it takes turns with the policy on a device."""
        if (reference := self._reference) is not None and not share_devices(self.trained, reference):
            self._ahead = {step: self._start(reference, [row.ranking for row in rows])}

    def eval_step(self, rows: Sequence[Preference]) -> NDArray[np.float64]:
        return super().eval_step(self.with_reference(rows))

    def _start(self, workers: WorkerGroup, rankings: Sequence[Ranking]) -> Pending[TokenLogprobs]:
        return workers.scatter(ReferenceActor.reference_logprobs, self._dispatcher.microbatches(as_groups(rankings)))

    def _before_loading(self, roles: set[str]) -> None:
        if self.config.precompute_ref_log_probs and "policy" in roles:
            self._precompute()

    def _load_roles(self, roles: set[str]) -> None:
        setups: dict[str, object] = {"policy": self.setup} if "policy" in roles else {}
        if "reference" in roles:
            setups["reference"], self._ahead = self._algorithm.setup.for_reference(self.config), {}
        self._load(setups)
        if self._reference is not None and "reference" in roles:
            [self._dispatcher] = self._reference[0].call(ReferenceActor.dispatcher).get()

    def _precompute(self) -> None:
        """Complete the cache on the policy's workers, which hold the reference until the policy takes its place."""
        setup = self._algorithm.setup.for_reference(self.config)
        self._cache = cache = self._cache or ReferenceCache(self._folder.path, setup)
        if not (total := sum(row not in cache for row in self._all_rows())):
            return
        self.trained.call(Worker.disable_fast_paths, self.config.disabled_fast_paths).get()
        self._dispatcher = self.trained.call(TrainerActor.load_reference, setup).get()[0]
        missing, done = (row for row in self._all_rows() if row not in cache), 0
        started = saved = time.monotonic()
        with ProgressBar(total, "reference") as bar:
            while rows := list(itertools.islice(missing, ROWS_PER_CALL)):
                cache.add(
                    rows, response_logps(TokenLogprobs.join(self._start(self.trained, rows).get()), as_groups(rows))
                )
                done, now = done + len(rows), time.monotonic()
                bar.show(done, f"reference log-probs of {done}/{total} rows", (now - started) * (total - done) / done)
                if now - saved > _SAVE_SECONDS:
                    self._save_cache(cache)
                    saved = now
        self._save_cache(cache)

    def _save_cache(self, cache: ReferenceCache) -> None:
        self._folder.check_owned()
        cache.save()

    def _all_rows(self) -> Iterator[Ranking]:
        data = self._algorithm.data
        return (ranking for rows in (data.train, *data.held_out.values()) for _, ranking in rows.entries())
