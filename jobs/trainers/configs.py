"""TRL's config classes, which here only hold settings. The jobs' schemas check and translate them.

They have TRL's fields and defaults, so `TrlParser` and callbacks take them. They leave out its `__post_init__`, which
would set up devices in a process that needs none.
"""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any, ClassVar

import trl

from jobs.commands import SCHEMAS
from rloom.config.aliases import aliases_of
from rloom.config.loading import merged_settings, takes

_BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps")
# TRL's defaults that hold where rloom's commands have others, since they decide what is trained.
_KEPT_DEFAULTS = (
    *_BATCH_KEYS,
    "num_train_epochs",
    "max_length",
    "assistant_only_loss",
    "eval_strategy",
    "logging_steps",
    "num_generations_eval",
)
_KEPT_IN_SUPERVISED_JOBS = ("disable_dropout",)
# A key of rloom's own, and TRL's defaults that it replaces.
_REPLACING = {"prompts_per_step": _BATCH_KEYS, "batch_size": _BATCH_KEYS, "eval_dataset_size": ("eval_strategy",)}


class TrainerConfig:
    """The base of the six configs. Beside TRL's fields, each takes every key of its command, such as `policy`."""

    command: ClassVar[str]
    output_dir: str | None
    run_name: str | None
    rloom_settings: Mapping[str, Any] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        fields = _defaults(type(self))
        self.rloom_settings = {key: value for key, value in kwargs.items() if key not in fields}
        merged_settings(SCHEMAS[self.command], self.rloom_settings)  # it names all unknown keys
        super().__init__(*args, **{key: value for key, value in kwargs.items() if key in fields})
        self._stated = {*list(fields)[: len(args)], *kwargs}

    def __setattr__(self, key: str, value: Any) -> None:
        vars(self).get("_stated", set()).add(key)
        super().__setattr__(key, value)

    def __post_init__(self) -> None:
        pass

    def to_settings(self) -> dict[str, Any]:
        """Return the settings for the job: those that the script states, and some of TRL's defaults."""
        own, is_supervised = dict(self.rloom_settings), not hasattr(self, "temperature")
        schema = SCHEMAS[self.command]
        # TRL's parser states every field. A default is nothing to remark on or to refuse.
        idle = {*aliases_of(schema).needless, *aliases_of(schema).unavailable}
        idle |= {"shuffle_dataset"} if is_supervised else set()  # when it is false, TRL's sampler still shuffles
        kept = {key for key in self._stated - idle if takes(schema, key)}
        kept |= {*_KEPT_DEFAULTS, *_KEPT_IN_SUPERVISED_JOBS * is_supervised}
        kept -= {key for replacing, keys in _REPLACING.items() if replacing in own for key in keys}
        settings = {}
        for key, default in _defaults(type(self)).items():
            value = value.value if isinstance(value := getattr(self, key), Enum) else value
            if key in kept or value != default:
                settings[key] = value
        if is_supervised and settings.get("load_best_model_at_end") and not settings.get("metric_for_best_model"):
            settings["metric_for_best_model"] = "loss"
        return settings | own


def _defaults(config: type) -> dict[str, Any]:
    """Return the defaults of TRL's fields. Those that a script's own subclass adds are for that script."""
    original: Any = next(base for base in config.__mro__ if base.__module__.startswith("trl."))
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(original)
        if field.init
    }


class GRPOConfig(TrainerConfig, trl.GRPOConfig):
    """The settings of `GRPOTrainer`."""

    command = "grpo"


class RLOOConfig(TrainerConfig, trl.RLOOConfig):
    """The settings of `RLOOTrainer`."""

    command = "rloo"


class DistillationConfig(TrainerConfig, trl.DistillationConfig):
    """The settings of `DistillationTrainer`."""

    command = "distill"


class SFTConfig(TrainerConfig, trl.SFTConfig):
    """The settings of `SFTTrainer`."""

    command = "sft"


class RewardConfig(TrainerConfig, trl.RewardConfig):
    """The settings of `RewardTrainer`."""

    command = "reward"


class DPOConfig(TrainerConfig, trl.DPOConfig):
    """The settings of `DPOTrainer`."""

    command = "dpo"
