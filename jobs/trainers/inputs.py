"""Turning the objects that a script gives a trainer into settings. Workers load all that they need by name."""

import copy
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel

from rloom.errors import UserError
from rloom.models.adapter_names import renamed_tensors
from rloom.models.multimodal import causal_class, towers
from rloom.models.spec import find_model
from rloom.runs.fingerprint import content_of

Settings = dict[str, Any]

_LORA_KEYS = {"r": "lora_r", "target_modules": "lora_target_modules", "modules_to_save": "lora_modules_to_save"}
_LORA_KEYS |= {key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
_LORA_BOOKKEEPING = ("task_type", "peft_type", "peft_version", "base_model_name_or_path", "inference_mode", "revision")
_QUANTIZATION_KEYS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
_QUANTIZATION_BOOKKEEPING = ("_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")


def lora_settings(peft_config: Any) -> Settings:
    """Translate a `LoraConfig`, and refuse the options that rloom has no key for."""
    from peft import LoraConfig

    if not isinstance(peft_config, LoraConfig):
        raise UserError(f"`peft_config` is a {type(peft_config).__name__}, and rloom trains only a LoraConfig.")
    plain = LoraConfig()
    for name in (field.name for field in dataclasses.fields(plain)):
        # PEFT sets `fan_in_fan_out` right by itself.
        if name not in (*_LORA_KEYS, *_LORA_BOOKKEEPING, "fan_in_fan_out") and getattr(peft_config, name) != getattr(
            plain, name
        ):
            raise UserError(
                f"`peft_config` sets `{name}`, for which rloom has no key. Add the adapter with `get_peft_model`, and "
                "give the trainer that model."
            )
    values = {key: getattr(peft_config, name) for name, key in _LORA_KEYS.items()}
    return {"use_peft": True} | {key: sorted(v) if isinstance(v, set) else v for key, v in values.items() if v}


def quantization_settings(quantization_config: Any) -> Settings:
    """Translate a `BitsAndBytesConfig`."""
    from transformers import BitsAndBytesConfig

    if not isinstance(quantization_config, BitsAndBytesConfig):
        raise UserError(
            f"rloom quantises only by a BitsAndBytesConfig, and this is a {type(quantization_config).__name__}."
        )
    given, plain = quantization_config.to_dict(), BitsAndBytesConfig().to_dict()
    for name in given.keys() - {*_QUANTIZATION_KEYS, *_QUANTIZATION_BOOKKEEPING}:
        if given[name] != plain.get(name):
            raise UserError(
                f"`quantization_config` sets `{name}`, for which rloom has no key. Leave it at its default."
            )
    return {key: given[key] for key in (_QUANTIZATION_KEYS if given["load_in_4bit"] else ["load_in_8bit"])}


def name_at(name: str, revision: str | None) -> str:
    """Return what loads this revision without a key for it: the name, or else a folder in this machine's cache."""
    if revision in (None, "main") or find_model(name, "model").tokenizer_places[0][1] in (None, revision):
        return name
    return snapshot_download(name, revision=revision)


def check_trained_weights(model: Any) -> None:
    """Refuse a loaded model whose script has chosen the weights to train. Workers train all, or all of an adapter."""
    if hasattr(model, "get_base_model"):
        own = re.compile(r"\.(lora_|modules_to_save|trainable_tokens_)")
        odd = [name for name, weight in model.named_parameters() if weight.requires_grad and not own.search(name)]
    elif isinstance(model, PreTrainedModel):
        idle = {id(weight) for tower in towers(model).values() for weight in tower.parameters()}
        with torch.device("meta"):
            usual = {name for name, x in type(model)(copy.deepcopy(model.config)).named_parameters() if x.requires_grad}
        odd = [
            name for name, x in model.named_parameters() if name in usual and not x.requires_grad and id(x) not in idle
        ]
    else:
        return
    if odd:
        raise UserError(
            f"The script has changed `requires_grad` of {odd[0]}, and rloom trains either all weights or an adapter. "
            "To train some modules alone, give a `peft_config` with `modules_to_save`."
        )


class SavedInputs:
    """The run's `inputs/` folder, which holds the loaded models and tokenizers that have no name."""

    def __init__(self, output_dir: str) -> None:
        self._output_dir = output_dir

    def model_settings(self, model: Any, tokenizer: Any = None) -> Settings:
        """Return the keys that load this model, which may be a name. A saved copy gets the `tokenizer` too."""
        if isinstance(model, str | Path):
            return {"model_name_or_path": str(model)}
        if not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config"):
            raise UserError(
                f"A model must be a name, a transformers model or a PEFT model, and not a {type(model).__name__}."
            )
        is_adapter = hasattr(model, "get_base_model")
        if not is_adapter and any(".lora_" in name for name, _ in model.named_parameters()):
            raise UserError(
                "This transformers model has an adapter in it, which the workers would not get. Give the adapter's "
                "folder instead, or a `PeftModel` such as `trainer.model`."
            )
        base = model.get_base_model() if is_adapter else model
        quantization = getattr(base.config, "quantization_config", None)
        settings = quantization_settings(quantization) if quantization else {}
        is_as_named = _is_as_named(base)
        if (is_adapter or quantization) and not is_as_named:
            raise UserError(
                f"The base of this {'PEFT' if is_adapter else 'quantised'} model differs from {base.name_or_path}, "
                "which the workers would load. Save that base without quantisation, and give its folder, with a "
                "`peft_config` or a `quantization_config` as needed."
            )
        if is_as_named and not is_adapter:
            return settings | {"model_name_or_path": base.name_or_path}
        return settings | {"model_name_or_path": self._save("model", model, tokenizer or _tokenizer_of(base))}

    def name_of(self, model: Any, tokenizer: Any = None) -> str:
        """Return a name for a frozen model that has no keys beside it."""
        settings = self.model_settings(model, tokenizer)
        if len(settings) > 1:
            raise UserError("A frozen model that is loaded quantised cannot be passed on. Give its name instead.")
        if tokenizer is not None and not isinstance(model, str | Path):
            return self._save("model", model, tokenizer)
        return settings["model_name_or_path"]

    def tokenizer_settings(self, processing_class: Any) -> Settings:
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        return {"tokenizer_name_or_path": self._save("tokenizer", tokenizer)}

    def _save(self, kind: str, *parts: Any) -> str:
        """Save into a folder that is named for its content, so that the same script finds its run again."""
        if "://" in self._output_dir:
            raise UserError(
                f"A loaded {kind} reaches the workers through `output_dir`, which is in an object store. Save it "
                "where all nodes see it, and give its name."
            )
        inputs = Path(self._output_dir, "inputs").expanduser().absolute()
        inputs.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=inputs) as scratch:
            for part in filter(lambda part: part is not None, parts):
                part.save_pretrained(f"{scratch}/saved")
            folder = inputs / f"{kind}-{content_of('model_name_or_path', f'{scratch}/saved').removeprefix('sha256:')}"
            if not folder.exists():
                shutil.move(f"{scratch}/saved", folder)
        return str(folder)


