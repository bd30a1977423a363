"""The options that all jobs share. The CLI, the validation and docs/configuration.md come from these classes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rloom.config.integrations import IntegrationSettings
from rloom.config.saving import SavingSettings
from rloom.config.section import INCIDENTAL, Section, StepsOrShare
from rloom.fast_paths import FastPath

Dtype = Literal["auto", "float32", "bfloat16"]
Quantization = Literal["8bit", "4bit"]
InputStyle = Literal["auto", "chat", "concat", "pair"]


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _unlisted(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) < 2:
        return value[0] if value else None
    return None if value == {} else value


OneOrMany = BeforeValidator(_listed)
LoneItem = BeforeValidator(_unlisted)


class LoadingSettings(Section):
    """Model"""

    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    dtype: Dtype = "auto"
    """Precision of the weights in use. `auto` is bfloat16 on GPUs that have it, otherwise float32."""
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Run Python code that comes with a model."""


class WeightSettings(LoadingSettings):
    """Model"""

    tokenizer_name_or_path: str | None = None
    """The tokenizer, if not the model's own."""
    chat_template_path: str | None = None
    """A Jinja file, or another tokenizer, whose chat template replaces the model's."""
    attn_implementation: str | None = None
    """The transformers attention kernel for models that cannot be packed."""
    load_in_8bit: bool = False
    """Quantise the base weights to int8. To train, it needs LoRA."""
    load_in_4bit: bool = False
    """Quantise the base weights to NF4. To train, it needs LoRA."""

    @property
    def quantization(self) -> Quantization | None:
        return "8bit" if self.load_in_8bit else "4bit" if self.load_in_4bit else None

    @model_validator(mode="after")
    def _one_quantisation(self) -> Self:
        if self.load_in_8bit and self.load_in_4bit:
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return self


class ModelSettings(WeightSettings):
    """Model"""

    model_name_or_path: str = Field(min_length=1)
    """The model to train, or a LoRA adapter to go on training: a Hub id or a folder."""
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
    """Modules to adapt, or `all-linear`. Unset: PEFT's choice for the architecture."""


class SourceSettings(Section):
    """Data"""

    dataset_name: Annotated[str | list[str] | None, LoneItem] = None
    """The data: a file, a pattern, a folder or a Hub id; or several."""
    dataset_config: str | None = None
    """The configuration of a Hub data set."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows, instead of stopping at the first."""


class ColumnSettings(SourceSettings):
    """Data"""

    columns: dict[str, str] = {}
    """rloom's name for a column, mapped to the data's: `{prompt: question}`."""


class DataSettings(ColumnSettings):
    """Data"""

    dataset_train_split: str = "train"
    """The split to train on."""
    dataset_test_split: str | None = None
    """The split to evaluate on."""
    eval_dataset_name: Annotated[str | list[str] | dict[str, str] | None, LoneItem] = None
    """Held-out data from elsewhere: one source, several, or names mapped to sources."""
    eval_dataset_size: float | None = Field(None, gt=0)
    """Hold out this many distinct prompts of the training data, or this share if below 1."""
    shuffle_dataset: bool = True
    """Take the rows in a new seeded order in each epoch."""

    @field_validator("eval_dataset_size")
    @classmethod
    def _count_or_share(cls, size: float | None) -> float | None:
        if size is not None and size > 1 and size % 1:
            raise ValueError("Give a whole number of prompts, or a share below 1.")
        return size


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


class BatchSettings(Section):
    """Training"""

    batch_size: int = Field(8, ge=1)
    """Rows in one step, over all workers."""


class EvaluationSettings(Section):
    """Evaluation and output"""

    eval_steps: Annotated[Annotated[float, Field(ge=0)] | Literal["epoch"] | None, StepsOrShare] = None
    """Evaluate every so many steps, at this share of the run if below 1, or each `epoch`; 0 is never.
    Held-out data is always evaluated at the end, unless this is 0."""
    num_print_samples: Annotated[int, INCIDENTAL] = Field(3, ge=0)
    """Samples to show after each evaluation."""


