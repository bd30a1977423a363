"""The checks and defaults that every training job applies to its config before a worker starts."""

import logging

from rloom.config.roles import Trained
from rloom.config.schema import Role, TrainingConfig
from rloom.errors import UserError
from rloom.models.quantization import check_quantization
from rloom.models.spec import ModelSpec

log = logging.getLogger(__name__)


def following_adapter(config: Trained, model: ModelSpec) -> Trained:
    """With the Hub commit that all nodes load, so that `config.yaml` and a new adapter name it too."""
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
    log.info("Training goes on in the adapter %s, with its own LoRA settings, over %s.", model.adapter, model.base)
    targets = adapter.get("target_modules")
    own = {"lora_r": adapter["r"], "lora_alpha": adapter["lora_alpha"]}
    own["lora_target_modules"] = [targets] if isinstance(targets, str) else targets
    return config.model_copy(update=own | {"use_peft": True})


def check_trainable(config: TrainingConfig, roles: list[Role]) -> None:
    if config.quantization and not config.use_peft:
        raise UserError("Quantised weights cannot be trained. Set `use_peft: true` to train an adapter over them.")
    check_quantization(config.quantization, roles)
