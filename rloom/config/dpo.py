"""The options of `rloom dpo`, with the keys and the defaults of TRL's DPOConfig."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.generation import PlacementSettings, TemplateSettings
from rloom.config.rloo import ReferenceRole
from rloom.config.schema import OneOrMany, Role, SupervisedConfig
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, Section

LOSS_TYPES = ("sigmoid", "sigmoid_norm", "ipo", "hinge", "robust", "sft")


class LengthSettings(Section):
    """The options that limit the length of a prompt with one response."""

    subject: ClassVar[str] = "Input"

    max_length: int | None = Field(1024, ge=2)
    """Limit on a prompt with one response, in tokens. Null: the model's context."""
    overlong: Literal["truncate", "skip"] = "truncate"
    """What to do with a row over `max_length`. Truncation keeps its start, and skips it if no response is left."""


class DpoSettings(Section):
    """The options of the DPO loss."""

    subject: ClassVar[str] = "DPO"

    beta: Annotated[float, AFFECTS_EVAL] = Field(0.1, gt=0)
    """The scale of the implicit reward, beta (log policy - log reference). A higher one stays nearer the reference."""
    loss_type: Annotated[list[str], OneOrMany, AFFECTS_EVAL] = Field(["sigmoid"], min_length=1)
    """The losses to add up: any of `sigmoid`, `sigmoid_norm`, `ipo`, `hinge`, `robust` and `sft`."""
    loss_weights: Annotated[list[float] | None, OneOrMany, AFFECTS_EVAL] = None
    """One weight for each entry of `loss_type`. Unset: all 1."""
    label_smoothing: Annotated[float, AFFECTS_EVAL] = Field(0.0, ge=0, lt=0.5)
    """For the `robust` loss, the share of pairs whose order is wrong."""
    router_aux_loss_coef: float | None = Field(None, ge=0)
    """Weight of the load-balancing loss of a mixture of experts. Unset: the one in the model's config."""
    precompute_ref_log_probs: Annotated[bool, INCIDENTAL] = False
    """Compute the reference's log-probs once, on the policy's workers, and keep them in the run's folder. The reference
    then takes no GPUs."""

    @field_validator("loss_type")
    @classmethod
    def _known_losses(cls, names: list[str]) -> list[str]:
        if unknown := [name for name in names if name not in LOSS_TYPES]:
            raise ValueError(f"rloom has no loss `{unknown[0]}`. It has {', '.join(LOSS_TYPES)}.")
        return names

    @model_validator(mode="after")
    def _the_losses_read_their_keys(self) -> Self:
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(
                f"`loss_weights` has {len(self.loss_weights)} entries, and `loss_type` {len(self.loss_type)}."
            )
        if self.label_smoothing and "robust" not in self.loss_type:
            raise ValueError("Only the `robust` loss reads `label_smoothing`. Remove it, or set `loss_type: robust`.")
        return self


class LayoutSettings(PlacementSettings):
    """The policy and reference roles of DPO."""

    subject: ClassVar[str] = "Roles"

    policy: Role = Role()
    reference: ReferenceRole = ReferenceRole()


class DpoConfig(LayoutSettings, DpoSettings, LengthSettings, TemplateSettings, SupervisedConfig):
    """The settings of `rloom dpo`."""

    command: ClassVar[str] = "dpo"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name pairs.jsonl --eval_dataset_size 0.05"
    )
    common_keys: ClassVar[tuple[str, ...]] = (*SupervisedConfig.common_keys, "beta", "loss_type")
    has_reference: ClassVar[bool] = True
