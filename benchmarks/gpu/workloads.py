"""The GPU benchmark's workloads: model shapes, lengths, and the time that each run is expected to take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

SYSTEMS = ("rloom", "trl")
FAST_PATHS = "fast_paths"  # their timings, which `--systems` selects as if they were a system


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    architecture: Mapping[str, Any]  # the arguments of `AutoConfig.for_model`
    has_reward_model: bool  # of the policy's shape. Without one, the reward is `distinct_words`.
    prompt_lengths: tuple[int, int]  # uniform between these
    prompts_per_step: int
    num_generations: int
    max_completion_length: int
    # Random weights give each token about the same probability. So if one token in so many is a stop token, lengths
    # are geometric, with this mean before they are cut at the limit. None: there is one stop token.
    tokens_per_stop_token: int | None
    trl_microbatch: int  # the first to try, in completions
    steps: int  # at most, with the first, which only warms up
    seconds: Mapping[str, float]  # each system's start-up and two steps, as expected, by which the deadline is shared

    @property
    def mean_completion_length(self) -> float:
        every, limit = self.tokens_per_stop_token or self.architecture["vocab_size"], self.max_completion_length
        return every * (1 - (1 - 1 / every) ** limit)


# TRL's `generate` is bound by the host, at 25 to 35 ms a token, and runs until the longest completion ends. So a step
# of `long` takes it about 65 s, and two fit. It keeps activations of about 1.5 MB a token for Pythia and 3.5 MB for
# Qwen, so its micro-batches, of 18,000 and 9,000 tokens at most, keep the GPU busy in about 30 GB.
TLDR = Workload(
    name="tldr",
    title="Pythia-1B, TL;DR lengths",
    architecture={
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    },
    has_reward_model=True,
    prompt_lengths=(128, 512),
    prompts_per_step=64,
    num_generations=4,
    max_completion_length=53,
    tokens_per_stop_token=None,
    trl_microbatch=32,
    steps=5,
    seconds={"rloom": 50, "trl": 35},
)
LONG = Workload(
    name="long",
    title="Qwen2.5-1.5B, long completions",
    architecture={
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
    has_reward_model=False,
    prompt_lengths=(64, 192),
    prompts_per_step=8,
    num_generations=8,
    max_completion_length=2048,
    tokens_per_stop_token=640,
    trl_microbatch=4,
    steps=4,
    seconds={"rloom": 70, "trl": 150, FAST_PATHS: 30},
)
HYBRID = Workload(
    name="hybrid",
    title="Qwen3.5-0.8B, long prompts",
    architecture={
        "model_type": "qwen3_5_text",  # three of four layers are recurrent
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    },
    has_reward_model=False,
    prompt_lengths=(256, 768),
    prompts_per_step=8,
    num_generations=8,
    max_completion_length=64,
    tokens_per_stop_token=None,
    trl_microbatch=8,
    steps=4,
    seconds={"rloom": 50, "trl": 35, FAST_PATHS: 20},
)
# TRL's run on `long` is by far the longest, and so goes last and takes what is left.
WORKLOADS = {workload.name: workload for workload in (TLDR, HYBRID, LONG)}


def small(workload: Workload) -> Workload:
    """The same architecture and kind of lengths, at a size that takes a CPU under a second a step."""
    shape = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2 * workload.architecture.get("num_key_value_heads", 1)}
    if "linear_key_head_dim" in workload.architecture:
        shape |= {"num_hidden_layers": 4, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return replace(
        workload,
        title=f"{workload.title}, scaled down",
        architecture={**workload.architecture, **shape, **heads},
        prompt_lengths=(4, 16),
        prompts_per_step=2,
        num_generations=4,
        max_completion_length=workload.max_completion_length // 53 + 4,
        tokens_per_stop_token=workload.tokens_per_stop_token and 12,
        trl_microbatch=4,
        steps=2,
    )


def distinct_words(completions: list[str], **_: Any) -> list[float]:
    """The share of distinct initials among a completion's first words. It costs as little as checking an answer."""
    return [len({word[0] for word in completion.split()[:16]}) / 16 for completion in completions]
