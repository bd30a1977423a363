"""Check the sampler and the training pass against plain transformers, and time them: on one GPU, without Ray.

python -m benchmarks.one_device --config benchmarks/workloads/letters.yaml

It takes the keys of `rloom rloo`, and falls back to the CPU. It exits with 1 if a check fails.
"""

import logging
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rloom import records
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, settle_trained
from rloom.config.schema import FrozenRole
from rloom.data.order import prompts_for_step
from rloom.errors import UserError
from rloom.models.causal import CausalLM
from rloom.models.hosting import HostedModel, sample_index
from rloom.models.loading import load_policy
from rloom.models.routing import packing_obstacle
from rloom.records import Group, Prompt
from rloom.rloo.policy import Policy
from rloom.rloo.setup import Data, Setup, prepare
from rloom.sampling.sampler import Sampler
from rloom.sampling.stream import Stream
from rloom.training.engine import Engine
from rloom.training.ranks import Ranks

_EXACT = 1e-4  # in fp32: of the gradient's norm, and per token in log-prob
_ROUNDED = 2.0  # in bfloat16: times the error of plain transformers in bfloat16
_CHECKED_PROMPTS = 4


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def parity(setup: Setup, prompts: Sequence[Prompt], device: torch.device) -> list[Check]:
    """The answers come from plain transformers in fp32 with an fp64 softmax, one sequence at a time."""
    config = setup.config
    module = CausalLM(_weights(setup, config.dtype, device), config.temperature, bool(config.gradient_checkpointing))
    engine = Engine(module, FrozenRole(zero_stage=0), config.dtype, Ranks(0, 1, device))
    ours = HostedModel(module, engine, config.token_budget, setup.longest_sequence)
    if ours.slow_route and not packing_obstacle(module.pretrained, setup.longest_sequence):
        return [Check(f"start-up trial: the model {ours.slow_route}", 1, 0)]
    print(f"The model uses {module.route.value}.")
    sampler = Sampler(module, setup.tokenizer(), config, setup.stop_ids, device)
    groups = sampler.sample(list(enumerate(prompts)), config.num_generations, Stream(config.seed, 0))
    advantages = np.random.default_rng(0).normal(size=(len(groups), config.num_generations))

    sums = np.zeros_like(advantages)
    for microbatch in ours.microbatches(groups, records.every_sample(groups)):
        at, logprobs = sample_index(microbatch), ours.forward(groups, microbatch)[0]
        (logprobs @ logprobs.new_tensor(advantages[at])).backward()
        sums[at] = logprobs.detach().cpu().numpy()
    sampled = [completion.sampler_logprobs for group in groups for completion in group.completions]
    actual = _Answers(np.concatenate(sampled), sums, _gradient(module.model))
    del module, engine, ours, sampler

    exact, lengths = _plain(setup, "float32", groups, advantages, device), records.lengths(groups)
    limits = [_EXACT] * 3
    if config.dtype != "float32":
        per_token, _, gradient = _plain(setup, config.dtype, groups, advantages, device).errors(exact, lengths)
        limits = [_ROUNDED * error for error in (per_token, per_token, gradient)]
    names = "sampler's log-probs, per token", "trainer's log-probs, per token", "gradient, of its norm"
    return [Check(*entry) for entry in zip(names, actual.errors(exact, lengths), limits, strict=True)]


@dataclass(frozen=True)
class _Answers:
    tokens: np.ndarray  # each one's log-prob
    sums: np.ndarray  # each completion's
    gradient: Tensor

    def errors(self, exact: "_Answers", lengths: np.ndarray) -> tuple[float, float, float]:
        return (
            float(np.abs(self.tokens - exact.tokens).mean()),
            float(np.abs(self.sums - exact.sums).sum() / lengths.sum()),
            float(((self.gradient - exact.gradient).square().sum() / exact.gradient.square().sum()).sqrt()),
        )


