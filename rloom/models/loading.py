"""Loading causal models and classifiers: plain, quantised, and with LoRA adapters."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_MAPPING, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from rloom.config.schema import ModelSettings, Quantization, Role, TrainingConfig, WeightSettings
from rloom.engine.ranks import Ranks
from rloom.engine.zero import overwrite, partitioned_loading
from rloom.errors import UserError, first_line
from rloom.models.adapter_names import PEFT_PREFIX, loadable_adapter, renamed_config, renamed_tensors
from rloom.models.conversions import converting_by_full_shapes, forget_unused_conversions
from rloom.models.embeddings import OUTPUT_LAYER, resize
from rloom.models.lora import with_new_adapter
from rloom.models.multimodal import causal_class, freeze_towers
from rloom.models.quantization import CLASSIFIER_HEADS, import_bitsandbytes, keep_differentiable, quantization_arguments
from rloom.models.spec import ModelSpec, openrlhf_head

TRAINED_ADAPTER = "default"
_INITIAL_ADAPTER = "initial"


def loading_causal(spec: ModelSpec, settings: WeightSettings, role: Role, ranks: Ranks) -> AbstractContextManager[None]:
    """Return the context to open around `load_causal` or `load_policy`, so that stage 3 shards weights as they load."""
    return partitioned_loading(role, settings.dtype, ranks.device, settings.load_in_4bit or spec.adapter_alters_base)


def load_causal(spec: ModelSpec, settings: WeightSettings, device: torch.device) -> nn.Module:
    """Load the frozen model that `spec` names, adapter included."""
    model = _load_causal_base(spec, settings, device)
    return (with_adapter(model, spec) if spec.adapter else model).requires_grad_(False)


def load_policy(
    spec: ModelSpec, settings: ModelSettings, device: torch.device, seed: int, keeps_initial_adapter: bool
) -> nn.Module:
    """Load a causal model for training: whole, with its saved adapter, or with a new one.

    With `keeps_initial_adapter`, a frozen copy of the saved adapter is loaded too, for `with_initial_adapter`.
    """
    model = _load_causal_base(spec, settings, device)
    if spec.adapter:
        model = with_adapter(model, spec, trainable=True)
        if keeps_initial_adapter:
            with loadable_adapter(without_peft_wrapper(model), spec) as adapter:
                model.load_adapter(adapter_name=_INITIAL_ADAPTER, **adapter)
            model.set_adapter(TRAINED_ADAPTER)
    elif settings.use_peft:
        model = with_new_adapter(model, settings, seed)
    return model.eval()


def load_frozen_classifier(
    spec: ModelSpec, outputs: int, quantization: Quantization | None, role: Role, dtype: str, device: torch.device
) -> nn.Module:
    """Load a frozen classifier, with the head that it was saved with."""
    model, missing = _load_base(spec, outputs, quantization, role, dtype, device)
    refuse_missing(spec, model, _not_in_adapter(spec, missing))
    return (with_adapter(model, spec) if spec.adapter else model).requires_grad_(False)


def load_trainable_classifier(spec: ModelSpec, config: TrainingConfig, role: Role, device: torch.device) -> nn.Module:
    """Load a classifier with one output for training, with a new head if need be."""
    attention = config.attn_implementation
    model, missing = _load_base(spec, 1, config.quantization, role, config.dtype, device, attn_implementation=attention)
    new = _not_in_adapter(spec, missing)
    backbone = f"{model.base_model_prefix}."
    refuse_missing(spec, model, [name for name in new if name.startswith(backbone) and ".pooler." not in name])
    _initialise(model, new, config.seed)
    model.config.problem_type = None  # the saved one belongs to a head that has been replaced
    # PEFT saves `score` and `classifier` by itself, but not such layers as a pooler, which would load as random.
    head = sorted({"pooler" if ".pooler." in name else name.partition(".")[0] for name in new})
    if spec.adapter and spec.adapter_settings().get("task_type") != "SEQ_CLS":
        return _with_headless_adapter(model, spec, head)
    if spec.adapter:
        refuse_missing(spec, model, new)
        return with_adapter(model, spec, trainable=True)
    return with_new_adapter(model, config, config.seed, "SEQ_CLS", head).eval() if config.use_peft else model


def with_adapter(model: PreTrainedModel, spec: ModelSpec, trainable: bool = False) -> Any:
    """Wrap the model in the saved LoRA adapter that `spec` names."""
    import_bitsandbytes()
    from peft import PeftModel

    try:
        with loadable_adapter(model, spec) as adapter:
            return PeftModel.from_pretrained(model, is_trainable=trainable, **adapter).eval()
    except ValueError as error:
        raise UserError(f"The adapter {spec.adapter} does not fit {spec.base}: {first_line(error)}") from None
    except RuntimeError as error:
        if not (mismatch := re.search(r"size mismatch for ([^:]+)", str(error))):
            raise
        raise UserError(
            f"The adapter {spec.adapter} does not fit {spec.base}: {mismatch[1]} has another shape. "
            "Set its `base_model_name_or_path` to the model that it was trained on."
        ) from None


@contextmanager
def with_initial_adapter(model: Any) -> Iterator[None]:
    """Make a LoRA policy compute its reference: the adapter that it started from, or none."""
    if _INITIAL_ADAPTER not in model.peft_config:
        with model.disable_adapter():
            yield
        return
    model.set_adapter(_INITIAL_ADAPTER, inference_mode=True)
    try:
        yield
    finally:
        model.set_adapter(TRAINED_ADAPTER)


def without_peft_wrapper(model: Any) -> PreTrainedModel:
    """Return the transformers model. LoRA layers sit inside it, so they still apply."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def load_incomplete(
    architecture: Any, spec: ModelSpec, dtype: str, **arguments: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Load the base model, and return it with the names of the weights that its files lack.

    It stays in evaluation mode: that turns off every kind of dropout, not only `nn.Dropout`.
    """
    config = spec.config()
    if head := openrlhf_head(config):
        arguments = {"num_labels": 1} | arguments
        if head != "score":
            arguments["key_mapping"] = {rf"^{re.escape(head)}\.": "score."}
    _import_submodels(config)
    try:
        with converting_by_full_shapes():
            model, report = architecture.from_pretrained(
                spec.base,
                revision=spec.base_revision,
                trust_remote_code=spec.trust_remote_code,
                dtype=getattr(torch, dtype),
                output_loading_info=True,
                **arguments,
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {spec.base} are damaged ({error}). Copy or download them again.") from None
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load {spec.base}: {first_line(error)}") from None
    forget_unused_conversions(model)
    if head:
        _forget_openrlhf(model)
    if spec.resized_to:
        resize(model, spec.resized_to)
    freeze_towers(model)
    _fuse_gelu(model)
    keep_differentiable(model)
    return model.eval(), sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})


def refuse_missing(spec: ModelSpec, model: PreTrainedModel, missing: list[str]) -> None:
    """Raise an error if any weights are `missing`, since they would be random."""
    if missing:
        raise UserError(
            f"{spec.name} is not a trained {type(model).__name__}: it has no weights for {', '.join(missing[:3])}, "
            "which would be random. Name a model that was saved with them."
        )


def _import_submodels(config: PreTrainedConfig) -> None:
    """Import the classes of a model's parts, such as the language model beside a vision tower.

    Transformers would import them while ZeRO-3 builds the model. DeepSpeed then strips their decorated `__init__` as it
    ends, and the next such model in the process fails.
    """
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            with suppress(ImportError, ValueError):  # if the model needs this part, loading it says so
                MODEL_MAPPING.get(type(part), None)
            _import_submodels(part)


def _load_causal_base(spec: ModelSpec, settings: WeightSettings, device: torch.device) -> PreTrainedModel:
    arguments = quantization_arguments(settings.quantization, settings.dtype, device)
    arguments["attn_implementation"] = settings.attn_implementation
    model, missing = load_incomplete(causal_class(spec.config()), spec, settings.dtype, **arguments)
    refuse_missing(spec, model, missing)
    return model


def checkpoint_layers(model: PreTrainedModel) -> None:
    """Turn on gradient checkpointing.

    The switch in transformers works only in training mode, which would bring dropout back.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(f"{type(model).__name__} has no layers to checkpoint. Set `gradient_checkpointing: false`.")
    for layer in layers:
        layer.forward = partial(_recomputed_in_backward, layer.forward)


