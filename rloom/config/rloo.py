"""The options of `rloom rloo`."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.generation import GeneratingConfig, PassSettings, RolloutRole
from rloom.config.schema import IdlingRole, OneOrMany, Role, TrainingConfig
from rloom.config.scoring import EvalRewardRoleSettings, EvalRewardSettings
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, NO_GRADIENT, Section

_BUSY_TOKENS = 4096


class ExplorationSettings(Section):
    """The sampling options that RLOO adds or restricts."""

    subject: ClassVar[str] = "Sampling"

    num_generations: int = 2
    """Completions per prompt; at least 2."""
    temperature: Annotated[float, AFFECTS_EVAL] = Field(1.0, gt=0)
    """The temperature, which divides the logits of the sampler, the policy and the reference model alike."""

    needs_a_baseline: ClassVar[bool] = True

    @field_validator("num_generations")
    @classmethod
    def _has_a_baseline(cls, count: int) -> int:
        if count < 2 and cls.needs_a_baseline:
            raise ValueError("Each completion is compared with the others of its prompt, so a group needs at least 2.")
        return count


class ObjectiveSettings(Section):
    """The options of the RLOO objective, and of the updates made from each rollout."""

    subject: ClassVar[str] = "RL"

    prompts_per_step: int = Field(8, ge=1)
    """Prompts in one rollout, over all workers."""
    beta: float = Field(0.05, ge=0)
    """Weight of the KL penalty. At 0 there is no reference model."""
    target_kl: float | None = Field(None, gt=0)
    """Adapt `beta` after each step, so that the KL summed over a completion nears this many nats."""
    target_kl_gain: float = Field(0.1, gt=0, le=2)
    """How fast `target_kl` adapts `beta`. One step changes `beta` by a fraction of at most a fifth of this value."""
    loss_type: str = "rloo"
    """The loss. `rloo` clips one probability ratio for each sequence."""
    epsilon: float = Field(0.2, gt=0)
    """The probability ratio is clipped below at 1 - epsilon."""
    epsilon_high: float | None = Field(None, gt=0)
    """The probability ratio is clipped above at 1 + epsilon_high. Unset: epsilon."""
    num_iterations: int = Field(1, ge=1)
    """The number of training passes over each rollout."""
    num_mini_batches: int = Field(1, ge=1)
    """The number of optimizer updates in each pass over a rollout."""
    mask_truncated_completions: bool = False
    """Give no gradient and no KL penalty to completions that did not end. Their scores stay in the baseline."""
    normalize_advantages: bool = False
    """Standardise the advantages over the step."""
    max_unscored_steps: Annotated[int, INCIDENTAL] = Field(5, ge=1)
    """Stop after this many steps in a row in which no scored completion could be trained on."""

    @model_validator(mode="after")
    def _has_a_beta_to_adapt(self) -> Self:
        if self.target_kl is not None and self.beta == 0:
            raise ValueError("`target_kl` scales `beta`, which is 0. Give it a start, such as `beta: 0.05`.")
        return self


class PromptSelectionSettings(Section):
    """The options for which prompts are drawn, and which of their groups are trained on."""

    subject: ClassVar[str] = "Prompts"

    dataset_weights: Annotated[list[Annotated[float, Field(gt=0)]] | None, OneOrMany] = None
    """Each source's share of the prompts, in the order of `dataset_name`. Unset: the sources are pooled."""
    dynamic_sampling: bool = False
    """Drop groups whose scores are all equal, and draw more prompts until `prompts_per_step` groups remain."""
    max_sampling_rounds: int = Field(4, ge=1)
    """The most rounds of sampling in a step with `dynamic_sampling`. It then trains on the groups that it has. With
    `rollout.tokens_per_step` there is one round, of at most this many times `prompts_per_step` prompts."""
    retire_pass_rate: float | None = Field(None, gt=0, le=1)
    """Stop drawing a prompt once this share of its group's completions has reached `pass_threshold`."""