def _plain(setup: Setup, dtype: str, groups: Sequence[Group], advantages: np.ndarray, device: torch.device) -> _Answers:
    model, tokens = _weights(setup, dtype, device), []
    for group, own in zip(groups, advantages, strict=True):
        for completion, advantage in zip(group.completions, own, strict=True):
            ids = torch.from_numpy(np.concatenate([group.prompt.token_ids, completion.token_ids])).long().to(device)
            size = len(completion.token_ids)
            # On a CPU, torch's fp32 softmax over a large vocabulary is itself off by as much as the limit.
            logits = model(input_ids=ids[None]).logits[0, -size - 1 : -1].double() / setup.config.temperature
            logprobs = logits.log_softmax(-1).gather(1, ids[-size:, None]).squeeze(1)
            (advantage * logprobs.sum()).backward()
            tokens.append(logprobs.detach().cpu().numpy())
    return _Answers(
        np.concatenate(tokens), np.reshape([own.sum() for own in tokens], advantages.shape), _gradient(model)
    )


def _weights(setup: Setup, dtype: str, device: torch.device) -> nn.Module:
    """Always the values that the run's precision holds."""
    model = load_policy(setup.policy, setup.config, device, setup.config.seed, keeps_initial_adapter=False)
    for parameter in model.parameters():  # not the buffers: rounded RoPE frequencies would widen the limits
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return model.to(device)


def _gradient(model: nn.Module) -> Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).float().flatten().cpu() for p in trained])


def timings(setup: Setup, data: Data, device: torch.device, steps: int) -> dict[str, tuple[float, float]]:
    """For each phase, its median seconds and generated tokens a second. A first step is not counted."""
    config, policy = setup.config, Policy(setup, Ranks(0, 1, device))
    seconds: dict[str, list[float]] = {}
    tokens = []

    def timed(phase: str, work: Callable[..., Any], *arguments: Any) -> Any:
        start, result = time.perf_counter(), work(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.setdefault(phase, []).append(time.perf_counter() - start)
        return result

    for step in range(steps + 1):
        prompts = prompts_for_step(data.train.prompts, step + 1, config)
        groups = timed("sampling", policy.sample, prompts, config.num_generations, Stream(config.seed, step))
        scores = np.random.default_rng(step).normal(size=(len(groups), config.num_generations))
        timed("training pass", policy.learner.take, groups, scores, None, scores.size, 0.0)
        timed("update", policy.learner.update)
        tokens.append(records.lengths(groups).sum())
    return {phase: (statistics.median(own[1:]), sum(tokens[1:]) / sum(own[1:])) for phase, own in seconds.items()}


def main(arguments: Sequence[str]) -> int:
    cuda = torch.cuda.is_available()
    device = torch.device("cuda:0" if cuda else "cpu")
    sources = parse_flags(RlooConfig, arguments, "python -m benchmarks.one_device", __doc__)
    setup, data = prepare(load_config(RlooConfig, *sources))
    if setup.config.quantization:
        raise UserError("A quantised model has no fp32 twin to be checked against. Leave out `load_in_4bit` or 8.")
    hardware = Hardware(1, cuda, cuda and torch.cuda.is_bf16_supported(including_emulation=False))
    setup = setup.with_config(settle_trained(setup.config, "policy", hardware))
    if cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # as in a worker
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    if not dist.is_initialized():
        os.environ.update(LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("nccl" if cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1)

    print(f"{torch.cuda.get_device_name() if cuda else 'CPU'}, {setup.config.dtype}")
    fallbacks = BufferingHandler(capacity=100)  # such as a kernel that failed its trial
    for name in ("rloom.models", "rloom.sampling"):
        logging.getLogger(name).addHandler(fallbacks)
    checks = parity(setup, data.train.prompts[:_CHECKED_PROMPTS], device)
    checks += [Check(record.getMessage(), 1, 0) for record in fallbacks.buffer]
    for check in checks:
        print(f"{'ok' if check.passed else 'FAILED':8}{check.name}: {check.error:.2g} (limit {check.limit:.2g})")
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    for phase, (seconds, rate) in timings(setup, data, device, steps=3).items():
        print(f"{phase:16}{seconds:8.3f} s a step {rate:10.0f} generated tokens/s")
    if cuda:
        print(f"Peak memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    return 0 if all(check.passed for check in checks) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