class Role(Section):
    workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Actors in the role. Unset: fitted to the cluster."""
    zero_stage: Annotated[int | None, INCIDENTAL] = Field(None, ge=0, le=3)
    """DeepSpeed ZeRO stage. Unset: 0 for one float32 worker, 3 to offload parameters or to fit, otherwise 2."""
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
        """The count of workers is a multiple of this."""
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
    zero_stage: Annotated[int | None, INCIDENTAL] = Field(None, ge=0, le=3)
    """0 gives each worker a replica, 3 shards the weights. Unset: 0, or 3 to offload parameters or to fit."""
    offload: Annotated[Literal["none", "parameters", "all"], INCIDENTAL] = "none"
    """Keep the `parameters` in host memory (`all` is the same). Needs stage 3."""

    @field_validator("zero_stage")
    @classmethod
    def _replicated_or_sharded(cls, stage: int | None) -> int | None:
        if stage in (1, 2):
            raise ValueError("A frozen model has no optimizer or gradients to shard. Use 0 (replicas) or 3 (shards).")
        return stage


class IdlingRole(FrozenRole):
    offload: Annotated[Literal["auto", "none", "idle", "parameters", "all"], INCIDENTAL] = "auto"  # type: ignore[assignment]
    """Keep the weights in host memory: while `idle` (stage 0), or always (`parameters` or `all`; stage 3).
    `auto` is `idle` if a shared GPU needs the room."""

    @property
    def offloads_when_idle(self) -> bool:
        return self.offload == "idle"

    @model_validator(mode="after")
    def _only_a_replica_idles(self) -> Self:
        if self.offloads_when_idle and self.zero_stage == 3:
            raise ValueError("`offload: idle` needs `zero_stage: 0`. Shards take `offload: parameters`.")
        return self


class WorkerSettings(Section):
    """Roles"""

    max_tokens_per_microbatch: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Tokens in one forward pass on one worker. It changes memory and speed, never the result. Unset: fitted to the
    GPUs' free memory, or else 4,096. A CPU fills a pass only to 1,280, unless one group needs more."""
    disabled_fast_paths: Annotated[list[FastPath], OneOrMany, INCIDENTAL] = []
    """Fast paths to replace by plain ones, where `rloom doctor` finds a fault in them."""
    placement_timeout: Annotated[float, INCIDENTAL] = Field(30, gt=0)
    """Seconds to wait in all, while no node is starting, for an autoscaler's answers and for what other jobs hold."""
    autoscale_timeout: Annotated[float, INCIDENTAL] = Field(900, ge=0)
    """Seconds to wait for nodes that an autoscaler is starting. With 0, the job makes do with those that are up."""
    check_memory: Annotated[bool, INCIDENTAL] = True
    """Plan before any weights load: refuse models that cannot fit, and choose `auto` layouts and unset sizes."""

    hang_timeout: Annotated[float, INCIDENTAL] = Field(600, ge=0)
    """Seconds that a worker may go without answering or making progress before it counts as dead; 0 is for ever."""

    @property
    def token_budget(self) -> int:
        """`max_tokens_per_microbatch`, also where nothing has resolved it."""
        return self.max_tokens_per_microbatch or 4096


class CommandConfig(Section):
    """Run"""

    command: ClassVar[str]

    output_dir: Annotated[str | None, INCIDENTAL] = None
    """The run's folder. Unset: a new one under `runs/`."""
    run_name: Annotated[str | None, INCIDENTAL] = None
    """Names that new folder, a model card, and the run in a tracker."""


class SeedSettings(Section):
    """Run"""

    seed: int = Field(42, ge=0, lt=2**63)
    """Decides the order of rows, what is held out, the samples and any new weights."""


# Pydantic lists the fields of the last base first.
class JobConfig(WorkerSettings, SeedSettings, CommandConfig, ColumnSettings, LoadingSettings):
    """What every job that has workers is told."""


class TraceSettings(Section):
    """Run"""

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
    """What every training job is told."""


class SupervisedConfig(BatchSettings, TrainingConfig):
    """What the jobs that train on given rows are told."""
