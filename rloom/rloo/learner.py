"""One step's updates on one rank: from groups, scores and reference log-probs to new weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from rloom import records
from rloom.config.rloo import RlooConfig
from rloom.models.hosting import HostedModel, Measures, sample_index
from rloom.records import Group, PerSample, SampleMask
from rloom.rloo import objective
from rloom.rloo.importance import ImportanceWeights
from rloom.rloo.lesson import Lesson
from rloom.training.engine import TrainingEngine


@dataclass(frozen=True)
class _Rollout:
    groups: Sequence[Group]
    scores: PerSample
    reference: PerSample | None  # log pi_ref, summed over each completion
    beta: float  # the step's, which with `target_kl` is not the config's
    trained: SampleMask
    weigh: ImportanceWeights | None


class Learner:
    """Every rank gets each part of a step whole, works on its share, and returns the same lesson."""

    def __init__(self, model: HostedModel, engine: TrainingEngine, config: RlooConfig) -> None:
        self._model, self._engine, self._config = model, engine, config
        self._bounds = config.epsilon, config.epsilon_high or config.epsilon
        self._parts: list[_Rollout] = []
        self._measured: list[Measures] = []

    def take(
        self, groups: Sequence[Group], scores: PerSample, reference: PerSample | None, step_size: int, beta: float
    ) -> None:
        """Some whole groups of a step of `step_size` completions. With one update, their gradient is taken now."""
        rollout = self._rollout(groups, scores, reference, beta)
        self._parts.append(rollout)
        if self._config.updates_per_step == 1:
            early, everything = self._split_groups(rollout), records.every_sample(groups)
            old = self._measure(rollout, [early]) if early.any() else Measures.zeros(early.shape)
            new = self._accumulate(rollout, everything, step_size, old, early)
            self._measured.append(Measures(np.where(early, old.values, new.values)))

    def update(self) -> Lesson:
        """Once all parts have been taken."""
        config, (rollout, old) = self._config, self._whole_step()
        if old is not None:
            updates = [self._update(rollout, old, old, records.every_sample(rollout.groups))]
        else:
            mini_batches = objective.mini_batches(rollout.trained.shape, config.num_mini_batches)
            # Cut as the updates will cut them, so that the first ratios are exactly 1 in any precision.
            old = self._measure(rollout, [rollout.trained & part for part in mini_batches])
            if rollout.weigh is not None:
                rollout.weigh.under_old_policy = False
            updates = [
                self._update(rollout, old, self._accumulate(rollout, part, int(part.sum()), old, rollout.trained), part)
                for part in mini_batches * config.num_iterations
            ]

        tokens = max(1, int(records.lengths(rollout.groups)[rollout.trained].sum()))
        metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        metrics["entropy"] = old.entropy.sum() / tokens
        metrics["sampling/sampling_logp_difference/mean"] = old.sampler_mismatch.sum() / tokens
        if rollout.weigh is not None:
            metrics["sampling/importance_ess"] = old.effective_tokens / tokens
        kl = None if rollout.reference is None else self._kl(rollout, old)
        if kl is not None:
            sequences = max(1, rollout.trained.sum())
            metrics |= {"kl": kl.sum() / tokens, "kl_per_sequence": kl.sum() / sequences, "beta": rollout.beta}
        return Lesson(self._scaled_advantages(rollout, old)[1], metrics, kl)

    def _rollout(
        self, groups: Sequence[Group], scores: PerSample, reference: PerSample | None, beta: float
    ) -> _Rollout:
        config = self._config
        trained = records.ended(groups) if config.mask_truncated_completions else records.every_sample(groups)
        off_policy = config.max_staleness or config.rollout.engine == "vllm"
        weigh = ImportanceWeights(config.importance_cap) if off_policy else None
        return _Rollout(groups, scores, reference, beta, trained, weigh)

    def _whole_step(self) -> tuple[_Rollout, Measures | None]:
        """With what its parts' passes measured, if they have been made."""
        parts, measured, self._parts, self._measured = self._parts, self._measured, [], []
        joined = partial(records.in_step_order, [part.groups for part in parts])
        reference = None if parts[0].reference is None else joined([part.reference for part in parts])
        groups = records.join_shards(part.groups for part in parts)
        rollout = self._rollout(groups, joined([part.scores for part in parts]), reference, parts[0].beta)
        if not measured:
            return rollout, None
        return rollout, Measures(joined([own.values.swapaxes(0, 1) for own in measured]).swapaxes(0, 1))

    def _split_groups(self, rollout: _Rollout) -> SampleMask:
        """The samples whose log pi_old cannot be the training pass's own output."""
        if rollout.reference is None:
            return np.zeros_like(rollout.trained)
        # An advantage needs the KL of the whole group, which a split group's first micro-batch has not seen.
        pieces = Counter(piece.group for piece in self._model.pieces(rollout.groups, rollout.trained))
        return rollout.trained & np.array([[pieces[group] > 1] for group in range(len(rollout.groups))])

    def _measure(self, rollout: _Rollout, masks: Sequence[SampleMask]) -> Measures:
        """Never split further than the training passes are, whose rounding it must share."""
        measure = partial(self._model.measure, rollout.groups, entropy=True, weigh=rollout.weigh, may_split=False)
        shares = [measure(mask).values for mask in masks]
        return Measures(self._engine.ranks.sum(np.sum(shares, axis=0)))

    def _accumulate(self, rollout: _Rollout, part: SampleMask, size: int, old: Measures, early: SampleMask) -> Measures:
        """Accumulate the gradient of `part`'s share in a mean loss over `size`, and return what the passes measured."""
        single_update = self._config.updates_per_step == 1
        new = Measures.zeros(part.shape)
        for microbatch in self._model.microbatches(rollout.groups, rollout.trained & part):
            sums = self._model.forward(rollout.groups, microbatch, single_update, rollout.weigh)
            new.record(microbatch, sums)
            logprobs, at = sums[0], sample_index(microbatch)
            advantages = self._advantages(rollout, Measures(np.where(early, old.values, new.values)))
            old_logprobs = logprobs.detach() if single_update else logprobs.new_tensor(old.logprob[at])
            losses = objective.clipped_loss(
                logprobs - old_logprobs, logprobs.new_tensor(np.nan_to_num(advantages[at])), *self._bounds
            )
            self._engine.backward((losses.sum() / size).float())
        return Measures(self._engine.ranks.sum(new.values))

    def _update(self, rollout: _Rollout, old: Measures, new: Measures, part: SampleMask) -> dict[str, float]:
        scale, advantages = self._scaled_advantages(rollout, old)
        update = self._engine.step(scale)
        figures = self._figures((new.logprob - old.logprob)[part], advantages[part])
        return figures | {"grad_norm": update.grad_norm, "learning_rate": update.learning_rate}

    def _scaled_advantages(self, rollout: _Rollout, old: Measures) -> tuple[float, PerSample]:
        advantages = self._advantages(rollout, old)
        scale = objective.normalising_scale(advantages) if self._config.normalize_advantages else 1.0
        return scale, scale * np.nan_to_num(advantages)

    def _kl(self, rollout: _Rollout, old: Measures) -> PerSample:
        if rollout.reference is None:
            return np.zeros_like(rollout.scores)
        return np.where(rollout.trained, old.logprob - rollout.reference, 0.0)

    def _advantages(self, rollout: _Rollout, old: Measures) -> PerSample:
        return objective.leave_one_out(rollout.scores - rollout.beta * self._kl(rollout, old))

    def _figures(self, log_ratio: PerSample, advantages: PerSample) -> dict[str, float]:
        losses = objective.clipped_loss(torch.from_numpy(log_ratio), torch.from_numpy(advantages), *self._bounds)
        low, high = objective.clipped(log_ratio, advantages, *self._bounds)
        return {
            "loss": float(losses.mean()),
            "clip_ratio/low_mean": float(low.mean()),
            "clip_ratio/high_mean": float(high.mean()),
            "clip_ratio/region_mean": float((low | high).mean()),
        }
