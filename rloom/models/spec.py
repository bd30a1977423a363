"""What can be known and checked of a model without its weights: its files, tokenizer, limits and stop tokens."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, find_adapter_config_file

from rloom.config.generation import GeneratingConfig
from rloom.config.roles import Trained
from rloom.config.schema import Role, TrainingConfig, WeightSettings
from rloom.data import tokenization
from rloom.data.files import read_json
from rloom.errors import UserError, first_line
from rloom.models.embeddings import adapter_vocabulary, layer_without_added_rows
from rloom.models.lora import import_peft, with_new_adapter
from rloom.models.multimodal import WRAPPERS, causal_class, freeze_towers, is_wrapper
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
    resized_to: int | None = None  # the adapter's number of tokens, if its run changed the base's

    @property
    def name(self) -> str:
        return self.adapter or self.base

    @property
    def tokenizer_places(self) -> list[tuple[str, str | None]]:
        """The (name, revision) pairs in which to look for the tokenizer, the adapter first."""
        adapter = [(self.adapter, self.adapter_revision)] if self.adapter else []
        return [*adapter, (self.base, self.base_revision)]

    def config(self) -> PreTrainedConfig:
        """Return the config of the model as it will be loaded."""
        config = AutoConfig.from_pretrained(
            self.base, revision=self.base_revision, trust_remote_code=self.trust_remote_code
        )
        if self.resized_to:
            config.get_text_config().vocab_size = self.resized_to
        if openrlhf_head(config):
            config.num_labels = 1
        return config

    def on_meta(self, outputs: int | None = None) -> PreTrainedModel:
        """Build the base without weights: a classifier with so many `outputs`, or else a language model."""
        config = self.config()
        if outputs is not None:
            config.num_labels = outputs
        architecture = causal_class(config) if outputs is None else AutoModelForSequenceClassification
        with torch.device("meta"):
            model = architecture.from_config(config, trust_remote_code=self.trust_remote_code)
        freeze_towers(model)
        return model

    def file(self, file_name: str, of_base: bool = False) -> Path | None:
        """Return a file of the adapter, or else of the base, or None if it has no such file."""
        name, revision = self.tokenizer_places[-1 if of_base else 0]
        file = cached_file(
            name,
            file_name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # offline, a file that is not in the cache counts as absent
        )
        return Path(file) if file else None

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
            weights = spec.adapter_weights()
            resized_to = _resized_to(spec, weights, key)
            plain = adapter.get("init_lora_weights", True) in (True, False, "gaussian") and all(
                _LORA_OR_HEAD.search(tensor) for tensor in weights
            )
            spec = replace(spec, adapter_alters_base=bool(resized_to) or not plain, resized_to=resized_to)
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
    other_head += ["reward model"] * bool(openrlhf_head(architecture))
    if other_head or not (is_causal or is_wrapper(architecture)):
        kind = other_head[0] if other_head else f"{architecture.model_type} model"
        advice = "Name one that writes text."
        if hasattr(architecture, "vision_config"):
            advice = f"Of the models that have no causal class in transformers, rloom takes {', '.join(WRAPPERS)}."
        raise UserError(f"`{key}`: {spec.name} is a {kind}, not a causal language model. {advice}")
    return spec


def openrlhf_head(config: PreTrainedConfig) -> str | None:
    """Return the name of the scoring head if this is the config of a reward model from OpenRLHF, and else None."""
    if any(name.endswith("CausalLM") for name in config.architectures or ()):
        return None
    # Its earlier releases did not record the name.
    return getattr(config, "value_head_prefix", "value_head" if hasattr(config, "normalize_reward") else None)


def find_tokenizer(
    config: WeightSettings, model: ModelSpec
) -> tuple[PreTrainedTokenizerBase, list[tuple[str, str | None]]]:
    """Return the tokenizer with the run's chat template, and the places where workers find it."""
    named = config.tokenizer_name_or_path
    places = (ModelSpec(named) if named else model).tokenizer_places
    tokenizer = tokenization.load_tokenizer(places, config.trust_remote_code)
    if config.chat_template_path:
        tokenizer.chat_template = tokenization.read_chat_template(config.chat_template_path, config.trust_remote_code)
    elif not tokenizer.chat_template and is_wrapper(model.config()):
        file = model.file("chat_template.json", of_base=True)  # the processor's, which no tokenizer reads
        tokenizer.chat_template = read_json(file).get("chat_template") if file else None
    if eos := getattr(config, "eos_token", None):
        if eos not in tokenizer.get_vocab():
            raise UserError(f"`eos_token` is {eos!r}, which is not one token of the tokenizer of {places[0][0]}.")
        tokenizer.eos_token = eos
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
    declared = [*_listed(declared), *adapter_stop_ids(policy)]
    return tuple(sorted({*tokenization.stop_ids(tokenizer, tokens, declared, conversational), *ids}))


