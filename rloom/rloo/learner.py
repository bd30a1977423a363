"""One step's updates on one rank: from groups, scores and reference log-probs to new weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rloom import records
from rloom.config.rloo import RlooConfig
from rloom.models.hosting import HostedModel, Measures, sample_index
from rloom.records import Group, PerSample, SampleMask
from rloom.rloo import objective
from rloom.rloo.lesson import Lesson
from rloom.training.engine import TrainingEngine


@dataclass(frozen=True)
class _Rollout:
    groups: Sequence[Group]
    scores: PerSample
    reference: PerSample | None  # log pi_ref, summed over each completion
    trained: SampleMask


class Learner:
    def __init__(self, model: HostedModel, engine: TrainingEngine, config: RlooConfig) -> None:
        self._model, self._engine, self._config = model, engine, config
        self._bounds = config.epsilon, config.epsilon_high or config.epsilon

    def learn(self, groups: Sequence[Group], scores: PerSample, reference: PerSample | None) -> Lesson:
        """Every rank gets the whole step, works on its share, and returns the same lesson."""
        config = self._config
        trained = records.ended(groups) if config.mask_truncated_completions else records.every_sample(groups)
        rollout = _Rollout(groups, scores, reference, trained)
        mini_batches = objective.mini_batches(trained.shape, config.num_mini_batches)

        early = self._needed_before_training(rollout)
        old = Measures.zeros(trained.shape)
        if early.any():
            # Cut as the updates will cut them, so that the first ratios are exactly 1 in any precision.
            shares = [self._model.measure(groups, early & part, entropy=True).values for part in mini_batches]
            old = Measures(self._engine.ranks.sum(np.sum(shares, axis=0)))

        updates = []
        for part in mini_batches * config.num_iterations:
            new = self._accumulate(rollout, part, old, early)
            old = Measures(np.where(early, old.values, new.values))
            advantages = self._advantages(rollout, old)
            scale = objective.normalising_scale(advantages) if config.normalize_advantages else 1.0
            advantages = scale * np.nan_to_num(advantages)
            update = self._engine.step(scale)
            figures = self._figures((new.logprob - old.logprob)[part], advantages[part])
            updates.append(figures | {"grad_norm": update.grad_norm, "learning_rate": update.learning_rate})

        tokens = max(1, int(records.lengths(groups)[trained].sum()))
        metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        metrics["entropy"] = old.entropy.sum() / tokens
        metrics["sampling/sampling_logp_difference/mean"] = old.sampler_mismatch.sum() / tokens
        if reference is not None:
            kl = self._kl(rollout, old).sum()
            metrics |= {"kl": kl / tokens, "kl_per_sequence": kl / max(1, trained.sum())}
        return Lesson(advantages, metrics)

    def _needed_before_training(self, rollout: _Rollout) -> SampleMask:
        """The samples whose log pi_old cannot be the training pass's own output."""
        if self._config.updates_per_step > 1:
            return rollout.trained
        if rollout.reference is None:
            return np.zeros_like(rollout.trained)
        # An advantage needs the KL of the whole group, which a split group's first micro-batch has not seen.
        pieces = Counter(piece.group for piece in self._model.pieces(rollout.groups, rollout.trained))
        return rollout.trained & np.array([[pieces[group] > 1] for group in range(len(rollout.groups))])

    def _accumulate(self, rollout: _Rollout, part: SampleMask, old: Measures, early: SampleMask) -> Measures:
        """Accumulate the gradient of the mean loss over `part`, and return what the passes measured."""
        single_update = self._config.updates_per_step == 1
        new = Measures.zeros(part.shape)
        for microbatch in self._model.microbatches(rollout.groups, rollout.trained & part):
            sums = self._model.forward(rollout.groups, microbatch, entropy=single_update)
            new.record(microbatch, sums)
            logprobs, at = sums[0], sample_index(microbatch)
            advantages = self._advantages(rollout, Measures(np.where(early, old.values, new.values)))
            old_logprobs = logprobs.detach() if single_update else logprobs.new_tensor(old.logprob[at])
            losses = objective.clipped_loss(
                logprobs - old_logprobs, logprobs.new_tensor(np.nan_to_num(advantages[at])), *self._bounds
            )
            self._engine.backward((losses.sum() / int(part.sum())).float())
        return Measures(self._engine.ranks.sum(new.values))

    def _kl(self, rollout: _Rollout, old: Measures) -> PerSample:
        if rollout.reference is None:
            return np.zeros_like(rollout.scores)
        return np.where(rollout.trained, old.logprob - rollout.reference, 0.0)

    def _advantages(self, rollout: _Rollout, old: Measures) -> PerSample:
        return objective.leave_one_out(rollout.scores - self._config.beta * self._kl(rollout, old))

    def _figures(self, log_ratio: PerSample, advantages: PerSample) -> dict[str, float]:
        losses = objective.clipped_loss(torch.from_numpy(log_ratio), torch.from_numpy(advantages), *self._bounds)
        low, high = objective.clipped(log_ratio, advantages, *self._bounds)
        return {
            "loss": float(losses.mean()),
            "clip_ratio/low_mean": float(low.mean()),
            "clip_ratio/high_mean": float(high.mean()),
            "clip_ratio/region_mean": float((low | high).mean()),
        }