def load_trained(given: Any, final: Path, is_classifier: bool, trust_remote_code: bool) -> Any:
    """Return the model in `final`. If the script has given a loaded model, that one gets its weights, as in TRL."""
    from peft import PeftModel, set_peft_model_state_dict
    from transformers import AutoModelForSequenceClassification

    from rloom.models.loading import load_incomplete, with_adapter

    spec = find_model(str(final), "output_dir", trust_remote_code=trust_remote_code)
    if isinstance(given, PeftModel):
        set_peft_model_state_dict(given, renamed_tensors(given.get_base_model(), spec.adapter_weights()))
        return given
    if isinstance(given, PreTrainedModel) and spec.adapter:
        return with_adapter(given, spec)
    architecture = AutoModelForSequenceClassification if is_classifier else causal_class(spec.config())
    head = {"num_labels": 1, "ignore_mismatched_sizes": True} if is_classifier else {}
    dtype = str(spec.config().dtype or torch.float32).removeprefix("torch.")
    trained, _ = load_incomplete(architecture, spec, dtype, **head)
    if not isinstance(given, PreTrainedModel):
        return with_adapter(trained, spec) if spec.adapter else trained
    # The script's class may have a tower that the workers' lacks.
    given.load_state_dict(given.state_dict() | renamed_tensors(given, trained.state_dict()))
    if is_classifier:  # where its score is read
        given.config.get_text_config().pad_token_id = trained.config.get_text_config().pad_token_id
    return given


def _is_as_named(model: PreTrainedModel) -> bool:
    """Whether loading the model's name gives its config and its weights again, but for a head that an adapter holds."""
    quantization = getattr(model.config, "quantization_config", None)
    alike = {"quantization_config": quantization, "device_map": model.device} if quantization else {}
    head = tuple(
        f"{name}." for name in ("score", "classifier") if hasattr(getattr(model, name, None), "modules_to_save")
    )
    alike |= {"num_labels": model.config.num_labels, "ignore_mismatched_sizes": True} if head else {}
    try:
        named, report = type(model).from_pretrained(
            model.name_or_path, dtype=model.dtype, output_loading_info=True, **alike
        )
    except (OSError, ValueError, RuntimeError):
        return False
    is_incomplete = any(not name.startswith(head) for name in report["missing_keys"])
    if is_incomplete or _without_trifles(named.config) != _without_trifles(model.config):
        return False
    weights = {
        name.replace(".base_layer", "").replace(".original_module", ""): x for name, x in model.state_dict().items()
    }
    expected = {name: tensor for name, tensor in named.state_dict().items() if not name.startswith(head)}
    return all(name in weights and torch.equal(weights[name].to(x), x) for name, x in expected.items())


def _without_trifles(config: Any) -> Mapping[str, Any]:
    trifles = ("use_cache", "pad_token_id", "_name_or_path", "dtype", "transformers_version")
    return {key: value for key, value in config.to_dict().items() if key not in trifles}


def _tokenizer_of(model: PreTrainedModel) -> Any:
    """Return the tokenizer that the model was loaded beside, if there is one."""
    from rloom.data.tokenization import load_tokenizer

    try:
        return load_tokenizer([(model.name_or_path, None)], trust_remote_code=False)
    except UserError:
        return None
