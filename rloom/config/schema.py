"""The options that all jobs share. The CLI, the validation and docs/configuration.md come from these classes."""

from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rloom.config.outputs import IntegrationSettings, SavingSettings
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, NO_GRADIENT, Section, StepsOrShare
from rloom.fast_paths import FastPath

Dtype = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["8bit", "4bit", "4bit-nested", "4bit-fp4", "4bit-fp4-nested"]
InputStyle = Literal["auto", "chat", "concat", "pair"]

_SCHEDULE_ARGUMENTS = {
    "cosine": ("num_cycles",),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
    "polynomial": ("lr_end", "power"),
}


def _whole_if_it_can(steps: float) -> float:
    return steps if steps % 1 else int(steps)  # as fingerprints have stored it


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _unlisted(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) < 2:
        return value[0] if value else None
    return None if value == {} else value


def _iso_date(value: Any) -> Any:
    return None if value is None else date.fromisoformat(str(value)).isoformat()


OneOrMany = BeforeValidator(_listed)
LoneItem = BeforeValidator(_unlisted)


class LoadingSettings(Section):
    """The options for loading any model."""

    subject: ClassVar[str] = "Model"

    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    chat_template_date: Annotated[str | None, BeforeValidator(_iso_date), INCIDENTAL] = None
    """The date for chat templates that write today's, as YYYY-MM-DD. Unset: the day on which the run began."""
    dtype: Dtype = "auto"
    """Precision of the weights in use. `auto` is bfloat16 on GPUs that have it, otherwise float32."""
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Run Python code that comes with a model."""

    @property
    def template_variables(self) -> dict[str, Any]:
        """The run's variables for `render_chat`."""
        return self.chat_template_kwargs | {"chat_template_date": self.chat_template_date}


class WeightSettings(LoadingSettings):
    """The options for a model's tokenizer, chat template, attention kernel and quantisation."""

    tokenizer_name_or_path: str | None = None
    """The tokenizer, if not the model's own."""
    chat_template_path: str | None = None
    """A Jinja file, or another tokenizer, whose chat template replaces the model's."""
    attn_implementation: str | None = None
    """The transformers attention kernel for models that cannot be packed."""
    load_in_8bit: bool = False
    """Quantise the base weights to int8. To train, it needs LoRA."""
    load_in_4bit: bool = False
    """Quantise the base weights to 4 bits. To train, it needs LoRA."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit format."""
    use_bnb_nested_quant: bool = False
    """Quantise the scales of 4-bit weights too, which saves 0.4 bits a weight."""

    @property
    def quantization(self) -> Quantization | None:
        if not self.load_in_4bit:
            return "8bit" if self.load_in_8bit else None
        return cast(
            Quantization, "4bit" + "-fp4" * (self.bnb_4bit_quant_type == "fp4") + "-nested" * self.use_bnb_nested_quant
        )

    @model_validator(mode="after")
    def _one_quantisation(self) -> Self:
        if self.load_in_8bit and self.load_in_4bit:
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return self


class ModelSettings(WeightSettings):
    """The options for the model that is trained, and for LoRA."""

    model_name_or_path: str = Field(min_length=1)
    """The model to train, or a LoRA adapter to continue training: a Hub id or a folder."""
    model_revision: str | None = None
    """The model's Hub branch, tag or commit."""
    gradient_checkpointing: Annotated[bool | None, INCIDENTAL] = None
    """Recompute activations to save memory. Unset: on if the GPUs' free memory calls for it."""
    use_peft: bool = False
    """Train a LoRA adapter instead of all weights."""
    lora_r: int = Field(16, ge=1)
    """LoRA rank."""
    lora_alpha: int = Field(32, ge=1)
    """LoRA scale."""
    lora_target_modules: Annotated[list[str] | None, OneOrMany] = None
    """Modules to adapt, or `all-linear`. Unset: PEFT's choice for the architecture, or else the query and value
    projections."""
    lora_modules_to_save: Annotated[list[str] | None, OneOrMany] = None
    """Modules to train whole and save in the adapter, such as `lm_head` and `embed_tokens`."""
    use_rslora: bool = False
    """Rank-stabilised LoRA: scale the adapter by `lora_alpha` over the square root of `lora_r`."""
    use_dora: bool = False
    """DoRA: train each weight's magnitude apart from its direction. It works with neither ZeRO-3 nor vLLM."""


