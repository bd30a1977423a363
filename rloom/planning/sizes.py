"""Fitting the micro-batch, the decoding batch, vLLM's cache and gradient checkpointing to the GPUs' memory.

Each size is taken from a coarse ladder, so that a little noise in the free memory does not change a rerun.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rloom.config.generation import GeneratingConfig
from rloom.config.loading import Changes, changed
from rloom.config.roles import vllm_role
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.planning.deployment import Deployment, Needs
from rloom.planning.memory import sequence_bytes, sizes_its_cache
from rloom.planning.supply import GIB

TOKENS, BATCH = "max_tokens_per_microbatch", "rollout.max_batch_size"
CACHE, CHECKPOINTING = "rollout.kv_cache_gib", "gradient_checkpointing"

_TOKEN_LADDER = (1024, 2048, 4096, 8192, 16384, 32768)
_BATCH_LADDER = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_CACHE_LADDER = tuple(quarters / 4 * 2.0**power for power in range(-4, 9) for quarters in range(4, 8))
_DECENT_TOKENS, _DECENT_BATCH = 4096, 128  # below these, a GPU is far from busy
_MARGIN = 0.25  # of all that is not model state, since no GPU has checked those estimates
_NEGLIGIBLE = 1.03  # a gain in speed that is not worth more memory


@dataclass(frozen=True)
class Sizes:
    """The sizes that were fitted to the GPUs' memory."""

    settings: Changes  # only those that the config left unset
    memory_bound: bool = False  # more room would make the job much faster


class Sizer:
    """The search for batch and cache sizes, and gradient checkpointing, that fit a deployment's GPUs."""

    def __init__(self, asked: JobConfig, deployment: Deployment) -> None:
        """`asked` is the config before it was resolved. A size stays unset unless every role it affects is on GPUs."""
        self._deployment, layouts, workloads = deployment, deployment.layouts, deployment.workloads
        self._memory, self._usable = deployment.cluster.gpu_memory or 0, deployment.cluster.usable_gpu_memory or 0
        self._ladders: dict[str, Sequence[Any]] = {}
        if not (asked.check_memory and self._memory and workloads):
            return
        if asked.max_tokens_per_microbatch is None and all(layout.cuda for layout in layouts.values()):
            self._ladders[TOKENS] = _TOKEN_LADDER
        main = next(iter(workloads))
        if isinstance(asked, TrainingConfig) and asked.gradient_checkpointing is None and layouts[main].cuda:
            # The activations of a model that cannot be packed are too roughly known to go without.
            self._ladders[CHECKPOINTING] = (True, False) if workloads[main][0].shape.packs else (True,)
        sampler = "rollout" if "rollout" in workloads else "policy"
        if isinstance(deployment.config, GeneratingConfig) and sampler in workloads and layouts[sampler].cuda:
            self._add_sampling_ladders(deployment.config, sampler)

    @property
    def least(self) -> Changes:
        """The smallest value of each size. If these do not fit, none do."""
        return {key: ladder[0] for key, ladder in self._ladders.items()}

    def fitted(self) -> Sizes:
        """Fit the sizes: first a decent micro-batch, then what sampling can use, and the rest for the passes."""
        if not self._ladders or max(floor for _, floor in self._least_needs.values()) > self._memory:
            return Sizes(self.least)
        sizes = self._raised(self.least, TOKENS, _DECENT_TOKENS)
        sizes = self._raised(self._raised(sizes, BATCH), CACHE)
        if CACHE in sizes and self._fits(worst_case := sizes | {CACHE: None}):
            sizes = worst_case
        sizes = self._fit_passes(sizes)
        decent = {TOKENS: _DECENT_TOKENS, BATCH: _DECENT_BATCH}
        cut = any(sizes[key] < min(size, self._ladders[key][-1]) for key, size in decent.items() if key in sizes)
        settings = {key: size for key, size in sizes.items() if size is not None}
        return Sizes(settings, memory_bound=cut or CACHE in settings)

    def _add_sampling_ladders(self, config: GeneratingConfig, sampler: str) -> None:
        role, workloads, layout = config.rollout, self._deployment.workloads[sampler], self._deployment.layouts[sampler]
        if role.max_batch_size is None:  # from one group to the worker's whole share of a step
            loads = [load for workload in workloads for load in workload.sampling]
            group, engines = max(load.samples for load in loads), layout.workers // role.tensor_parallel_size
            share = max(math.ceil(load.groups / engines) * load.samples if load.groups else math.inf for load in loads)
            rungs = [group, *(size for size in _BATCH_LADDER if size > group)]
            self._ladders[BATCH] = rungs[: bisect.bisect_left(rungs, share) + 1]
        if vllm_role(config) and not sizes_its_cache(role):
            least = max(sequence_bytes(workload, config) for workload in workloads) / GIB
            self._ladders[CACHE] = [size for size in _CACHE_LADDER if size >= least] or [least]

    def _fit_passes(self, sizes: Changes) -> Changes:
        """Choose the micro-batch size and gradient checkpointing.

        Checkpointing is off if a decent micro-batch fits without it, unless the larger one that it allows is faster.
        """
        options = [sizes]
        if False in self._ladders.get(CHECKPOINTING, ()):
            stored = sizes | {CHECKPOINTING: False} | ({TOKENS: _DECENT_TOKENS} if TOKENS in sizes else {})
            options = [stored, sizes] if self._fits(stored) else options
        trials = []
        for option in options:
            trials.append(option)
            if TOKENS in option:
                most = self._raised(option, TOKENS)[TOKENS]
                trials += [option | {TOKENS: size} for size in _TOKEN_LADDER if option[TOKENS] < size <= most]
        if len(trials) == 1:
            return sizes
        seconds = [self._seconds(trial) for trial in trials]
        return next(
            trial for trial, duration in zip(trials, seconds, strict=True) if duration <= _NEGLIGIBLE * min(seconds)
        )

    def _raised(self, sizes: Changes, key: str, limit: float = math.inf) -> Changes:
        """Return `sizes` with `key` as high on its ladder as fits."""
        higher = [size for size in self._ladders.get(key, ()) if sizes[key] < size <= limit]
        fitting = bisect.bisect_left(higher, True, key=lambda size: not self._fits(sizes | {key: size}))
        return sizes | {key: higher[fitting - 1]} if fitting else sizes

    def _fits(self, sizes: Changes) -> bool:
        """Whether the sizes fit every GPU, with a margin.

        A GPU that is overfull at the least sizes does not hold back those that have no bearing on it.
        """
        return all(
            _with_margin(*need) <= max(self._usable, _with_margin(*self._least_needs[names]))
            for names, need in self._needs(sizes).items()
        )

    @cached_property
    def _least_needs(self) -> Needs:
        return self._needs(self.least)

    def _needs(self, sizes: Changes) -> Needs:
        return self._deployment.needs(self._deployment.roles(changed(self._deployment.config, sizes)))

    def _seconds(self, sizes: Changes) -> float:
        """Return the seconds of a step's training, reference and reward passes."""
        config = changed(self._deployment.config, sizes)
        phases = self._deployment.timing(config, self._deployment.roles(config)).phases
        return phases["train"] + phases["reference"] + phases["reward"]


def _with_margin(need: int, floor: int) -> float:
    return need + _MARGIN * (need - floor)
