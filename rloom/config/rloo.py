"""The options of `rloom rloo`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.generating import GeneratingConfig, RolloutRole
from rloom.config.schema import (
    INCIDENTAL,
    FrozenRole,
    Role,
    Section,
    TrainingConfig,
)


class ExplorationSettings(Section):
    """Sampling"""

    num_generations: int = 2
    """Completions per prompt; at least 2."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits of sampler, policy and reference alike."""

    @field_validator("num_generations")
    @classmethod
    def _has_a_baseline(cls, count: int) -> int:
        if count < 2:
            raise ValueError("RLOO compares each completion with the others of its prompt, so it needs at least 2.")
        return count


class ObjectiveSettings(Section):
    """RLOO"""

    prompts_per_step: int = Field(8, ge=1)
    """Prompts in one rollout, over all workers."""
    beta: float = Field(0.05, ge=0)
    """Weight of the KL penalty. At 0 there is no reference."""
    epsilon: float = Field(0.2, gt=0)
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: float | None = Field(None, gt=0)
    """The ratio is clipped above at 1 + epsilon_high. Unset: epsilon."""
    num_iterations: int = Field(1, ge=1)
    """Passes over each rollout."""
    num_mini_batches: int = Field(1, ge=1)
    """Updates in each pass."""
    mask_truncated_completions: bool = False
    """Give no gradient and no KL penalty to completions that did not end. Their scores stay in the baseline."""
    normalize_advantages: bool = False
    """Standardise the advantages over the step."""


class OverlapSettings(Section):
    """RLOO"""

    max_staleness: int = Field(0, ge=0)
    """Steps that sampling runs ahead of training. Above 0 it needs `rollout.workers`."""
    importance_cap: float = Field(2.0, ge=1)
    """With stale samples, a token's gradient weighs its probability over the sampler's, and at most this."""


class SampleLogSettings(Section):
    """Evaluation and output"""

    max_eval_prompts: int = Field(256, ge=1)
    """Evaluate on at most this many of the held-out prompts."""
    num_generations_eval: int = Field(1, ge=1)
    """Completions per held-out prompt."""
    num_logged_groups: int = Field(32, ge=0)
    """Groups of each step to write to `completions.jsonl`."""


class ReferenceRole(FrozenRole):
    workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=0)
    """Actors in the role; 0 uses a LoRA policy's own base weights. Unset: 0 with LoRA, else fitted."""
    model_name_or_path: str | None = None
    """The reference, if not the policy as it was at step 0. It must have the policy's vocabulary."""


class SamplerRole(RolloutRole):
    workers: Annotated[int, INCIDENTAL] = Field(0, ge=0)
    """Dedicated samplers, each with a whole copy of the policy. With 0, the policy's workers sample."""
    gpus_per_worker: Annotated[float | None, INCIDENTAL] = Field(None, ge=0, le=1)
    """A worker's share of a GPU; 0 puts the role on the CPU. Unset: fitted to the cluster."""
    stream_parts: Annotated[int, INCIDENTAL] = Field(4, ge=1)
    """Dedicated samplers hand on a step in up to this many parts, as its groups finish. 1 is no streaming."""


class LayoutSettings(Section):
    """Roles"""

    policy: Role = Role()
    reference: ReferenceRole = ReferenceRole()
    rollout: SamplerRole = SamplerRole()


class RlooConfig(
    LayoutSettings,
    SampleLogSettings,
    OverlapSettings,
    ObjectiveSettings,
    ExplorationSettings,
    GeneratingConfig,
    TrainingConfig,
):
    """The settings of `rloom rloo`."""

    command: ClassVar[str] = "rloo"

    @model_validator(mode="after")
    def _mini_batches_fit(self) -> Self:
        completions = self.prompts_per_step * self.num_generations
        if self.num_mini_batches > completions:
            raise ValueError(
                f"A step's {completions} completions cannot fill {self.num_mini_batches} mini-batches. "
                "Lower `num_mini_batches` or raise `prompts_per_step`."
            )
        return self

    @model_validator(mode="after")
    def _someone_can_run_ahead(self) -> Self:
        if self.max_staleness and not self.rollout.workers:
            raise ValueError("Only dedicated samplers can run ahead. Set `rollout.workers`, or `max_staleness: 0`.")
        return self

    @property
    def updates_per_step(self) -> int:
        return self.num_iterations * self.num_mini_batches