class SourceSettings(Section):
    """The options that say where the data comes from."""

    subject: ClassVar[str] = "Data"

    dataset_name: Annotated[str | list[str] | None, LoneItem] = None
    """The data: a file, a pattern, a folder or a Hub id; or several."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows, instead of stopping at the first."""


class ColumnSettings(SourceSettings):
    """The options for the data's source and the names of its columns."""

    columns: dict[str, str] = {}
    """Map rloom's column names to those of the data, such as `{prompt: question}`."""


class DataSettings(ColumnSettings):
    """The options for a training job's data and its held-out data."""

    dataset_train_split: str = "train"
    """The split to train on."""
    dataset_test_split: str | None = None
    """The split to evaluate on."""
    eval_dataset_name: Annotated[str | list[str] | dict[str, str] | None, LoneItem] = None
    """Held-out data from elsewhere: one source, several, or names mapped to sources."""
    eval_dataset_size: float | None = Field(None, gt=0)
    """Hold out this many distinct prompts of the training data, or this share if below 1."""
    shuffle_dataset: bool = True
    """Shuffle the rows anew in each epoch, in an order that `seed` decides."""

    @field_validator("eval_dataset_size")
    @classmethod
    def _count_or_share(cls, size: float | None) -> float | None:
        if size is not None and size > 1 and size % 1:
            raise ValueError("Give a whole number of prompts, or a share below 1.")
        return size


class TrainingSettings(Section):
    """The options for the optimizer, the learning rate schedule and the length of a run."""

    subject: ClassVar[str] = "Training"

    optim: Literal["adamw_torch", "adamw_torch_fused", "sgd"] = "adamw_torch_fused"
    """The optimizer."""
    learning_rate: float = Field(1e-6, ge=0)
    """Peak learning rate."""
    lr_scheduler_type: Literal[
        "linear", "cosine", "cosine_with_min_lr", "polynomial", "constant", "constant_with_warmup"
    ] = "linear"
    """The learning rate schedule after the warm-up."""
    lr_scheduler_kwargs: dict[str, float] = {}
    """The schedule's arguments: `min_lr` or `min_lr_rate` for `cosine_with_min_lr`, `lr_end` and `power` for
    `polynomial`, and `num_cycles` for both cosines."""
    warmup_steps: Annotated[Annotated[float, Field(ge=0)], StepsOrShare, AfterValidator(_whole_if_it_can)] = 0
    """Steps over which the learning rate rises from 0. A value below 1 is a share of the run."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay rate for the first moment of the gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay rate for the second moment of the gradient."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay, on matrices only."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm; 0 is off."""
    max_steps: Annotated[int | None, NO_GRADIENT] = Field(None, ge=1)
    """Steps to train. Overrides `num_train_epochs`."""
    num_train_epochs: Annotated[float, NO_GRADIENT] = Field(1.0, gt=0)
    """Passes over the training data."""

    @model_validator(mode="after")
    def _the_schedule_has_its_arguments(self) -> Self:
        name, given = self.lr_scheduler_type, self.lr_scheduler_kwargs
        if unread := [key for key in given if key not in _SCHEDULE_ARGUMENTS.get(name, ())]:
            owners = [other for other, keys in _SCHEDULE_ARGUMENTS.items() if unread[0] in keys]
            advice = f"Set `lr_scheduler_type: {owners[0]}`." if owners else "Remove it."
            raise ValueError(f"The schedule `{name}` does not read `{unread[0]}` in `lr_scheduler_kwargs`. {advice}")
        if name == "cosine_with_min_lr" and ("min_lr" in given) == ("min_lr_rate" in given):
            raise ValueError("`cosine_with_min_lr` needs `min_lr` or `min_lr_rate` in `lr_scheduler_kwargs`.")
        end = given.get("lr_end", 1e-7 * (name == "polynomial")) or given.get("min_lr", 0)
        if name in ("polynomial", "cosine_with_min_lr") and not 0 <= end < self.learning_rate:
            raise ValueError(f"The schedule `{name}` ends at {end:g}, which must be below `learning_rate`.")
        return self


