"""The policy on one rank, without Ray: it samples, and its `Learner` trains it on scored groups."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rloom import records
from rloom.algorithms.rl import objective
from rloom.algorithms.rl.objective import LossInputs, masked_sum
from rloom.algorithms.rl.setup import Setup
from rloom.config.rloo import RlooConfig
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks, to_device
from rloom.models.causal import CausalLM
from rloom.models.export import export
from rloom.models.loading import load_policy, loading_causal, with_initial_adapter
from rloom.models.logprobs import LogprobOutput, LogprobRunner, Microbatch, sample_index
from rloom.records import Group, PerSample, Prompt, SampleMask, SamplingSeed, TokenLogprobs, TrainStepOutput
from rloom.rollout.sampler import Sampler
from rloom.rollout.weight_sync import WeightSender


class Policy:
    """One rank's share of the policy, with its engine, its sampler and its learner."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        config = setup.config
        self._setup, self._ranks = setup, ranks
        with loading_causal(setup.policy, config, config.policy, ranks):
            self._weights = load_policy(setup.policy, config, ranks.device, config.seed, setup.shares_reference)
        module = CausalLM(self._weights, config.temperature, bool(config.gradient_checkpointing))
        self.engine = TrainingEngine(module, config.policy, config.dtype, ranks, config, config.updates_per_step)
        self.runner = LogprobRunner(module, self.engine, config.token_budget, setup.longest_sequence)
        self.fallback_reason = self.runner.fallback_reason
        self.sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, ranks.device)
        self.learner = Learner(self.runner, self.engine, config)
        self.weight_sender = WeightSender(self._weights, as_saved=config.rollout.engine == "vllm")

    def sample(self, prompts: Sequence[Prompt], samples: int, seed: SamplingSeed, parts: int) -> Iterator[list[Group]]:
        """Yield the groups of this rank's share of the prompts, in `parts`, in the order that they end.

        The model can be used for nothing else until the last part.
        """
        share = records.shard_prompts(list(enumerate(prompts)), self._ranks.size)[self._ranks.rank]
        with self.engine.gathered():
            groups = self.sampler.generate(share, samples, seed)
            for part in range(1, parts):
                count = len(share) * part // parts - len(share) * (part - 1) // parts
                yield records.join_shards([list(islice(groups, count))])
            last = records.join_shards([list(groups)])
        yield last

    def logprobs(self, groups: Sequence[Group], as_reference: bool = False) -> TokenLogprobs:
        """Compute this rank's share of the log-probs. A LoRA policy can also give those of its reference."""
        with with_initial_adapter(self._weights) if as_reference else nullcontext():
            return self.runner.logprobs(groups)

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.policy, folder, self._ranks.rank == 0, self._setup.stop_ids)


@dataclass(frozen=True)
class _Batch:
    """Some whole groups of a step, with their scores."""

    groups: Sequence[Group]
    scores: PerSample
    ref_logprobs: TokenLogprobs | None
    beta: float  # the step's, which with `target_kl` is not the config's
    trained: SampleMask  # false for a completion that `mask_truncated_completions` leaves out


class _Sums(NamedTuple):
    """Sums over each completion's tokens. They are 0 for a sample that was not run, so the ranks' shares add up."""

    tokens: PerSample
    logprob: PerSample
    kl: PerSample  # log pi_old - log pi_ref
    entropy: PerSample
    sampler_mismatch: PerSample
    weight: PerSample
    squared_weight: PerSample

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "_Sums":
        return cls(*np.zeros((len(cls._fields), *shape)))

    def record(self, microbatch: Microbatch, inputs: LossInputs) -> None:
        def summed(values: Tensor | None) -> Tensor:
            return old.new_zeros(len(old)) if values is None else masked_sum(values, inputs.mask)

        old, weights = inputs.old_logprobs, inputs.importance_weights
        sums = [
            inputs.mask.sum(dim=1, dtype=old.dtype),
            summed(inputs.logprobs.detach()),
            summed(None if inputs.ref_logprobs is None else old - inputs.ref_logprobs),
            summed(inputs.entropy),
            summed((old - inputs.sampler_logprobs).abs()),
            summed(weights),
            summed(weights.square()),
        ]
        for total, values in zip(self, torch.stack(sums).cpu().numpy(), strict=True):
            total[sample_index(microbatch)] = values


