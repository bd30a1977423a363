"""The options of the jobs that train nothing: `score`, `sample`, `evaluate` and a pipeline's `prepare` stage."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rloom.config.generation import GeneratingConfig, PassSettings, Template
from rloom.config.schema import CommandConfig, FrozenRole, OneOrMany, SourceSettings
from rloom.config.scoring import ScoringConfig, ServiceSettings, check_url
from rloom.config.section import INCIDENTAL, Section


class SplitSettings(Section):
    """The option that picks the split of a job that reads only one."""

    subject: ClassVar[str] = "Data"

    dataset_split: str | None = None
    """The split to read. Unset: the only one, or else `train`; for `evaluate`, `test`, `validation` or `dev`."""


class RowSettings(SplitSettings):
    """The options for how many rows an inference job reads, and how many at a time."""

    max_rows: int | None = Field(None, ge=1)
    """Read at most this many usable rows, from the start of the data."""
    batch_size: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """The number of rows that are processed and then written together. Unset: enough to fill the workers."""
    resume_with_changes: Annotated[bool, INCIDENTAL] = False
    """Go on with a job that the first release stopped, although its rows are now read otherwise."""


class InferenceConfig(RowSettings, ScoringConfig):
    """The settings of every job that goes once through its rows."""


class ScoreConfig(InferenceConfig):
    """The settings of `rloom score`."""

    command: ClassVar[str] = "score"
    example: ClassVar[str] = "--dataset_name pairs.jsonl --reward_model_name_or_path runs/reward/final"
    common_keys: ClassVar[tuple[str, ...]] = ("dataset_name", "reward_funcs", "reward_model_name_or_path", "output_dir")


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
        """The run's settings that this policy replaces. Its choice of quantisation replaces the run's."""
        stated = self.model_dump(exclude={"name", "model_name_or_path", "model_revision"}, exclude_none=True)
        quantised = stated.get("load_in_8bit") or stated.get("load_in_4bit")
        return {"load_in_8bit": False, "load_in_4bit": False} | stated if quantised else stated


class FrozenPolicySettings(Section):
    """The policy role of a job that samples without training."""

    subject: ClassVar[str] = "Roles"

    policy: FrozenRole = FrozenRole()


class SamplingJobConfig(FrozenPolicySettings, GeneratingConfig, InferenceConfig):
    """The settings of the inference jobs that sample: `sample` and `evaluate`."""

    @abstractmethod
    def sampled_policies(self) -> list[Policy]: ...

    @model_validator(mode="after")
    def _a_policy_uses_the_tools(self) -> Self:
        if self.has_episodes and not self.sampled_policies():
            raise ValueError("Tools and environments need a policy to sample from, and the job names none.")
        return self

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
    """The options that name the model that `rloom sample` draws from."""

    subject: ClassVar[str] = "Model"

    model_name_or_path: str | None = Field(None, min_length=1)
    """The model or LoRA adapter to sample from. Unset: take the candidates that the data holds."""
    model_revision: str | None = None
    """The model's Hub branch, tag or commit."""


class SelectionSettings(Section):
    """The options of rejection sampling: how many candidates to draw, and which to keep."""

    subject: ClassVar[str] = "Selection"

    num_generations: int = Field(4, ge=1)
    """Completions to draw for each prompt."""
    keep_top: int | None = Field(None, ge=1)
    """Keep at most this many of a prompt's best candidates. Unset: 1, or all that reach `min_reward` if that is set."""
    min_reward: float | None = None
    """Keep only candidates with at least this score."""
    write_pairs: bool = False
    """Also write `pairs.jsonl`: each prompt's best candidate against its worst."""
    write_apo: bool = False
    """Also write `apo.jsonl`: each prompt's gold answer against each candidate."""


class SampleConfig(SelectionSettings, SampledModelSettings, SamplingJobConfig):
    """The settings of `rloom sample`."""

    command: ClassVar[str] = "sample"
    example: ClassVar[str] = (
        "--model_name_or_path Qwen/Qwen2.5-0.5B-Instruct --dataset_name problems.jsonl "
        "--reward_funcs rewards.py:correct --num_generations 16"
    )
    common_keys: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "dataset_name", "reward_funcs", "reward_model_name_or_path", "output_dir"),
        *("num_generations", "max_completion_length", "keep_top", "write_pairs"),
    )

    def sampled_policies(self) -> list[Policy]:
        name = self.model_name_or_path
        return [Policy(name="policy", model_name_or_path=name, model_revision=self.model_revision)] if name else []

    @model_validator(mode="after")
    def _draws_differ(self) -> Self:
        if self.model_name_or_path and self.num_generations > 1 and (self.temperature == 0 or self.top_k == 1):
            raise ValueError("Greedy decoding gives the same completion each time. Raise `temperature` and `top_k`.")
        return self


