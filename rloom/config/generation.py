"""The options of every job that samples from a policy."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rloom.config.schema import OneOrMany, WeightSettings
from rloom.config.scoring import ScoringConfig
from rloom.config.section import AFFECTS_EVAL, INCIDENTAL, Section

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_ID)?$", re.IGNORECASE)
_VLLM_ONLY = ("tensor_parallel_size", "gpu_memory_utilization", "kv_cache_gib", "sleep", "runtime_env", "engine_kwargs")


def _has_a_slot(template: str | None) -> str | None:
    if template is not None and template.count("{}") != 1:
        raise ValueError("It must hold `{}` exactly once, where the prompt goes.")
    return template


def _can_be_matched(strings: list[str]) -> list[str]:
    if "" in strings:
        raise ValueError("An empty string would end every completion at once. Leave it out, or give `[]` for none.")
    "".join(strings).encode()  # raises a `ValueError` for bytes of a command line that are not UTF-8
    return strings


Template = Annotated[str | None, AfterValidator(_has_a_slot)]


class TemplateSettings(Section):
    """The option that wraps each prompt in a template."""

    subject: ClassVar[str] = "Prompts"

    prompt_template: Template = None
    """Text around each prompt, with `{}` for the prompt. Only the policy sees it."""


class PromptSettings(TemplateSettings):
    """The options for the template and the length of prompts to sample from."""

    max_prompt_length: int | None = Field(None, ge=1)
    """Skip prompts with more tokens than this. Unset: what the context leaves beside a full-length completion."""
    max_length: int | None = Field(None, ge=2)
    """Limit on prompt plus completion, in tokens. Unset: the model's context."""


class SamplingSettings(Section):
    """The options for how completions are sampled and when they end."""

    subject: ClassVar[str] = "Sampling"

    max_completion_length: Annotated[int, AFFECTS_EVAL] = Field(512, ge=1)
    """Limit on a completion, in tokens."""
    temperature: Annotated[float, AFFECTS_EVAL] = Field(1.0, ge=0)
    """The sampling temperature, which divides the logits. 0 is greedy decoding."""
    top_p: Annotated[float, AFFECTS_EVAL] = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Below 1, samples no longer follow the policy."""
    top_k: Annotated[int, AFFECTS_EVAL] = Field(0, ge=0)
    """Sample among the k likeliest tokens; 0 is off. Above 0, samples no longer follow the policy."""
    stop_token: Annotated[list[str], OneOrMany, AFFECTS_EVAL] = ["eos"]
    """Tokens that end a completion. `eos` stands for all of the model's end-of-text and end-of-turn tokens."""
    stop_token_id: Annotated[list[int], OneOrMany, AFFECTS_EVAL] = []
    """The ids of more tokens that end a completion."""
    stop_strings: Annotated[list[str], OneOrMany, AfterValidator(_can_be_matched), AFFECTS_EVAL] = []
    """Texts that end a completion, such as `</answer>`. It keeps the token that completes the first of them."""
    missing_eos_penalty: Annotated[float | None, AFFECTS_EVAL] = Field(None, ge=0)
    """Subtract this from the score of a completion that did not end with a stop token or a stop string."""


Function = str | Callable[..., Any]


class ToolSettings(Section):
    """The options for episodes, in which the policy calls tools or acts in an environment over several turns."""

    subject: ClassVar[str] = "Tools"

    tools: Annotated[list[Function], OneOrMany, AFFECTS_EVAL] = []
    """Functions that the policy may call, with type hints and docstrings: `file.py:name` or `module:name`."""
    environment_factory: Annotated[Function | dict[str, Function] | None, AFFECTS_EVAL] = None
    """A class with `reset`, of which each episode gets an instance; or several by name, for an `environment` column."""
    max_tool_calling_iterations: Annotated[int | None, AFFECTS_EVAL] = Field(None, ge=0)
    """Limit on the replies that the policy reads in an episode. Unset: only `max_completion_length` limits it."""
    max_tool_response_length: Annotated[int, AFFECTS_EVAL] = Field(8192, ge=64)
    """Limit on a tool's result, in characters. A longer one loses its middle."""
    tool_timeout: Annotated[float, INCIDENTAL] = Field(60, gt=0)
    """Seconds that one call of a tool or of an environment may take."""
    episode_timeout: Annotated[float, INCIDENTAL] = Field(600, gt=0)
    """An episode gets no further call or turn once its calls have taken this many seconds in all."""
    tool_memory_gib: Annotated[float, INCIDENTAL] = Field(8, gt=0)
    """The memory by which an episode's process may grow, in GiB. Beyond it the call fails."""
    tool_workers: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """The number of CPU workers that run the episodes' processes. Unset: one for every 16 cores of each node."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @model_validator(mode="after")
    def _turns_have_a_use(self) -> Self:
        if self.max_tool_calling_iterations is not None and not self.has_episodes:
            raise ValueError("`max_tool_calling_iterations` needs `tools` or `environment_factory`.")
        return self


def tool_settings(tools: Sequence[Function], environment_factory: Any) -> dict[str, Any]:
    """Return the settings for the tools and the environment that a job's `run` is given, if it is given any."""
    return {
        key: value for key, value in (("tools", list(tools)), ("environment_factory", environment_factory)) if value
    }


