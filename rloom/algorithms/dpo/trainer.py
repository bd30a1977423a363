"""DPO on one rank, without Ray."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rloom import records
from rloom.algorithms.dpo.dataset import as_groups
from rloom.algorithms.dpo.objective import ResponseSums, dpo_loss, dpo_metrics
from rloom.algorithms.preferences.pairs import Pairs, Values
from rloom.algorithms.reference import ReferenceSetup
from rloom.algorithms.supervised import SupervisedSetup
from rloom.config.dpo import DpoConfig
from rloom.engine.dispatch import Microbatch, sample_index
from rloom.engine.engine import TrainingEngine
from rloom.engine.ranks import Ranks, to_device
from rloom.models.causal import CausalLM
from rloom.models.dropout import LoraDropout
from rloom.models.export import export
from rloom.models.head_columns import LogitStatistics
from rloom.models.loading import load_policy, loading_causal, with_initial_adapter
from rloom.models.logprobs import LogprobOutput, LogprobRunner
from rloom.models.router import RouterLoss
from rloom.models.spec import ModelSpec
from rloom.records import Group, Ranking, TokenLogprobs


@dataclass(frozen=True, kw_only=True)
class Setup(SupervisedSetup):
    """The setup of the workers of `rloom dpo`."""

    config: DpoConfig
    reference: ModelSpec | None  # None if a LoRA policy stands in

    def for_reference(self, config: DpoConfig) -> ReferenceSetup:
        """`config` is resolved for the workers' devices. On the policy's own, a reference is sharded if that is."""
        assert self.reference is not None
        role = config.reference
        if config.precompute_ref_log_probs:
            sharded = role.offloads_parameters or config.policy.zero_stage == 3
            stage = 3 * sharded if role.zero_stage is None else role.zero_stage
            role = role.model_copy(update={"zero_stage": stage, "workers": config.policy.workers})
        return ReferenceSetup(self.reference, config, role, config.token_budget, self.longest_text)


@dataclass(frozen=True, slots=True)
class Preference:
    """A row, with the reference's log-prob of each response. Without those, a LoRA policy computes them."""

    ranking: Ranking
    ref_logps: Values | None = None


