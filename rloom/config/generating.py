"""The options of every job that samples from a policy."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rloom.config.schema import OneOrMany, WeightSettings
from rloom.config.scoring import ScoringConfig
from rloom.config.section import INCIDENTAL, Section

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_ID)?$", re.IGNORECASE)
_VLLM_ONLY = ("tensor_parallel_size", "gpu_memory_utilization", "kv_cache_gib", "sleep", "runtime_env", "engine_kwargs")


def _has_a_slot(template: str | None) -> str | None:
    if template is not None and template.count("{}") != 1:
        raise ValueError("It must hold `{}` exactly once, where the prompt goes.")
    return template


Template = Annotated[str | None, AfterValidator(_has_a_slot)]


class TemplateSettings(Section):
    """Prompts"""

    prompt_template: Template = None
    """Text around each prompt, with `{}` for the prompt. Only the policy sees it."""


class PromptSettings(TemplateSettings):
    """Prompts"""

    max_prompt_length: int | None = Field(None, ge=1)
    """Skip prompts of more tokens. Unset: what the context leaves beside a whole completion."""
    max_length: int | None = Field(None, ge=2)
    """Limit on prompt plus completion, in tokens. Unset: the model's context."""


class SamplingSettings(Section):
    """Sampling"""

    max_completion_length: int = Field(512, ge=1)
    """Limit on a completion, in tokens."""
    temperature: float = Field(1.0, ge=0)
    """Divides the logits. 0 is greedy decoding."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling. Below 1, samples no longer follow the policy."""
    top_k: int = Field(0, ge=0)
    """Sample among the k likeliest tokens; 0 is off. Above 0, samples no longer follow the policy."""
    stop_token: Annotated[list[str], OneOrMany] = ["eos"]
    """Tokens that end a completion. `eos` stands for all of the model's end-of-text and end-of-turn tokens."""
    stop_token_id: Annotated[list[int], OneOrMany] = []
    """More such tokens, by id."""
    missing_eos_penalty: float | None = Field(None, ge=0)
    """Subtracted from the score of a completion that did not end."""


class RolloutRole(Section):
    max_batch_size: Annotated[int | None, INCIDENTAL] = Field(None, ge=1)
    """Sequences that one worker decodes together, in whole groups. Unset: fitted to the GPUs' free memory, or 128."""
    cuda_graphs: Annotated[bool | None, INCIDENTAL] = None
    """Replay the native sampler's decoding steps as CUDA graphs. Unset: on GPUs, if a start-up trial passes."""
    engine: Literal["native", "vllm"] = "native"
    """What generates the completions."""
    tensor_parallel_size: Annotated[int, INCIDENTAL] = Field(1, ge=1)
    """Workers that hold one vLLM engine between them. It must divide the number of workers that sample."""
    gpu_memory_utilization: Annotated[float | None, INCIDENTAL] = Field(None, gt=0, le=1)
    """The share of its GPU that vLLM fills. Unset: its cache has the size `rollout.kv_cache_gib`."""
    kv_cache_gib: Annotated[float | None, INCIDENTAL] = Field(None, gt=0)
    """GiB of vLLM's cache on each GPU. Unset: a batch at full length, or the memory that is left if that is less."""
    runtime_env: Annotated[dict[str, Any], INCIDENTAL] = {}
    """A Ray runtime environment for vLLM's workers, such as `{py_executable: /opt/vllm/bin/python}`."""
    engine_kwargs: dict[str, Any] = {}
    """More of vLLM's engine arguments, such as `{enforce_eager: true}`."""

    @property
    def batch_size(self) -> int:
        """`max_batch_size`, also where nothing has resolved it."""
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


class SamplerRoleSettings(Section):
    """Roles"""

    placement: Annotated[Literal["auto", "separate", "colocated"], INCIDENTAL] = "auto"
    """Whether roles get GPUs of their own or share them. `auto` takes what the planner estimates to be faster."""
    rollout: RolloutRole = RolloutRole()


class GeneratingConfig(SamplerRoleSettings, SamplingSettings, PromptSettings, WeightSettings, ScoringConfig):
    """What every job that samples is told."""
