"""The sizes of a model that decide its memory and its speed."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rloom.models.loading import without_peft_wrapper
from rloom.models.routing import packing_obstacle

_GATE = re.compile(r"gate_(up_)?proj|\.w3\.")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelShape:
    parameters: int  # with any adapter, and tied ones once
    trainable: int
    active: int  # those that a token is multiplied with: no embeddings, no output layer, and only its own experts
    quantizable: int  # those in the matrices that bitsandbytes replaces
    largest: int  # the parameters of the largest tensor
    largest_trainable: int
    layer: int  # the parameters of the largest layer
    trainable_output: int  # those of a language model's output layer, unless it is frozen
    vocabulary: int  # the logits per token; 0 for a classifier
    layers: int
    hidden: int
    heads: int
    key_value_heads: int
    attention: int  # a token's queries in one layer
    key_value: int  # its keys, which are as many as its values
    feed_forward: int  # the intermediate values that a layer's MLP keeps of it for the backward pass
    has_experts: bool
    packs: bool  # the samples of a prompt can share it
    stored_quantized: bool  # so its weights take less than they are counted for
    config: Any = field(compare=False, repr=False)  # from transformers


def shape_of(model: nn.Module, longest: int) -> ModelShape:
    """`model` may be on the meta device. Whether it packs depends on the `longest` sequence."""
    pretrained = without_peft_wrapper(model)
    config, output = pretrained.config.get_text_config(), pretrained.get_output_embeddings()
    sizes = [parameter.numel() for parameter in model.parameters()]
    trainable = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    hidden, heads = config.hidden_size, _first(config, "num_attention_heads")
    head_width = _first(config, "head_dim") or hidden // max(1, heads)
    key_value_heads = _first(config, "num_key_value_heads") or heads
    layers = [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    gated = any(_GATE.search(name) for name, _ in model.named_parameters())
    inner = _first(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
    tables = [module for module in pretrained.modules() if isinstance(module, nn.Embedding) or module is output]
    embeddings = sum(map(Tensor.numel, {table.weight for table in tables}))
    experts = sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name)
    chosen, offered = _first(config, "num_experts_per_tok"), _first(config, *_EXPERT_COUNTS)
    return ModelShape(
        parameters=sum(sizes),
        trainable=sum(trainable),
        active=sum(sizes) - embeddings - (experts - experts * chosen // offered if chosen and offered else 0),
        quantizable=sum(
            module.weight.numel()
            for name, module in pretrained.base_model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not output and not re.search("lora_|pooler", name)
        ),
        largest=max(sizes),
        largest_trainable=max(trainable, default=0),
        layer=max((sum(map(Tensor.numel, layer.parameters())) for layer in layers), default=0),
        trainable_output=output.weight.numel() if output is not None and output.weight.requires_grad else 0,
        vocabulary=0 if output is None else config.vocab_size,
        layers=config.num_hidden_layers,
        hidden=hidden,
        heads=heads,
        key_value_heads=key_value_heads,
        attention=heads * head_width,
        key_value=key_value_heads * head_width,
        feed_forward=(inner or 4 * hidden) * (chosen or 1) * (4 if gated else 2),
        has_experts=bool(chosen),
        packs=packing_obstacle(pretrained, longest) is None and not getattr(config, "attn_logit_softcapping", None),
        stored_quantized=bool(getattr(pretrained.config, "quantization_config", None)),
        config=pretrained.config,
    )


def _first(config: Any, *names: str) -> int:
    """The first of these settings that the architecture has, or 0. Of one with a value per layer, the largest."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return max(value) if isinstance(value, list | tuple) else value
