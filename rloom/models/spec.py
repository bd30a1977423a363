"""What can be known of a model without its weights."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file, find_adapter_config_file

from rloom.data.json_files import read_json
from rloom.errors import UserError, first_line

_LORA_OR_HEAD = re.compile(r"\.(lora_A|lora_B|score|classifier|pre_classifier|pooler)\.")


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's weights are: a base, and perhaps a LoRA adapter on top of it."""

    base: str
    base_revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    trust_remote_code: bool = False
    # The adapter is more than LoRA matrices beside linear layers: it rewrites the base (as PiSSA does when it loads),
    # or brings embeddings, biases or whole modules other than a classifier's head.
    adapter_alters_base: bool = False

    @property
    def name(self) -> str:
        return self.adapter or self.base

    @property
    def tokenizer_places(self) -> list[tuple[str, str | None]]:
        adapter = [(self.adapter, self.adapter_revision)] if self.adapter else []
        return [*adapter, (self.base, self.base_revision)]

    def config(self) -> PreTrainedConfig:
        return AutoConfig.from_pretrained(
            self.base, revision=self.base_revision, trust_remote_code=self.trust_remote_code
        )

    def adapter_settings(self) -> dict[str, Any]:
        return _adapter_settings(self.adapter, self.adapter_revision) if self.adapter else {}

    def adapter_weights(self) -> dict[str, Any]:
        from peft import load_peft_weights

        return load_peft_weights(self.adapter, device="cpu", revision=self.adapter_revision)


def absolute_if_local(name: str) -> str:
    """Workers need not share the coordinator's working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def find_model(name: str, key: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelSpec:
    """Look up the model or adapter that the setting `key` names."""
    name = absolute_if_local(name)
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UserError(f"`{key}`: there is no folder {Path(name).absolute()}. Give a model's folder or a Hub id.")
    try:
        if adapter := _adapter_settings(name, revision):
            if adapter.get("peft_type") != "LORA":
                raise UserError(f"`{key}`: {name} is a {adapter.get('peft_type')} adapter. Only LoRA is supported.")
            base = absolute_if_local(adapter["base_model_name_or_path"])
            spec = ModelSpec(base, adapter.get("revision"), name, revision, trust_remote_code)
            plain = adapter.get("init_lora_weights", True) in (True, False, "gaussian") and all(
                _LORA_OR_HEAD.search(tensor) for tensor in spec.adapter_weights()
            )
            spec = replace(spec, adapter_alters_base=not plain)
        else:
            spec = ModelSpec(name, revision, trust_remote_code=trust_remote_code)
        spec.config()
        spec = replace(
            spec,
            base_revision=_commit(spec.base, "config.json", spec.base_revision),
            adapter_revision=spec.adapter and _commit(spec.adapter, "adapter_config.json", spec.adapter_revision),
        )
    except StrictDataclassError as error:
        raise UserError(f"`{key}`: the config of {name} is invalid: {first_line(error.__cause__ or error)}") from None
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(
            f"`{key}`: cannot load {name}: {first_line(error)}\n"
            "Check the spelling, your network and, for a gated model, `hf auth login`."
        ) from None
    return spec


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """What a Hub branch stands for now, so that every node loads the same files even if it moves meanwhile."""
    if Path(name).exists():
        return revision
    snapshot = Path(cached_file(name, file, revision=revision)).parent
    return snapshot.name if snapshot.parent.name == "snapshots" else revision


def _adapter_settings(name: str, revision: str | None) -> dict[str, Any]:
    file = find_adapter_config_file(name, revision=revision)
    return read_json(Path(file)) if file else {}
