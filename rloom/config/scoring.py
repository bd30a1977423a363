"""The options for reward models, functions and servers, and for held-out rewards."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from rloom.config.schema import Dtype, IdlingRole, InputStyle, JobConfig, OneOrMany
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, NO_GRADIENT, Section
from rloom.errors import without_secrets

RATE_LIMIT_SECONDS = 60  # most limits count requests or tokens by the minute


class ServiceSettings(Section):
    """The options of any server that rloom calls over HTTP. A config is saved with its run, so they hold no secret."""

    token_env: Annotated[str, INCIDENTAL] = "RLOOM_REWARD_TOKEN"
    """The environment variable that holds the bearer token, if the server wants one."""
    timeout: Annotated[float, INCIDENTAL] = Field(60, gt=0)
    """Seconds that one request may take, to the end of its reply."""
    retries: Annotated[int, INCIDENTAL] = Field(4, ge=0)
    """How many times to retry a request after a time-out, a broken connection, or the status 408, 429 or 5xx. A 429 is
    retried for at least a minute."""
    concurrency: Annotated[int, INCIDENTAL] = Field(8, ge=1)
    """The most requests in flight at once."""


def check_url(url: str, subject: str, token_env: str) -> None:
    """Check that a server's URL is valid, and that neither it nor `token_env` holds a secret.

    No message repeats a value, since a secret may stand in the wrong place.
    """
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", token_env):
        raise ValueError("`token_env` takes the name of an environment variable, in capitals, and not the token.")
    if without_secrets(url) != url:
        raise ValueError(f"{subject} holds a password or a token, which would be saved. Put it in ${token_env}.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):
        raise ValueError(f"{subject} is not of the form http://HOST:PORT/PATH or https://HOST/PATH.")


class RewardFactory(Section):
    """An entry of `reward_funcs` that names a factory, which makes the reward function from `kwargs`."""

    name: str
    kwargs: dict[str, Any] = Field({}, repr=False)  # they may hold a secret


class RewardService(ServiceSettings):
    """An entry of `reward_funcs` that names a reward server."""

    url: str
    batch_size: Annotated[int, INCIDENTAL] = Field(32, ge=1)
    protocol: Literal["rloom", "openrlhf"] = "rloom"
    # These two are for OpenRLHF's protocol.
    tokenizer_name_or_path: str | None = None
    label_column: str | None = None


RewardFunc = str | RewardFactory | RewardService | Callable[..., Any]


# The rewards that TRL's commands take by their bare names. They make the last with these arguments.
_TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_TRL_FACTORY = "get_soft_overlong_punishment", {"max_completion_len": 1280, "soft_punish_cache": 256}


def with_full_names(entries: list[RewardFunc]) -> list[RewardFunc]:
    """Spell out the entries that name one of TRL's rewards or factories as its own commands do."""

    def full(entry: RewardFunc) -> RewardFunc:
        if entry == _TRL_FACTORY[0]:
            return RewardFactory(name=f"trl.rewards:{entry}", kwargs=_TRL_FACTORY[1])
        if isinstance(entry, RewardFactory) and re.fullmatch(r"get_\w+", entry.name):
            return entry.model_copy(update={"name": f"trl.rewards:{entry.name}"})
        if isinstance(entry, str) and re.fullmatch(r"(\w+\.)+(?!py$)\w+", entry):  # TRL's `package.module.function`
            return ":".join(entry.rsplit(".", 1))
        return f"trl.rewards:{entry}" if entry in _TRL_REWARDS else entry

    return list(map(full, entries))


def service_of(entry: RewardFunc) -> RewardService | None:
    """The reward server that an entry of `reward_funcs` names, or None if it names a function."""
    if isinstance(entry, str) and "://" in entry:
        return RewardService(url=entry)
    return entry if isinstance(entry, RewardService) else None


