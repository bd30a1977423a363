"""The RL training step on one rank, for any objective: from scored groups to new weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom import records
from rloom.algorithms.rl.objective import Batch, LossInputs, Objective, masked_sum, mini_batches
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import to_device
from rloom.models.logprobs import LogprobOutput, LogprobRunner, Microbatch, sample_index
from rloom.records import Group, PerSample, SampleMask, TokenLogprobs, TrainStepOutput

# Sums over each completion's tokens, by name. They are 0 for a sample that was not run, so the ranks' shares add up.
Sums = dict[str, PerSample]
# `log_ratio_to_ref` is log pi_old - log pi_ref, and the weights are the importance weights.
_SUMMED = ("tokens", "logprob", "log_ratio_to_ref", "entropy", "sampler_mismatch", "weight", "squared_weight")


class Learner:
    """The RL training step on one rank: from groups, scores and reference log-probs to new weights.

    Every rank gets each part of the step whole, trains on its share, and reports the same output.
    """

    def __init__(self, runner: LogprobRunner, engine: TrainingEngine, objective: Objective) -> None:
        self._runner, self._engine, self._objective, self._config = runner, engine, objective, objective.config
        self._parts: list[Batch] = []
        self._part_sums: list[Sums] = []
        self._losses: list[Tensor] = []  # of this rank's micro-batches since the last update
        self._expected_divisor = 1  # by which they were divided

    def forward_backward(
        self,
        groups: Sequence[Group],
        scores: PerSample,
        ref_logprobs: TokenLogprobs | None,
        num_completions: int,
        beta: float,
        advantages: PerSample | None = None,
        kept_groups: NDArray[np.bool_] | None = None,
    ) -> None:
        """Accumulate the gradient of some whole groups of a step of up to `num_completions`.

        An objective that needs all of the step's groups first only keeps them for `update`.
        """
        kept = records.every_sample(groups) & (True if kept_groups is None else kept_groups[:, None])
        trained = kept & records.ended(groups) if self._config.mask_truncated_completions else kept
        self._parts.append(batch := Batch(groups, scores, advantages, ref_logprobs, beta, kept, trained))
        if not self._objective.streams:
            return
        # The step's divisor is not known yet, so the gradient is scaled to it at the end.
        tokens = num_completions * self._config.max_completion_length
        self._expected_divisor = self._objective.divisor(num_completions, tokens)
        split = self._split_groups(batch)
        old = self._run_old_policy(batch, [split])[0] if split.any() else self._zeros(split)
        kl = np.where(split, old["log_ratio_to_ref"], np.nan)
        new = self._accumulate(batch, self._objective.needing_a_pass(batch), kl, tokens / self._expected_divisor)
        self._part_sums.append({name: np.where(split, old[name], new[name]) for name in new})

    def update(self) -> TrainStepOutput:
        """Make the step's updates. Call it after the last `forward_backward`."""
        objective, (batch, old) = self._objective, self._join_parts()
        if old is not None:
            updates = [self._optimizer_step(batch, old, old, batch.kept)]
        else:
            updates, old = self._train_on_whole_step(batch)
        metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        advantages = objective.advantages(batch, old["log_ratio_to_ref"])
        advantages = objective.scale(batch, advantages) * np.where(batch.kept, np.nan_to_num(advantages), 0)
        kl = None if batch.ref_logprobs is None else old["log_ratio_to_ref"]
        metrics = self._token_metrics(batch, old) | metrics
        if kl is not None and not batch.kept.any():  # or `target_kl` would take 0 for a measurement
            metrics |= dict.fromkeys(("kl", "kl_per_sequence"), math.nan)
        return TrainStepOutput(advantages, metrics, kl)

    def _train_on_whole_step(self, batch: Batch) -> tuple[list[dict[str, float]], Sums]:
        """Make each of the step's updates. Returns their metrics, and the sums under pi_old."""
        config, objective, old_logprobs = self._config, self._objective, None
        parts, selected = mini_batches(batch.kept, config.num_mini_batches), objective.needing_a_pass(batch)
        old, scaled = self._zeros(selected), batch
        if config.updates_per_step > 1:
            # The pass under pi_old is split as the updates will be, so each sample meets the same rank again, and the
            # first ratios are exactly 1 in any precision.
            old, old_logprobs = self._run_old_policy(batch, [selected & part for part in parts])
        if not objective.is_proportional:
            advantages = objective.advantages(batch)
            scaled = replace(batch, advantages=objective.scale(batch, advantages) * advantages)
        updates = []
        for part in parts * config.num_iterations:
            self._expected_divisor, tokens = self._divisor(batch, part)
            share = max(1, tokens) / self._expected_divisor
            new = self._accumulate(scaled, selected & part, old["log_ratio_to_ref"], share, old_logprobs)
            old = new if old_logprobs is None else old
            updates.append(self._optimizer_step(batch, old, new, part))
        return updates, old

    def _accumulate(
        self,
        batch: Batch,
        selected: SampleMask,
        kl: PerSample,
        tokens_per_divisor: float,
        old_logprobs: TokenLogprobs | None = None,
    ) -> Sums:
        """Accumulate the gradient of the selected samples' share in an update's loss.

        Where `kl` is NaN or there are no `old_logprobs`, the pass itself is under pi_old, and gives them.
        """
        sums, objective = self._zeros(selected), self._objective
        for microbatch in self._runner.microbatches(batch.groups, selected):
            inputs = self._forward(batch, microbatch, old_logprobs)[0]
            self._record(sums, microbatch, inputs)
            if objective.has_kl_in_the_reward:
                advantages = objective.advantages(batch, np.where(np.isnan(kl), sums["log_ratio_to_ref"], kl))
                inputs = replace(inputs, advantages=_per_token(advantages, microbatch, inputs.mask))
            losses = objective.token_losses(inputs, batch.beta, tokens_per_divisor)
            loss = masked_sum(losses, inputs.mask).sum() / self._expected_divisor
            self._engine.backward(loss.float())
            self._losses.append(loss.detach())
        return self._summed_over_ranks(sums)

    def _forward(
        self, batch: Batch, microbatch: Microbatch, old_logprobs: TokenLogprobs | None
    ) -> tuple[LossInputs, LogprobOutput]:
        """Run one pass, and gather the loss's inputs. Advantages that depend on the pass are still 0."""
        has_entropy = old_logprobs is None or self._objective.needs_entropy
        output = self._runner.forward(batch.groups, microbatch, has_entropy)

        def aligned(logprobs: TokenLogprobs) -> Tensor:
            return output.align([logprobs[key] for key in output.keys])

        old = output.logprobs.detach() if old_logprobs is None else aligned(old_logprobs)
        completions = [batch.groups[part.group].completions[n] for part in microbatch for n in part.samples]
        sampler = output.align([completion.sampler_logprobs for completion in completions])
        weights, advantages = torch.ones_like(old), torch.zeros_like(old)
        if self._objective.is_off_policy:
            weights = self._objective.importance_weights(old, sampler, output.mask)
        if batch.advantages is not None:
            advantages = _per_token(batch.advantages, microbatch, output.mask)
        reference = None if batch.ref_logprobs is None else aligned(batch.ref_logprobs)
        entropy = output.entropy if has_entropy else None
        return (
            LossInputs(
                output.logprobs, old, reference, sampler, weights, advantages, entropy, output.mask, self._config
            ),
            output,
        )

    @torch.no_grad()
    def _run_old_policy(self, batch: Batch, masks: Sequence[SampleMask]) -> tuple[Sums, TokenLogprobs]:
        """Compute the sums under pi_old, and this rank's log-probs.

        Running out of memory splits no micro-batch here, since they must be rounded as the training passes are.
        """
        sums, logprobs = self._zeros(batch.trained), TokenLogprobs()
        for mask in masks:
            for microbatch in self._runner.microbatches(batch.groups, mask):
                inputs, output = self._forward(batch, microbatch, None)
                self._record(sums, microbatch, inputs)
                logprobs.update(output.to_host())
        return self._summed_over_ranks(sums), logprobs

    def _split_groups(self, batch: Batch) -> SampleMask:
        """Mask the samples whose KL needs a separate pass: an advantage needs the KL of the whole group at once."""
        if batch.ref_logprobs is None or not self._objective.has_kl_in_the_reward:
            return np.zeros_like(batch.trained)
        slices = Counter(part.group for part in self._runner.slices(batch.groups, batch.trained))
        return batch.trained & np.array([[slices[group] > 1] for group in range(len(batch.groups))])

    def _join_parts(self) -> tuple[Batch, Sums | None]:
        """Join the parts into the whole step, with the sums of their passes if those have been made."""
        parts, sums, self._parts, self._part_sums = self._parts, self._part_sums, [], []
        joined = partial(records.in_step_order, [part.groups for part in parts])
        references = [part.ref_logprobs for part in parts if part.ref_logprobs is not None]
        batch = Batch(
            records.join_shards(part.groups for part in parts),
            joined([part.scores for part in parts]),
            None if parts[0].advantages is None else joined([part.advantages for part in parts]),
            TokenLogprobs.join(references) if references else None,
            parts[0].beta,
            joined([part.kept for part in parts]),
            joined([part.trained for part in parts]),
        )
        return batch, {name: joined([part[name] for part in sums]) for name in sums[0]} if sums else None

    def _divisor(self, batch: Batch, part: SampleMask) -> tuple[int, int]:
        """Return the divisor of the update on these samples, and its tokens. Samples that need no pass count too."""
        tokens = int(batch.lengths[part & batch.trained].sum())
        return self._objective.divisor(int(part.sum()), tokens), tokens

    def _optimizer_step(self, batch: Batch, old: Sums, new: Sums, part: SampleMask) -> dict[str, float]:
        objective = self._objective
        advantages = objective.advantages(batch, old["log_ratio_to_ref"])
        scale = objective.scale(batch, advantages)
        factor = self._expected_divisor / self._divisor(batch, part)[0] * (scale if objective.is_proportional else 1)
        update = self._engine.step(factor)
        share, self._losses = torch.stack(self._losses).sum().item(), []
        advantages = scale * np.nan_to_num(advantages)
        loss = factor * float(self._engine.ranks.sum(np.array([share]))[0]) + objective.masked_loss(
            batch, part, advantages
        )
        metrics = objective.update_metrics(batch, part, new["logprob"] - old["logprob"], advantages, new)
        return {"loss": loss, **metrics, "grad_norm": update.grad_norm, "learning_rate": update.learning_rate}

    def _token_metrics(self, batch: Batch, old: Sums) -> dict[str, float]:
        total = {name: sums.sum() for name, sums in old.items()}
        # With completions that could have been trained on, but needed no pass, a mean over no tokens says nothing.
        tokens = total["tokens"] or (math.nan if batch.trained.any() or not batch.kept.any() else 1)
        metrics = {"entropy": total["entropy"] / tokens}
        metrics["sampling/sampling_logp_difference/mean"] = total["sampler_mismatch"] / tokens
        if self._objective.is_off_policy:  # the effective sample size, (sum w)^2 / sum w^2, as a share of the tokens
            metrics["sampling/importance_ess"] = total["weight"] ** 2 / (total["squared_weight"] or 1) / tokens
            metrics["sampling/importance_sampling_ratio/mean"] = total["weight"] / tokens
        if batch.ref_logprobs is not None:
            kl, sequences = total["log_ratio_to_ref"], max(1, batch.trained.sum())
            metrics |= {"kl": kl / tokens, "kl_per_sequence": kl / sequences, "beta": batch.beta}
        return metrics

    def _zeros(self, like: SampleMask) -> Sums:
        return {name: np.zeros(like.shape) for name in (*_SUMMED, *self._objective.statistics)}

    @torch.no_grad()
    def _record(self, sums: Sums, microbatch: Microbatch, inputs: LossInputs) -> None:
        old, weights, zeros = inputs.old_logprobs, inputs.importance_weights, torch.zeros_like(inputs.old_logprobs)
        per_token = [
            zeros + 1,
            inputs.logprobs,
            zeros if inputs.ref_logprobs is None else old - inputs.ref_logprobs,
            zeros if inputs.entropy is None else inputs.entropy,
            (old - inputs.sampler_logprobs).abs(),
            weights,
            weights.square(),
            *self._objective.token_statistics(inputs),
        ]
        summed = torch.stack([masked_sum(values, inputs.mask) for values in per_token]).cpu().numpy()
        for total, values in zip(sums.values(), summed, strict=True):
            total[sample_index(microbatch)] = values

    def _summed_over_ranks(self, sums: Sums) -> Sums:
        return dict(zip(sums, self._engine.ranks.sum(np.array(list(sums.values()))), strict=True))


def _per_token(advantages: PerSample, microbatch: Microbatch, mask: Tensor) -> Tensor:
    return to_device(np.nan_to_num(advantages[sample_index(microbatch)])[:, None], mask.device).expand_as(mask)