class BatchSettings(Section):
    """The batch size of the supervised jobs."""

    subject: ClassVar[str] = "Training"

    batch_size: int = Field(8, ge=1)
    """Rows in one step, over all workers."""


class EvaluationSettings(Section):
    """The options for evaluation during training."""

    subject: ClassVar[str] = "Evaluation and output"

    eval_steps: Annotated[Annotated[float, Field(ge=0)] | Literal["epoch"] | None, StepsOrShare, NO_GRADIENT] = None
    """Evaluate every this many steps, or after each `epoch`. A value below 1 is a share of the run, and 0 turns
    evaluation off. Held-out data is always evaluated at the end, unless this is 0."""
    num_print_samples: Annotated[int, INCIDENTAL] = Field(3, ge=0)
    """Samples to show after each evaluation."""
    logging_steps: Annotated[Annotated[float, Field(gt=0)], StepsOrShare, INCIDENTAL] = 1
    """Print a line every this many steps. A value below 1 is a share of the run. `metrics.jsonl` has every step."""
    eval_only: Annotated[bool, INCIDENTAL] = False
    """Evaluate the model on the held-out data, write the summary, and train nothing."""


class Role(Section):
    """The options of one role's workers: their number, ZeRO stage, offloading and share of a GPU."""

    workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """The number of workers in the role. Unset: fitted to the cluster."""
    zero_stage: Annotated[int | None, INCIDENTAL] = Field(None, ge=0, le=3)
    """The DeepSpeed ZeRO stage. Unset: 0 for one float32 worker, 3 if parameters are offloaded or the model would not
    fit otherwise, and else 2."""
    offload: Annotated[Literal["none", "optimizer", "parameters", "all"], INCIDENTAL] = "none"
    """What to keep in host memory. `parameters` and `all` need stage 3."""
    gpus_per_worker: Annotated[float | None, INCIDENTAL] = Field(None, ge=0, le=1)
    """A worker's share of a GPU; 0 puts the role on the CPU. Unset: fitted to the cluster."""

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    @property
    def offloads_parameters(self) -> bool:
        return self.offload in ("parameters", "all")

    @property
    def offloads_when_idle(self) -> bool:
        return False

    @property
    def stride(self) -> int:
        """The number that the count of workers must be a multiple of."""
        return 1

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
    """The options of a role whose model is not trained."""

    zero_stage: Annotated[int | None, INCIDENTAL] = Field(None, ge=0, le=3)
    """The ZeRO stage: 0 gives each worker a replica, and 3 shards the weights. Unset: 0, or 3 if parameters are
    offloaded or the model would not fit otherwise."""
    offload: Annotated[Literal["none", "parameters", "all"], INCIDENTAL] = "none"
    """Keep the `parameters` in host memory (`all` is the same). Needs stage 3."""

    @field_validator("zero_stage")
    @classmethod
    def _replicated_or_sharded(cls, stage: int | None) -> int | None:
        if stage in (1, 2):
            raise ValueError("A frozen model has no optimizer or gradients to shard. Use 0 (replicas) or 3 (shards).")
        return stage


class IdlingRole(FrozenRole):
    """The options of a frozen role whose weights can wait in host memory while it is idle."""

    offload: Annotated[Literal["auto", "none", "idle", "parameters", "all"], INCIDENTAL] = "auto"  # type: ignore[assignment]
    """When to keep the weights in host memory: while the role is `idle` (stage 0), or always (`parameters` or `all`;
    stage 3). `auto` is `idle` if a shared GPU needs the room."""

    @property
    def offloads_when_idle(self) -> bool:
        return self.offload == "idle"

    @model_validator(mode="after")
    def _only_a_replica_idles(self) -> Self:
        if self.offloads_when_idle and self.zero_stage == 3:
            raise ValueError("`offload: idle` needs `zero_stage: 0`. Shards take `offload: parameters`.")
        return self


