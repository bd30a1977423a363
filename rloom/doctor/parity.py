"""The doctor's checks of each fast path against plain transformers. They run in this process, without Ray.

A check turns off the faster paths that build on the one it tests, so that a fault shows in the right one.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rloom import fast_paths
from rloom.algorithms.rl.batch import dispatch
from rloom.algorithms.rl.policy import Policy
from rloom.algorithms.rl.setup import Setup, prepare
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_trained
from rloom.config.schema import FrozenRole
from rloom.doctor import models, task
from rloom.doctor.models import Oracle, in_precision, plain_outputs
from rloom.doctor.results import Case, Finding, Findings, Result
from rloom.engine.engine import Engine, trained_parameters
from rloom.engine.overlap import overlap_obstacle
from rloom.engine.ranks import Ranks
from rloom.engine.zero import full_copy, import_deepspeed
from rloom.fast_paths import FastPath
from rloom.installation import is_installed
from rloom.models import head, varlen
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.loading import load_policy
from rloom.models.logprobs import LogprobRunner
from rloom.models.packing import Row, pack, pad
from rloom.records import Completion, Group, Prompt, SamplingSeed
from rloom.rewards.functions import ScoredGroups, Scores
from rloom.rollout.sampler import Sampler
from rloom.runs.terminal import quietly

# Each prompt's length, with those of its completions: the shortest possible, and some beyond a kernel's block of 128.
_SHAPES = [(1, [1, 2, 20, 9]), (9, [140, 1, 33, 64]), (70, [5, 48, 17, 30]), (150, [70, 12, 3, 40])]
_PROMPT_LENGTHS = [*(prompt for prompt, _ in _SHAPES), 33, 4]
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
_LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
_MOST_QUANTIZATION_ERROR = {"4bit": 0.15, "8bit": 0.02}  # of a matrix's norm; normal weights lose 0.09 and 0.007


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
        config = load_config(RlooConfig, _SETTINGS, self.settings, settings, {"model_name_or_path": str(folder)})
        with quietly("rloom.algorithms.rl.setup", logging.WARNING):
            setup, data = prepare(config, models.prompt_rows(_PROMPT_LENGTHS))
        hardware = Hardware(self.ranks.size, self.device.type == "cuda", "bfloat16" in self.dtypes)
        return setup.with_config(resolve_trained(setup.config, "policy", hardware)), list(data.train.prompts)

    def load(self, setup: Setup) -> nn.Module:
        """Load the model, with the same values each time. A new adapter is perturbed: at 0 it would hide its faults."""
        model = load_policy(setup.policy, setup.config, self.device, setup.config.seed, keeps_initial_adapter=False)
        _perturb([parameter for name, parameter in model.named_parameters() if "lora_B" in name], seed=0)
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
        rounded, exact = self.load(setup), self.load(_unquantized(setup))
        _overwrite(rounded, weights)
        _overwrite(in_precision(exact, torch.float64), {**_dequantized(rounded), **weights})
        inputs = groups, config.temperature, coefficients
        return Oracle(plain_outputs(exact, *inputs), plain_outputs(rounded, *inputs))

    def fallback(self, model: LogprobRunner) -> Findings:
        """Yield a finding if the model is not packed. Unless that was asked for, it has failed its start-up trial."""
        if model.model.mode is not ForwardMode.PACKED:
            yield Finding("failed" if self.may_pack else "skipped", f"The model {model.fallback_reason}.")


def fused_head(harness: Harness) -> Findings:
    """Check the chunked output layer's log-probs, entropies and gradient."""
    # Either gives several chunks. The odd size is Qwen's, whose last chunk is not aligned.
    vocabulary = 151_665 if harness.device.type == "cuda" else 9_001
    for dtype in harness.dtypes:
        yield Case(f"{dtype}, {vocabulary} words")
        setup, _ = harness.setup("llama", {"dtype": dtype}, without=["packing"], vocab_size=vocabulary)
        model = harness.host(setup)
        if model.model.mode is ForwardMode.PLAIN:
            yield Finding("failed", f"The model {model.fallback_reason}.")
            continue
        yield from _training_pass(harness, setup, model)
        wants_product = harness.device.type == "cuda" and dtype != "float32"
        if wants_product and (obstacle := head.fp32_product_obstacle(harness.device, getattr(torch, dtype))):
            yield Finding("warning", f"The GPU's product with an fp32 result is not used: {obstacle}")


def attention(harness: Harness) -> Findings:
    """Check packed attention without the variable-length kernel."""
    for dtype in harness.dtypes:
        yield from _packed_passes(harness, dtype, without=["varlen_attention"])