def _load_base(
    spec: ModelSpec,
    outputs: int,
    quantization: Quantization | None,
    role: Role,
    dtype: str,
    device: torch.device,
    **arguments: Any,
) -> tuple[PreTrainedModel, list[str]]:
    saved = spec.config()
    if saved.num_labels != outputs:
        arguments |= {"num_labels": outputs, "ignore_mismatched_sizes": True}
    arguments |= quantization_arguments(quantization, dtype, device, CLASSIFIER_HEADS)
    # While it shards, transformers does not notice a saved head of another shape.
    other_head = saved.num_labels != outputs and any("Classif" in name for name in saved.architectures or ["Classif"])
    with partitioned_loading(role, dtype, device, whole=bool(quantization) or other_head or spec.adapter_alters_base):
        return load_incomplete(AutoModelForSequenceClassification, spec, dtype, **arguments)


def _forget_openrlhf(model: PreTrainedModel) -> None:
    """Make a reward model from OpenRLHF a plain classifier, so that it is saved as one."""
    for key in ("value_head_prefix", "normalize_reward", "mean", "std"):
        vars(model.config).pop(key, None)
    # Saving would undo the renaming of the head.
    conversions = getattr(model, "_weight_conversions", None) or []
    model._weight_conversions = [rule for rule in conversions if rule.target_patterns != ["score."]]


