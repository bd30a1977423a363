"""The doctor's checks of each fast path against plain transformers. They run in this process, without Ray.

A check turns off the faster paths that build on the one it tests, so that a fault shows in the right one.
"""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rloom import fast_paths
from rloom.algorithms.rl.batch import dispatch
from rloom.algorithms.rl.policy import Policy
from rloom.algorithms.rl.setup import Setup
from rloom.doctor import models
from rloom.doctor.harness import Harness, RandomReplies, dequantized, perturb, random_groups, unquantized
from rloom.doctor.head_columns import check_head_columns
from rloom.doctor.results import Case, Finding, Findings, Result
from rloom.engine.engine import trained_parameters
from rloom.engine.overlap import overlap_obstacle
from rloom.engine.ranks import Ranks
from rloom.engine.zero import full_copy, import_deepspeed
from rloom.fast_paths import FastPath
from rloom.installation import is_installed
from rloom.models import attention_kernels, head, varlen
from rloom.models import recurrent_kernels as recurrence
from rloom.models.causal import CausalLM, ForwardMode
from rloom.models.logprobs import LogprobRunner
from rloom.models.packing import Row, pack, pad
from rloom.records import Group, Prompt, SamplingSeed
from rloom.rewards.functions import ScoredGroups, Scores
from rloom.rollout import paged_attention as paged
from rloom.rollout.graphs import CudaGraphRunner
from rloom.rollout.sampler import Sampler
from rloom.rollout.tracing import TraceRunner

_LORA = {"use_peft": True, "lora_target_modules": "all-linear"}
_MOST_QUANTIZATION_ERROR = {"4bit": 0.15, "8bit": 0.02}  # of a matrix's norm; normal weights lose 0.09 and 0.007
_ATTENTION_KERNELS: tuple[FastPath, ...] = ("efficient_attention", "varlen_attention")
_DECODING_PATHS: tuple[FastPath, ...] = ("paged_attention", "traced_decoding")
_KERNEL_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"}

# Whether a kernel is used in a model: why not, or None.
Obstacle = Callable[[CausalLM, torch.dtype], str | None]
# Whether a sampler's last rollout took the path that is tested: a failure's text, or None.
Unused = Callable[[Sampler, CausalLM], str | None]


def fused_head(harness: Harness) -> Findings:
    """Check the chunked output layer's log-probs, entropies, top-k log-probs and gradient, in plain torch."""
    for dtype in harness.dtypes:
        yield from _head_pass(harness, "llama", dtype, uses_kernels=False)
        yield Case(f"top-k log-probs, {dtype}")
        yield from check_head_columns(harness.device, getattr(torch, dtype), _head_vocabulary(harness))
        wants_product = harness.device.type == "cuda" and dtype != "float32"
        if wants_product and (obstacle := head.fp32_product_obstacle(harness.device, getattr(torch, dtype))):
            yield Finding("warning", f"The GPU's product with an fp32 result is not used: {obstacle}")


def head_kernels(harness: Harness) -> Findings:
    """Check the chunked output layer with its Triton kernels, with and without a soft cap."""
    if "fused_head" in harness.disabled:
        yield Finding("skipped", "The kernels need the chunked output layer.")
        return
    for architecture, dtype in _cases(harness, "llama", "gemma2"):
        yield from _head_pass(harness, architecture, dtype, uses_kernels=True)


def _head_vocabulary(harness: Harness) -> int:
    """Return a size that gives several chunks. The odd one on a GPU is Qwen's, whose last chunk is not aligned."""
    return 151_665 if harness.device.type == "cuda" else 9_001


def _head_pass(harness: Harness, architecture: str, dtype: str, uses_kernels: bool) -> Findings:
    vocabulary = _head_vocabulary(harness)
    yield Case(f"{_name(architecture, dtype)}, {vocabulary} words")
    without: list[FastPath] = ["packing"] if uses_kernels else ["packing", "head_kernels"]
    setup, _ = harness.setup(architecture, {"dtype": dtype}, without, vocab_size=vocabulary)
    model = harness.host(setup)
    is_capped = model.model.head.rule.cap is not None
    if model.model.mode is ForwardMode.PLAIN:
        yield Finding("failed", f"The model {model.fallback_reason}.")
    elif uses_kernels and (obstacle := head.kernel_obstacle(harness.device, getattr(torch, dtype), is_capped)):
        yield _unused_kernel(obstacle)
    else:
        yield from _training_pass(harness, setup, model)


