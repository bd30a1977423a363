"""The settings of a vLLM worker, as plain values, since it may have other libraries than the coordinator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rloom.errors import UserError
from rloom.rollout.tool_client import ToolClient

# Users cannot change these arguments: they make vLLM's samples follow the policy, and its workers be rloom's actors.
FIXED_ARGUMENTS = {
    "distributed_executor_backend": "external_launcher",
    # Each actor sees only its own GPU, and this kernel opens its peers' memory.
    "disable_custom_all_reduce": True,
    "logprobs_mode": "processed_logprobs",  # after temperature
    "generation_config": "vllm",  # and so not the model's
    "skip_tokenizer_init": True,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}


@dataclass(frozen=True)
class VllmSetup:
    """Everything that a worker needs to start a vLLM engine and sample from it."""

    arguments: dict[str, Any]  # of `vllm.EngineArgs`
    sampling: dict[str, Any]  # of `vllm.SamplingParams`
    tokenizer_places: list[tuple[str, str | None]]
    sleeps: bool = False
    adapter: tuple[str, str | None] | None = None  # a saved adapter and its revision, if no trainer will send one
    stop_strings: Sequence[str] = ()  # rloom matches them, as vLLM has no tokenizer
    tools: ToolClient | None = None


def check_adapted(names: Iterable[str]) -> None:
    """Refuse LoRA on modules or weights that vLLM would leave out of an adapter with no more than a warning."""
    if outer := [name for name in names if any(part in name for part in ("embed", "lm_head", "magnitude"))]:
        raise UserError(
            f"vLLM cannot follow LoRA on {outer[0]}. Adapt only the linear layers inside the model "
            "(`lora_target_modules: all-linear`), or use `rollout.engine: native`."
        )
