"""What a vLLM worker is told: plain values, since it may have other libraries than the coordinator."""

from dataclasses import dataclass
from typing import Any

# vLLM's arguments on which it depends that the samples follow the policy, and that its workers are rloom's actors.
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
    arguments: dict[str, Any]  # of `vllm.LLM`
    sampling: dict[str, Any]  # of `vllm.SamplingParams`
    tokenizer_places: list[tuple[str, str | None]]
    sleeps: bool