class DpoTrainer:
    """One rank's share of the policy."""

    def __init__(self, setup: SupervisedSetup, ranks: Ranks) -> None:
        assert isinstance(setup, Setup)
        self._setup, self._config, self._ranks = setup, (config := setup.config), ranks
        with loading_causal(setup.model, config, config.policy, ranks):
            self._weights = load_policy(setup.model, config, ranks.device, config.seed, setup.reference is None)
        self._dropout = LoraDropout(self._weights, config.lora_dropout, config.seed, setup.longest_text)
        module = CausalLM(self._weights, temperature=1.0, checkpointing=bool(config.gradient_checkpointing))
        self.engine = TrainingEngine(module, config.policy, config.dtype, ranks, config)
        self.runner = LogprobRunner(module, self.engine, config.token_budget, setup.longest_text)
        self.fallback_reason = self.runner.fallback_reason
        self.warnings: Sequence[str] = ()
        self._router = RouterLoss(module) if config.router_aux_loss_coef else None
        if self._router:
            self._router.check(self.engine, ranks.device)

    def train_step(self, rows: Sequence[Preference]) -> dict[str, float]:
        """Make one update. Every rank gets the whole step, works on its share, and returns the same metrics.

        Each micro-batch takes the gradient of the whole step's loss with respect to its own log-probs. That depends
        only on those of the same rows, which are in the micro-batch too or were measured beforehand.
        """
        config, device, rankings = self._config, self._ranks.device, [row.ranking for row in rows]
        groups, pairs, sums = as_groups(rankings), Pairs.of(rankings), _no_sums(rankings)
        ref_logps, lengths = (
            self._ranks.sum(self._share_of_reference(rows, groups)),
            _flat(groups, records.lengths(groups)),
        )
        reference, sizes = to_device(ref_logps, device), to_device(lengths, device)
        aux_losses = [torch.zeros((), dtype=torch.float64, device=device)]
        with self._dropout.in_step(self.engine.updates):
            known = to_device(self._of_split_rows(groups), device)
            for microbatch in self.runner.microbatches(groups):
                output, numbers = self._forward(groups, microbatch, sums, self._router)
                logps = known.index_copy(0, to_device(numbers, device), output.logprobs.sum(dim=1))
                loss = dpo_loss(logps, reference, sizes, pairs, config)
                if output.router_losses is not None and config.router_aux_loss_coef:
                    aux_losses.append((aux_loss := output.router_losses.sum() / len(lengths)).detach())
                    loss = loss + config.router_aux_loss_coef * aux_loss
                self.engine.backward(loss.float())
        update = self.engine.step()

        metrics = dpo_metrics(ResponseSums(*np.vstack([self._ranks.sum(sums), ref_logps])), pairs, config)
        if config.router_aux_loss_coef:
            metrics["aux_loss"] = float(self._ranks.sum(np.array([torch.stack(aux_losses).sum().item()]))[0])
            metrics["loss"] += config.router_aux_loss_coef * metrics["aux_loss"]
        tokens = sum(len(text.token_ids) for ranking in rankings for text in ranking.texts)
        return metrics | {"grad_norm": update.grad_norm, "learning_rate": update.learning_rate, "tokens": tokens}

    @torch.no_grad()
    def eval_step(self, rows: Sequence[Preference]) -> NDArray[np.float64]:
        """Return this rank's share of the fields of `ResponseSums`, as [fields, responses]."""
        rankings = [row.ranking for row in rows]
        groups, sums = as_groups(rankings), _no_sums(rankings)
        for microbatch in self.runner.microbatches(groups):
            self._forward(groups, microbatch, sums)
        return np.vstack([sums, self._share_of_reference(rows, groups)])

    def export(self, folder: Path) -> None:
        export(self._weights, self._setup.model, folder, self._ranks.rank == 0, self._setup.stop_ids)

    def _forward(
        self, groups: Sequence[Group], microbatch: Microbatch, sums: Values, router: RouterLoss | None = None
    ) -> tuple[LogprobOutput, NDArray[np.int64]]:
        """Run a pass and enter its responses in `sums`. Returns its output, and the numbers of those responses."""
        output = self.runner.forward(microbatch, True, router, LogitStatistics())
        firsts = np.cumsum([0, *(len(group.completions) for group in groups)])
        owners, samples = sample_index(microbatch)
        numbers = firsts[owners] + np.array(samples, np.int64)
        with torch.no_grad():
            per_token: list[Tensor] = [
                output.logprobs,
                output.mask,
                output.entropy,
                *map(output.spread, output.columns.T),
            ]
            sums[:, numbers] = torch.stack([values.sum(dim=1).double() for values in per_token]).cpu().numpy()
        return output, numbers

    def _share_of_reference(self, rows: Sequence[Preference], groups: Sequence[Group]) -> Values:
        if given := [row.ref_logps for row in rows if row.ref_logps is not None]:
            return np.concatenate(given) * (self._ranks.rank == 0)
        with with_initial_adapter(self._weights):
            return response_logps(self.runner.logprobs(groups), groups)

    def _of_split_rows(self, groups: Sequence[Group]) -> Values:
        """Return the log-probs of the rows that are too large for one micro-batch, and 0 for the others."""
        real = records.every_sample(groups)
        slices = Counter(part.group for part in self.runner.dispatcher.slices(groups, real))
        split = real & np.array([[slices[number] > 1] for number in range(len(groups))])
        if not split.any():
            return np.zeros(real.sum())
        return self._ranks.sum(response_logps(self.runner.run(self.runner.microbatches(groups, split)), groups))


def response_logps(logprobs: TokenLogprobs, groups: Sequence[Group]) -> Values:
    """Sum the log-probs of each response, through all rows. One that they lack gets 0."""
    return _flat(groups, logprobs.sums(groups))


def _flat(groups: Sequence[Group], table: NDArray[np.generic]) -> Values:
    return table[records.every_sample(groups)].astype(np.float64)


def _no_sums(rankings: Sequence[Ranking]) -> Values:
    """Return zeros for all fields of `ResponseSums` but the reference's."""
    return np.zeros((len(fields(ResponseSums)) - 1, sum(len(ranking.texts) for ranking in rankings)))
