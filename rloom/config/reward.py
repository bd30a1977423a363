"""The options of `rloom reward`."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from pydantic import Field

from rloom.config.schema import InputStyle, Role, SupervisedConfig
from rloom.config.section import Section


class InputSettings(Section):
    """Input"""

    reward_input: InputStyle = "auto"
    """How the model reads prompt and response. `auto` is `chat` for conversations and `concat` for text."""
    add_sep_token: bool = False
    """With `concat`, put the tokenizer's separator between prompt and response, or `<sep>` if it has none."""
    last_turn_only: bool = False
    """Keep only the last exchange of a conversation or a transcript."""
    max_length: int | None = Field(None, ge=8)
    """Limit on a prompt with one response, in tokens. Unset: the model's context."""
    overlong: Literal["truncate", "skip"] = "truncate"
    """What becomes of a row over the limit. Truncation takes the oldest context first."""


class LossSettings(Section):
    """Loss"""

    center_rewards_coefficient: float | None = Field(None, ge=0)
    """Weight of the penalty on the square of a pair's summed scores, which keeps scores around 0."""
    apo_loss_coeff: float = Field(1.0, ge=0)
    """Pairs from rows of `type: apo` weigh this, divided by `apo_sample_num`."""
    apo_sample_num: int = Field(1, ge=1)
    """Policy samples for each gold answer in those rows."""
    rm_kl_coeff: float = Field(1.0, ge=0)
    """Weight of all other pairs."""


class RateSettings(Section):
    """Training"""

    learning_rate: float = Field(1e-4, ge=0)
    """Peak learning rate."""


class MetricSettings(Section):
    """Evaluation and output"""

    compute_metrics: str | Callable[..., Any] | None = None
    """A function, `file.py:name` or `module:name`, that makes more figures of an evaluation's scores."""


class TrainedRoleSettings(Section):
    """Roles"""

    reward: Role = Role()


class RewardConfig(TrainedRoleSettings, MetricSettings, RateSettings, LossSettings, InputSettings, SupervisedConfig):
    """The settings of `rloom reward`."""

    command: ClassVar[str] = "reward"
