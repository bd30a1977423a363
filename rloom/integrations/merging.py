"""Folding a saved adapter into its base. It reads only files, so the layout that trained it does not matter."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, Conv1D

from rloom.config.schema import TrainingConfig
from rloom.installation import kept_out, without_trackers
from rloom.models.adapter_names import renamed_tensors
from rloom.models.export import copy_model_files, prepare_generation_config
from rloom.models.loading import load_incomplete, with_adapter
from rloom.models.multimodal import causal_class
from rloom.models.quantization import CLASSIFIER_HEADS, quantization_arguments
from rloom.models.spec import ModelSpec, adapter_stop_ids, find_model
from rloom.rewards.formatting import read_record
from rloom.runs.model_card import merged_card
from rloom.runs.terminal import quietly


def merge(config: TrainingConfig, final: Path, folder: Path, stop_ids: Sequence[int], pad_id: int | None) -> None:
    """Merge the adapter in `final` into its base, and save the model with its tokenizer and card in `folder`."""
    spec = find_model(str(final), "output_dir", trust_remote_code=config.trust_remote_code)
    # `dtype: auto` was resolved by workers that are gone, and they saved the adapter in the precision that it came to.
    trained = next(str(weight.dtype) for name, weight in spec.adapter_weights().items() if "lora_" in name).split(".")[
        1
    ]
    # Transformers would call a head that the adapter brings "newly initialized".
    with quietly("transformers", logging.ERROR), without_trackers():
        base = _base_as_trained(config, spec, trained)
        if config.merge_dtype == "float32":
            base.float()
        unties = _adapts_tied_layer(base, spec)
        adapted = with_adapter(base, spec)
        if unties:  # only now, since PEFT reads from the tie what the adapter's tensors apply to
            _untie(base)
        model = adapted.merge_and_unload(safe_merge=True)
        model.to(getattr(torch, trained if config.merge_dtype == "auto" else config.merge_dtype))
        if model.can_generate():
            prepare_generation_config(model.generation_config, sorted({*stop_ids, *adapter_stop_ids(spec)}))
        else:
            model.config.get_text_config().pad_token_id, model.config.problem_type = pad_id, None
        with kept_out("deepspeed"):  # Accelerate would import it, only to see whether the model is one of its engines
            model.save_pretrained(folder)

    copy_model_files(final, folder, lambda name: name.startswith("adapter_") or (folder / name).exists())  # tokenizer
    if record := read_record(spec):
        record.model_copy(update={"quantization": None}).save(folder)
    if (card := folder / "README.md").exists():
        card.write_text(merged_card(card.read_text("utf-8"), config.quantization), "utf-8")


def _base_as_trained(config: TrainingConfig, spec: ModelSpec, dtype: str) -> Any:
    """Load the base as training saw it.

    QLoRA's adapter was trained beside the rounded weights, so is added to those.
    """
    architecture = causal_class(spec.config())
    head, spared = {}, None
    if spec.adapter_settings().get("task_type") == "SEQ_CLS":
        architecture, spared = AutoModelForSequenceClassification, CLASSIFIER_HEADS
        head = {"num_labels": 1, "ignore_mismatched_sizes": True}
    base, _ = load_incomplete(architecture, spec, dtype, **head)
    if quantization := quantization_arguments(config.quantization, dtype, torch.device("cpu"), spared):
        _round_as(load_incomplete(architecture, spec, dtype, **head, **quantization)[0], base)
    return base


def _round_as(quantised: Any, plain: Any) -> None:
    """Replace the weights of `plain` with the dequantised ones of `quantised`.

    Transformers' own `dequantize` would leave the matrices of GPT-2 and its like transposed.
    """
    from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    for name, layer in quantised.named_modules():
        if isinstance(layer, Linear4bit | Linear8bitLt):
            target, rounded = (
                plain.get_submodule(name),
                dequantize_bnb_weight(layer.weight, getattr(layer, "state", None)),
            )
            target.weight.data = (
                (rounded.T if isinstance(target, Conv1D) else rounded).to(target.weight.dtype).contiguous()
            )


def _adapts_tied_layer(base: Any, spec: ModelSpec) -> bool:
    """Whether the embeddings and the output layer share their weights, and the adapter changes either."""
    inputs, outputs = base.get_input_embeddings(), base.get_output_embeddings()
    if outputs is None or outputs.weight is not inputs.weight:
        return False
    names = [name for name, module in base.named_modules() if module is inputs or module is outputs]
    return any(f".{name}." in tensor for tensor in renamed_tensors(base, spec.adapter_weights()) for name in names)


def _untie(base: Any) -> None:
    """Give the output layer weights of its own, so that a change to it or to the embeddings reaches only that one."""
    for layer in base.get_output_embeddings().modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
