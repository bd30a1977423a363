"""A causal model as a function from completions to per-token log-probs, and the trial that picks its forward mode."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rloom import fast_paths
from rloom.models import attention
from rloom.models.attention import skip_unread_positions
from rloom.models.attention_probe import AttentionProbe, attention_obstacle, keep_soft_cap
from rloom.models.head import ChunkedHead, LogitRule, keep_logits_in_fp32, pick
from rloom.models.loading import checkpoint_layers, without_peft_wrapper
from rloom.models.packing import Row, TokenBatch, pack, pad
from rloom.models.recurrent import RecurrenceProbe, accept_recurrence, recurrent_layer_count, shared_layer_types

# Mean difference per token that rounding explains. A wrong attention pattern moves a trained model by 1 or more.
_EXACT_TOLERANCE = 5e-3
_ROUNDED_HEAD_TOLERANCE = 0.05
_ROUNDED_PACKING_TOLERANCE = 0.3

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}

Forward = Callable[..., tuple[Tensor, Tensor]]


class ForwardMode(Enum):
    """How a model takes its input and computes log-probs, from the fastest to the plainest."""

    PACKED = "packed rows that share their prompt"
    PADDED = "padded batches"
    PLAIN = "padded batches and the model's own full logits"


class CausalLM(nn.Module):
    """A causal language model that returns per-token log-probs. It is the module that DeepSpeed wraps.

    It starts in the plain forward mode, and `choose_forward_mode` finds a faster one.
    """

    def __init__(
        self, model: nn.Module, temperature: float, checkpointing: bool = False, entropy_gradient: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.temperature, self._entropy_gradient = temperature, entropy_gradient
        self.mode = ForwardMode.PLAIN
        keep_soft_cap(self.pretrained)
        self._original_attention = self.pretrained.config._attn_implementation
        output = self.pretrained.get_output_embeddings()
        if output is not None:
            keep_logits_in_fp32(output)
        # With `lora_modules_to_save`, the base and each adapter have an output layer of their own.
        copies = getattr(output, "modules_to_save", None)
        outputs = [output] if copies is None else [output.original_module, *copies.values()]
        # A subclass or a wrapper (LoRA, quantisation) computes more than its `weight` says.
        chunkable = all(type(layer) is nn.Linear for layer in outputs) and self.backbone is not self.pretrained
        rule = LogitRule.of(self.pretrained.config, temperature, entropy_gradient)
        self.heads = nn.ModuleList([ChunkedHead(layer, rule) for layer in outputs] if chunkable else [])
        layers = getattr(self.pretrained.config.get_text_config(), "num_hidden_layers", 0)
        self.last_layer: int | None = layers - 1  # None if it cannot skip the positions that predict nothing
        skip_unread_positions(self.backbone, layers)
        accept_recurrence(self.backbone)
        # GPT-2 would look for its pad id in each input without a mask, and so wait for the GPU at every token.
        vars(self.backbone)["warn_if_padding_and_no_attention_mask"] = _no_op
        if checkpointing:
            checkpoint_layers(self.pretrained)

    @property
    def pretrained(self) -> PreTrainedModel:
        return without_peft_wrapper(self.model)

    @property
    def backbone(self) -> nn.Module:
        return self.pretrained.base_model

    @property
    def head(self) -> Any:
        """The chunked form of the output layer that is in use now, or None if it has none."""
        if len(self.heads) < 2:
            return next(iter(self.heads), None)
        weight = self.pretrained.get_output_embeddings().weight
        return next(head for head in self.heads if head.weight is weight)

    def set_mode(self, mode: ForwardMode) -> None:
        if (mode is ForwardMode.PACKED) != (self.mode is ForwardMode.PACKED):
            packed = mode is ForwardMode.PACKED
            self.pretrained.set_attn_implementation(attention.IMPLEMENTATION if packed else self._original_attention)
        self.mode = mode

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [tokens, width] to [tokens, vocabulary] logits, in fp32 and after temperature.

        It is meant for the few tokens of a decoding step.
        """
        assert self.head is not None
        return self.head.rule.logits(self.pretrained.get_output_embeddings()(hidden.to(self.head.weight.dtype)))

    def forward(self, *, batch: TokenBatch, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Return the log-probs and entropies, [targets] each, in fp32 and after temperature."""
        if self.mode is ForwardMode.PLAIN or self.head is None:
            logits = self.pretrained(**batch.inputs, use_cache=False).logits.flatten(0, 1)
            logits = logits.index_select(0, batch.predictors).float() / self.temperature
            logprobs, entropies = pick(logits, batch.targets, entropy, self._entropy_gradient)
            if batch.columns is not None:
                logprobs = torch.column_stack([logprobs, batch.columns.of_logits(logits, batch.targets)])
            return logprobs, entropies
        hidden = self.backbone(**batch.inputs, use_cache=False)[0].flatten(0, 1)
        return self.head(
            hidden.index_select(0, batch.predictors), batch.targets, entropy=entropy, columns=batch.columns
        )


def packing_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Return why the model's config rules out packing sequences of up to `longest` tokens, or None."""
    config = model.config.get_text_config()
    if not fast_paths.is_enabled("packing"):
        return "`disabled_fast_paths` names `packing`"
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _ATTENTION_LAYERS - shared_layer_types(model):
        return f"it has {', '.join(sorted(others))} layers"
    return attention_obstacle(model, longest)


def attention_layer_count(model: PreTrainedModel) -> int:
    """Count the layers that must use the shared attention for packing to be right: all but the recurrent ones."""
    return getattr(model.config.get_text_config(), "num_hidden_layers", 1) - recurrent_layer_count(model)


@torch.no_grad()
def choose_forward_mode(model: CausalLM, forward: Forward, longest: int, device: torch.device) -> str | None:
    """Set the fastest mode that matches the model's own forward pass. If that is not packing, return why.

    `forward` calls the model through its engine, so sharded ranks must all be here together.
    """
    rows = _probe_rows(model.pretrained.config.get_text_config().vocab_size, longest)
    rounded = model.pretrained.dtype != torch.float32

    def logprobs(mode: ForwardMode, batch: TokenBatch) -> Tensor:
        model.set_mode(mode)
        return forward(batch=batch)[0] * model.temperature  # a low temperature magnifies rounding

    def choose(mode: ForwardMode, reason: str | None) -> str | None:
        model.set_mode(mode)
        return reason and f"uses {mode.value}, because {reason}"

    if model.head is None:
        return choose(ForwardMode.PLAIN, "its output layer is not a plain linear one")
    if not fast_paths.is_enabled("fused_head"):
        return choose(ForwardMode.PLAIN, "`disabled_fast_paths` names `fused_head`")
    states = RecurrenceProbe(model.pretrained)
    with states.recording():
        plain = logprobs(ForwardMode.PLAIN, pad(rows, device))
    gap = (logprobs(ForwardMode.PADDED, pad(rows, device)) - plain).abs().mean()
    if not gap <= (_ROUNDED_HEAD_TOLERANCE if rounded else _EXACT_TOLERANCE):
        return choose(ForwardMode.PLAIN, f"chunked log-probs differ from its own by {gap:.2g} per token")
    if obstacle := packing_obstacle(model.pretrained, longest):
        return choose(ForwardMode.PADDED, obstacle)

    rounded = rounded or getattr(model.pretrained, "is_loaded_in_8bit", False)  # int8 rounds activations too
    for last_layer in (model.last_layer, None):  # a model may read all of its last layer, and still pack
        batch = pack(rows, device, last_layer)
        model.set_mode(ForwardMode.PACKED)
        with AttentionProbe(model.pretrained, batch.inputs["shared_attention"], longest) as probe, states.recording():
            packed = logprobs(ForwardMode.PACKED, replace(batch, inputs=batch.inputs | {"shared_attention": probe}))
        if objection := probe.objection(attention_layer_count(model.pretrained)) or states.objection(batch.inputs):
            return choose(ForwardMode.PADDED, objection)
        gap = (packed - plain).abs().mean()
        if gap <= (_ROUNDED_PACKING_TOLERANCE if rounded else _EXACT_TOLERANCE):
            model.last_layer = last_layer
            return choose(ForwardMode.PACKED, None)
    return choose(ForwardMode.PADDED, f"packed log-probs differ from plain ones by {gap:.2g} per token")


def _probe_rows(vocabulary: int, longest: int) -> list[Row]:
    """Make two groups of uneven lengths, none longer than the run's own sequences."""
    random, half = np.random.default_rng(0), max(1, longest // 2)

    def tokens(length: int) -> Any:
        return random.integers(vocabulary, size=min(length, half), dtype=np.int32)

    return [Row(tokens(9), [tokens(7), tokens(1), tokens(10)]), Row(tokens(4), [tokens(8), tokens(6)])]


def _no_op(*_: object) -> None:
    pass
