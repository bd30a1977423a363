"""The checks and defaults that every training job applies to its config before a worker starts."""

import logging

from transformers import PreTrainedTokenizerBase

from rloom.config.loading import Config
from rloom.config.schema import JobConfig, Role
from rloom.data.sources import absolute_source
from rloom.errors import UserError
from rloom.models.quantization import check_quantization
from rloom.models.spec import ModelSpec, absolute_if_local
from rloom.text import tokenizers

log = logging.getLogger(__name__)


def with_absolute_paths(config: Config) -> Config:
    """Workers need not share the coordinator's working directory, and neither need a later run of `config.yaml`."""
    keys = [key for key in type(config).model_fields if key.endswith("_path")]
    paths: dict[str, object] = {key: absolute_if_local(value) for key in keys if (value := getattr(config, key))}
    for key in ("dataset_name", "eval_dataset_name"):
        if isinstance(names := getattr(config, key), dict):
            paths[key] = {label: absolute_source(name) for label, name in names.items()}
        elif names is not None:
            paths[key] = absolute_source(names) if isinstance(names, str) else list(map(absolute_source, names))
    return config.model_copy(update=paths)


def following_adapter(config: Config, model: ModelSpec) -> Config:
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
    log.info("Training goes on in the adapter %s, with its own LoRA settings, over %s.", model.adapter, model.base)
    targets = adapter.get("target_modules")
    own = {"lora_r": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
    own["lora_target_modules"] = [targets] if isinstance(targets, str) else targets
    return config.model_copy(update=own | {"use_peft": True})


def check_trainable(config: JobConfig, roles: list[Role]) -> None:
    if config.quantization and not config.use_peft:
        raise UserError("Quantised weights cannot be trained. Set `use_peft: true` to train an adapter over them.")
    check_quantization(config.quantization, roles)


def find_tokenizer(config: JobConfig, model: ModelSpec) -> tuple[PreTrainedTokenizerBase, list[tuple[str, str | None]]]:
    """The tokenizer with the run's chat template, and where workers find it."""
    named = config.tokenizer_name_or_path
    places = (ModelSpec(named) if named else model).tokenizer_places
    tokenizer = tokenizers.load_tokenizer(places, config.trust_remote_code)
    if config.chat_template_path:
        tokenizer.chat_template = tokenizers.read_chat_template(config.chat_template_path, config.trust_remote_code)
    return tokenizer, places