def varlen_attention(harness: Harness) -> Findings:
    """Check packed attention with the variable-length kernel."""
    if not varlen.has_kernel(harness.device, getattr(torch, harness.dtypes[0])):
        yield Finding("skipped", "The kernel needs a GPU of compute capability 8 or more.")
    else:
        yield from _packed_passes(harness, harness.dtypes[0], without=[])


def _packed_passes(harness: Harness, dtype: str, without: Sequence[FastPath]) -> Findings:
    for architecture, checkpointing in (("llama", False), ("gpt_neox", True)):
        yield Case(f"{architecture}, {dtype}" + (", gradient checkpointing" if checkpointing else ""))
        setup, _ = harness.setup(architecture, {"dtype": dtype, "gradient_checkpointing": checkpointing}, without)
        model = harness.host(setup)
        if model.model.mode is not ForwardMode.PACKED:
            yield from harness.fallback(model)
            continue
        if "varlen_attention" not in without:
            config = setup.policy.config()
            heads = config.num_attention_heads
            key_heads = getattr(config, "num_key_value_heads", heads)
            width = getattr(config, "head_dim", config.hidden_size // heads)
            if obstacle := varlen.obstacle(harness.device, getattr(torch, dtype), heads, key_heads, width):
                yield Finding("failed", f"The kernel is not used: {obstacle}")
                continue
        yield from _training_pass(harness, setup, model)


def _training_pass(harness: Harness, setup: Setup, model: LogprobRunner) -> Findings:
    module, device = model.model, harness.device
    groups = _random_groups(setup.policy.config().vocab_size, seed=0)
    coefficients = np.random.default_rng(0).normal(size=(len(groups), setup.config.num_generations))
    rows = [Row(group.prompt.token_ids, [completion.token_ids for completion in group.completions]) for group in groups]
    batch = pack(rows, device, module.last_layer) if module.mode is ForwardMode.PACKED else pad(rows, device)
    logprobs, entropies = module(batch=batch, entropy=True)
    per_token = np.repeat(coefficients, [len(token_ids) for row in rows for token_ids in row.completions])
    (logprobs * logprobs.new_tensor(per_token)).sum().backward()

    oracle = harness.oracle(setup, trained_parameters(module.model), groups, coefficients)
    yield from oracle.compare_logprobs(logprobs.detach().cpu().numpy())
    yield from oracle.compare_entropies(entropies.cpu().numpy())
    yield from oracle.compare_gradient(models.gradient_of(module.model))


def decoding(harness: Harness) -> Findings:
    """Check the native sampler without CUDA graphs."""
    return _decoding(harness, graphs=False)


def cuda_graphs(harness: Harness) -> Findings:
    """Check the native sampler with CUDA graphs, also under ZeRO stages 2 and 3."""
    if harness.device.type != "cuda":
        yield Finding("skipped", "It needs a GPU.")
        return
    if not harness.may_pack:
        yield Finding("skipped", "Graphs need packing.")
        return
    yield from _decoding(harness, graphs=True)
    for stage in (2, 3):
        yield from _policy_rollouts(harness, stage)


def _policy_rollouts(harness: Harness, stage: int) -> Findings:
    """Check a policy's rollouts with CUDA graphs, before and after an update.

    Stage 3 gathers the weights anew for each rollout, so a graph that is kept may read where they no longer are.
    """
    yield Case(f"ZeRO-{stage}")
    settings = {"dtype": harness.dtypes[0], "rollout.cuda_graphs": True, "policy.zero_stage": stage}
    setup, prompts = harness.setup("llama", settings)
    policy = Policy(setup, harness.ranks)
    for step in range(2):
        yield Case(f"ZeRO-{stage}, rollout {step + 1}")
        replays = _replays(policy.sampler)
        [groups] = policy.sample(prompts, setup.config.num_generations, SamplingSeed(0, step), parts=1)
        yield from _replayed(policy.sampler, replays)
        yield from harness.oracle(setup, _working_weights(policy), groups).compare_samples(groups)
        _train_step(policy, groups, _scores(groups, step))
    policy.engine.close()


def _decoding(harness: Harness, graphs: bool) -> Findings:
    default_dtype, *others = harness.dtypes
    cases = [
        ("llama", default_dtype, False),
        ("gpt_neox", default_dtype, True),
        *(("llama", dtype, True) for dtype in others),
    ]
    for architecture, dtype, lora in cases:
        name = f"{architecture}, {dtype}" + (", LoRA" if lora else "")
        yield Case(name)
        settings = {"dtype": dtype, "rollout.cuda_graphs": graphs} | (_LORA if lora else {})
        setup, prompts = harness.setup(architecture, settings)
        model = harness.host(setup)
        yield from harness.fallback(model)
        sampler, weights = _sampler(harness, setup, model), trained_parameters(model.model.model)
        for step in range(2):
            if step:
                yield Case(f"{name}, after the weights changed")
                _perturb(list(weights.values()), seed=step)
            replays = _replays(sampler)
            groups = sampler.sample(list(enumerate(prompts)), setup.config.num_generations, SamplingSeed(0, step))
            yield from _replayed(sampler, replays) if graphs else ()
            yield from harness.oracle(setup, weights, groups).compare_samples(groups)


def _sampler(harness: Harness, setup: Setup, model: LogprobRunner) -> Sampler:
    return Sampler(model.model, setup.tokenizer(), setup.config, setup.stop_ids, harness.device)


def _replays(sampler: Sampler) -> int:
    return sampler.graphs.replays if sampler.graphs else 0


def _replayed(sampler: Sampler, before: int) -> Findings:
    """Yield a failure, unless graphs have decoded the last rollout."""
    obstacle = sampler.graphs.obstacle if sampler.graphs else "the sampler has declined them"
    if obstacle or _replays(sampler) == before:
        yield Finding("failed", f"Decoding ran without graphs: {obstacle or 'none was replayed'}")


def quantization(harness: Harness) -> Findings:
    """Check 4-bit and 8-bit weights, and training and sampling with LoRA over them."""
    if not is_installed("bitsandbytes"):
        yield Finding("skipped", "bitsandbytes is not installed.")
        return
    for kind, limit in _MOST_QUANTIZATION_ERROR.items():
        yield Case(f"{kind}, {harness.dtypes[0]}", {f"load_in_{kind}": False})
        settings = {"dtype": harness.dtypes[0], f"load_in_{kind}": True, "max_completion_length": 16} | _LORA
        setup, prompts = harness.setup("llama", settings)
        restored, original = _dequantized(harness.load(setup)), harness.load(_unquantized(setup)).state_dict()
        errors = [
            float((weight.float() - original[name]).norm() / original[name].norm()) for name, weight in restored.items()
        ]
        if not errors:
            yield Finding("failed", "No layer was quantised.")
            continue
        yield Finding.of_error("relative error of the quantised weights", float(np.max(errors)), limit)
        model = harness.host(setup)
        yield from harness.fallback(model)
        yield from _training_pass(harness, setup, model)
        groups = _sampler(harness, setup, model).sample(list(enumerate(prompts)), 4, SamplingSeed(0, 0))
        yield from harness.oracle(setup, {}, groups).compare_samples(groups)


def zero(harness: Harness) -> Findings:
    """Check the gradient that ZeRO applies, at several stages. All ranks run this together.

    A second update shows what the first left behind, and stage 3 prefetches in it.
    """
    (default_dtype, *others), cuda = harness.dtypes, harness.device.type == "cuda"
    for stage in (2, 3):
        yield from _updates(harness, stage, default_dtype)
    if not cuda:
        return
    yield from _updates(harness, 1, default_dtype)
    for dtype in others:
        yield from _updates(harness, 2, dtype)
    for stage in (2, 3) if harness.ranks.size > 1 else ():
        yield from _updates(harness, stage, default_dtype, overlap=True)
    yield from _updates(harness, 2, default_dtype, offload="optimizer")
    yield from _updates(harness, 3, default_dtype, offload="all")


def _updates(harness: Harness, stage: int, dtype: str, offload: str = "none", overlap: bool = False) -> Findings:
    name = f"ZeRO-{stage}, {dtype}" + ("" if offload == "none" else f", offload {offload}") + ", overlap_comm" * overlap
    avoided_by = {"disabled_fast_paths": ["overlap_comm"]} if overlap else None
    yield Case(name, avoided_by)
    layout = {"policy.zero_stage": stage, "policy.offload": offload, "gradient_checkpointing": stage == 3}
    setup, _ = harness.setup("llama", {"dtype": dtype} | layout, without=[] if overlap else ["overlap_comm"])
    if overlap and (obstacle := overlap_obstacle(stage, dtype, harness.ranks)):
        yield Finding("failed", f"The collectives do not overlap the passes: {obstacle}")
        return
    policy = Policy(setup, harness.ranks)
    for step in range(2):
        yield Case(f"{name}, update {step + 1}", avoided_by)
        yield from _update(harness, setup, policy, step)
    policy.engine.close()


def _update(harness: Harness, setup: Setup, policy: Policy, step: int) -> Findings:
    groups = _random_groups(models.VOCABULARY, seed=step)
    scores, weights, before = _scores(groups, step), _working_weights(policy), _master_weights(policy)
    _train_step(policy, groups, scores)
    after, working = _master_weights(policy), _working_weights(policy)

    samples = scores.shape[1]
    advantages = (scores - scores.mean(axis=1, keepdims=True)) * samples / (samples - 1)
    moved = {name: (after[name] - before[name]).to(harness.device) for name in after}
    oracle = harness.oracle(setup, weights, groups, setup.config.learning_rate * advantages / scores.size)
    yield from oracle.compare_gradient(moved)
    stale = sum(int((weight != after[name].to(weight.dtype)).sum()) for name, weight in working.items())
    yield Finding.of_error("weights that differ from the optimizer's fp32 copy", stale, 0)


CHECKS: dict[str, Callable[[Harness], Findings]] = {
    check.__name__: check
    for check in (fused_head, attention, varlen_attention, decoding, cuda_graphs, quantization, zero)
}


def findings(
    check: str, ranks: Ranks, settings: Mapping[str, Any] | None = None, dtypes: Sequence[str] | None = None
) -> Findings:
    """Yield the check's cases and findings as they come, under these `settings` of a job.

    `zero` and `cuda_graphs` start DeepSpeed, which needs a process group.
    """
    settings, device = settings or {}, ranks.device
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = dtypes or (("bfloat16", "float32") if has_bfloat16 else ("float32",))
    with tempfile.TemporaryDirectory(prefix="rloom-doctor-") as folder:
        try:
            disabled = settings.get("disabled_fast_paths", ())
            yield from CHECKS[check](Harness(ranks, dtypes, disabled, settings, Path(folder)))
        finally:
            fast_paths.set_disabled(())


def run_check(
    check: str, ranks: Ranks, settings: Mapping[str, Any] | None = None, dtypes: Sequence[str] | None = None
) -> Result:
    """Run a check to its end, and return its result. An exception is raised, and not recorded."""
    return Result(check).add(*findings(check, ranks, settings, dtypes))


def _random_groups(vocabulary: int, seed: int) -> list[Group]:
    random = np.random.default_rng(seed)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=length, dtype=np.int32)

    def completions(lengths: Sequence[int]) -> Iterator[Completion]:
        return (Completion(tokens(length), "", True, np.zeros(length, np.float32)) for length in lengths)

    return [
        Group(position, Prompt(position, "", tokens(prompt)), tuple(completions(lengths)))
        for position, (prompt, lengths) in enumerate(_SHAPES)
    ]


