"""What can be known and checked of a model without its weights: its files, tokenizer, limits and stop tokens."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, find_adapter_config_file

from rloom.config.generation import GeneratingConfig
from rloom.config.roles import Trained
from rloom.config.schema import Role, TrainingConfig, WeightSettings
from rloom.data import tokenization
from rloom.data.files import read_json
from rloom.errors import UserError, first_line
from rloom.models.quantization import check_quantization

log = logging.getLogger(__name__)

_LORA_OR_HEAD = re.compile(r"\.(lora_A|lora_B|score|classifier|pre_classifier|pooler)\.")


@dataclass(frozen=True)
class ModelSpec:
    """The location of a model's weights: a base, and perhaps a LoRA adapter on top of it."""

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
        """The (name, revision) pairs in which to look for the tokenizer, the adapter first."""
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


@dataclass(frozen=True)
class PolicySpec:
    """The locations of a policy's weights and of its tokenizer."""

    model: ModelSpec
    tokenizer_places: list[tuple[str, str | None]]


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


def find_causal(name: str, key: str, revision: str | None, trust_remote_code: bool) -> ModelSpec:
    """Look up the model that the setting `key` names, and check that it is a causal language model."""
    spec = find_model(name, key, revision, trust_remote_code)
    architecture = spec.config()
    is_causal = architecture.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or hasattr(architecture, "auto_map")
    # BERT and its kin have a causal class too, but it looks ahead unless the config says `is_decoder`.
    other_head = [name for name in architecture.architectures or [] if name.endswith(("Classification", "MaskedLM"))]
    if not is_causal or other_head:
        kind = other_head[0] if other_head else f"{architecture.model_type} model"
        raise UserError(f"`{key}`: {spec.name} is a {kind}, not a causal language model. Name one that writes text.")
    return spec


def find_tokenizer(
    config: WeightSettings, model: ModelSpec
) -> tuple[PreTrainedTokenizerBase, list[tuple[str, str | None]]]:
    """Return the tokenizer with the run's chat template, and the places where workers find it."""
    named = config.tokenizer_name_or_path
    places = (ModelSpec(named) if named else model).tokenizer_places
    tokenizer = tokenization.load_tokenizer(places, config.trust_remote_code)
    if config.chat_template_path:
        tokenizer.chat_template = tokenization.read_chat_template(config.chat_template_path, config.trust_remote_code)
    return tokenizer, places


def absolute_if_local(name: str) -> str:
    """Make a local path absolute, since workers need not share the coordinator's working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def stop_ids_of(
    policy: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    conversational: bool,
    tokens: Sequence[str] = ("eos",),
    ids: Sequence[int] = (),
) -> tuple[int, ...]:
    """Return the ids that end a completion: those of the stop `tokens`, and `ids`."""
    try:
        declared = GenerationConfig.from_pretrained(policy.base, revision=policy.base_revision).eos_token_id
    except OSError:
        declared = getattr(policy.config().get_text_config(), "eos_token_id", None)
    return tuple(sorted({*tokenization.stop_ids(tokenizer, tokens, declared, conversational), *ids}))


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Set the plain chat template if there is none, for saving with a model that was trained on conversations."""
    if not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so conversations are written as plain text.")
        tokenizer.chat_template = tokenization.PLAIN_CHAT_TEMPLATE


def prompt_limit(config: GeneratingConfig, models: list[ModelSpec]) -> int | None:
    """Return the longest prompt that leaves room for a completion in every model, or None if there is no limit."""
    totals = [limit for limit in (config.max_length, *(context_length(m.config()) for m in models)) if limit]
    if not totals:
        return config.max_prompt_length
    room = min(totals) - config.max_completion_length
    if room < 1:
        raise UserError(
            f"`max_completion_length` is {config.max_completion_length}, which leaves no room for a prompt within "
            f"{min(totals)} tokens (the model's context, or `max_length`). Lower it."
        )
    return min(room, config.max_prompt_length or room)


def vocabulary_size(model: ModelSpec) -> int:
    return model.config().get_text_config().vocab_size


def check_vocabulary(policy: ModelSpec, largest_prompt_id: int, stop_ids: tuple[int, ...]) -> None:
    """Raise an error if a prompt token or a stop token lies outside the model's vocabulary."""
    size = vocabulary_size(policy)
    if largest_prompt_id >= size:
        raise UserError(
            f"The tokenizer gives the id {largest_prompt_id}, but {policy.base} has only {size} embeddings. "
            "Set `tokenizer_name_or_path` to the model's own tokenizer."
        )
    if outside := [token_id for token_id in stop_ids if not 0 <= token_id < size]:
        raise UserError(
            f"The stop token {outside[0]} can never come: the model's ids run from 0 to {size - 1}. "
            "Check `stop_token`, `stop_token_id` and the tokenizer."
        )


def with_adapter_settings(config: Trained, model: ModelSpec) -> Trained:
    """Return the config with the LoRA settings of the model's adapter, if it has one.

    It also gets the Hub commit that all nodes load, so that `config.yaml` and a new adapter name it too.
    """
    config = config.model_copy(
        update={"model_revision": model.adapter_revision if model.adapter else model.base_revision}
    )
    if not model.adapter:
        lora = [
            key
            for key, field in type(config).model_fields.items()
            if key.startswith("lora_") and getattr(config, key) != field.default
        ]
        if lora and not config.use_peft:
            log.warning("`%s` has no effect without `use_peft: true`: all weights will be trained.", lora[0])
        return config
    adapter = model.adapter_settings()
    log.info("Training continues in the adapter %s, with its own LoRA settings, over %s.", model.adapter, model.base)
    targets = adapter.get("target_modules")
    lora_settings = {"lora_r": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
    lora_settings["lora_target_modules"] = [targets] if isinstance(targets, str) else targets
    return config.model_copy(update=lora_settings | {"use_peft": True})


def warn_of_long_rope(model: ModelSpec, longest: int) -> None:
    """Warn if sequences are long enough to switch LongRoPE's frequencies.

    Transformers picks them for a whole batch, by its longest sequence.
    """
    rope = getattr(model.config().get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # some models have a set for each kind of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            if longest > (limit := parameters["original_max_position_embeddings"]):
                log.warning(
                    "Sequences reach %d tokens, and beyond %d this model's LongRoPE changes for the whole batch. So "
                    "the gradient depends on the batching. Set `max_length: %d` to avoid that.",
                    *(longest, limit, limit),
                )
            return


def check_trainable(config: TrainingConfig, roles: list[Role]) -> None:
    """Raise an error if the run's quantisation rules out training with these settings."""
    if config.quantization and not config.use_peft:
        raise UserError("Quantised weights cannot be trained. Set `use_peft: true` to train an adapter over them.")
    check_quantization(config.quantization, roles)


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """Resolve a Hub branch to its commit, so that every node loads the same files even if the branch moves."""
    if Path(name).exists():
        return revision
    snapshot = Path(cached_file(name, file, revision=revision)).parent
    return snapshot.name if snapshot.parent.name == "snapshots" else revision


def _adapter_settings(name: str, revision: str | None) -> dict[str, Any]:
    file = find_adapter_config_file(name, revision=revision)
    return read_json(Path(file)) if file else {}
