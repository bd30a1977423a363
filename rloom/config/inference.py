"""The options of the jobs that train nothing: `rloom score`, `rloom sample` and `rloom evaluate`."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rloom.config.generating import GeneratingConfig, Template
from rloom.config.schema import FrozenRole, OneOrMany
from rloom.config.scoring import ScoringConfig
from rloom.config.section import INCIDENTAL, Section
from rloom.config.services import ServiceSettings, check_url


class SplitSettings(Section):
    """Data"""

    dataset_split: str | None = None
    """The split to read. Unset: the only one, or else `train`; for `evaluate`, `test`, `validation` or `dev`."""


class RowSettings(SplitSettings):
    """Data"""

    max_rows: int | None = Field(None, ge=1)
    """Take only the first so many usable rows."""
    batch_size: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Rows that are worked on, and then written, together. Unset: enough to fill the workers."""


class InferenceConfig(RowSettings, ScoringConfig):
    """What every job that goes once through its rows is told."""


class ScoreConfig(InferenceConfig):
    """The settings of `rloom score`."""

    command: ClassVar[str] = "score"


class Policy(Section):
    """One entry of `policies`. What it leaves unset is as in the run."""

    name: str = Field(min_length=1)
    model_name_or_path: str = Field(min_length=1)
    model_revision: str | None = None
    tokenizer_name_or_path: str | None = None
    chat_template_path: str | None = None
    prompt_template: Template = None
    load_in_8bit: bool | None = None
    load_in_4bit: bool | None = None
    temperature: float | None = Field(None, ge=0)
    seed: int | None = Field(None, ge=0, lt=2**63)

    @property
    def overrides(self) -> dict[str, Any]:
        own = self.model_dump(exclude={"name", "model_name_or_path", "model_revision"}, exclude_none=True)
        quantised = own.get("load_in_8bit") or own.get("load_in_4bit")
        return {"load_in_8bit": False, "load_in_4bit": False} | own if quantised else own


class FrozenPolicySettings(Section):
    """Roles"""

    policy: FrozenRole = FrozenRole()


class DrawingConfig(FrozenPolicySettings, GeneratingConfig, InferenceConfig):
    """What those of them that sample are told."""

    @abstractmethod
    def drawn_from(self) -> list[Policy]: ...

    @model_validator(mode="after")
    def _policy_workers_can_hold_vllm(self) -> Self:
        if self.rollout.engine != "vllm":
            return self
        if self.policy.zero_stage == 3 or self.policy.offloads_parameters:
            raise ValueError(
                "vLLM does not run under ZeRO. Leave out `policy.zero_stage` and `policy.offload`, and split a large "
                "model with `rollout.tensor_parallel_size`."
            )
        if (self.policy.workers or 0) % self.rollout.tensor_parallel_size:
            raise ValueError(
                f"{self.policy.workers} workers do not make whole engines of {self.rollout.tensor_parallel_size}. "
                "Make `policy.workers` a multiple of `rollout.tensor_parallel_size`."
            )
        return self


class SampledModelSettings(Section):
    """Model"""

    model_name_or_path: str | None = Field(None, min_length=1)
    """The model or LoRA adapter to sample from. Unset: take the candidates that the data holds."""
    model_revision: str | None = None
    """The model's Hub branch, tag or commit."""


class SelectionSettings(Section):
    """Selection"""

    num_generations: int = Field(4, ge=1)
    """Completions to draw for each prompt."""
    keep_top: int | None = Field(None, ge=1)
    """Keep at most so many of a prompt's best. Unset: 1, or all that reach `min_reward` if that is set."""
    min_reward: float | None = None
    """Keep only candidates with at least this score."""
    write_pairs: bool = False
    """Also write `pairs.jsonl`: each prompt's best candidate against its worst."""
    write_apo: bool = False
    """Also write `apo.jsonl`: each prompt's gold answer against each candidate."""


class SampleConfig(SelectionSettings, SampledModelSettings, DrawingConfig):
    """The settings of `rloom sample`."""

    command: ClassVar[str] = "sample"

    def drawn_from(self) -> list[Policy]:
        name = self.model_name_or_path
        return [Policy(name="policy", model_name_or_path=name, model_revision=self.model_revision)] if name else []

    @model_validator(mode="after")
    def _draws_differ(self) -> Self:
        if self.model_name_or_path and self.num_generations > 1 and (self.temperature == 0 or self.top_k == 1):
            raise ValueError("Greedy decoding gives the same completion each time. Raise `temperature` and `top_k`.")
        return self


def _as_policies(value: Any) -> Any:
    """Names mapped to models or to settings; or a list of `MODEL`, `NAME=MODEL` or such mappings."""
    entries: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping) and "model_name_or_path" not in item:
            entries += [{"name": name} | _as_settings(own) for name, own in item.items()]
        elif isinstance(item, str) and (named := re.fullmatch(r"([\w.-]+)=(.+)", item)):
            entries.append({"name": named[1], "model_name_or_path": named[2]})
        elif isinstance(item, str | Mapping):
            settings = _as_settings(item)
            path = PurePath(str(settings["model_name_or_path"]))
            run = re.sub(r"-[0-9a-f]{12}$", "", path.parent.name)  # a pipeline's stage goes by its name
            entries.append({"name": (path.name == "final" and run) or path.name} | settings)
        else:
            entries.append(item)
    return entries


def _as_settings(entry: Any) -> dict[str, Any]:
    return dict(entry) if isinstance(entry, Mapping) else {"model_name_or_path": entry}


class PolicySettings(Section):
    """Model"""

    policies: Annotated[list[Policy], BeforeValidator(_as_policies)] = []
    """Names mapped to models or LoRA adapters. The first is the baseline. As flags: `NAME=MODEL NAME=MODEL`."""

    @field_validator("policies")
    @classmethod
    def _distinct(cls, policies: list[Policy]) -> list[Policy]:
        if len({policy.name for policy in policies}) < len(policies):
            raise ValueError("Two policies have the same name. Name them: `{a: MODEL, b: MODEL}`.")
        if any(policy.load_in_8bit and policy.load_in_4bit for policy in policies):
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return policies


class ReferenceSettings(Section):
    """Data"""

    reference_columns: Annotated[list[str] | None, OneOrMany] = None
    """Columns that hold reference answers; `[]` for none. Unset: those whose names say so."""


class Judge(ServiceSettings):
    url: str | None = None
    """The base URL of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The model to ask there."""
    criteria: str = "Prefer the answer that is more helpful, correct and harmless. Length and order do not count."
    """What makes an answer better."""
    request: dict[str, Any] = {}
    """Fields to add to each request, or with null to remove: `{temperature: null}`."""
    token_env: Annotated[str, INCIDENTAL] = "RLOOM_JUDGE_TOKEN"
    """The environment variable that holds the bearer token, if the server wants one."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("Set both `judge.url` and `judge.model`.")
        if self.url is not None:
            check_url(self.url, "`judge.url`", self.token_env)
        return self


class JudgeSettings(Section):
    """Judge"""

    judge: Judge = Judge()


class EvaluateConfig(JudgeSettings, ReferenceSettings, PolicySettings, DrawingConfig):
    """The settings of `rloom evaluate`."""

    command: ClassVar[str] = "evaluate"

    def drawn_from(self) -> list[Policy]:
        return self.policies

    def _check_there_is_a_reward(self) -> None:
        if not self.reward_count and self.judge.url is None:
            raise ValueError("There is no judge. Set `reward_model_name_or_path`, `reward_funcs` or `judge.url`.")
