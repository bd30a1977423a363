"""The options of every job that scores."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from rloom.config.schema import Dtype, IdlingRole, InputStyle, JobConfig, OneOrMany
from rloom.config.section import INCIDENTAL, Section
from rloom.config.services import ServiceSettings, check_url


class RewardFactory(Section):
    name: str
    kwargs: dict[str, Any] = {}


class RewardService(ServiceSettings):
    url: str
    batch_size: Annotated[int, INCIDENTAL] = Field(32, ge=1)


RewardFunc = str | RewardFactory | RewardService | Callable[..., Any]


def service_of(entry: RewardFunc) -> RewardService | None:
    if isinstance(entry, str) and "://" in entry:
        return RewardService(url=entry)
    return entry if isinstance(entry, RewardService) else None


def check_urls(entries: list[RewardFunc], key: str) -> None:
    for service in filter(None, map(service_of, entries)):
        check_url(service.url, f"A URL in `{key}`", service.token_env)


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
    """Functions with TRL's signature: `file.py:name`, `module:name`, `{name, kwargs}` for a factory, or a URL."""
    reward_weights: Annotated[list[float] | None, OneOrMany] = None
    """One weight per reward, the reward model's first. Unset: all 1."""
    reward_func_workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """CPU actors that run the functions. Unset: one per core, up to 8."""
    reward_timeout: Annotated[float, INCIDENTAL] = Field(300, gt=0)
    """Seconds that one call of a function may take."""
    reward_clip_range: tuple[float, float] | None = None
    """Clamp the weighted sum of the rewards to this minimum and maximum."""

    @field_validator("reward_clip_range")
    @classmethod
    def _ascending(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds is not None and bounds[0] >= bounds[1]:
            raise ValueError("Give the minimum first, then a larger maximum.")
        return bounds

    @property
    def reward_count(self) -> int:
        return bool(self.reward_model_name_or_path) + len(self.reward_funcs)

    def _check_there_is_a_reward(self) -> None:
        if not self.reward_count:
            raise ValueError("There is no reward. Set `reward_model_name_or_path`, `reward_funcs`, or both.")

    @model_validator(mode="after")
    def _rewards_fit(self) -> Self:
        self._check_there_is_a_reward()
        if self.reward_weights is not None and len(self.reward_weights) != self.reward_count:
            raise ValueError(
                f"`reward_weights` has {len(self.reward_weights)} entries for {self.reward_count} rewards. "
                "Give one for each, the reward model's first."
            )
        check_urls(self.reward_funcs, "reward_funcs")
        return self


class RewardRole(IdlingRole):
    dtype: Dtype = "auto"
    """The reward model's precision. `auto` is the run's `dtype` on a GPU and float32 on the CPU."""


class ScorerRoleSettings(Section):
    """Roles"""

    reward: RewardRole = RewardRole()


class ScoringConfig(ScorerRoleSettings, RewardSettings, JobConfig):
    """What every job that scores is told."""

    role: ClassVar[str] = "reward"  # that of its model, and the start of its keys as the user writes them