class OverlapSettings(Section):
    """The options for sampling ahead of training, and for the importance weights that correct for it."""

    subject: ClassVar[str] = "RL"

    max_staleness: int = Field(0, ge=0)
    """The number of steps that sampling runs ahead of training. Above 0 it needs `rollout.workers`."""
    importance_cap: float = Field(2.0, ge=1)
    """The upper limit on importance weights. With stale samples, partial rollouts or vLLM, each token's gradient is
    weighted by the ratio of its probability under the policy to that under the sampler."""


class SampleLogSettings(Section):
    """The options for how many completions are evaluated and logged."""

    subject: ClassVar[str] = "Evaluation and output"

    max_eval_prompts: Annotated[int, NO_GRADIENT] = Field(256, ge=1)
    """Evaluate on at most this many of the held-out prompts. All jobs but `rloo` share them out among the sets."""
    num_generations_eval: Annotated[int, NO_GRADIENT, AFFECTS_EVAL] = Field(1, ge=1)
    """Completions per held-out prompt."""
    num_logged_groups: Annotated[int, NO_GRADIENT] = Field(32, ge=0)
    """The number of each step's groups to write to `completions.jsonl`."""
    log_completions: Annotated[bool, INCIDENTAL] = False
    """Also print `num_print_samples` completions every `logging_steps`."""


class ReferenceRole(IdlingRole):
    """The `reference.*` options: the model that the policy is measured against, and its workers."""

    workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=0)
    """The number of workers in the role. With 0, a LoRA policy's own base weights are the reference. Unset: 0 with
    LoRA, otherwise fitted to the cluster."""
    model_name_or_path: str | None = None
    """The reference model, which must have the policy's vocabulary. Unset: the policy as it was at step 0."""


class SamplerRole(RolloutRole):
    """The `rollout.*` options of RLOO, which may have dedicated samplers."""

    workers: Annotated[int, INCIDENTAL] = Field(0, ge=0)
    """The number of dedicated samplers, at most one to a GPU. With 0, the policy's workers sample; or with vLLM, the
    number is fitted to the cluster."""
    gpus_per_worker: Annotated[float | None, INCIDENTAL] = Field(None, ge=0, le=1)
    """A worker's share of a GPU; 0 puts the role on the CPU. Unset: fitted to the cluster."""
    stream_parts: Annotated[int, INCIDENTAL] = Field(4, ge=1)
    """Samplers stream a step's groups in up to this many parts, as they finish. 1 turns streaming off."""
    tokens_per_step: int | None = Field(None, ge=1)
    """Partial rollouts: a step adds at most this many tokens to each completion, and trains on the groups that have
    ended. The others go on in the next step. Unset: each step waits for all of its completions."""
    sleep: Annotated[bool | None, INCIDENTAL] = None
    """Make vLLM release its GPU memory between rollouts, so sampling does not overlap with training. Unset: on if vLLM
    shares a GPU and `max_staleness` is 0."""
    weight_sync: Annotated[Literal["auto", "host"], INCIDENTAL] = "auto"
    """How weights reach dedicated samplers. `auto` uses NCCL and CUDA IPC where it can, and `host` always goes through
    host memory. At a `max_staleness` above 1 they go through Ray's object store."""

    @model_validator(mode="after")
    def _suits_the_engine(self) -> Self:
        if self.workers % self.tensor_parallel_size and self.engine == "vllm":
            raise ValueError(
                f"{self.workers} workers do not make whole engines of {self.tensor_parallel_size}. "
                "Make `rollout.workers` a multiple of `rollout.tensor_parallel_size`."
            )
        return self

    @field_validator("gpus_per_worker", mode="before")
    @classmethod
    def _one_gpu_at_most(cls, share: Any) -> Any:
        if str(share).isdigit() and int(share) > 1:
            raise ValueError(f"A worker has one GPU at most. For vLLM, set `rollout.tensor_parallel_size: {share}`.")
        return share

    @property
    def dedicated(self) -> bool:
        """Whether sampling has workers of its own, as vLLM always does."""
        return bool(self.workers) or self.engine == "vllm"

    def sleeps(self, shares_gpus: bool, max_staleness: int) -> bool:
        """Whether vLLM releases its GPU memory between rollouts."""
        return self.engine == "vllm" and (shares_gpus and not max_staleness if self.sleep is None else self.sleep)


