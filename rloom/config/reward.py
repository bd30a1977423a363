"""The options of `rloom reward`."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rloom.config.schema import InputStyle, Role, SupervisedConfig
from rloom.config.section import AFFECTS_EVAL, NO_GRADIENT, Section


class InputSettings(Section):
    """The options for how a prompt and a response become the input of the reward model in training."""

    subject: ClassVar[str] = "Input"

    reward_input: Annotated[InputStyle, AFFECTS_EVAL] = "auto"
    """How the model reads prompt and response. `auto` is `chat` for conversations and `concat` for text."""
    add_sep_token: bool = False
    """With `concat`, put the tokenizer's separator between prompt and response, or `<sep>` if it has none."""
    last_turn_only: bool = False
    """Keep only the last exchange of a conversation or a transcript."""
    keep_score_position: bool | None = None
    """Go on reading a reward model from another library where its own code does. With false, its head is trained to
    read rloom's format at the last token. Unset: true, unless a run that began otherwise is resumed."""
    max_length: int | None = Field(None, ge=8)
    """Limit on a prompt with one response, in tokens. Unset: the model's context."""
    overlong: Literal["truncate", "skip"] = "truncate"
    """What to do with a row over `max_length`. Truncation removes the oldest context first."""


class LossSettings(Section):
    """The options of the reward model's pairwise loss."""

    subject: ClassVar[str] = "Loss"

    center_rewards_coefficient: float | None = Field(None, ge=0)
    """Weight of the penalty on the square of a pair's summed scores, which keeps scores around 0."""
    apo_loss_coeff: float = Field(1.0, ge=0)
    """Loss weight of the pairs from rows of `type: apo`. It is divided by `apo_sample_num`."""
    apo_sample_num: int = Field(1, ge=1)
    """The number of policy samples for each gold answer in rows of `type: apo`."""
    rm_kl_coeff: float = Field(1.0, ge=0)
    """Loss weight of all pairs that are not from rows of `type: apo`."""


class RateSettings(Section):
    """The learning rate, with the default for reward models."""

    subject: ClassVar[str] = "Training"

    learning_rate: float = Field(1e-4, ge=0)
    """Peak learning rate."""


class MetricSettings(Section):
    """The option that adds the user's own evaluation metrics."""

    subject: ClassVar[str] = "Evaluation and output"

    compute_metrics: Annotated[str | Callable[..., Any] | None, NO_GRADIENT, AFFECTS_EVAL] = None
    """A function, `file.py:name` or `module:name`, that computes more metrics from an evaluation's scores."""


class TrainedRoleSettings(Section):
    """The role that `rloom reward` trains."""

    subject: ClassVar[str] = "Roles"

    reward: Role = Role()


class RewardConfig(TrainedRoleSettings, MetricSettings, RateSettings, LossSettings, InputSettings, SupervisedConfig):
    """The settings of `rloom reward`."""

    command: ClassVar[str] = "reward"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name pairs.jsonl --eval_dataset_size 0.05"
    )
    trained_role: ClassVar[str] = "reward"