def _scores(groups: Sequence[Group], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(len(groups), len(groups[0].completions)))


def _train_step(policy: Policy, groups: Sequence[Group], scores: np.ndarray) -> None:
    batch, shares = dispatch([ScoredGroups(groups, Scores(scores, {}))], 0, policy.objective, policy.runner.dispatcher)
    policy.learner.forward_backward(batch, shares[policy.engine.ranks.rank])
    policy.learner.update()


def _working_weights(policy: Policy) -> dict[str, Any]:
    module: Any = policy.engine.module
    return {name: full_copy(parameter, wanted=True) for name, parameter in module.model.named_parameters()}


def _master_weights(policy: Policy) -> dict[str, Tensor]:
    """Read the fp32 weights through DeepSpeed's own accessor, and not through the code that rloom saves them with."""
    module: Any = policy.engine.module
    gather = import_deepspeed().utils.safe_get_full_fp32_param
    return {
        name: gather(parameter).detach().to("cpu", torch.float64) for name, parameter in module.model.named_parameters()
    }


@torch.no_grad()
def _perturb(parameters: Sequence[Tensor], seed: int) -> None:
    """Change the parameters in place, as an optimizer does, and by far more than rounding."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter += 0.03 * torch.randn(parameter.shape, generator=generator).to(parameter)


@torch.no_grad()
def _overwrite(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, value in weights.items():
        model.get_parameter(name).copy_(value)


def _unquantized(setup: Setup) -> Setup:
    return replace(setup, config=setup.config.model_copy(update={"load_in_4bit": False, "load_in_8bit": False}))


def _dequantized(model: nn.Module) -> dict[str, Tensor]:
    """Return the values that the model's quantised matrices stand for."""
    layers = {name: layer for name, layer in model.named_modules() if type(layer).__module__.startswith("bitsandbytes")}
    if not layers:
        return {}
    from peft.utils.integrations import dequantize_module_weight

    return {f"{name}.weight": dequantize_module_weight(layer) for name, layer in layers.items()}