def adapter_stop_ids(model: ModelSpec) -> list[int]:
    """Return the stop ids in the generation config that was saved with the model's adapter."""
    file = model.file("generation_config.json") if model.adapter else None
    return _listed(read_json(file).get("eos_token_id")) if file else []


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
            if key.startswith(("lora_", "use_rslora", "use_dora"))
            and key != "lora_dropout"
            and getattr(config, key) != field.default
        ]
        if lora and not config.use_peft:
            log.warning("`%s` has no effect without `use_peft: true`: all weights will be trained.", lora[0])
        if config.use_peft:
            _try_new_adapter(config, model)
        return config
    adapter = model.adapter_settings()
    log.info("Training continues in the adapter %s, with its own LoRA settings, over %s.", model.adapter, model.base)
    targets = adapter.get("target_modules")
    saved = adapter.get("modules_to_save") or ()
    if lacking := [name for name in config.lora_modules_to_save or () if name not in saved]:
        raise UserError(
            f"`lora_modules_to_save` holds `{lacking[0]}`, which the adapter {model.adapter} does not train. "
            "Remove the key, or merge the adapter (`merge_lora`) and train a new one over the result."
        )
    lora_settings = {"lora_r": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
    lora_settings |= {
        key: bool(adapter.get(key)) for key in ("use_rslora", "use_dora") if getattr(config, key) or key == "use_dora"
    }
    lora_settings["lora_target_modules"] = [targets] if isinstance(targets, str) else targets
    return config.model_copy(update=lora_settings | {"use_peft": True})


def with_router_loss(config: Trained, policy: ModelSpec) -> Trained:
    """Resolve a job's `router_aux_loss_coef`, if it has that key. It is by default the model's own, as in TRL."""
    if not hasattr(config, "router_aux_loss_coef"):
        return config
    model, given = policy.config().get_text_config(), config.router_aux_loss_coef
    if not hasattr(model, "output_router_logits"):
        if given:
            raise UserError(f"`router_aux_loss_coef` is set, but {policy.name} is no mixture of experts. Remove it.")
        return config
    coefficient = float(getattr(model, "router_aux_loss_coef", None) or 0) if given is None else given
    if coefficient and given is None:
        log.info("The experts' load-balancing loss weighs %g, the model's own `router_aux_loss_coef`.", coefficient)
    return config.model_copy(update={"router_aux_loss_coef": coefficient})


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
    """Raise an error if the run's quantisation or its sampler rules out training with these settings."""
    uses_vllm = isinstance(config, GeneratingConfig) and config.rollout.engine == "vllm"
    if uses_vllm and config.use_peft and config.lora_modules_to_save:
        raise UserError(
            "vLLM takes only LoRA matrices, so its samples would not follow `lora_modules_to_save`. "
            "Remove that key, or use `rollout.engine: native`."
        )
    if (
        config.use_peft
        and config.use_dora
        and (uses_vllm or any(r.zero_stage == 3 or r.offloads_parameters for r in roles))
    ):
        raise UserError("DoRA works with neither ZeRO-3 nor vLLM. Use a `zero_stage` below 3 and the native sampler.")
    if config.quantization and not config.use_peft:
        raise UserError("Quantised weights cannot be trained. Set `use_peft: true` to train an adapter over them.")
    check_quantization(config.quantization, roles)


def _try_new_adapter(config: TrainingConfig, model: ModelSpec) -> None:
    """Add the run's adapter to the model without its weights, so that a mistake in its settings shows now."""
    import_peft()
    outputs, task = (1, "SEQ_CLS") if config.trained_role == "reward" else (None, "CAUSAL_LM")
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        try:
            base = model.on_meta(outputs)
        except (ValueError, ArithmeticError, ImportError, RuntimeError):
            return  # a model's own code may need real tensors, and the workers check the same
        with_new_adapter(base, config, config.seed, task)


def _resized_to(spec: ModelSpec, weights: dict[str, Any], key: str) -> int | None:
    """Return the adapter's number of tokens if that is not its base's. It must hold the rows of any that it added."""
    size, base = adapter_vocabulary(weights), spec.config()
    if size is None or size == (base_size := base.get_text_config().vocab_size):
        return None
    if size > base_size and (layer := layer_without_added_rows(weights, spec.adapter_settings(), base, size)):
        raise UserError(
            f"`{key}`: {spec.name} was trained with {size} tokens, and its base has {base_size}. It was saved without "
            f"the {layer} of the added ones. Save it with `save_embedding_layers=True`, or name the resized model as "
            "its `base_model_name_or_path`."
        )
    return size


def _listed(token_ids: int | list[int] | None) -> list[int]:
    return token_ids if isinstance(token_ids, list) else [] if token_ids is None else [token_ids]


def _commit(name: str, file: str, revision: str | None) -> str | None:
    """Resolve a Hub branch to its commit, so that every node loads the same files even if the branch moves."""
    if Path(name).exists():
        return revision
    snapshot = Path(cached_file(name, file, revision=revision)).parent
    return snapshot.name if snapshot.parent.name == "snapshots" else revision


def _adapter_settings(name: str, revision: str | None) -> dict[str, Any]:
    file = find_adapter_config_file(name, revision=revision)
    return read_json(Path(file)) if file else {}