def _as_policies(value: Any) -> Any:
    """Normalise `policies` to a list of settings.

    It takes names mapped to models or to settings; or a list of `MODEL`, `NAME=MODEL` or such mappings.
    """
    entries: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping) and "model_name_or_path" not in item:
            entries += [{"name": name} | _as_settings(entry) for name, entry in item.items()]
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
    """The option that lists the policies that `rloom evaluate` compares."""

    subject: ClassVar[str] = "Model"

    policies: Annotated[list[Policy], BeforeValidator(_as_policies)] = []
    """The policies to evaluate, as names mapped to models or LoRA adapters. The first is the baseline. As flags:
    `NAME=MODEL NAME=MODEL`."""

    @field_validator("policies")
    @classmethod
    def _distinct(cls, policies: list[Policy]) -> list[Policy]:
        if len({policy.name for policy in policies}) < len(policies):
            raise ValueError("Two policies have the same name. Name them: `{a: MODEL, b: MODEL}`.")
        if any(policy.load_in_8bit and policy.load_in_4bit for policy in policies):
            raise ValueError("Set only one of `load_in_8bit` and `load_in_4bit`.")
        return policies


class GoldAnswerSettings(Section):
    """The option that says which columns hold gold answers."""

    subject: ClassVar[str] = "Data"

    reference_columns: Annotated[list[str] | None, OneOrMany] = None
    """The columns that hold gold answers; `[]` for none. Unset: the columns whose names suggest that they do."""


class Judge(ServiceSettings):
    """The `judge.*` options: the server of the LLM judge, and what it is asked."""

    url: str | None = None
    """The base URL of the LLM judge, an OpenAI-compatible server such as `http://localhost:8000/v1`."""
    model: str | None = None
    """The name of the LLM judge's model on that server."""
    criteria: str = "Prefer the answer that is more helpful, correct and harmless. Length and order do not count."
    """The instruction that tells the LLM judge what makes an answer better."""
    request: dict[str, Any] = {}
    """Fields to add to each request to the LLM judge. A null value removes a field: `{temperature: null}`."""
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
    """The LLM judge of `rloom evaluate`."""

    subject: ClassVar[str] = "LLM judge"

    judge: Judge = Judge()


class AnswerSettings(Section):
    """The option for how many answers each policy gives."""

    subject: ClassVar[str] = "Sampling"

    num_generations: int = Field(1, ge=1)
    """Answers to draw from each policy for each prompt. pass@k is reported for k = 1, 2, 4, ... and this number."""


class EvaluateConfig(
    JudgeSettings, AnswerSettings, PassSettings, GoldAnswerSettings, PolicySettings, SamplingJobConfig
):
    """The settings of `rloom evaluate`."""

    command: ClassVar[str] = "evaluate"
    example: ClassVar[str] = (
        "--policies '{before: Qwen/Qwen2.5-0.5B-Instruct, after: runs/grpo/final}' "
        "--dataset_name problems.jsonl --reward_funcs rewards.py:correct"
    )
    common_keys: ClassVar[tuple[str, ...]] = (
        *("policies", "dataset_name", "reward_funcs", "reward_model_name_or_path", "output_dir"),
        *("num_generations", "max_completion_length", "max_rows"),
    )

    def sampled_policies(self) -> list[Policy]:
        return self.policies

    def _check_there_is_a_reward(self) -> None:
        if not self.has_rewards and self.judge.url is None:
            raise ValueError(
                "Nothing scores the answers. Set `reward_model_name_or_path`, `reward_funcs` or `judge.url`."
            )

    @model_validator(mode="after")
    def _several_answers_have_a_use(self) -> Self:
        if self.num_generations == 1:
            return self
        if not self.policies:
            raise ValueError("`num_generations` counts a policy's answers, and there is none. Set `policies`.")
        if not self.has_rewards:
            raise ValueError("The LLM judge compares one answer of each policy. Add a reward, or `num_generations: 1`.")
        for policy in self.policies:
            if policy.overrides.get("temperature", self.temperature) == 0 or self.top_k == 1:
                raise ValueError(
                    f"Greedy decoding gives `{policy.name}` the same answer each time. Raise `temperature` and "
                    "`top_k`, or set `num_generations: 1`."
                )
        return self


class FunctionSettings(SourceSettings):
    """The options that name a `prepare` stage's function and its arguments."""

    function: str
    """The function that makes the new rows from those of the data: `file.py:name` or `module:name`."""
    kwargs: dict[str, Any] = {}
    """More keyword arguments for `function`. In a text, `${env:NAME}` stands for an environment variable."""


class PrepareConfig(CommandConfig, SplitSettings, FunctionSettings):
    """The settings of a `prepare` stage."""

    command: ClassVar[str] = "prepare"