def attention(harness: Harness) -> Findings:
    """Check packed attention without a GPU's fused kernels."""
    for architecture, dtype in _cases(harness, "llama", "gpt_neox", "gemma2", "gpt_oss"):
        yield from _packed_pass(harness, architecture, dtype, _ATTENTION_KERNELS)


def efficient_attention(harness: Harness) -> Findings:
    """Check packed attention with the memory-efficient kernel. No fused kernel has a soft cap."""

    def obstacle(model: CausalLM, dtype: torch.dtype) -> str | None:
        heads = _heads(model)
        return attention_kernels.efficient_obstacle(
            harness.device, dtype, heads.queries, heads.keys, heads.key_width, heads.value_width
        )

    for architecture, dtype in _cases(harness, "llama", "gpt_neox", "gpt_oss"):
        yield from _packed_pass(harness, architecture, dtype, ["varlen_attention"], obstacle)


def varlen_attention(harness: Harness) -> Findings:
    """Check packed attention with the variable-length kernel."""

    def obstacle(model: CausalLM, dtype: torch.dtype) -> str | None:
        heads, has_sinks = _heads(model), model.pretrained.config.model_type == "gpt_oss"
        shape = heads.queries, heads.keys, heads.key_width
        windows = (False, True) if has_sinks else (False,)  # one of its two layers has one
        faults = (varlen.obstacle(harness.device, dtype, *shape, window, has_sinks) for window in windows)
        return next(filter(None, faults), None)

    if not varlen.has_kernel(harness.device, getattr(torch, harness.dtypes[0])):
        yield Finding("skipped", "The kernel needs a GPU of compute capability 8 or more.")
        return
    for architecture in ("llama", "gpt_neox", "gpt_oss"):
        yield from _packed_pass(harness, architecture, harness.dtypes[0], [], obstacle)


def recurrent_layers(harness: Harness) -> Findings:
    """Check recurrent and convolutional layers in plain torch: in a packed pass, and as they decode."""
    for architecture, dtype in _cases(harness, "qwen3_5_text", "lfm2"):
        yield from _packed_pass(harness, architecture, dtype, ["recurrent_kernels"])
        yield from _rollouts(harness, architecture, dtype, ["recurrent_kernels", *_DECODING_PATHS], steps=1)


def recurrent_kernels(harness: Harness) -> Findings:
    """Check the same layers with the kernels that are installed. A prefill uses them too."""
    device, dtype = harness.device, harness.dtypes[0]
    installed = [package for package in _KERNEL_PACKAGES if is_installed(package)]

    def obstacle(model: CausalLM, dtype: torch.dtype) -> str | None:
        config, faults = model.pretrained.config, []
        if config.model_type == "lfm2":
            return recurrence.convolution_obstacle(device, dtype, config.hidden_size, config.conv_L_cache, False, None)
        keys = config.linear_num_key_heads, config.linear_key_head_dim
        values = config.linear_num_value_heads, config.linear_value_head_dim
        if "fla" in installed:
            faults.append(recurrence.delta_rule_obstacle(device, dtype, *keys, *values))
        if "causal_conv1d" in installed:
            shape = 2 * math.prod(keys) + math.prod(values), config.linear_conv_kernel_dim
            faults.append(recurrence.convolution_obstacle(device, dtype, *shape, False, config.hidden_act))
        return next(filter(None, faults), None)

    if not recurrence.has_kernels(device, getattr(torch, dtype)):
        yield Finding("skipped", "The kernels need a GPU with bfloat16.")
        return
    if missing := [name for package, name in _KERNEL_PACKAGES.items() if package not in installed]:
        yield Finding("skipped", f"Not installed: {', '.join(missing)}.")
    for architecture in ["qwen3_5_text"] * bool(installed) + ["lfm2"] * ("causal_conv1d" in installed):
        yield from _packed_pass(harness, architecture, dtype, [], obstacle)
        yield from _rollouts(harness, architecture, dtype, _DECODING_PATHS, steps=1)


