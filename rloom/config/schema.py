"""Every option, declared once. The CLI, the validation and docs/configuration.md come from these classes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

Dtype = Literal["auto", "float32", "bfloat16"]


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


OneOrMany = BeforeValidator(_listed)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class ModelSettings(Section):
    """Model"""

    model_name_or_path: str = Field(min_length=1)
    """A causal model, or a LoRA adapter to go on training: a Hub id or a folder."""
    model_revision: str | None = None
    """Its Hub branch, tag or commit."""
    tokenizer_name_or_path: str | None = None
    """The tokenizer, if not the model's own."""
    chat_template_path: str | None = None
    """A Jinja file, or another tokenizer, whose chat template replaces the model's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    dtype: Dtype = "auto"
    """Precision of the weights in use. `auto` is bfloat16 on GPUs that have it, otherwise float32."""
    attn_implementation: str | None = None
    """The transformers attention kernel for models that cannot be packed."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Unset: on for GPUs, off for the CPU."""
    use_peft: bool = False
    """Train a LoRA adapter instead of all weights."""
    lora_r: int = Field(16, ge=1)
    """LoRA rank."""
    lora_alpha: int = Field(32, ge=1)
    """LoRA scale."""
    lora_target_modules: Annotated[list[str] | None, OneOrMany] = None
    """Modules to adapt, or `all-linear`. Unset: PEFT's choice for the architecture."""
    load_in_8bit: bool = False
    """Quantise the base weights to int8. Needs LoRA."""
    load_in_4bit: bool = False
    """Quantise the base weights to NF4. Needs LoRA."""

    @model_validator(mode="after")
    def _one_quantisation(self) -> Self:
        if self.load_in_8bit and self.load_in_4bit:
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return self


class DataSettings(Section):
    """Data"""

    dataset_name: str | None = None
    """The prompts: a file, a folder or a Hub id."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    dataset_train_split: str = "train"
    """The split to train on."""
    dataset_test_split: str | None = None
    """The split to evaluate on."""
    eval_dataset_name: str | None = None
    """Held-out prompts from another file, folder or Hub id."""
    eval_dataset_size: float | None = Field(None, gt=0)
    """Hold out this many distinct prompts of the training data, or this share if below 1."""
    columns: dict[str, str] = {}
    """rloom's name for a column, mapped to the data's: `{prompt: question}`."""
    prompt_template: str | None = None
    """Text around each prompt, with `{}` for the prompt. Only the policy sees it."""
    shuffle_dataset: bool = True
    """Take the prompts in a new seeded order in each epoch."""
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

    @field_validator("eval_dataset_size")
    @classmethod
    def _count_or_share(cls, size: float | None) -> float | None:
        if size is not None and size > 1 and size % 1:
            raise ValueError("Give a whole number of prompts, or a share below 1.")
        return size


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
    reward_input: Literal["auto", "chat", "concat", "pair"] = "auto"
    """How the reward model reads prompt and completion."""
    reward_append_eos: bool = False
    """With `concat`, close a completion that ended with the reward model's EOS token."""
    reward_max_length: int | None = Field(None, ge=8)
    """The reward model's input limit, in tokens; the oldest context is cut. Unset: its context."""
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


class TrainingSettings(Section):
    """Training"""

    optim: Literal["adamw_torch", "adamw_torch_fused", "sgd"] = "adamw_torch_fused"
    """The optimizer."""
    learning_rate: float = Field(1e-6, ge=0)
    """Peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """The schedule after the warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate rises from 0."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay of the mean."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay of the variance."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay, on matrices only."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm; 0 is off."""
    max_steps: int | None = Field(None, ge=1)
    """Steps to train. Overrides `num_train_epochs`."""
    num_train_epochs: float = Field(1.0, gt=0)
    """Passes over the training data."""
    max_tokens_per_microbatch: int = Field(4096, ge=1)
    """Tokens in one forward pass on one worker. It changes memory and speed, never the gradient."""
    seed: int = Field(42, ge=0, lt=2**63)
    """Decides the order of prompts, the samples and a new adapter's weights."""


