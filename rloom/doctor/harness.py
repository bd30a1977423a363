"""The models that the doctor's numerical checks test, their inputs, and their oracles."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rloom import fast_paths
from rloom.algorithms.rl.setup import Setup, prepare
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_trained
from rloom.config.schema import FrozenRole
from rloom.doctor import models, task
from rloom.doctor.models import Oracle, in_precision, plain_outputs
from rloom.doctor.results import Finding, Findings
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.fast_paths import FastPath
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.loading import load_policy
from rloom.models.logprobs import LogprobRunner
from rloom.models.recurrent import shared_layer_types
from rloom.records import Completion, Episode, Group, Prompt, StopReason
from rloom.rollout.tool_client import EpisodeRequest, Item
from rloom.runs.terminal import quietly

# Each prompt's length, with those of its completions: the shortest possible, some beyond a kernel's block of 128,
# and a prompt that is long enough for a GPU to attend to it apart from its branches.
_SHAPES = [(1, [1, 2, 20, 9]), (9, [140, 1, 33, 64]), (70, [5, 48, 17, 30]), (270, [70, 12, 3, 40])]
_PROMPT_LENGTHS = [*(prompt for prompt, _ in _SHAPES), 33, 4]
_REPLY_LENGTHS = (1, 3, 9, 70)
_SETTINGS = task.SETTINGS | {
    "num_generations": 4,
    "max_completion_length": 140,
    "temperature": 0.8,
    "stop_token_id": list(range(1, 12)),  # completions end at all lengths, so the batch shrinks and is filled again
    "rollout.max_batch_size": 16,
    "max_tokens_per_microbatch": 400,
    "gradient_checkpointing": False,
    "beta": 0,
    "optim": "sgd",  # so the change in the weights is the gradient
    "learning_rate": 0.01,
    "max_grad_norm": 0,
}


@dataclass(frozen=True)
class Harness:
    """The builder of the models that a check tests, and of their oracles."""

    ranks: Ranks
    dtypes: Sequence[str]  # the first is the one that a job would take
    disabled: Sequence[FastPath]  # since other checks have found them faulty
    settings: Mapping[str, Any]
    folder: Path

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def may_pack(self) -> bool:
        return not {"packing", "fused_head"} & set(self.disabled)

    def setup(
        self, architecture: str, settings: Mapping[str, Any], without: Sequence[FastPath] = (), **shape: int
    ) -> tuple[Setup, Sequence[Prompt]]:
        """Return a run's setup and its prompts, and turn off the fast paths in `without` until the next call."""
        fast_paths.set_disabled([*self.disabled, *without])
        folder = self.folder / "-".join([architecture, *map(str, shape.values())])
        if not folder.exists():
            models.save_model(folder, architecture, **shape)
        model = {"model_name_or_path": str(folder)}
        if "attn_logit_softcapping" in models.ARCHITECTURES[architecture]:
            model["attn_implementation"] = "eager"  # in the oracle, `sdpa` would drop the cap
        config = load_config(RlooConfig, _SETTINGS, self.settings, settings, model)
        with quietly("rloom.algorithms.rl.setup", logging.WARNING):
            setup, data = prepare(config, models.prompt_rows(_PROMPT_LENGTHS))
        hardware = Hardware(self.ranks.size, self.device.type == "cuda", "bfloat16" in self.dtypes)
        return setup.with_config(resolve_trained(setup.config, "policy", hardware)), list(data.train.prompts)

    def load(self, setup: Setup) -> nn.Module:
        """Load the model, with the same values each time. A new adapter is perturbed: at 0 it would hide its faults."""
        model = load_policy(setup.policy, setup.config, self.device, setup.config.seed, keeps_initial_adapter=False)
        perturb([parameter for name, parameter in model.named_parameters() if "lora_B" in name], seed=0)
        return model.to(self.device) if setup.config.quantization is None else model

    def host(self, setup: Setup) -> LogprobRunner:
        """Load the model onto an engine without sharding, and choose its forward mode."""
        config = setup.config
        module = CausalLM(self.load(setup), config.temperature, bool(config.gradient_checkpointing))
        engine = Engine(module, FrozenRole(zero_stage=0), config.dtype, Ranks(0, 1, self.device))
        return LogprobRunner(module, engine, config.token_budget, setup.longest_sequence)

    def oracle(
        self,
        setup: Setup,
        weights: Mapping[str, Tensor],
        groups: Sequence[Group],
        coefficients: np.ndarray | None = None,
    ) -> Oracle:
        """Build the oracle for these values of the trained parameters."""
        config = setup.config
        rounded, exact = self.load(setup), self.load(unquantized(setup))
        _overwrite(rounded, weights)
        _overwrite(in_precision(exact, torch.float64), {**dequantized(rounded), **weights})
        if shared_layer_types(exact):  # on a GPU, transformers may call the very kernels that are tested
            exact.cpu()
        inputs = groups, config.temperature, coefficients
        return Oracle(plain_outputs(exact, *inputs), plain_outputs(rounded, *inputs))

    def fallback(self, model: LogprobRunner) -> Findings:
        """Yield a finding if the model is not packed. Unless that was asked for, it has failed its start-up trial."""
        if model.model.mode is not ForwardMode.PACKED:
            yield Finding("failed" if self.may_pack else "skipped", f"The model {model.fallback_reason}.")