class Learner:
    """The RL training step on one rank: from groups, scores and reference log-probs to new weights.

    Every rank gets each part of the step whole, trains on its share, and reports the same output.
    """

    def __init__(self, runner: LogprobRunner, engine: TrainingEngine, config: RlooConfig) -> None:
        self._runner, self._engine, self._config = runner, engine, config
        self._loss = objective.LOSSES[config.loss_type]
        self._is_off_policy = bool(config.max_staleness) or config.rollout.engine == "vllm"
        self._parts: list[_Batch] = []
        self._part_sums: list[_Sums] = []
        self._losses: list[Tensor] = []  # of this rank's micro-batches since the last update

    def forward_backward(
        self,
        groups: Sequence[Group],
        scores: PerSample,
        ref_logprobs: TokenLogprobs | None,
        num_completions: int,
        beta: float,
    ) -> None:
        """Accumulate the gradient of some whole groups of a step of `num_completions`.

        A step of several updates needs all of its groups first, so there they only wait for `update`.
        """
        trained = records.ended(groups) if self._config.mask_truncated_completions else records.every_sample(groups)
        self._parts.append(batch := _Batch(groups, scores, ref_logprobs, beta, trained))
        if self._config.updates_per_step == 1:
            split = self._split_groups(batch)
            old = self._run_old_policy(batch, [split])[0] if split.any() else _Sums.zeros(split.shape)
            new = self._accumulate(batch, trained, num_completions, np.where(split, old.kl, np.nan))
            self._part_sums.append(_Sums(*np.where(split, old, new)))

    def update(self) -> TrainStepOutput:
        """Make the step's updates. Call it after the last `forward_backward`."""
        config, (batch, old) = self._config, self._join_parts()
        if old is not None:
            updates = [self._optimizer_step(batch, old, old, records.every_sample(batch.groups))]
        else:
            mini_batches = objective.mini_batches(batch.trained.shape, config.num_mini_batches)
            # The pass under pi_old is split as the updates will be, so each sample meets the same rank again, and the
            # first ratios are exactly 1 in any precision.
            old, old_logprobs = self._run_old_policy(batch, [batch.trained & part for part in mini_batches])
            updates = []
            for part in mini_batches * config.num_iterations:
                new = self._accumulate(batch, batch.trained & part, int(part.sum()), old.kl, old_logprobs)
                updates.append(self._optimizer_step(batch, old, new, part))
        metrics = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        kl = None if batch.ref_logprobs is None else old.kl
        return TrainStepOutput(self._scaled_advantages(batch, old)[1], metrics | self._token_metrics(batch, old), kl)

    def _accumulate(
        self, batch: _Batch, selected: SampleMask, size: int, kl: PerSample, old_logprobs: TokenLogprobs | None = None
    ) -> _Sums:
        """Accumulate the gradient of the selected samples' share in a mean loss over `size` completions.

        Where `kl` is NaN or there are no `old_logprobs`, the pass itself is under pi_old, and gives them.
        """
        sums = _Sums.zeros(selected.shape)
        for microbatch in self._runner.microbatches(batch.groups, selected):
            inputs = self._forward(batch, microbatch, old_logprobs)[0]
            sums.record(microbatch, inputs)
            advantages = objective.rloo_advantages(batch.scores, np.where(np.isnan(kl), sums.kl, kl), batch.beta)
            column = to_device(np.nan_to_num(advantages[sample_index(microbatch)])[:, None], inputs.mask.device)
            per_token = self._loss(replace(inputs, advantages=column.expand_as(inputs.mask)), self._config)
            if per_token.shape != inputs.mask.shape:  # broadcasting would count a sequence's loss once per token
                raise ValueError(f"A loss must have the shape {tuple(inputs.mask.shape)}: {tuple(per_token.shape)}")
            loss = masked_sum(per_token, inputs.mask).sum() / size
            self._engine.backward(loss.float())
            self._losses.append(loss.detach())
        return self._summed_over_ranks(sums)

    def _forward(
        self, batch: _Batch, microbatch: Microbatch, old_logprobs: TokenLogprobs | None
    ) -> tuple[LossInputs, LogprobOutput]:
        """Run one pass, and gather the loss's inputs. The advantages are still 0, since they may depend on the pass."""
        output = self._runner.forward(batch.groups, microbatch, entropy=old_logprobs is None)

        def aligned(logprobs: TokenLogprobs) -> Tensor:
            return output.align([logprobs[key] for key in output.keys])

        old = output.logprobs.detach() if old_logprobs is None else aligned(old_logprobs)
        completions = [batch.groups[part.group].completions[n] for part in microbatch for n in part.samples]
        sampler = output.align([completion.sampler_logprobs for completion in completions])
        weights = torch.ones_like(old)
        if self._is_off_policy:
            weights = objective.importance_weights(old, sampler, self._config.importance_cap)
        reference = None if batch.ref_logprobs is None else aligned(batch.ref_logprobs)
        entropy = output.entropy if old_logprobs is None else None
        inputs = LossInputs(
            output.logprobs, old, reference, sampler, weights, torch.zeros_like(old), entropy, output.mask
        )
        return inputs, output

    @torch.no_grad()
    def _run_old_policy(self, batch: _Batch, masks: Sequence[SampleMask]) -> tuple[_Sums, TokenLogprobs]:
        """Compute the sums under pi_old, and this rank's log-probs.

        Running out of memory splits no micro-batch here, since they must be rounded as the training passes are.
        """
        sums, logprobs = _Sums.zeros(batch.trained.shape), TokenLogprobs()
        for mask in masks:
            for microbatch in self._runner.microbatches(batch.groups, mask):
                inputs, output = self._forward(batch, microbatch, None)
                sums.record(microbatch, inputs)
                logprobs.update(output.to_host())
        return self._summed_over_ranks(sums), logprobs

    def _split_groups(self, batch: _Batch) -> SampleMask:
        """Mask the samples whose KL needs a separate pass: an advantage needs the KL of the whole group at once."""
        if batch.ref_logprobs is None:
            return np.zeros_like(batch.trained)
        slices = Counter(part.group for part in self._runner.slices(batch.groups, batch.trained))
        return batch.trained & np.array([[slices[group] > 1] for group in range(len(batch.groups))])

    def _join_parts(self) -> tuple[_Batch, _Sums | None]:
        """Join the parts into the whole step, with the sums of their passes if those have been made."""
        parts, sums, self._parts, self._part_sums = self._parts, self._part_sums, [], []
        joined = partial(records.in_step_order, [part.groups for part in parts])
        references = [part.ref_logprobs for part in parts if part.ref_logprobs is not None]
        batch = _Batch(
            records.join_shards(part.groups for part in parts),
            joined([part.scores for part in parts]),
            TokenLogprobs.join(references) if references else None,
            parts[0].beta,
            joined([part.trained for part in parts]),
        )
        return batch, _Sums(*map(joined, zip(*sums, strict=True))) if sums else None

    def _optimizer_step(self, batch: _Batch, old: _Sums, new: _Sums, part: SampleMask) -> dict[str, float]:
        scale, advantages = self._scaled_advantages(batch, old)
        update = self._engine.step(scale)
        share, self._losses = torch.stack(self._losses).sum().item(), []
        loss = scale * float(self._engine.ranks.sum(np.array([share]))[0])
        loss -= advantages[part & ~batch.trained].sum() / part.sum()  # TRL counts a masked completion at ratio 1
        clipped = objective.clip_metrics((new.logprob - old.logprob)[part], advantages[part], self._config)
        return {"loss": loss, **clipped, "grad_norm": update.grad_norm, "learning_rate": update.learning_rate}

    def _scaled_advantages(self, batch: _Batch, old: _Sums) -> tuple[float, PerSample]:
        advantages = objective.rloo_advantages(batch.scores, old.kl, batch.beta)
        scale = objective.normalising_scale(advantages) if self._config.normalize_advantages else 1.0
        return scale, scale * np.nan_to_num(advantages)

    def _token_metrics(self, batch: _Batch, old: _Sums) -> dict[str, float]:
        tokens, sequences = max(1, old.tokens.sum()), max(1, batch.trained.sum())
        metrics = {"entropy": old.entropy.sum() / tokens}
        metrics["sampling/sampling_logp_difference/mean"] = old.sampler_mismatch.sum() / tokens
        if self._is_off_policy:  # the effective sample size, (sum w)^2 / sum w^2, as a share of the tokens
            metrics["sampling/importance_ess"] = old.weight.sum() ** 2 / (old.squared_weight.sum() or 1) / tokens
        if batch.ref_logprobs is not None:
            metrics |= {"kl": old.kl.sum() / tokens, "kl_per_sequence": old.kl.sum() / sequences, "beta": batch.beta}
        return metrics

    def _summed_over_ranks(self, sums: _Sums) -> _Sums:
        return _Sums(*self._engine.ranks.sum(np.array(sums)))
