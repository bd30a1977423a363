"""A job's models, built on the meta device: the sizes that decide their memory, and the FLOPs of their passes.

No file of weights is opened. A multiply-add counts as two operations.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rloom.config.schema import ModelSettings
from rloom.errors import UserError, first_line
from rloom.models.adapter_names import renamed_config
from rloom.models.causal import packing_obstacle
from rloom.models.loading import without_peft_wrapper
from rloom.models.lora import import_peft, with_new_adapter
from rloom.models.spec import ModelSpec, absolute_if_local, context_length, find_causal, find_model
from rloom.planning import layers
from rloom.planning.layers import AttentionLayers, Norms, RecurrentLayers, first_setting
from rloom.rewards.formatting import RewardRecord, read_record

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")

_HEADS = {"score", "classifier"}


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide its memory and its speed."""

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
    attention: AttentionLayers
    recurrent: RecurrentLayers
    feed_forward: int  # the intermediate values that a layer's MLP keeps of it for the backward pass
    norms: Norms
    has_experts: bool
    packs: bool  # the samples of a prompt can share it
    stored_quantized: bool  # so its weights take less than they are counted for
    config: Any = field(compare=False, repr=False)  # from transformers


def shape_of(model: nn.Module, longest: int) -> ModelShape:
    """Measure a model, which may be on the meta device. Whether it packs depends on the `longest` sequence."""
    pretrained = without_peft_wrapper(model)
    config, output = pretrained.config.get_text_config(), pretrained.get_output_embeddings()
    sizes = [parameter.numel() for parameter in model.parameters()]
    trainable = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    blocks = [block for stack in model.modules() if isinstance(stack, nn.ModuleList) for block in stack]
    tables = [module for module in pretrained.modules() if isinstance(module, nn.Embedding) or module is output]
    tables += [output.original_module] if hasattr(output, "modules_to_save") else []
    embeddings = sum(map(Tensor.numel, {table.weight for table in tables}))
    experts = sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name)
    chosen, offered = first_setting(config, "num_experts_per_tok"), first_setting(config, *_EXPERT_COUNTS)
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
        layer=max((sum(map(Tensor.numel, block.parameters())) for block in blocks), default=0),
        trainable_output=output.weight.numel() if output is not None and output.weight.requires_grad else 0,
        vocabulary=0 if output is None else config.vocab_size,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        attention=layers.attention_layers(pretrained),
        recurrent=layers.recurrent_layers(pretrained),
        feed_forward=layers.feed_forward_values(pretrained),
        norms=layers.norms(pretrained),
        has_experts=bool(chosen),
        packs=packing_obstacle(pretrained, longest) is None,
        stored_quantized=bool(getattr(pretrained.config, "quantization_config", None)),
        config=pretrained.config,
    )


def group_tokens(shape: ModelShape, prompt: float, completion: float = 0, samples: float = 1) -> float:
    """Count the tokens of a prompt with its completions. Only a model that can be packed takes the prompt once."""
    return prompt * (1 if shape.packs else samples) + samples * completion


def forward_flops(shape: ModelShape, prompt: float, completion: float = 0, samples: float = 1) -> float:
    """Count one group's FLOPs, in a forward pass or as it is sampled.

    A text without a completion has logits at every token.
    """
    attention, recurrent = shape.attention, shape.recurrent
    pairs = attention.pairs(0, prompt) * (1 if shape.packs else samples)
    pairs += samples * attention.pairs(prompt, prompt + completion)
    per_token = 2 * shape.active + 6 * recurrent.count * recurrent.state  # a state is read twice and written once
    logits = 2 * shape.hidden * shape.vocabulary * (samples * completion or prompt)
    return per_token * group_tokens(shape, prompt, completion, samples) + 4 * attention.queries * pairs + logits


def training_factor(shape: ModelShape, checkpointing: bool = False) -> float:
    """Return the cost of a forward and backward pass, relative to a forward pass.

    Frozen weights need no gradient of their own.
    """
    return 2 + shape.trainable / shape.parameters + checkpointing