def _packed_pass(
    harness: Harness, architecture: str, dtype: str, without: Sequence[FastPath], obstacle: Obstacle | None = None
) -> Findings:
    checkpointing = architecture in ("gpt_neox", "lfm2")
    yield Case(_name(architecture, dtype) + ", gradient checkpointing" * checkpointing)
    setup, _ = harness.setup(architecture, {"dtype": dtype, "gradient_checkpointing": checkpointing}, without)
    model = harness.host(setup)
    if model.model.mode is not ForwardMode.PACKED:
        yield from harness.fallback(model)
    elif obstacle and (reason := obstacle(model.model, getattr(torch, dtype))):
        yield _unused_kernel(reason)
    else:
        yield from _training_pass(harness, setup, model)


def _cases(harness: Harness, *architectures: str) -> list[tuple[str, str]]:
    """Pair each architecture with the precision that a job would take, and the first with the others too."""
    default, *others = harness.dtypes
    return [*((name, default) for name in architectures), *((architectures[0], dtype) for dtype in others)]


def _heads(model: CausalLM) -> paged.Heads:
    config = model.pretrained.config
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", config.hidden_size // heads)
    return paged.Heads(heads, getattr(config, "num_key_value_heads", heads), width, width)


def _name(architecture: str, dtype: str) -> str:
    return f"{models.LABELS.get(architecture, architecture)}, {dtype}"


def _unused_kernel(obstacle: str) -> Finding:
    return Finding("failed", f"The kernel is not used: {obstacle}")


def _training_pass(harness: Harness, setup: Setup, model: LogprobRunner) -> Findings:
    module, device = model.model, harness.device
    groups = random_groups(setup.policy.config().vocab_size, seed=0)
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
    """Check the native sampler's paged cache in plain torch, without CUDA graphs or a trace."""
    return _decoding(harness, _DECODING_PATHS)


def paged_attention(harness: Harness) -> Findings:
    """Check the native sampler with the Triton kernels of its paged cache."""

    def unused(sampler: Sampler, model: CausalLM) -> str | None:
        obstacle = paged.obstacle(harness.device, model.pretrained.dtype, _heads(model))
        return obstacle and f"The kernel is not used: {obstacle}"

    return _decoding(harness, ["traced_decoding"], unused)


def traced_decoding(harness: Harness) -> Findings:
    """Check the native sampler with the trace that it replays on a CPU."""

    def unused(sampler: Sampler, _: CausalLM) -> str | None:
        return _why_not_replayed("a trace", sampler.decoders.traces)

    return _decoding(harness, [], unused, windowed=("gemma2",))


def cuda_graphs(harness: Harness) -> Findings:
    """Check the native sampler with CUDA graphs, also under ZeRO stages 2 and 3."""
    if harness.device.type != "cuda":
        yield Finding("skipped", "It needs a GPU.")
        return

    def unused(sampler: Sampler, _: CausalLM) -> str | None:
        return _why_not_replayed("graphs", sampler.graphs)

    yield from _decoding(harness, [], unused, windowed=("gemma2",), graphs=True)
    if not harness.may_pack:
        return
    yield from _rollouts(harness, "qwen3_5_text", harness.dtypes[0], [], unused, graphs=True)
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
        [groups] = policy.sample(prompts, setup.config.num_generations, SamplingSeed(0, step), parts=1)
        if fault := _why_not_replayed("graphs", policy.sampler.graphs):
            yield Finding("failed", fault)
        yield from harness.oracle(setup, _working_weights(policy), groups).compare_samples(groups)
        _train_step(policy, groups, _scores(groups, step))
    policy.engine.close()


