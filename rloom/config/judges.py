"""The options for judges: rewards that score evaluations, and are never trained on."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from rloom.config.schema import InputStyle, JobConfig, OneOrMany
from rloom.config.scoring import RewardFunc, RewardRole, ScoringConfig, check_urls
from rloom.config.section import Section


class JudgeSettings(Section):
    """Judge"""

    eval_reward_model_name_or_path: str | None = None
    """A reward model that scores only evaluations, and is never trained on. It needs held-out prompts."""
    eval_reward_label: str | None = None
    """As `reward_label`, for that model."""
    eval_reward_input: InputStyle = "auto"
    """As `reward_input`, for that model."""
    eval_reward_append_eos: bool = False
    """As `reward_append_eos`, for that model."""
    eval_reward_max_length: int | None = Field(None, ge=8)
    """As `reward_max_length`, for that model."""
    eval_reward_funcs: Annotated[list[RewardFunc], OneOrMany] = []
    """Functions or URLs, as in `reward_funcs`, that score only evaluations, and are never trained on."""

    @property
    def has_judges(self) -> bool:
        return bool(self.eval_reward_model_name_or_path or self.eval_reward_funcs)

    @model_validator(mode="after")
    def _judges_are_whole(self) -> Self:
        check_urls(self.eval_reward_funcs, "eval_reward_funcs")
        if not self.eval_reward_model_name_or_path:
            for key, field in JudgeSettings.model_fields.items():
                if key != "eval_reward_funcs" and getattr(self, key) not in (field.default, ""):
                    raise ValueError(f"`{key}` needs `eval_reward_model_name_or_path`. Set that, or remove the key.")
        return self


class JudgeRoleSettings(Section):
    """Roles"""

    eval_reward: RewardRole = RewardRole()


class JudgingConfig(ScoringConfig):
    """The judges in the place of the rewards, so that all that scores with rewards scores with them too."""

    role: ClassVar[str] = "eval_reward"


def judging(config: ScoringConfig) -> ScoringConfig:
    """Nothing that shapes the training score comes along: no weights, no clamp and no penalty."""
    shared = {key: getattr(config, key) for key in (*JobConfig.model_fields, "reward_func_workers", "reward_timeout")}
    own = {key.removeprefix("eval_"): value for key, value in config if key.startswith(JudgingConfig.role)}
    return JudgingConfig.model_construct(**shared, **own)