class WorkerSettings(Section):
    """The options that hold for all of a job's workers: micro-batch size, fast paths, memory check and time-outs."""

    subject: ClassVar[str] = "Roles"

    max_tokens_per_microbatch: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Tokens in one forward pass on one worker. It changes memory and speed, never the result. Unset: fitted to the
    GPUs' free memory, or else 4,096. A shared prompt counts as at most half of it, so a pass with a longer one exceeds
    it. A CPU fills a pass only to 1,280, unless one group needs more."""
    disabled_fast_paths: Annotated[list[FastPath], OneOrMany, INCIDENTAL] = []
    """Fast paths to replace by plain implementations, for when `rloom doctor` finds a fault in them."""
    placement_timeout: Annotated[float, INCIDENTAL] = Field(30, gt=0)
    """Total seconds to wait for an autoscaler to answer and for other jobs to free resources. Time in which a node is
    starting does not count."""
    autoscale_timeout: Annotated[float, INCIDENTAL] = Field(900, ge=0)
    """Seconds to wait for nodes that an autoscaler is starting. With 0, the job uses only the nodes that are up."""
    check_memory: Annotated[bool, INCIDENTAL] = True
    """Estimate memory before any weights load, to refuse models that cannot fit and to choose `auto` layouts and unset
    sizes."""

    hang_timeout: Annotated[float, INCIDENTAL] = Field(600, ge=0)
    """Seconds that a worker may go without answering or making progress before it counts as dead; 0 is no limit."""

    @property
    def token_budget(self) -> int:
        """`max_tokens_per_microbatch`, or its fallback if nothing has resolved it."""
        return self.max_tokens_per_microbatch or 4096


class CommandConfig(Section):
    """The base class of every command's settings, with the run's folder and name."""

    subject: ClassVar[str] = "Run"
    command: ClassVar[str]
    # `--help` opens with these flags, and then with the help of these keys.
    example: ClassVar[str] = ""
    common_keys: ClassVar[tuple[str, ...]] = ()

    output_dir: Annotated[str | None, INCIDENTAL] = None
    """The run's folder. Unset: a new one under `runs/`."""
    run_name: Annotated[str | None, INCIDENTAL] = None
    """The name for a new folder under `runs/`, for the model card, and for the run in a tracker."""


class SeedSettings(Section):
    """The random seed."""

    subject: ClassVar[str] = "Run"

    seed: Annotated[int, AFFECTS_EVAL] = Field(42, ge=0, lt=2**63)
    """The random seed. It decides the order of rows, which are held out, the samples and any new weights."""


# Pydantic lists the fields of the last base first.
class JobConfig(WorkerSettings, SeedSettings, CommandConfig, ColumnSettings, LoadingSettings):
    """The settings of every job that has workers."""


class TraceSettings(Section):
    """The option that records a timeline of the workers."""

    subject: ClassVar[str] = "Run"

    trace: Annotated[bool, INCIDENTAL] = False
    """Write `trace.json`, a timeline of all workers that opens in Perfetto."""


class TrainingConfig(
    TraceSettings,
    SavingSettings,
    IntegrationSettings,
    EvaluationSettings,
    TrainingSettings,
    DataSettings,
    ModelSettings,
    JobConfig,
):
    """The settings of every training job."""

    trained_role: ClassVar[str] = "policy"

    @model_validator(mode="after")
    def _there_is_a_model_to_deliver(self) -> Self:
        if self.eval_only and (self.merge_lora or self.push_to_hub):
            raise ValueError("With `eval_only` there is no new model to merge or to upload. Remove one of the keys.")
        return self


class SupervisedModelSettings(Section):
    """The options of the model that only the supervised jobs have."""

    subject: ClassVar[str] = "Model"

    eos_token: str | None = None
    """The token that ends a text, in place of the tokenizer's own. It is saved with the model."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """The share of an adapter's inputs that training drops. Its masks are the same in every layout."""


class SupervisedConfig(BatchSettings, SupervisedModelSettings, TrainingConfig):
    """The settings of the jobs that train on given rows."""

    common_keys: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "dataset_name", "eval_dataset_size", "output_dir", "learning_rate", "batch_size"),
        *("num_train_epochs", "max_length", "use_peft"),
    )
