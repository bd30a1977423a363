"""The options of `rloom rloo`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.schema import Dtype, FrozenRole, InputStyle, JobConfig, OneOrMany, Role, Section


class PromptSettings(Section):
    """Prompts"""

    prompt_template: str | None = None
    """Text around each prompt, with `{}` for the prompt. Only the policy sees it."""
    max_prompt_length: int | None = Field(None, ge=1)
    """Skip prompts of more tokens. Unset: what the context leaves beside a whole completion."""
    max_length: int | None = Field(None, ge=2)
    """Limit on prompt plus completion, in tokens. Unset: the model's context."""

    @field_validator("prompt_template")
    @classmethod
    def _has_a_slot(cls, template: str | None) -> str | None:
        if template is not None and template.count("{}") != 1:
            raise ValueError("It must hold `{}` exactly once, where the prompt goes.")
        return template


class RewardFactory(Section):
    name: str
    kwargs: dict[str, Any] = {}


RewardFunc = str | RewardFactory | Callable[..., Any]


class RewardSettings(Section):
    """Rewards"""

    reward_model_name_or_path: str | None = None
    """A sequence-classification model, or a LoRA adapter of one."""
    reward_label: str | None = None
    """Score with this class's probability (a name or an index). Needed with several classes."""
    reward_input: InputStyle = "auto"
    """How the reward model reads prompt and completion."""
    reward_append_eos: bool = False
    """With `concat`, close a completion that ended with the reward model's EOS token."""
    reward_max_length: int | None = Field(None, ge=8)
    """The reward model's input limit, in tokens; the oldest context is cut. Unset: as trained, or its context."""
    reward_standardize: bool = False
    """Subtract the mean score that `rloom reward` recorded with the model, and divide by the recorded spread."""
    reward_funcs: Annotated[list[RewardFunc], OneOrMany] = []
    """Functions with TRL's signature: `file.py:name`, `module:name`, or `{name, kwargs}` for a factory."""
    reward_weights: Annotated[list[float] | None, OneOrMany] = None
    """One weight per reward, the reward model's first. Unset: all 1."""
    reward_func_workers: int | None = Field(None, ge=1)
    """CPU actors that run the functions. Unset: one per core, up to 8."""
    reward_timeout: float = Field(300, gt=0)
    """Seconds that one call of a function may take."""

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        count = (self.reward_model_name_or_path is not None) + len(self.reward_funcs)
        if count == 0:
            raise ValueError("There is no reward. Set `reward_model_name_or_path`, `reward_funcs`, or both.")
        if self.reward_weights is not None and len(self.reward_weights) != count:
            raise ValueError(
                f"`reward_weights` has {len(self.reward_weights)} entries for {count} rewards. "
                "Give one for each, the reward model's first."
            )
        return self


class SamplingSettings(Section):
    """Sampling"""

    num_generations: int = 2
    """Completions per prompt; at least 2."""
    max_completion_length: int = Field(512, ge=1)
    """Limit on a completion, in tokens."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits of sampler, policy and reference alike."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Below 1, samples no longer follow the policy."""
    top_k: int = Field(0, ge=0)
    """Sample among the k likeliest tokens; 0 is off. Above 0, samples no longer follow the policy."""
    stop_token: Annotated[list[str], OneOrMany] = ["eos"]
    """Tokens that end a completion. `eos` stands for all of the model's end-of-text and end-of-turn tokens."""
    stop_token_id: Annotated[list[int], OneOrMany] = []
    """More such tokens, by id."""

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
    missing_eos_penalty: float | None = Field(None, ge=0)
    """Subtracted from the score of a completion that did not end."""
    mask_truncated_completions: bool = False
    """Give no gradient and no KL penalty to completions that did not end. Their scores stay in the baseline."""
    normalize_advantages: bool = False
    """Standardise the advantages over the step."""
    reward_clip_range: tuple[float, float] | None = None
    """Clamp the weighted sum of the rewards to this minimum and maximum."""

    @field_validator("reward_clip_range")
    @classmethod
    def _ascending(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds is not None and bounds[0] >= bounds[1]:
            raise ValueError("Give the minimum first, then a larger maximum.")
        return bounds


class SampleLogSettings(Section):
    """Evaluation and output"""

    max_eval_prompts: int = Field(256, ge=1)
    """Evaluate on at most this many of the held-out prompts."""
    num_generations_eval: int = Field(1, ge=1)
    """Completions per held-out prompt."""
    num_logged_groups: int = Field(32, ge=0)
    """Groups of each step to write to `completions.jsonl`."""


class ReferenceRole(FrozenRole):
    workers: int | None = Field(None, ge=0)
    """Actors in the role; 0 uses a LoRA policy's own base weights. Unset: 0 with LoRA, else fitted."""
    model_name_or_path: str | None = None
    """The reference, if not the policy as it was at step 0. It must have the policy's vocabulary."""


class RewardRole(FrozenRole):
    dtype: Dtype = "auto"
    """The reward model's precision. `auto` is the run's `dtype` on a GPU and float32 on the CPU."""


class RolloutRole(Section):
    max_batch_size: int = Field(128, ge=1)
    """Sequences that one worker decodes together, in whole groups."""


class LayoutSettings(Section):
    """Roles"""

    placement: Literal["auto", "separate", "colocated"] = "auto"
    """Whether roles get GPUs of their own or share them. `auto` separates them where there are enough."""
    policy: Role = Role()
    reference: ReferenceRole = ReferenceRole()
    reward: RewardRole = RewardRole()
    rollout: RolloutRole = RolloutRole()


class RlooConfig(
    LayoutSettings, SampleLogSettings, ObjectiveSettings, SamplingSettings, RewardSettings, PromptSettings, JobConfig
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

    @property
    def updates_per_step(self) -> int:
        return self.num_iterations * self.num_mini_batches
