"""The options of `rloom distill`, which is the RL job with a teacher on the reference role."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from rloom.config.grpo import GrpoConfig
from rloom.config.schema import IdlingRole, WeightSettings
from rloom.config.section import AFFECTS_EVAL, NO_GRADIENT, Section

_NEED_REWARDS = (
    *("dynamic_sampling", "retire_pass_rate", "missing_eos_penalty", "reward_clip_range"),
    *("advantage_func", "scale_rewards", "multi_objective_aggregation"),
)


class TeacherRole(IdlingRole):
    """The `reference.*` options of distillation: the teacher's workers and its quantisation."""

    load_in_8bit: bool = False
    """Quantise the teacher's weights to int8."""
    load_in_4bit: bool = False
    """Quantise the teacher's weights to NF4."""

    @model_validator(mode="after")
    def _one_quantisation(self) -> Self:
        if self.load_in_8bit and self.load_in_4bit:
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return self


class DistillSettings(Section):
    """The options for the teacher, and for the loss that draws the student towards it."""

    subject: ClassVar[str] = "Distillation"

    teacher_model_name_or_path: Annotated[str, AFFECTS_EVAL] = Field(min_length=1)
    """The teacher: a model or a LoRA adapter with the student's vocabulary."""
    teacher_model_revision: Annotated[str | None, AFFECTS_EVAL] = None
    """The teacher's Hub branch, tag or commit."""
    distill_top_k: int | None = Field(None, ge=1)
    """Match the whole distribution at each token, over this many of the teacher's likeliest tokens and one lumped rest.
    Unset: learn from the teacher's log-prob of the sampled token alone."""
    distill_weight: float = Field(1.0, gt=0)
    """Weight of the teacher's term beside that of the rewards."""
    beta: float = Field(1.0, ge=0, le=1)
    """With `distill_top_k`, the generalised Jensen-Shannon divergence: 0 is the forward KL, and 1 the reverse KL."""


class DistillSamplingSettings(Section):
    """The numbers of completions. A teacher needs no group."""

    subject: ClassVar[str] = "Sampling"

    num_generations: int = Field(1, ge=1)
    """Completions per prompt. Unset: 8 with `reward_funcs` or a reward model, which need at least 2."""
    num_generations_eval: Annotated[int, NO_GRADIENT, AFFECTS_EVAL] = Field(1, ge=1)
    """Completions per held-out prompt. Unset: `num_generations`."""


class TeacherRoleSettings(Section):
    """The teacher's role."""

    subject: ClassVar[str] = "Roles"

    reference: TeacherRole = TeacherRole()


class DistillConfig(TeacherRoleSettings, DistillSettings, DistillSamplingSettings, GrpoConfig):
    """The settings of `rloom distill`."""

    command: ClassVar[str] = "distill"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name prompts.jsonl "
        "--teacher_model_name_or_path Qwen/Qwen2.5-7B-Instruct"
    )
    common_keys: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "teacher_model_name_or_path", "dataset_name", "output_dir", "distill_top_k"),
        *("learning_rate", "prompts_per_step", "max_completion_length", "max_steps", "eval_steps", "use_peft"),
    )
    needs_a_baseline: ClassVar[bool] = False

    @property
    def kl_coef(self) -> float:
        return 0.0

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def is_proportional_to_advantages(self) -> bool:
        return False

    @property
    def teacher_weights(self) -> WeightSettings:
        """How the teacher loads: as the student does, but with its own quantisation."""
        return self.model_copy(update=self.reference.model_dump(include={"load_in_8bit", "load_in_4bit"}))

    def check_rewards(self, has_any: bool) -> None:
        """Refuse rewards without groups to compare them in, and the keys of rewards without any."""
        if has_any and self.num_generations < 2:
            raise ValueError(
                "A reward compares the completions of one prompt, so set `num_generations` to 2 or more. To watch a "
                "reward without training on it, name it in `eval_reward_funcs`."
            )
        stated = [key for key in _NEED_REWARDS if getattr(self, key) != type(self).model_fields[key].default]
        if stated and not has_any:
            raise ValueError(f"`{stated[0]}` acts on rewards, and there are none. Remove it, or set `reward_funcs`.")

    def _check_there_is_a_reward(self) -> None:
        if self.reward_count or not self.environment_factory:  # an environment's own reward shows once it is imported
            self.check_rewards(bool(self.reward_count))

    @model_validator(mode="after")
    def _the_form_reads_its_keys(self) -> Self:
        if self.beta != 1 and self.distill_top_k is None:
            raise ValueError(
                f"The sampled token estimates only the reverse KL, which is `beta: 1`. For `beta: {self.beta:g}`, set "
                "`distill_top_k`, such as 32."
            )
        if self.target_kl is not None:
            raise ValueError("`target_kl` adapts a KL penalty, and distillation has none. Remove it.")
        return self