def check_urls(entries: list[RewardFunc], key: str) -> None:
    for service in filter(None, map(service_of, entries)):
        check_url(service.url, f"A URL in `{key}`", service.token_env)
        if service.protocol != "openrlhf" and (service.tokenizer_name_or_path or service.label_column):
            raise ValueError(f"In `{key}`, `tokenizer_name_or_path` and `label_column` need `protocol: openrlhf`.")


def _give_tokenizers(entries: list[RewardFunc], config: Section) -> None:
    """Give the policy's tokenizer to each of OpenRLHF's servers that names none, as OpenRLHF does."""
    models = [config, *getattr(config, "policies", ())]
    names = (getattr(model, key, None) for model in models for key in ("tokenizer_name_or_path", "model_name_or_path"))
    default = next(filter(None, names), None)
    for index, entry in enumerate(entries):
        if isinstance(entry, RewardService) and entry.protocol == "openrlhf" and not entry.tokenizer_name_or_path:
            entries[index] = entry.model_copy(update={"tokenizer_name_or_path": default})


class RewardSettings(Section):
    """The options for the reward model and reward functions, and for how their scores are combined."""

    subject: ClassVar[str] = "Rewards"

    reward_model_name_or_path: Annotated[str | None, AFFECTS_EVAL] = None
    """A sequence-classification model, or a LoRA adapter of one."""
    reward_label: Annotated[str | None, AFFECTS_EVAL] = None
    """Score with this class's probability (a name or an index). Needed with several classes."""
    reward_input: Annotated[InputStyle, AFFECTS_EVAL] = "auto"
    """How the reward model reads prompt and completion."""
    reward_append_eos: Annotated[bool, AFFECTS_EVAL] = False
    """With `concat`, append the reward model's EOS token to each completion that ended."""
    reward_max_length: Annotated[int | None, AFFECTS_EVAL] = Field(None, ge=8)
    """The reward model's input limit, in tokens; the oldest context is cut. Unset: the limit that it was trained with,
    or else its context length."""
    reward_standardize: Annotated[bool, AFFECTS_EVAL] = False
    """Subtract the mean score that `rloom reward` recorded with the model, and divide by the recorded spread."""
    reward_funcs: Annotated[list[RewardFunc], OneOrMany, AFFECTS_EVAL] = []
    """Functions with TRL's signature: `file.py:name`, `module:name`, `{name, kwargs}` for a factory, a URL, or the name
    of one of TRL's own, such as `accuracy_reward`."""
    reward_weights: Annotated[list[float] | None, OneOrMany, AFFECTS_EVAL] = None
    """One weight per reward, the reward model's first. Unset: all 1."""
    reward_func_workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """The number of CPU workers that run the reward functions. Unset: one per core, up to 8."""
    reward_timeout: Annotated[float, INCIDENTAL] = Field(300, gt=0)
    """Seconds that one call of a reward function may take."""
    reward_clip_range: Annotated[tuple[float, float] | None, AFFECTS_EVAL] = None
    """Clamp the weighted sum of the rewards to this minimum and maximum."""

    @field_validator("reward_funcs")
    @classmethod
    def _with_full_names(cls, entries: list[RewardFunc]) -> list[RewardFunc]:
        return with_full_names(entries)

    @field_validator("reward_clip_range")
    @classmethod
    def _ascending(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds is not None and bounds[0] >= bounds[1]:
            raise ValueError("Give the minimum first, then a larger maximum.")
        return bounds

    @property
    def reward_count(self) -> int:
        return bool(self.reward_model_name_or_path) + len(self.reward_funcs)

    @property
    def has_rewards(self) -> bool:
        """Whether anything may score. An environment has a reward of its own if it has `get_reward`."""
        return bool(self.reward_count or getattr(self, "environment_factory", None))

    def weights_of(self, rewards: int) -> list[float]:
        """Return the weights of so many rewards. Those of the environments come last, and weigh 1."""
        given = self.reward_weights or []
        return given + [1.0] * (rewards - len(given))

    def _check_there_is_a_reward(self) -> None:
        if not self.has_rewards:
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
        _give_tokenizers(self.reward_funcs, self)
        return self


class RewardRole(IdlingRole):
    """The options of the workers that hold a reward model."""

    dtype: Dtype = "auto"
    """The reward model's precision. `auto` is the run's `dtype` on a GPU and float32 on the CPU."""


class ScorerRoleSettings(Section):
    """The reward role of a job that scores."""

    subject: ClassVar[str] = "Roles"

    reward: RewardRole = RewardRole()


class ScoringConfig(ScorerRoleSettings, RewardSettings, JobConfig):
    """The settings of every job that scores."""

    role: ClassVar[str] = "reward"  # its model's role, and the prefix of its keys as the user writes them


class EvalRewardSettings(Section):
    """The options for held-out rewards, which score evaluations and are never trained on."""

    subject: ClassVar[str] = "Held-out rewards"

    eval_reward_model_name_or_path: Annotated[str | None, NO_GRADIENT, AFFECTS_EVAL] = None
    """A held-out reward model, which scores only evaluations and is never trained on. It needs held-out prompts."""
    eval_reward_label: Annotated[str | None, NO_GRADIENT, AFFECTS_EVAL] = None
    """Like `reward_label`, for the held-out reward model."""
    eval_reward_input: Annotated[InputStyle, NO_GRADIENT, AFFECTS_EVAL] = "auto"
    """Like `reward_input`, for the held-out reward model."""
    eval_reward_append_eos: Annotated[bool, NO_GRADIENT, AFFECTS_EVAL] = False
    """Like `reward_append_eos`, for the held-out reward model."""
    eval_reward_max_length: Annotated[int | None, NO_GRADIENT, AFFECTS_EVAL] = Field(None, ge=8)
    """Like `reward_max_length`, for the held-out reward model."""
    eval_reward_funcs: Annotated[list[RewardFunc], OneOrMany, NO_GRADIENT, AFFECTS_EVAL] = []
    """Held-out reward functions or URLs, given as in `reward_funcs`. They score only evaluations and are never trained
    on."""

    @field_validator("eval_reward_funcs")
    @classmethod
    def _eval_rewards_with_full_names(cls, entries: list[RewardFunc]) -> list[RewardFunc]:
        return with_full_names(entries)

    @property
    def has_eval_rewards(self) -> bool:
        return bool(self.eval_reward_model_name_or_path or self.eval_reward_funcs)

    @model_validator(mode="after")
    def _eval_rewards_are_complete(self) -> Self:
        check_urls(self.eval_reward_funcs, "eval_reward_funcs")
        _give_tokenizers(self.eval_reward_funcs, self)
        if not self.eval_reward_model_name_or_path:
            for key, field in EvalRewardSettings.model_fields.items():
                if key != "eval_reward_funcs" and getattr(self, key) not in (field.default, ""):
                    raise ValueError(f"`{key}` needs `eval_reward_model_name_or_path`. Set that, or remove the key.")
        return self


class EvalRewardRoleSettings(Section):
    """The role of the held-out reward model."""

    subject: ClassVar[str] = "Roles"

    eval_reward: Annotated[RewardRole, NO_GRADIENT] = RewardRole()


class EvalRewardConfig(ScoringConfig):
    """A scoring config with the held-out rewards in place of the rewards, so that the same code scores with both."""

    role: ClassVar[str] = "eval_reward"


def eval_reward_config(config: ScoringConfig) -> ScoringConfig:
    """The scoring config of a job's held-out rewards.

    Nothing that shapes the training score comes along: no weights, no clamp and no penalty.
    """
    shared = {key: getattr(config, key) for key in (*JobConfig.model_fields, "reward_func_workers", "reward_timeout")}
    held_out = {key.removeprefix("eval_"): value for key, value in config if key.startswith(EvalRewardConfig.role)}
    return EvalRewardConfig.model_construct(**shared, **held_out)
