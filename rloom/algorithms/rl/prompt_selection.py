"""Which prompts an RL step draws, and which of their groups it trains on: mixing, retiring and dynamic sampling.

All follows from the seed and the scores, and nothing from the order in which groups arrive.
"""

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rloom.algorithms.rl.advantages import flat_groups
from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet
from rloom.data.splits import epoch_order, prompts_for_step
from rloom.records import Group, PerSample, Prompt, checksum_of
from rloom.rewards.functions import Scores
from rloom.rewards.pass_rates import is_right

log = logging.getLogger(__name__)


@dataclass
class _Position:
    """How far the draws have got. Prompts go by their rows."""

    prompts: str  # their checksum
    weights: list[float]  # of the sources
    passed: list[int]  # for each source, over all epochs and with the retired prompts
    drawn: list[int]  # for each source
    ahead: dict[str, list[int]] = field(default_factory=dict)  # by step: drawn, but not yet trained on
    retired: list[int] = field(default_factory=list)
    owed: int = 0  # in partial rollouts, the flat groups that were dropped and have no replacement yet


class PromptSampler:
    """The source of each step's prompts. Each source of data is gone through in a seeded order, epoch after epoch.

    Only finished steps count in its stored state, so a step that is done again draws the same prompts.
    """

    def __init__(self, train: PromptSet, config: RlooConfig) -> None:
        self._config, self._train = config, train
        self._sources, self._weights = [train.prompts], np.ones(1)
        if config.dataset_weights:
            self._sources = list(train.by_source().values())
            self._weights = np.array(config.dataset_weights) / sum(config.dataset_weights)
        self._has_state = bool(config.dynamic_sampling or config.dataset_weights or config.retire_pass_rate)
        # A partial rollout would finish few groups of a further round, so later steps start more prompts instead.
        replaces_later = config.dynamic_sampling and config.rollout.tokens_per_step
        self._most_owed = (config.max_sampling_rounds - 1) * config.prompts_per_step if replaces_later else 0
        self._checksum = checksum_of([p.row, p.token_ids] for p in train.prompts) if self._has_state else ""
        self.restore(None, 0)

    def state_dict(self) -> dict[str, Any] | None:
        return asdict(self._finished) if self._has_state else None

    def restore(self, state: Mapping[str, Any] | None, steps: int) -> None:
        """Continue after `steps`. What a run that was changed can no longer use of its state starts anew."""
        config, weights = self._config, self._weights.tolist()
        shares = [int(weight * steps * config.prompts_per_step) for weight in weights]
        position = _Position(self._checksum, weights, shares, list(shares))
        if state and state["prompts"] == self._checksum and len(state["weights"]) == len(weights):
            position.passed = list(state["passed"])
            position.drawn = list(state["drawn"]) if state["weights"] == weights else [0] * len(weights)
            sizes = range(config.prompts_per_step, config.prompts_per_step + self._most_owed + 1)
            position.ahead = {step: rows for step, rows in state["ahead"].items() if len(rows) in sizes}
            position.owed = min(state.get("owed", 0), self._most_owed)
            position.retired = list(state["retired"]) if config.retire_pass_rate else []
        self._finished = position
        self._position = copy.deepcopy(self._finished)

    def of_step(self, step: int) -> list[Prompt]:
        """Return the prompts of a step's first round. Samplers that run ahead ask for them early."""
        if not self._has_state:
            return prompts_for_step(self._train.prompts, step, self._config)
        position = self._position
        if str(step) not in position.ahead:
            count, position.owed = self._config.prompts_per_step + position.owed, 0
            position.ahead[str(step)] = [prompt.row for prompt in self.draw(count)]
        return [prompt for row in position.ahead[str(step)] if (prompt := self.of_row(row))]

    def of_row(self, row: int) -> Prompt | None:
        return self._train.of_row(row)

    def draw(self, count: int) -> list[Prompt]:
        """Draw the next prompts, each from the source that is furthest behind its share."""
        position, retired, prompts = self._position, set(self._position.retired), list[Prompt]()
        while len(prompts) < count:
            number = int(np.argmax(self._weights * (sum(position.drawn) + 1) - position.drawn))
            prompts.append(self._next_of(number, retired))
            position.drawn[number] += 1
        return prompts

    def finish_step(self, step: int, groups: Sequence[Group], scores: PerSample, dropped: int = 0) -> dict[str, float]:
        """Retire the prompts that the step has shown to be mastered, and return its metrics.

        `dropped` counts the groups that dynamic sampling has not kept.
        """
        position, rate = self._position, self._config.retire_pass_rate
        position.ahead.pop(str(step), None)
        position.owed = min(position.owed + dropped, self._most_owed)
        if rate:
            pass_rates = is_right(scores, self._config.pass_threshold).mean(axis=1)
            mastered = {group.prompt.row for group, passed in zip(groups, pass_rates, strict=True) if passed >= rate}
            position.retired = sorted(mastered.union(position.retired))
        self._finished = copy.deepcopy(position)
        return {"prompts/retired": len(position.retired)} if rate else {}

    def _next_of(self, number: int, retired: set[int]) -> Prompt:
        source, passed, config = self._sources[number], self._position.passed, self._config
        for _ in range(2 * len(source)):  # the rest of this epoch, and all of the next
            epoch, place = divmod(passed[number], len(source))
            passed[number] += 1
            prompt = source[epoch_order(len(source), config.seed, epoch)[place] if config.shuffle_dataset else place]
            if prompt.row not in retired:
                return prompt
        log.warning("All %d prompts of a source are retired, so they are drawn again.", len(source))
        retired -= {prompt.row for prompt in source}
        self._position.retired = sorted(retired)
        return self._next_of(number, retired)


class DynamicSampling:
    """One step's choice of groups under `dynamic_sampling`: it drops flat ones, and says how many prompts to add.

    A step of partial rollouts has one round, and keeps any number of groups. `PromptSampler` replaces the flat ones.
    """

    def __init__(self, config: RlooConfig) -> None:
        self._config = config
        self._has_rounds = config.dynamic_sampling and not config.rollout.tokens_per_step
        self.rounds, self.sampled, self._kept = 1, 0, 0

    def keep(self, scores: Scores) -> NDArray[np.bool_]:
        """Choose among some groups, which must be a whole round unless it is the first. That has none too many."""
        kept = ~flat_groups(scores, self._config) if self._config.dynamic_sampling else np.ones(len(scores.total), bool)
        if self._has_rounds:
            kept &= np.cumsum(kept) <= self._config.prompts_per_step - self._kept
        self.sampled, self._kept = self.sampled + len(kept), self._kept + int(kept.sum())
        return kept

    def further_rounds(self) -> Iterable[int]:
        """Yield the number of prompts for each further round: as many as the share that was kept so far calls for."""
        size = self._config.prompts_per_step
        while self._has_rounds and self._kept < size and self.rounds < self._config.max_sampling_rounds:
            self.rounds += 1
            yield min(size, math.ceil((size - self._kept) * self.sampled / max(1, self._kept)))