@dataclass(frozen=True)
class RandomReplies:
    """A stand-in for the tool workers. It answers each turn at once with random tokens, as many as still fit."""

    longest_prompt: int
    max_completion_length: int

    def submit(self, request: EpisodeRequest) -> Future[Completion]:
        (future := Future[Completion]()).set_result(self._answered(request))
        return future

    def wait_for(self, answers: SimpleQueue[Item]) -> Item:
        return answers.get_nowait()

    def _answered(self, request: EpisodeRequest) -> Completion:
        if (completion := request.completion) is None:
            return Completion.unstarted(Episode(request.key, np.empty(0, bool))).extended(request.prompt.token_ids)
        assert completion.episode is not None
        length = len(completion.token_ids)
        if not (fitting := [more for more in _REPLY_LENGTHS if length + more < self.max_completion_length]):
            return replace(completion, episode=replace(completion.episode, stop_reason=StopReason.FINISHED))
        random = np.random.default_rng([*request.key, length])
        return completion.extended(random.integers(models.VOCABULARY, size=random.choice(fitting), dtype=np.int32))


def random_groups(vocabulary: int, seed: int) -> list[Group]:
    random = np.random.default_rng(seed)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=length, dtype=np.int32)

    def completions(lengths: Sequence[int]) -> Iterator[Completion]:
        return (Completion(tokens(length), "", True, np.zeros(length, np.float32)) for length in lengths)

    return [
        Group(position, Prompt(position, "", tokens(prompt)), tuple(completions(lengths)))
        for position, (prompt, lengths) in enumerate(_SHAPES)
    ]


@torch.no_grad()
def perturb(parameters: Sequence[Tensor], seed: int) -> None:
    """Change the parameters in place, as an optimizer does, and by far more than rounding."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter += 0.03 * torch.randn(parameter.shape, generator=generator).to(parameter)


@torch.no_grad()
def _overwrite(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, value in weights.items():
        model.get_parameter(name).copy_(value)


def unquantized(setup: Setup) -> Setup:
    return replace(setup, config=setup.config.model_copy(update={"load_in_4bit": False, "load_in_8bit": False}))


def dequantized(model: nn.Module) -> dict[str, Tensor]:
    """Return the values that the model's quantised matrices stand for."""
    layers = {name: layer for name, layer in model.named_modules() if type(layer).__module__.startswith("bitsandbytes")}
    if not layers:
        return {}
    from peft.utils.integrations import dequantize_module_weight

    return {f"{name}.weight": dequantize_module_weight(layer) for name, layer in layers.items()}
