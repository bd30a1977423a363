"""What the policy's ranks are sent of a step: a few numbers about every completion, and the tokens of their own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rloom import records
from rloom.engine.dispatch import Dispatcher, Microbatch
from rloom.records import PerSample, SampleMask, TokenLogprobs

if TYPE_CHECKING:
    from rloom.algorithms.rl.objective import Objective
    from rloom.rewards.functions import ScoredGroups


@dataclass(frozen=True)
class Batch:
    """Some whole groups of a step, without their tokens. Every rank gets it."""

    positions: NDArray[np.int64]  # of the groups in their step
    lengths: NDArray[np.int64]
    scores: PerSample
    advantages: PerSample | None  # None for RLOO, whose advantages depend on the policy's KL
    kept: SampleMask  # false for the groups that dynamic sampling drops, which count in nothing
    trained: SampleMask  # also false for what `mask_truncated_completions` leaves out, and for an unstarted episode
    split: SampleMask  # true where the KL needs a pass of its own: an advantage needs the whole group's at once
    has_reference: bool
    beta: float  # the step's, which with `target_kl` is not the config's

    @classmethod
    def join(cls, parts: Sequence[Batch]) -> Batch:
        """Join the parts of a step, with the groups in the step's order."""
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        arrays: dict[str, Any] = {name: joined(parts, [getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **arrays)


@dataclass(frozen=True)
class Share:
    """One rank's micro-batches of a batch."""

    mini_batches: list[list[Microbatch]]
    split: list[Microbatch] = field(default_factory=list)


def joined(parts: Sequence[Batch], values: Sequence[Any]) -> NDArray[Any]:
    """Join arrays that have a row for each group of each part, with the rows in the step's order."""
    return np.concatenate(values)[np.argsort(np.concatenate([part.positions for part in parts]))]


def mini_batches(kept: SampleMask, count: int) -> list[SampleMask]:
    """Split the kept samples, in order, into `count` nearly equal parts."""
    part = (np.cumsum(kept).reshape(kept.shape) - 1) * count // max(1, kept.sum())
    return [kept & (part == number) for number in range(count)]


def dispatch(
    parts: Sequence[ScoredGroups], beta: float, objective: Objective, dispatcher: Dispatcher
) -> tuple[Batch, list[Share]]:
    """Make one batch of these parts, and each rank's share of it. Unless the objective streams, give a whole step."""
    groups, config = records.join_shards(part.groups for part in parts), objective.config
    batch = Batch.join(list(map(partial(_batch_of, beta=beta, objective=objective), parts)))
    reference = TokenLogprobs.join(part.ref_logprobs or TokenLogprobs() for part in parts) or None
    if objective.streams and objective.has_kl_in_the_reward and batch.has_reference:
        slices = Counter(part.group for part in dispatcher.slices(groups, batch.trained))
        batch = replace(batch, split=batch.trained & np.array([[slices[n] > 1] for n in range(len(groups))]))

    def microbatches(selected: SampleMask) -> list[list[Microbatch]]:
        plan = dispatcher.microbatches(groups, selected)
        return [[[part.for_training(groups, reference) for part in parts] for parts in share] for share in plan]

    selected = objective.needing_a_pass(batch)
    updates = [microbatches(selected & part) for part in mini_batches(batch.kept, config.num_mini_batches)]
    split = microbatches(batch.split) if batch.split.any() else [[]] * dispatcher.ranks
    return batch, [Share([update[rank] for update in updates], split[rank]) for rank in range(dispatcher.ranks)]


def _batch_of(part: ScoredGroups, beta: float, objective: Objective) -> Batch:
    groups = part.groups
    kept = records.every_sample(groups) & (True if part.kept is None else part.kept[:, None])
    trained = kept & (records.lengths(groups) > 0)
    return Batch(
        positions=np.array([group.position for group in groups]),
        lengths=records.lengths(groups),
        scores=part.scores.total,
        advantages=part.advantages,
        kept=kept,
        trained=trained & records.ended(groups) if objective.config.mask_truncated_completions else trained,
        split=np.zeros_like(kept),
        has_reference=part.ref_logprobs is not None,
        beta=beta,
    )
