"""The options of `rloom sft`."""

from typing import ClassVar, Literal

from pydantic import Field

from rloom.config.generating import TemplateSettings
from rloom.config.schema import Role, SupervisedConfig
from rloom.config.section import Section


class LengthSettings(Section):
    """Input"""

    max_length: int | None = Field(None, ge=2)
    """Limit on a whole text, in tokens. Unset: the model's context."""
    overlong: Literal["truncate", "skip"] = "truncate"
    """What becomes of a row over the limit. Truncation keeps its start."""


class RateSettings(Section):
    """Training"""

    learning_rate: float = Field(2e-5, ge=0)
    """Peak learning rate."""


class TrainedRoleSettings(Section):
    """Roles"""

    policy: Role = Role()


class SftConfig(TrainedRoleSettings, RateSettings, LengthSettings, TemplateSettings, SupervisedConfig):
    """The settings of `rloom sft`."""

    command: ClassVar[str] = "sft"