class RunSettings(Section):
    """Evaluation and output"""

    output_dir: str | None = None
    """The run's folder. Unset: a new one under `runs/`."""
    run_name: str | None = None
    """Names that new folder, and the model card."""
    eval_steps: Annotated[float, Field(ge=0)] | Literal["epoch"] | None = None
    """Evaluate every so many steps, at this share of the run if below 1, or each `epoch`; 0 is never.
    Unset: before and after training, if there are held-out prompts."""
    max_eval_prompts: int = Field(256, ge=1)
    """Evaluate on at most this many of the held-out prompts."""
    num_generations_eval: int = Field(1, ge=1)
    """Completions per held-out prompt."""
    num_print_samples: int = Field(3, ge=0)
    """Completions to show after each evaluation."""
    num_logged_groups: int = Field(32, ge=0)
    """Groups of each step to write to `completions.jsonl`."""

    @field_validator("eval_steps")
    @classmethod
    def _steps_or_share(cls, every: float | str | None) -> float | str | None:
        if isinstance(every, float) and every > 1 and every % 1:
            raise ValueError("Give a whole number of steps, or a share below 1.")
        return every


class Role(Section):
    workers: int | None = Field(None, ge=1)
    """Actors in the role. Unset: fitted to the cluster."""
    zero_stage: int | None = Field(None, ge=0, le=3)
    """DeepSpeed ZeRO stage. Unset: 0 for one float32 worker, 3 to offload parameters, otherwise 2."""
    offload: Literal["none", "optimizer", "parameters", "all"] = "none"
    """What to keep in host memory. `parameters` and `all` need stage 3."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    """A worker's share of a GPU; 0 puts the role on the CPU. Unset: fitted to the cluster."""

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    @property
    def offloads_parameters(self) -> bool:
        return self.offload in ("parameters", "all")

    @model_validator(mode="before")
    @classmethod
    def _offload_as_a_switch(cls, values: Any) -> Any:
        """`offload: true` means everything that the stage can offload."""
        switch = str(values.get("offload")).lower() if isinstance(values, dict) else None
        if switch == "true":
            stage = values.get("zero_stage")
            everything = str(stage) == "3" or issubclass(cls, FrozenRole)
            return values | {"offload": "all" if everything else "optimizer"}
        return values | {"offload": "none"} if switch == "false" else values

    @model_validator(mode="after")
    def _stage_allows_offload(self) -> Self:
        if self.offloads_parameters and self.zero_stage not in (None, 3):
            raise ValueError("Offloading parameters needs `zero_stage: 3`.")
        if self.offloads_optimizer and self.zero_stage == 0:
            raise ValueError("Offloading the optimizer needs `zero_stage` 1, 2 or 3.")
        return self


class FrozenRole(Role):
    zero_stage: int | None = Field(None, ge=0, le=3)
    """0 gives each worker a replica, 3 shards the weights. Unset: 0, or 3 to offload parameters."""
    offload: Literal["none", "parameters", "all"] = "none"
    """Keep the `parameters` in host memory (`all` is the same). Needs stage 3."""

    @field_validator("zero_stage")
    @classmethod
    def _replicated_or_sharded(cls, stage: int | None) -> int | None:
        if stage in (1, 2):
            raise ValueError("A frozen model has no optimizer or gradients to shard. Use 0 (replicas) or 3 (shards).")
        return stage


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
    placement_timeout: float = Field(45, gt=0)
    """Seconds to wait for resources that other jobs hold."""
    policy: Role = Role()
    reference: ReferenceRole = ReferenceRole()
    reward: RewardRole = RewardRole()
    rollout: RolloutRole = RolloutRole()


# Pydantic lists the fields of the last base first.
class RlooConfig(
    LayoutSettings,
    RunSettings,
    TrainingSettings,
    ObjectiveSettings,
    SamplingSettings,
    RewardSettings,
    DataSettings,
    ModelSettings,
):
    """The settings of `rloom rloo`."""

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