def _not_in_adapter(spec: ModelSpec, names: list[str]) -> list[str]:
    supplied = spec.adapter_weights() if spec.adapter and names else {}
    return [name for name in names if PEFT_PREFIX + name not in supplied]


def _initialise(model: PreTrainedModel, names: list[str], seed: int) -> None:
    """Initialise the named weights from `seed`.

    Transformers' own draws would depend on the ZeRO stage, the device and the precision.
    """
    generator = torch.Generator().manual_seed(seed)
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    for name in names:
        parameter = model.get_parameter(name)
        shape = getattr(parameter, "ds_shape", parameter.shape)
        if len(shape) > 1:
            value = deviation * torch.randn(shape, generator=generator)
        else:
            value = torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        overwrite(parameter, value)


def _with_headless_adapter(model: PreTrainedModel, spec: ModelSpec, head: list[str]) -> nn.Module:
    """Load a language model's adapter to continue training it, with a classifier's head added."""
    import_bitsandbytes()
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    settings = renamed_config(model, spec)
    settings.task_type, settings.modules_to_save, settings.inference_mode = "SEQ_CLS", head, False
    settings.ensure_weight_tying = False
    tensors = renamed_tensors(model, spec.adapter_weights())
    adapted = get_peft_model(model, settings, autocast_adapter_dtype=False)
    # A classifier has no output layer. Other modules that were trained whole replace the base's, and stay frozen.
    saved = {
        name: tensor
        for name, tensor in tensors.items()
        if not (OUTPUT_LAYER.search(name) or ".original_module." in name or ".modules_to_save." in name)
    }
    weights = get_peft_model_state_dict(adapted, save_embedding_layers=False) | saved
    if unexpected := set_peft_model_state_dict(adapted, weights).unexpected_keys:
        raise UserError(f"The adapter {spec.name} holds {unexpected[0]}, which a classifier lacks. Merge it first.")
    return adapted.eval()


def _recomputed_in_backward(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _fuse_gelu(model: nn.Module) -> None:
    """Replace GPT-2's GELU, whose eight operations each keep an activation, by torch's one with the same formula."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
