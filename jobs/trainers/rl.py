"""The trainers of the RL jobs, with the signatures of TRL's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from jobs.trainers import inputs
from jobs.trainers.base import Trainer
from jobs.trainers.configs import DistillationConfig, GRPOConfig, RLOOConfig
from rloom.config.generation import tool_settings
from rloom.config.scoring import with_full_names
from rloom.errors import UserError

log = logging.getLogger("rloom.trainers")

_TOP_K = 64


class _RewardedTrainer(Trainer):
    """A trainer that takes TRL's `reward_funcs`: functions, and at most one model."""

    def _add_rewards(self, reward_funcs: Any, processing_classes: Any) -> None:
        rewards, tokenizers = _as_list(reward_funcs), _as_list(processing_classes)
        models = [number for number, reward in enumerate(rewards) if _is_a_model(reward)]
        if len(models) > 1:
            raise UserError(
                "rloom hosts one reward model. Call the others from a reward function, or through a server."
            )
        if functions := [reward for number, reward in enumerate(rewards) if number not in models]:
            self._settings["reward_funcs"] = functions
        for number in models:
            tokenizer = tokenizers[number] if number < len(tokenizers) else None
            if tokenizer is not None and not isinstance(rewards[number], nn.Module):
                raise UserError("A reward model that is given by name brings its own tokenizer. Give a loaded one.")
            self._settings["reward_model_name_or_path"] = self._inputs.name_of(rewards[number], tokenizer)
            if weights := list(self.args.reward_weights or ()):  # the model's comes first here
                self._settings["reward_weights"] = (
                    weights[number : number + 1] + weights[:number] + weights[number + 1 :]
                )


class GRPOTrainer(_RewardedTrainer):
    """The front of `rloom grpo`."""

    config_class = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        shared = model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config
        super().__init__(*shared, optimizers=optimizers, rollout_func=rollout_func)
        self._add_rewards(reward_funcs, reward_processing_classes)
        self._settings |= tool_settings(tools or (), environment_factory)
        self._ready()


class RLOOTrainer(_RewardedTrainer):
    """The front of `rloom rloo`. Unlike TRL's, it takes tools and environments too."""

    config_class = RLOOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: RLOOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        shared = model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config
        super().__init__(*shared, optimizers=optimizers)
        self._add_rewards(reward_funcs, reward_processing_classes)
        self._settings |= tool_settings(tools or (), environment_factory)
        self._ready()


class DistillationTrainer(Trainer):
    """The front of `rloom distill`. As TRL's does, it matches whole distributions, unless `distill_top_k` is None."""

    config_class = DistillationConfig

    def __init__(
        self,
        model: Any,
        teacher_model: Any = None,
        args: DistillationConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        shared = model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config
        super().__init__(*shared, optimizers=optimizers)
        if isinstance(teacher_model, Mapping):
            self._settings["teacher_model_name_or_path"] = teacher_model  # which the job refuses
        elif teacher_model is not None:
            self._add_teacher(self._inputs.model_settings(teacher_model))
        if "distill_top_k" not in self.args.rloom_settings:
            log.info(
                "The loss covers the teacher's %d likeliest tokens and one lumped rest, where TRL's has each token of "
                "the vocabulary. `distill_top_k` sets that number.",
                _TOP_K,
            )
            self._settings["distill_top_k"] = _TOP_K
        self._settings |= tool_settings(tools or (), environment_factory)
        self._ready()

    def _add_teacher(self, settings: inputs.Settings) -> None:
        for key, value in settings.items():
            if key in ("model_name_or_path", "model_revision"):
                self._settings[f"teacher_{key}"] = value
            elif key.startswith("load_in_"):
                self._settings[f"reference.{key}"] = value
            elif self._settings.setdefault(key, value) != value:
                raise UserError(f"The teacher and the student must have the same `{key}`.")


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _is_a_model(reward: Any) -> bool:
    """A text is a model's name, as in TRL, unless it is `file.py:name`, a URL, or the name of one of TRL's rewards."""
    if isinstance(reward, str):
        return ":" not in reward and ("." in reward or with_full_names([reward]) == [reward])
    return isinstance(reward, nn.Module | Path)