class LayoutSettings(Section):
    """The policy, reference and rollout roles of RLOO."""

    subject: ClassVar[str] = "Roles"

    policy: Role = Role()
    reference: ReferenceRole = ReferenceRole()
    rollout: SamplerRole = SamplerRole()


class RlooConfig(
    EvalRewardRoleSettings,
    LayoutSettings,
    EvalRewardSettings,
    SampleLogSettings,
    OverlapSettings,
    PromptSelectionSettings,
    PassSettings,
    ObjectiveSettings,
    ExplorationSettings,
    GeneratingConfig,
    TrainingConfig,
):
    """The settings of `rloom rloo`."""

    command: ClassVar[str] = "rloo"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name prompts.jsonl "
        "--reward_model_name_or_path runs/reward/final --num_generations 4"
    )
    common_keys: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "dataset_name", "reward_funcs", "reward_model_name_or_path", "output_dir"),
        *("learning_rate", "prompts_per_step", "num_generations", "max_completion_length", "beta", "max_steps"),
        *("eval_steps", "use_peft"),
    )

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
    def _each_source_has_a_weight(self) -> Self:
        sources = len(self.dataset_name) if isinstance(self.dataset_name, list) else 1
        if self.dataset_weights and self.dataset_name is not None and len(self.dataset_weights) != sources:
            raise ValueError(
                f"`dataset_weights` has {len(self.dataset_weights)} entries, and `dataset_name` {sources}."
            )
        return self

    @model_validator(mode="after")
    def _eval_rewards_have_evaluations(self) -> Self:
        if self.has_eval_rewards and self.eval_steps == 0:
            raise ValueError("Held-out rewards score evaluations, and `eval_steps` is 0. Raise it, or remove them.")
        return self

    @model_validator(mode="after")
    def _someone_can_run_ahead(self) -> Self:
        if self.max_staleness and not self.rollout.dedicated:
            raise ValueError("Only dedicated samplers can run ahead. Set `rollout.workers`, or `max_staleness: 0`.")
        if self.max_staleness and self.rollout.sleep:
            raise ValueError("A sleeping sampler cannot run ahead. Set `rollout.sleep: false`, or `max_staleness: 0`.")
        return self

    @model_validator(mode="after")
    def _vllm_has_the_same_weights(self) -> Self:
        if self.rollout.engine == "vllm" and self.quantization:
            raise ValueError("vLLM would not sample from the quantised weights. Use `rollout.engine: native`.")
        return self

    @property
    def kl_coef(self) -> float:
        """The weight of the KL to the reference. Distillation has none, and its `beta` means something else."""
        return self.beta

    @property
    def has_reference(self) -> bool:
        return self.beta > 0

    @property
    def updates_per_step(self) -> int:
        return self.num_iterations * self.num_mini_batches

    @property
    def has_stale_samples(self) -> bool:
        """Whether a step may train on tokens that older weights drew."""
        return bool(self.max_staleness or self.rollout.tokens_per_step)

    @property
    def stores_weights(self) -> bool:
        """Whether the policy leaves its weights in Ray's object store, since its samplers need them only later."""
        return self.max_staleness > 1

    @property
    def steps_per_completion(self) -> int:
        """The number of steps that the longest completion is sampled in."""
        return math.ceil(self.max_completion_length / (self.rollout.tokens_per_step or self.max_completion_length))

    @property
    def max_groups_sampled(self) -> int:
        """The most groups in one rollout, with those that earlier steps carry into it."""
        replaces_flat_groups = self.dynamic_sampling and self.rollout.tokens_per_step
        started = self.prompts_per_step * (self.max_sampling_rounds if replaces_flat_groups else 1)
        return started * self.steps_per_completion

    def colocated_stream_parts(self, policy_workers: int, longest: int) -> int:
        """The number of parts that a step streams in, when the policy samples and rewards have devices of their own.

        Each part is trained on by itself, so it must be able to give every rank a pass that keeps a GPU busy.
        """
        groups = math.ceil(self.prompts_per_step / policy_workers)
        tokens = groups * (longest + (self.num_generations - 1) * self.max_completion_length)
        return max(1, min(self.rollout.stream_parts, groups, tokens // min(self.token_budget, _BUSY_TOKENS)))