@dataclass(frozen=True)
class Model:
    """A model or adapter that a config names, described without its weights."""

    spec: ModelSpec
    outputs: int | None  # a classifier's; None for a language model
    context: int | None
    record: RewardRecord | None


class ModelCatalog:
    """A cache of a job's models and their shapes.

    The search for a change that fits asks the same thousands of times. No file of weights is opened, not even an
    adapter's.
    """

    def __init__(self, trust_remote_code: bool, may_pack: bool = True) -> None:
        self._trust_remote_code, self._may_pack = trust_remote_code, may_pack
        self._models: dict[Hashable, Model] = {}
        self._shapes: dict[Hashable, ModelShape] = {}

    def find(self, name: str, key: str, revision: str | None = None, classifier: bool = False) -> Model:
        """The model or adapter that the setting `key` names."""
        if (name, revision, classifier) not in self._models:
            spec = self._spec(name, key, revision, classifier)
            config = spec.config()
            outputs, record = (config.num_labels, read_record(spec)) if classifier else (None, None)
            self._models[name, revision, classifier] = Model(spec, outputs, context_length(config), record)
        return self._models[name, revision, classifier]

    def shape(self, model: Model, longest: int, training: ModelSettings | None = None) -> ModelShape:
        """Return the shape of the model as these settings would train it, or else frozen."""
        lora = training and (training.use_peft, training.lora_r, *(training.lora_target_modules or ()))
        key = (model.spec, model.outputs, longest, lora, training and tuple(training.lora_modules_to_save or ()))
        if key not in self._shapes:
            # A new adapter seeds torch, which a mere estimate must not do to its caller.
            with torch.random.fork_rng(devices=[]):
                shape = shape_of(_build_on_meta(model, training), longest)
            self._shapes[key] = replace(shape, packs=shape.packs and self._may_pack)
        return self._shapes[key]

    def _spec(self, name: str, key: str, revision: str | None, classifier: bool) -> ModelSpec:
        find, name = find_model if classifier else find_causal, absolute_if_local(name)
        try:
            adapter = ModelSpec(name, adapter=name, adapter_revision=revision).adapter_settings()
        except (OSError, ValueError):
            adapter = {}  # `find` hits the same error, and explains it
        if adapter.get("peft_type") != "LORA":
            return find(name, key, revision, self._trust_remote_code)
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"`{key}`: the adapter {name} names no base. Set its `base_model_name_or_path`.")
        base = find(adapter["base_model_name_or_path"], key, adapter.get("revision"), self._trust_remote_code)
        alters_base = (
            adapter.get("init_lora_weights", True) not in (True, False, "gaussian")
            or adapter.get("bias", "none") != "none"
            or bool(set(adapter.get("modules_to_save") or ()) - _HEADS)
            or bool(adapter.get("trainable_token_indices"))
        )
        return replace(base, adapter=name, adapter_revision=revision, adapter_alters_base=alters_base)


def _build_on_meta(model: Model, training: ModelSettings | None) -> Any:
    spec, outputs, task = model.spec, None, "CAUSAL_LM"
    if model.outputs is not None:
        outputs, task = 1 if training or spec.adapter else model.outputs, "SEQ_CLS"
    if spec.adapter or (training and training.use_peft):
        import_peft()
        import peft
    with torch.device("meta"):
        try:
            module: Any = spec.on_meta(outputs)
            if spec.adapter:
                lora = renamed_config(module, spec)
                lora.init_lora_weights, lora.inference_mode, lora.task_type = True, False, task
                module = peft.get_peft_model(module, lora)
        except (ValueError, ArithmeticError, ImportError, RuntimeError) as error:
            raise UserError(f"Cannot build {spec.name} from its config: {first_line(error)}") from None
        if training is None:
            return module.requires_grad_(False)
        return with_new_adapter(module, training, 0, task) if training.use_peft and not spec.adapter else module
