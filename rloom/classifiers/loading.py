"""Loading a classifier: frozen with the head that it was saved with, or for training with a new one if need be."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from rloom.config.schema import Quantization, Role, TrainingConfig
from rloom.errors import UserError
from rloom.models.loading import load_incomplete, refuse_missing, with_adapter, with_new_adapter
from rloom.models.quantization import CLASSIFIER_HEADS, import_bitsandbytes, quantization_arguments
from rloom.models.spec import ModelSpec
from rloom.training.zero import overwrite, partitioned_loading

_PEFT_PREFIX = "base_model.model."


def load_frozen(
    spec: ModelSpec, outputs: int, quantization: Quantization | None, role: Role, dtype: str, device: torch.device
) -> nn.Module:
    model, lacking = _load_base(spec, outputs, quantization, role, dtype, device)
    refuse_missing(spec, model, _not_in_adapter(spec, lacking))
    return (with_adapter(model, spec) if spec.adapter else model).requires_grad_(False)


def load_trainable(spec: ModelSpec, config: TrainingConfig, role: Role, device: torch.device) -> nn.Module:
    attention = config.attn_implementation
    model, lacking = _load_base(spec, 1, config.quantization, role, config.dtype, device, attn_implementation=attention)
    new = _not_in_adapter(spec, lacking)
    backbone = f"{model.base_model_prefix}."
    refuse_missing(spec, model, [name for name in new if name.startswith(backbone) and ".pooler." not in name])
    _initialise(model, new, config.seed)
    model.config.problem_type = None  # that of a head which has been replaced
    # PEFT saves `score` and `classifier` by itself, but not such layers as a pooler, which would load as random.
    head = sorted({"pooler" if ".pooler." in name else name.partition(".")[0] for name in new})
    if spec.adapter and spec.adapter_settings().get("task_type") != "SEQ_CLS":
        return _with_headless_adapter(model, spec, head)
    if spec.adapter:
        refuse_missing(spec, model, new)
        return with_adapter(model, spec, trainable=True)
    return with_new_adapter(model, config, config.seed, "SEQ_CLS", head).eval() if config.use_peft else model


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


def _not_in_adapter(spec: ModelSpec, names: list[str]) -> list[str]:
    supplied = spec.adapter_weights() if spec.adapter and names else {}
    return [name for name in names if _PEFT_PREFIX + name not in supplied]


def _initialise(model: PreTrainedModel, names: list[str], seed: int) -> None:
    """Transformers' own draws would depend on the ZeRO stage, the device and the precision."""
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
    """Go on training a language model's adapter, now with a head."""
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    settings = LoraConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
    settings.task_type, settings.modules_to_save, settings.inference_mode = "SEQ_CLS", head, False
    adapted = get_peft_model(model, settings, autocast_adapter_dtype=False)
    weights = get_peft_model_state_dict(adapted, save_embedding_layers=False) | spec.adapter_weights()
    if strangers := set_peft_model_state_dict(adapted, weights).unexpected_keys:
        raise UserError(f"The adapter {spec.name} holds {strangers[0]}, which a classifier lacks. Merge it first.")
    return adapted.eval()
