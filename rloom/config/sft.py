"""The options of `rloom sft`."""

from typing import ClassVar, Literal

from pydantic import Field

from rloom.config.generation import TemplateSettings
from rloom.config.schema import Role, SupervisedConfig
from rloom.config.section import Section


class LengthSettings(Section):
    """The options that limit the length of an SFT sample."""

    subject: ClassVar[str] = "Input"

    max_length: int | None = Field(None, ge=2)
    """Limit on a whole text, in tokens. Unset: the model's context."""
    overlong: Literal["truncate", "skip"] = "truncate"
    """What to do with a row over `max_length`. Truncation keeps its start."""


class LossMaskSettings(Section):
    """The options for which tokens are learned."""

    subject: ClassVar[str] = "Loss"

    assistant_only_loss: bool = True
    """Learn only the assistant's turns of a conversation. With false, the other turns are learned too."""
    completion_only_loss: bool = True
    """Learn only the completion of a row that has a prompt. With false, the prompt is learned too."""


class RateSettings(Section):
    """The learning rate, with SFT's default."""

    subject: ClassVar[str] = "Training"

    learning_rate: float = Field(2e-5, ge=0)
    """Peak learning rate."""


class TrainedRoleSettings(Section):
    """The role that SFT trains."""

    subject: ClassVar[str] = "Roles"

    policy: Role = Role()


class SftConfig(
    TrainedRoleSettings, RateSettings, LossMaskSettings, LengthSettings, TemplateSettings, SupervisedConfig
):
    """The settings of `rloom sft`."""

    command: ClassVar[str] = "sft"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name chats.jsonl --eval_dataset_size 0.05"
    )
