"""The doctor's random models, and what plain transformers computes with their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from rloom.doctor.results import Finding, Findings
from rloom.records import Group

VOCABULARY = 512
_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 512}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}
_WINDOWED = _GROUPED | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
_DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# The heads have the two usual widths, which all GPU kernels take.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True},
    "gpt_neox": {"num_attention_heads": 2, "tie_word_embeddings": False},
    "gemma2": _WINDOWED | _CAPS | {"query_pre_attn_scalar": 64},
    # Each token takes both experts, so that rounding cannot change its choice.
    "gpt_oss": _WINDOWED
    | {"num_local_experts": 2, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}},
    "qwen3_5_text": _GROUPED | _DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
}
# How the results name those that are there for one feature.
LABELS = {
    "gemma2": "gemma2 (window, soft caps)",
    "gpt_oss": "gpt_oss (window, sinks)",
    "qwen3_5_text": "qwen3_5 (delta rule)",
    "lfm2": "lfm2 (convolution)",
}

# Times the error of plain transformers in the same precision. The largest error of many varies more than their mean.
_MEAN_MARGIN, _LARGEST_MARGIN = 2.0, 4.0
_MOST_PLAIN_ERROR = 0.25  # beyond this the device is at fault, and a limit derived from it would let anything pass
_MOST_STANDARD_ERRORS = 6.0


def save_model(folder: Path, architecture: str, seed: int = 0, **changes: Any) -> str:
    """Save a small random model, with a tokenizer whose words are the ids' own numbers. Id 0 ends a text."""
    # Large weights, so that a wrong attention pattern is far from a rounding error.
    settings: dict[str, Any] = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "eos_token_id": 0}
    settings |= _SHAPE | ARCHITECTURES[architecture] | changes
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    for name, parameter in model.named_parameters():
        if name.endswith(".A_log"):  # a new layer forgets within a token or two, which would hide a lost state
            parameter.data.copy_(torch.linspace(-6, -3, len(parameter)))
    # Not by the model's `save_pretrained`, which in a process group writes only on the first rank.
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(dict(model.named_parameters()), folder / "model.safetensors", metadata={"format": "pt"})
    words = {"</s>": 0} | {str(number): number for number in range(1, min(VOCABULARY, settings["vocab_size"]))}
    core = Tokenizer(models.WordLevel(words, unk_token="</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def prompt_rows(lengths: Sequence[int], vocabulary: int = VOCABULARY) -> list[dict[str, str]]:
    """Make data set rows with random prompts of these lengths, in tokens."""
    random = np.random.default_rng(0)
    return [{"prompt": " ".join(map(str, random.integers(1, vocabulary, length)))} for length in lengths]


@dataclass(frozen=True)
class Outputs:
    """A model's log-probs and entropies for the tokens of some groups' completions, in order, and its gradient."""

    logprobs: np.ndarray
    entropies: np.ndarray
    gradient: dict[str, Tensor]  # of the completions' weighted log-probs, by trained parameter

    def at(self, mask: np.ndarray) -> "Outputs":
        return replace(self, logprobs=self.logprobs[mask], entropies=self.entropies[mask])


def plain_outputs(
    model: nn.Module, groups: Sequence[Group], temperature: float, coefficients: np.ndarray | None = None
) -> Outputs:
    """Run the model's own forward pass, one sequence at a time. `coefficients` weigh each completion's gradient."""
    device, logprobs, entropies = next(model.parameters()).device, [], []
    for number, group in enumerate(groups):
        for sample, completion in enumerate(group.completions):
            ids = torch.from_numpy(np.concatenate([group.prompt.token_ids, completion.token_ids])).long().to(device)
            size = len(completion.token_ids)
            with torch.set_grad_enabled(coefficients is not None):
                logits = model(input_ids=ids[None, :-1], logits_to_keep=size, use_cache=False).logits[0]
                # On a CPU, torch's fp32 softmax over a large vocabulary is itself off by as much as the limit.
                all_logprobs = (logits.double() / temperature).log_softmax(-1)
                picked = all_logprobs.gather(1, ids[-size:, None]).squeeze(1)
                if coefficients is not None:
                    (float(coefficients[number, sample]) * picked.sum()).backward()
            logprobs.append(picked.detach())
            entropies.append(-(all_logprobs.detach().exp() * all_logprobs.detach()).sum(-1))
    gradient = {} if coefficients is None else gradient_of(model)
    return Outputs(torch.cat(logprobs).cpu().numpy(), torch.cat(entropies).cpu().numpy(), gradient)


def gradient_of(model: nn.Module) -> dict[str, Tensor]:
    """Return each trained parameter's gradient, with zeros where it has none."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in trained.items()
    }


def in_precision(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the parameters but not the buffers: rounded RoPE frequencies would widen the limits."""
    if isinstance(model, PreTrainedModel):
        model.set_experts_implementation("eager")  # the grouped product takes no fp64
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@dataclass(frozen=True)
class Oracle:
    """The expected outputs, from plain transformers, against which a fast path is compared.

    They are computed twice: in fp64 for the truth, and in the precision under test for what rounding explains.
    """

    exact: Outputs
    rounded: Outputs
    least_limit: float = 1e-4  # per token in log-prob, and of the gradient's norm

    def compare_logprobs(self, logprobs: np.ndarray, subject: str = "log-probs") -> Findings:
        errors, plain_errors = (np.abs(values - self.exact.logprobs) for values in (logprobs, self.rounded.logprobs))
        yield self._compare_error(f"mean error of the {subject}", errors.mean(), plain_errors.mean())
        limit = _LARGEST_MARGIN * max(plain_errors.max(), self.least_limit)
        yield Finding.of_error(f"largest error of the {subject}", float(errors.max()), float(limit))

    def compare_entropies(self, entropies: np.ndarray) -> Findings:
        error, plain_error = (
            np.abs(values - self.exact.entropies).mean() for values in (entropies, self.rounded.entropies)
        )
        yield self._compare_error("mean error of the entropies", error, plain_error)

    def compare_gradient(self, gradient: Mapping[str, Tensor]) -> Findings:
        exact = self.exact.gradient
        errors, plain_errors = (
            np.array([float((gradients[name].to(exact[name]) - exact[name]).norm()) for name in exact])
            for gradients in (gradient, self.rounded.gradient)
        )
        norm = np.linalg.norm([float(tensor.norm()) for tensor in exact.values()])
        remark = f", most of all in {list(exact)[errors.argmax()]}"
        error, plain_error = np.linalg.norm([errors, plain_errors], axis=1) / norm
        yield self._compare_error("relative error of the gradient", error, plain_error, remark)

    def compare_samples(self, groups: Sequence[Group]) -> Findings:
        """Check the log-probs that a sampler reported, and whether it drew its tokens by them."""
        completions = [completion for group in groups for completion in group.completions]
        is_drawn = np.concatenate([c.episode.mask if c.episode else np.ones(c.length, bool) for c in completions])
        drawn = replace(self, exact=self.exact.at(is_drawn), rounded=self.rounded.at(is_drawn))
        reported = np.concatenate([completion.sampler_logprobs for completion in completions])[is_drawn]
        yield from drawn.compare_logprobs(reported, "sampler's log-probs")
        # A token that is drawn from a distribution has minus its entropy as its expected log-prob.
        excess = drawn.exact.logprobs + drawn.exact.entropies
        bias = abs(excess.mean()) / (excess.std() / np.sqrt(len(excess)))
        yield Finding.of_error("bias of the drawn tokens, in standard errors", float(bias), _MOST_STANDARD_ERRORS)

    def _compare_error(self, subject: str, error: float, plain_error: float, remark: str = "") -> Finding:
        if not plain_error <= _MOST_PLAIN_ERROR:
            blame = ". The fault lies in the device, its driver or a library, and not in rloom's path"
            subject += " of plain transformers itself"
            return Finding.of_error(subject, float(plain_error), _MOST_PLAIN_ERROR, blame)
        return Finding.of_error(subject, float(error), max(self.least_limit, _MEAN_MARGIN * float(plain_error)), remark)


def saved_oracle(folder: Path, dtype: str, groups: Sequence[Group], temperature: float) -> Oracle:
    """Build the oracle for a saved model as it is in that precision, on the CPU and without gradients."""
    exact, rounded = (AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)) for _ in range(2))
    in_precision(exact, torch.float64)
    return Oracle(plain_outputs(exact, groups, temperature), plain_outputs(rounded, groups, temperature))
