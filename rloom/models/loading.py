"""Loading weights: plain, quantised, and with LoRA adapters."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from rloom.config.schema import ModelSettings, Role, WeightSettings
from rloom.errors import UserError, first_line, suggest
from rloom.installation.hiding import without_trackers
from rloom.models.quantization import import_bitsandbytes, keep_differentiable, quantization_arguments
from rloom.models.spec import ModelSpec
from rloom.training.ranks import Ranks
from rloom.training.zero import partitioned_loading

TRAINED_ADAPTER = "default"
_INITIAL_ADAPTER = "initial"


def load_incomplete(
    architecture: Any, spec: ModelSpec, dtype: str, **arguments: Any
) -> tuple[PreTrainedModel, list[str]]:
    """The base, and the names of the weights that its files lack.

    It is in evaluation mode for good: that turns off every kind of dropout, not only `nn.Dropout`.
    """
    try:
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
    _fuse_gelu(model)
    keep_differentiable(model)
    return model.eval(), sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})


def refuse_missing(spec: ModelSpec, model: PreTrainedModel, missing: list[str]) -> None:
    if missing:
        raise UserError(
            f"{spec.name} is not a trained {type(model).__name__}: it has no weights for {', '.join(missing[:3])}, "
            "which would be random. Name a model that was saved with them."
        )


def loading_causal(spec: ModelSpec, settings: WeightSettings, role: Role, ranks: Ranks) -> AbstractContextManager[None]:
    """Open this around `load_causal` or `load_policy`, so that stage 3 shards the weights as they load."""
    return partitioned_loading(role, settings.dtype, ranks.device, settings.load_in_4bit or spec.adapter_alters_base)


def load_causal(spec: ModelSpec, settings: WeightSettings, device: torch.device) -> nn.Module:
    """The frozen model that `spec` names, adapter included."""
    model = _load_causal_base(spec, settings, device)
    return (with_adapter(model, spec) if spec.adapter else model).requires_grad_(False)


def load_policy(
    spec: ModelSpec, settings: ModelSettings, device: torch.device, seed: int, keeps_initial_adapter: bool
) -> nn.Module:
    model = _load_causal_base(spec, settings, device)
    if spec.adapter:
        model = with_adapter(model, spec, trainable=True)
        if keeps_initial_adapter:
            model.load_adapter(
                spec.adapter, _INITIAL_ADAPTER, revision=spec.adapter_revision, autocast_adapter_dtype=False
            )
            model.set_adapter(TRAINED_ADAPTER)
    elif settings.use_peft:
        model = with_new_adapter(model, settings, seed)
    return model.eval()


def with_adapter(model: PreTrainedModel, spec: ModelSpec, trainable: bool = False) -> Any:
    import_bitsandbytes()
    from peft import PeftModel

    # PEFT would keep the adapter in fp32 while DeepSpeed casts the policy's, and the reference would then differ.
    return PeftModel.from_pretrained(
        model, spec.adapter, revision=spec.adapter_revision, is_trainable=trainable, autocast_adapter_dtype=False
    ).eval()


@contextmanager
def as_at_step_zero(model: Any) -> Iterator[None]:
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
    """The transformers model. LoRA layers sit inside it, so they still apply."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _load_causal_base(spec: ModelSpec, settings: WeightSettings, device: torch.device) -> PreTrainedModel:
    arguments = quantization_arguments(settings.quantization, settings.dtype, device)
    arguments["attn_implementation"] = settings.attn_implementation
    model, missing = load_incomplete(AutoModelForCausalLM, spec, settings.dtype, **arguments)
    refuse_missing(spec, model, missing)
    return model


def with_new_adapter(
    model: PreTrainedModel,
    settings: ModelSettings,
    seed: int,
    task: str = "CAUSAL_LM",
    trained_whole: Sequence[str] = (),
) -> Any:
    import_bitsandbytes()
    from peft import get_peft_model

    with without_trackers():
        from trl import ModelConfig, get_peft_config

    targets, names = settings.lora_target_modules or [], [f".{name}" for name, _ in model.named_modules()]
    # PEFT complains only if no target at all matches. A lone one may be a pattern, and is left to it.
    if len(targets) > 1 and (unknown := [t for t in targets if not any(name.endswith(f".{t}") for name in names)]):
        hint = suggest(unknown[0], {name.rpartition(".")[2] for name in names})
        raise UserError(f"`lora_target_modules` holds `{unknown[0]}`, which is no module of the model.{hint}")
    keys = settings.model_dump(include={"use_peft", "lora_r", "lora_alpha", "lora_target_modules"})
    lora = ModelConfig(**keys, lora_dropout=0.0, lora_task_type=task, lora_modules_to_save=list(trained_whole) or None)
    torch.manual_seed(seed)  # the same adapter on every rank and in every layout
    try:
        return get_peft_model(
            model,
            get_peft_config(lora),
            revision=settings.model_revision,
            autocast_adapter_dtype=False,
        )
    except ValueError as error:
        raise UserError(f"Cannot add LoRA: {first_line(error)} Set `lora_target_modules`, say to all-linear.") from None


def checkpoint_layers(model: PreTrainedModel) -> None:
    """The switch in transformers works only in training mode, which would bring dropout back."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(f"{type(model).__name__} has no layers to checkpoint. Set `gradient_checkpointing: false`.")
    for layer in layers:
        layer.forward = partial(_recomputed_in_backward, layer.forward)


def _recomputed_in_backward(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2 spells its GELU as eight operations that each keep an activation. Torch has the same formula as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
