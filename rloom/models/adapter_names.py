"""Giving a saved adapter the names of the class that its base is loaded in.

Of Qwen3.5, for one, rloom loads the language model alone, and TRL loads it within the class that has the vision tower.
Older releases of transformers also laid such classes out in other ways. PEFT leaves out what it finds no name for.
"""

import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from rloom.errors import UserError
from rloom.models.spec import ModelSpec

PEFT_PREFIX = "base_model.model."

_INTO_WHOLE_MODEL = {
    r"^(language_model\.)?model\.(?=(layers|embed_tokens|norm)\b)": "model.language_model.",
    r"^language_model\.(?=lm_head\b)": "",
}
# These also apply to a config's regular expressions, in which a dot is escaped.
_INTO_LANGUAGE_MODEL = {
    r"\blanguage_model\\?\.(?=(model|lm_head)\b)": "",
    r"\\?\.language_model\b": "",
    r"\blanguage_model\b": "model",
}
# The keys of a LoraConfig that name modules.
_SCALING_KEYS = ("rank_pattern", "alpha_pattern")
_MODULE_KEYS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", *_SCALING_KEYS),
)
_NOT_FOR_TEXT = re.compile("vision|visual|audio|multi_modal")


def renamed_tensors(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Name an adapter's or a model's tensors as `model` does. Of two that get one name, that which had it stays."""
    rules = _rules(model)
    names = {name: _renamed(name, rules) for name in tensors}
    return {new: tensors[new if new in tensors else name] for name, new in names.items()}


def renamed_config(model: Any, spec: ModelSpec) -> Any:
    """Read an adapter's config, and name its modules as `model` does."""
    from peft import LoraConfig

    config, rules = LoraConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision), _rules(model)
    modules = [name for name, _ in model.named_modules()]
    for pattern in (pattern for key in _SCALING_KEYS for pattern in getattr(config, key) or ()):
        new = _renamed(pattern, rules)
        if new != pattern and not any(re.fullmatch(rf"(.*\.)?({new})", name) for name in modules):
            raise _misfit(spec, f"rloom cannot tell which layers its pattern {pattern!r} is for.")
    for key in _MODULE_KEYS:
        setattr(config, key, _renamed(getattr(config, key), rules))
    return config


@contextmanager
def loadable_adapter(model: Any, spec: ModelSpec) -> Iterator[dict[str, Any]]:
    """Yield the arguments with which PEFT loads the adapter onto `model`, and refuse one that it would load in part."""
    saved = spec.adapter_weights()
    tensors, location = renamed_tensors(model, saved), {"model_id": spec.adapter, "revision": spec.adapter_revision}
    with tempfile.TemporaryDirectory(prefix="rloom-adapter-") as folder, warnings.catch_warnings(record=True) as caught:
        if tensors.keys() != saved.keys():
            renamed_config(model, spec).save_pretrained(folder)
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, f"{folder}/adapter_model.safetensors")
            location = {"model_id": folder}
        warnings.filterwarnings("always", ".*unexpected adapter keys")
        # PEFT would keep the adapter in fp32 while DeepSpeed casts the policy's, and the reference would then differ.
        yield location | {"autocast_adapter_dtype": False}
    for warning in caught:
        unread = re.findall(r"'([^']*\.lora_[^']*)'", str(warning.message).partition("unexpected adapter keys")[2])
        if lost := [name for name in unread if _acts_on_text(name, tensors)]:
            raise _misfit(spec, f"PEFT finds no layer for {len(lost)} of its tensors, such as {lost[0]}.")
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _rules(model: Any) -> dict[str, str]:
    if hasattr(model.base_model, "language_model"):
        return _INTO_WHOLE_MODEL
    return {} if any(name.endswith("language_model") for name, _ in model.named_modules()) else _INTO_LANGUAGE_MODEL


def _renamed(value: Any, rules: dict[str, str]) -> Any:
    """Apply the rules to a name, or to the names in a collection."""
    if isinstance(value, dict):
        return {_renamed(name, rules): item for name, item in value.items()}
    if isinstance(value, list | set):
        return type(value)(_renamed(name, rules) for name in value)
    if not isinstance(value, str):
        return value
    name = value.removeprefix(PEFT_PREFIX)
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return PEFT_PREFIX * value.startswith(PEFT_PREFIX) + name


def _acts_on_text(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a LoRA tensor may change a text's logits. It cannot in a tower, nor while its layer's B is 0."""
    second = tensors.get(re.sub(r"\.lora_.*", ".lora_B.weight", name))
    return not _NOT_FOR_TEXT.search(name) and (second is None or bool(second.any()))


def _misfit(spec: ModelSpec, reason: str) -> UserError:
    return UserError(
        f"The adapter {spec.adapter} does not fit {spec.base}: {reason} Set its `base_model_name_or_path` to the model "
        "that it was trained on, or merge it where it was trained."
    )
