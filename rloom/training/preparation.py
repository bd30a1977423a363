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


def warn_of_long_rope(model: ModelSpec, longest: int) -> None:
    """Transformers picks LongRoPE's frequencies for a whole batch, by its longest sequence."""
    rope = getattr(model.config().get_text_config(), "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # some models have a set for each kind of layer
        if isinstance(own, dict) and own.get("rope_type") == "longrope":
            if longest > (limit := own["original_max_position_embeddings"]):
                log.warning(
                    "Sequences reach %d tokens, and beyond %d this model's LongRoPE changes for the whole batch. So "
                    "the gradient depends on the batching. Set `max_length: %d` to avoid that.",
                    *(longest, limit, limit),
                )
            return


def check_trainable(config: TrainingConfig, roles: list[Role]) -> None:
    if config.quantization and not config.use_peft:
        raise UserError("Quantised weights cannot be trained. Set `use_peft: true` to train an adapter over them.")
    check_quantization(config.quantization, roles)
