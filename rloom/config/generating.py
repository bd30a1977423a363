"""The options of every job that samples from a policy."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from rloom.config.schema import OneOrMany, WeightSettings
from rloom.config.scoring import ScoringConfig
from rloom.config.section import INCIDENTAL, Section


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
    max_batch_size: Annotated[int, INCIDENTAL] = Field(128, ge=1)
    """Sequences that one worker decodes together, in whole groups."""
    cuda_graphs: Annotated[bool, INCIDENTAL] = False
    """Replay the native sampler's decoding steps as CUDA graphs. This has not run on a GPU."""


class SamplerRoleSettings(Section):
    """Roles"""

    placement: Annotated[Literal["auto", "separate", "colocated"], INCIDENTAL] = "auto"
    """Whether roles get GPUs of their own or share them. `auto` separates them where there are enough."""
    rollout: RolloutRole = RolloutRole()


class GeneratingConfig(SamplerRoleSettings, SamplingSettings, PromptSettings, WeightSettings, ScoringConfig):
    """What every job that samples is told."""