def _decoding(
    harness: Harness,
    without: Sequence[FastPath],
    unused: Unused | None = None,
    windowed: Sequence[str] = ("gemma2", "gpt_oss"),
    graphs: bool = False,
) -> Findings:
    if unused and not harness.may_pack:
        yield Finding("skipped", "It needs packing.")
        return
    default, *others = harness.dtypes
    yield from _rollouts(harness, "llama", default, without, unused, graphs)
    for architecture, dtype in [("gpt_neox", default), *(("llama", dtype) for dtype in others)]:
        yield from _rollouts(harness, architecture, dtype, without, unused, graphs, lora=True)
    for architecture in windowed:
        yield from _rollouts(harness, architecture, default, without, unused, graphs, steps=1)


def _rollouts(
    harness: Harness,
    architecture: str,
    dtype: str,
    without: Sequence[FastPath],
    unused: Unused | None = None,
    graphs: bool = False,
    lora: bool = False,
    steps: int = 2,
) -> Findings:
    """Check so many rollouts of one sampler, between which the weights change. Without LoRA, episodes follow."""
    name = _name(architecture, dtype) + (", LoRA" if lora else "")
    yield Case(name)
    settings = {"dtype": dtype, "rollout.cuda_graphs": graphs} | (_LORA if lora else {})
    setup, prompts = harness.setup(architecture, settings, without)
    model = harness.host(setup)
    yield from harness.fallback(model)
    sampler, weights = _sampler(harness, setup, model), trained_parameters(model.model.model)
    for step in range(steps):
        if step:
            yield Case(f"{name}, after the weights changed")
            perturb(list(weights.values()), seed=step)
        groups = sampler.sample(list(enumerate(prompts)), setup.config.num_generations, SamplingSeed(0, step))
        if unused and (fault := unused(sampler, model.model)):
            yield Finding("failed", fault)
        yield from harness.oracle(setup, weights, groups).compare_samples(groups)
    if not lora:
        yield Case(f"{name}, episodes")
        groups = _episodes(harness, setup, model, prompts[1:3])
        yield from harness.oracle(setup, weights, groups).compare_samples(groups)


def _episodes(harness: Harness, setup: Setup, model: LogprobRunner, prompts: Sequence[Prompt]) -> list[Group]:
    """Sample episodes of short turns, each of which goes on from its cache after a reply."""
    config, stop_ids = setup.config, range(models.VOCABULARY // 8)
    replies = RandomReplies(max(len(prompt.token_ids) for prompt in prompts), config.max_completion_length)
    sampler = Sampler(model.model, setup.tokenizer(), config, stop_ids, harness.device, replies)
    return sampler.sample(list(enumerate(prompts)), config.num_generations, SamplingSeed(0, 0))


def _sampler(harness: Harness, setup: Setup, model: LogprobRunner) -> Sampler:
    return Sampler(model.model, setup.tokenizer(), setup.config, setup.stop_ids, harness.device)


def _why_not_replayed(subject: str, runner: CudaGraphRunner | TraceRunner | None) -> str | None:
    """Return a failure's text, unless the runner has replayed steps since the last call."""
    if runner is None:
        return f"Decoding ran without {subject}: the sampler has declined that."
    replays, runner.replays = runner.replays, 0
    if runner.obstacle or not replays:
        return f"Decoding ran without {subject}: {runner.obstacle or 'no step was replayed'}"
    return None


def quantization(harness: Harness) -> Findings:
    """Check 4-bit and 8-bit weights, and training and sampling with LoRA over them."""
    if not is_installed("bitsandbytes"):
        yield Finding("skipped", "bitsandbytes is not installed.")
        return
    for kind, limit in _MOST_QUANTIZATION_ERROR.items():
        yield Case(f"{kind}, {harness.dtypes[0]}", {f"load_in_{kind}": False})
        settings = {"dtype": harness.dtypes[0], f"load_in_{kind}": True, "max_completion_length": 16} | _LORA
        setup, prompts = harness.setup("llama", settings)
        restored, original = dequantized(harness.load(setup)), harness.load(unquantized(setup)).state_dict()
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
    groups = random_groups(models.VOCABULARY, seed=step)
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
    for check in (
        fused_head,
        head_kernels,
        attention,
        efficient_attention,
        varlen_attention,
        decoding,
        paged_attention,
        traced_decoding,
        recurrent_layers,
        recurrent_kernels,
        cuda_graphs,
        quantization,
        zero,
    )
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
