"""On-policy distillation: the student samples, and a teacher on the reference role scores the same tokens.

From the sampled token, A = the rewards' advantage + distill_weight * (log teacher - log pi_old), in GRPO's loss. With
`distill_top_k`, the loss gains distill_weight * the divergence of the two distributions at each token instead.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rloom.algorithms.rl.batch import Batch
from rloom.algorithms.rl.grpo import GrpoObjective
from rloom.algorithms.rl.objective import LossInputs, Objective
from rloom.config.distill import DistillConfig
from rloom.config.grpo import GrpoConfig
from rloom.config.rloo import RlooConfig
from rloom.data.tokenization import load_tokenizer
from rloom.engine.dispatch import Microbatch
from rloom.engine.ranks import to_device
from rloom.errors import UserError
from rloom.models.head_columns import LumpedColumns, TopKColumns
from rloom.models.logprobs import LogprobOutput
from rloom.models.quantization import check_quantization
from rloom.models.spec import ModelSpec, find_causal, vocabulary_size
from rloom.records import LEAST_LOGPROB, PerSample, SampleMask

log = logging.getLogger(__name__)

_MUCH_TRAFFIC = 2**32  # bytes a step


def generalised_jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Compute the divergence of two distributions, from their [tokens, outcomes] log-probs (Agarwal et al. 2024).

    It is KL(teacher | student) at beta = 0, and KL(student | teacher) at 1. In between, with the mixture
    M = beta teacher + (1 - beta) student, it is beta KL(teacher | M) + (1 - beta) KL(student | M).
    """

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(dim=-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


class DistillObjective(GrpoObjective):
    """The objective of `rloom distill`: GRPO's, with the teacher in the advantage or as a term of its own."""

    config: DistillConfig

    def columns(self, microbatch: Microbatch, device: torch.device) -> LumpedColumns | None:
        ids = [top_k.ids for part in microbatch for top_k in part.teacher_top_k]
        return LumpedColumns(to_device(np.concatenate(ids), device).long()) if ids else None

    def with_teacher(self, inputs: LossInputs, output: LogprobOutput, microbatch: Microbatch) -> LossInputs:
        assert inputs.ref_logprobs is not None
        config = self.config
        if config.distill_top_k is None or not microbatch:
            advantages = config.distill_weight * (inputs.ref_logprobs - inputs.old_logprobs)
            return replace(inputs, advantages=inputs.advantages + advantages)
        tables = [top_k.logprobs for part in microbatch for top_k in part.teacher_top_k]
        student, teacher = map(_with_some_rest, (output.columns, to_device(np.concatenate(tables), inputs.mask.device)))
        return replace(inputs, divergence=output.spread(generalised_jsd(student, teacher, config.beta)))

    def policy_losses(self, inputs: LossInputs) -> Tensor:
        losses = super().policy_losses(inputs)
        return losses if inputs.divergence is None else losses + self.config.distill_weight * inputs.divergence

    def update_metrics(
        self, batch: Batch, part: SampleMask, log_ratio: PerSample, advantages: PerSample, sums: Mapping[str, PerSample]
    ) -> dict[str, float]:
        """Leave out GRPO's `kl`, so that it is the mean of log pi_old - log teacher, as in an evaluation."""
        metrics = super().update_metrics(batch, part, log_ratio, advantages, sums)
        return {name: value for name, value in metrics.items() if name != "kl"}


def objective_of(config: RlooConfig, loss_sources: Mapping[str, bytes] | None = None) -> Objective:
    """Return the objective of any RL job."""
    if isinstance(config, DistillConfig):
        return DistillObjective(config, loss_sources)
    return GrpoObjective(config, loss_sources) if isinstance(config, GrpoConfig) else Objective(config)


def find_teacher(config: DistillConfig, student: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSpec:
    """Look the teacher up, and refuse it unless each id stands for the student's token. Padded rows may differ."""
    name, trusts = config.teacher_model_name_or_path, config.trust_remote_code
    teacher = find_causal(name, "teacher_model_name_or_path", config.teacher_model_revision, trusts)
    ours, sizes = tokenizer.get_vocab(), (vocabulary_size(student), vocabulary_size(teacher))
    try:
        theirs = load_tokenizer(teacher.tokenizer_places, trusts).get_vocab()
    except UserError as error:
        raise UserError(f"The teacher's vocabulary cannot be compared with the student's. {error}") from None
    # A token without an embedding, such as a pad token that was added later, is never read or drawn.
    ours, theirs = (
        {token: n for token, n in own.items() if n < size} for own, size in zip((ours, theirs), sizes, strict=True)
    )
    if differing := sorted((n, token) for token, n in ours.items() ^ theirs.items()):
        token = differing[0][1]
        raise UserError(
            f"The teacher {teacher.name} has another vocabulary than the student: {token!r} is "
            f"{_described(ours.get(token))} in the student's, and {_described(theirs.get(token))} in the teacher's. "
            "Take a teacher of the student's family, or have it write answers (`rloom sample`) for `rloom sft`."
        )
    return teacher


def teacher_top_k(config: DistillConfig, student: ModelSpec, teacher: ModelSpec) -> TopKColumns | None:
    """Say which of its tokens the teacher reports. They must be ids that both models have."""
    vocabulary = min(vocabulary_size(student), vocabulary_size(teacher))
    return TopKColumns(min(config.distill_top_k, vocabulary), vocabulary) if config.distill_top_k else None


def check_distillation(
    config: DistillConfig, student: ModelSpec, teacher: ModelSpec, has_environment_reward: bool
) -> None:
    """Check what only the models and the environments can tell."""
    check_quantization(config.teacher_weights.quantization, [config.reference])
    try:
        config.check_rewards(bool(config.reward_count or has_environment_reward))
    except ValueError as error:
        raise UserError(str(error)) from None
    top_k = teacher_top_k(config, student, teacher)
    tokens = config.prompts_per_step * config.num_generations * config.max_completion_length
    if top_k and (size := 8 * top_k.k * tokens) > _MUCH_TRAFFIC:
        log.warning(
            "The teacher's top %d tokens may take %.0f GiB a step, which pass through the coordinator's memory. "
            "Lower `distill_top_k`.",
            *(top_k.k, size / 2**30),
        )


def _with_some_rest(logprobs: Tensor) -> Tensor:
    """Keep the lumped rest above 0. It may be empty for one model only, where their padded rows differ."""
    return torch.column_stack([logprobs[:, :-1], logprobs[:, -1].clamp(min=LEAST_LOGPROB)]).double()


def _described(token_id: int | None) -> str:
    return "missing" if token_id is None else f"the id {token_id}"
