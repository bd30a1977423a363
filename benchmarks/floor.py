"""A step's arithmetic floor: the FLOPs of its products with weights, over the rate of a large matrix product."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

from rloom.algorithms.rl.setup import Data, Setup
from rloom.data.splits import prompts_for_step
from rloom.rewards.spec import RewardModelSpec

_TRAINING_PASSES = 3  # a forward pass, and a backward pass of twice its cost


def product_rate(device: torch.device, dtype: torch.dtype, seconds: float = 5.0) -> float:
    """FLOP/s: the median of as many products as fit in that time."""
    size = 2048 if device.type == "cpu" else 8192
    left, right, result = torch.randn(3, size, size, device=device, dtype=dtype)
    torch.mm(left, right, out=result)[0, 0].item()  # the first loads the library
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        torch.mm(left, right, out=result)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(times)


def step_flops(setup: Setup, data: Data, folder: Path) -> list[float]:
    """For each step of the run in that folder, which must have logged all of its groups.

    Sampling, the reference and training each read a prompt once and every completion, and the reward model reads
    each text. Attention, the optimizer and all that is not a matrix product count for nothing.
    """
    with torch.device("meta"):
        policy = AutoModelForCausalLM.from_config(setup.policy.config())
    body, head = _per_token(policy.base_model), _per_token(policy.get_output_embeddings())
    passes, scoring = 1 + (setup.config.beta > 0) + _TRAINING_PASSES, _scoring_flops(setup.reward_model)
    samples, flops = read_lines(folder / "completions.jsonl"), []
    for metrics in read_lines(folder / "metrics.jsonl"):
        own, generated = [row for row in samples if row["step"] == metrics["step"]], metrics["completions/tokens"]
        prompts = prompts_for_step(data.train.prompts, metrics["step"], setup.config)
        inputs = sum(len(prompt.token_ids) for prompt in prompts) + generated - len(own)  # a last token is no input
        flops.append(passes * (inputs * body + generated * head) + sum(map(scoring, own)))
    return flops


def read_lines(file: Path) -> list[dict]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _scoring_flops(spec: RewardModelSpec | None) -> Callable[[dict], int]:
    """Return a function from a logged completion to the FLOPs of its score."""
    if spec is None:
        return lambda row: 0
    with torch.device("meta"):
        per_token = _per_token(AutoModelForSequenceClassification.from_config(spec.model.config()).base_model)
    formatter = spec.formatter()
    return lambda row: per_token * len(formatter.encode(row["prompt"], row["completion"], row["ended"]).token_ids)


def _per_token(module: nn.Module) -> int:
    return 2 * sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear | Conv1D))
