"""The RL training step on one rank, for any objective: from scored groups to new weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rloom.algorithms.rl.batch import Batch, Share, joined, mini_batches
from rloom.algorithms.rl.objective import LossInputs, Objective, UpdateSize, masked_sum
from rloom.engine.dispatch import Microbatch, sample_index
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import to_device
from rloom.models.logprobs import LogprobOutput, LogprobRunner
from rloom.models.router import RouterLoss
from rloom.records import PerSample, SampleMask, TokenLogprobs, TrainStepOutput

# Sums over each completion's tokens, by name. They are 0 for a sample that was not run, so the ranks' shares add up.
Sums = dict[str, PerSample]
# `log_ratio_to_ref` is log pi_old - log pi_ref, and the weights are the importance weights.
_SUMMED = ("tokens", "logprob", "log_ratio_to_ref", "entropy", "sampler_mismatch", "weight", "squared_weight")


class Learner:
    """The RL training step on one rank: from groups, scores and reference log-probs to new weights.

    Every rank gets the scores of the whole step and the tokens of its own share, and reports the same output.
    """

    def __init__(self, runner: LogprobRunner, engine: TrainingEngine, objective: Objective) -> None:
        self._runner, self._engine, self._objective, self._config = runner, engine, objective, objective.config
        self._router = RouterLoss(runner.model) if objective.needs_router_losses else None
        if self._router:
            self._router.check(engine, engine.ranks.device)
        self._parts: list[Batch] = []
        self._part_sums: list[Sums] = []
        self._shares: list[Share] = []  # that wait for `update`
        self._losses: list[Tensor] = []  # of this rank's micro-batches since the last update
        self._expected = UpdateSize(1, 1)  # by whose divisor they were divided

    def forward_backward(self, batch: Batch, share: Share) -> None:
        """Accumulate the gradient of some whole groups of a step.

        An objective that does not stream is given the whole step at once, and only keeps it for `update`.
        """
        self._parts.append(batch)
        if not self._objective.streams:
            self._shares.append(share)
            return
        # The step's divisor is not known yet, so the gradient is scaled to it at the end.
        sequences = self._config.prompts_per_step * self._config.num_generations
        self._expected = UpdateSize(sequences, sequences * self._config.max_completion_length)
        old = self._run_old_policy(batch, share.split)[0] if share.split else self._zeros(batch)
        [microbatches] = share.mini_batches
        new = self._accumulate(batch, microbatches, np.where(batch.split, old["log_ratio_to_ref"], np.nan))
        self._check_tokens(batch, self._objective.needing_a_pass(batch), new)
        self._part_sums.append({name: np.where(batch.split, old[name], new[name]) for name in new})

    def update(self) -> TrainStepOutput:
        """Make the step's updates. Call it after the last `forward_backward`."""
        parts, sums, shares = self._parts, self._part_sums, self._shares
        self._parts, self._part_sums, self._shares = [], [], []
        objective, batch = self._objective, Batch.join(parts)
        if objective.streams:
            old = {name: joined(parts, [part[name] for part in sums]) for name in sums[0]}
            updates = [self._optimizer_step(batch, old, old, batch.kept)]
        else:
            [share] = shares
            updates, old = self._train_on_whole_step(batch, share)
        metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        advantages = objective.advantages(batch, old["log_ratio_to_ref"])
        advantages = objective.scale(batch, advantages) * np.where(batch.kept, np.nan_to_num(advantages), 0)
        kl = old["log_ratio_to_ref"] if batch.has_reference else None
        metrics = self._token_metrics(batch, old) | metrics
        if kl is not None and not batch.kept.any():  # or `target_kl` would take 0 for a measurement
            metrics |= dict.fromkeys(("kl", "kl_per_sequence"), math.nan)
        return TrainStepOutput(advantages, metrics, kl)

    def _train_on_whole_step(self, batch: Batch, share: Share) -> tuple[list[dict[str, float]], Sums]:
        """Make each of the step's updates. Returns their metrics, and the sums under pi_old."""
        config, objective, old_logprobs = self._config, self._objective, None
        parts = list(zip(mini_batches(batch.kept, config.num_mini_batches), share.mini_batches, strict=True))
        old, scaled = self._zeros(batch), batch
        if config.updates_per_step > 1:
            # The pass under pi_old has the updates' own micro-batches, so the first ratios are 1 in any precision.
            old, old_logprobs = self._run_old_policy(batch, [one for part in share.mini_batches for one in part])
        if not objective.is_proportional:
            advantages = objective.advantages(batch)
            scaled = replace(batch, advantages=objective.scale(batch, advantages) * advantages)
        updates = []
        for part, microbatches in parts * config.num_iterations:
            self._expected = _size_of(batch, part)
            new = self._accumulate(scaled, microbatches, old["log_ratio_to_ref"], old_logprobs)
            self._check_tokens(batch, objective.needing_a_pass(batch) & part, new)
            old = new if old_logprobs is None else old
            updates.append(self._optimizer_step(batch, old, new, part))
        return updates, old

    def _accumulate(
        self, batch: Batch, microbatches: Sequence[Microbatch], kl: PerSample, old_logprobs: TokenLogprobs | None = None
    ) -> Sums:
        """Accumulate the gradient of these micro-batches' share in an update's loss.

        Where `kl` is NaN or there are no `old_logprobs`, the pass itself is under pi_old, and gives them.
        """
        sums, objective = self._zeros(batch), self._objective
        for microbatch in microbatches:
            inputs = self._forward(batch, microbatch, old_logprobs)[0]
            self._record(sums, microbatch, inputs)
            if objective.has_kl_in_the_reward:
                advantages = objective.advantages(batch, np.where(np.isnan(kl), sums["log_ratio_to_ref"], kl))
                inputs = replace(inputs, advantages=_per_token(advantages, microbatch, inputs.mask))
            losses = objective.token_losses(inputs, batch.beta, self._expected)
            loss = masked_sum(losses, inputs.mask).sum() / objective.divisor(self._expected)
            self._engine.backward(loss.float())
            self._losses.append(loss.detach())
        return self._summed_over_ranks(sums)

    def _forward(
        self, batch: Batch, microbatch: Microbatch, old_logprobs: TokenLogprobs | None
    ) -> tuple[LossInputs, LogprobOutput]:
        """Run one pass, and gather the loss's inputs. Advantages that depend on the pass are still 0."""
        has_entropy = old_logprobs is None or self._objective.needs_entropy
        columns = self._objective.columns(microbatch, self._engine.ranks.device)
        output = self._runner.forward(microbatch, has_entropy, self._router, columns)
        new, mask = output.logprobs, output.mask
        old = new.detach() if old_logprobs is None else output.align([old_logprobs[key] for key in output.keys])
        sampler = output.align([values for part in microbatch for values in part.sampler_logprobs])
        weights, advantages, reference = torch.ones_like(old), torch.zeros_like(old), None
        if self._objective.is_off_policy:
            weights = self._objective.importance_weights(old, sampler, mask)
        if batch.advantages is not None:
            advantages = _per_token(batch.advantages, microbatch, mask)
        if batch.has_reference:
            reference = output.align([values for part in microbatch for values in part.ref_logprobs])
        entropy, router_losses = output.entropy if has_entropy else None, output.router_losses
        inputs = LossInputs(
            new, old, reference, sampler, weights, advantages, entropy, mask, self._config, router_losses
        )
        return self._objective.with_teacher(inputs, output, microbatch), output

    @torch.no_grad()
    def _run_old_policy(self, batch: Batch, microbatches: Sequence[Microbatch]) -> tuple[Sums, TokenLogprobs]:
        """Compute the sums under pi_old, and this rank's log-probs.

        Running out of memory splits no micro-batch here, since they must be rounded as the training passes are.
        """
        sums, logprobs = self._zeros(batch), TokenLogprobs()
        for microbatch in microbatches:
            inputs, output = self._forward(batch, microbatch, None)
            self._record(sums, microbatch, inputs)
            logprobs.update(output.to_host())
        return self._summed_over_ranks(sums), logprobs

    @staticmethod
    def _check_tokens(batch: Batch, selected: SampleMask, sums: Sums) -> None:
        """Make sure that the ranks' shares held each selected token once, before the gradient is applied."""
        assert (sums["tokens"] == np.where(selected, batch.lengths, 0)).all(), "the shares are not those of the batch"

    def _optimizer_step(self, batch: Batch, old: Sums, new: Sums, part: SampleMask) -> dict[str, float]:
        objective = self._objective
        advantages = objective.advantages(batch, old["log_ratio_to_ref"])
        scale = objective.scale(batch, advantages)
        factor = objective.divisor(self._expected) / objective.divisor(_size_of(batch, part))
        factor *= scale if objective.is_proportional else 1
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
        if batch.has_reference:
            kl, sequences = total["log_ratio_to_ref"], max(1, batch.trained.sum())
            metrics |= {"kl": kl / tokens, "kl_per_sequence": kl / sequences}
            metrics |= {"beta": batch.beta} if batch.beta else {}
        return metrics

    def _zeros(self, batch: Batch) -> Sums:
        return {name: np.zeros(batch.kept.shape) for name in (*_SUMMED, *self._objective.statistics)}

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


def _size_of(batch: Batch, part: SampleMask) -> UpdateSize:
    """Count the update on these samples. Those that need no pass count too."""
    return UpdateSize(int(part.sum()), int(batch.lengths[part & batch.trained].sum()))


def _per_token(advantages: PerSample, microbatch: Microbatch, mask: Tensor) -> Tensor:
    return to_device(np.nan_to_num(advantages[sample_index(microbatch)])[:, None], mask.device).expand_as(mask)