class RolloutRole(Section):
    """The `rollout.*` options of every job that samples: the generation engine and its memory."""

    max_batch_size: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Sequences that one worker decodes together, in whole groups. Unset: fitted to the GPUs' free memory, or 128."""
    cuda_graphs: Annotated[bool | None, INCIDENTAL] = None
    """Replay the native sampler's decoding steps as CUDA graphs. Unset: on GPUs, if a start-up trial passes."""
    engine: Literal["native", "vllm"] = "native"
    """The engine that generates the completions."""
    tensor_parallel_size: Annotated[int, INCIDENTAL] = Field(1, ge=1)
    """The number of workers that one vLLM engine is split across. It must divide the number of workers that sample."""
    gpu_memory_utilization: Annotated[float | None, INCIDENTAL] = Field(None, gt=0, le=1)
    """The share of its GPU that vLLM fills. Unset: its cache has the size `rollout.kv_cache_gib`."""
    kv_cache_gib: Annotated[float | None, INCIDENTAL] = Field(None, gt=0)
    """The size of vLLM's KV cache on each GPU, in GiB. Unset: enough for a batch at full length, or the memory that is
    left if that is less."""
    runtime_env: Annotated[dict[str, Any], INCIDENTAL] = {}
    """A Ray runtime environment for vLLM's workers, such as `{py_executable: /opt/vllm/bin/python}`."""
    engine_kwargs: dict[str, Any] = {}
    """More of vLLM's engine arguments, such as `{enforce_eager: true}`."""

    @property
    def batch_size(self) -> int:
        """`max_batch_size`, or its fallback if nothing has resolved it."""
        return self.max_batch_size or 128

    @model_validator(mode="after")
    def _only_vllm_takes_its_keys(self) -> Self:
        stated = [key for key, field in type(self).model_fields.items() if getattr(self, key) != field.default]
        if self.engine == "native" and (keys := [key for key in _VLLM_ONLY if key in stated]):
            raise ValueError(f"`rollout.{keys[0]}` needs `rollout.engine: vllm`.")
        return self

    @model_validator(mode="after")
    def _one_key_sizes_the_cache(self) -> Self:
        if self.kv_cache_gib is not None and self.gpu_memory_utilization is not None:
            raise ValueError(
                "`rollout.kv_cache_gib` and `rollout.gpu_memory_utilization` both size vLLM's cache. Set only one."
            )
        return self

    @model_validator(mode="after")  # a field's error would quote its value
    def _holds_no_secret(self) -> Self:
        variables = self.runtime_env.get("env_vars")
        names = variables if isinstance(variables, dict) else {}
        if secrets := [name for name in names if _SECRET.search(str(name))]:
            raise ValueError(f"`{secrets[0]}` would be saved with the run. Export it where the job starts instead.")
        return self


class PlacementSettings(Section):
    """The option that says whether roles share GPUs."""

    subject: ClassVar[str] = "Roles"

    placement: Annotated[Literal["auto", "separate", "colocated"], INCIDENTAL] = "auto"
    """Whether roles get GPUs of their own or share them. `auto` takes what the planner estimates to be faster."""


class SamplerRoleSettings(PlacementSettings):
    """The rollout role."""

    subject: ClassVar[str] = "Roles"

    rollout: RolloutRole = RolloutRole()


class GeneratingConfig(
    SamplerRoleSettings, ToolSettings, SamplingSettings, PromptSettings, WeightSettings, ScoringConfig
):
    """The settings of every job that samples."""


class PassSettings(Section):
    """The option that says when a completion counts as right."""

    subject: ClassVar[str] = "Rewards"

    pass_threshold: Annotated[float, AFFECTS_EVAL] = 1.0
    """A completion is right if its score reaches this."""
