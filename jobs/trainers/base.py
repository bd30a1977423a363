"""What the six trainers share: each turns its arguments into settings, and runs its job with them."""

import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import trl
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.trainer_utils import TrainOutput

from jobs.commands import COMMANDS
from jobs.trainers import inputs
from jobs.trainers.callbacks import CallbackBridge, check_callback
from jobs.trainers.configs import TrainerConfig
from rloom import storage
from rloom.config.loading import load_config
from rloom.errors import UserError
from rloom.integrations.delivery import delivering
from rloom.integrations.requirements import check_requirements
from rloom.models.export import copy_model_files
from rloom.records import to_json
from rloom.runs.folder import TRAINING_RECORD, choose_folder
from rloom.runs.reports import Callback, Result
from rloom.runs.terminal import quietly, say, show_messages

log = logging.getLogger("rloom.trainers")

_OWN_LOSS = (
    "In GRPO, write it as a `loss_func` or an `advantage_func`. CONTRIBUTING.md shows how to add any other loss."
)
_OWN_DATA = "rloom packs the rows itself. Change them with `Dataset.map`, or see `columns` and `prompt_template`."
_OWN_OPTIMIZER = "Set `optim`, `lr_scheduler_type` and `lr_scheduler_kwargs` instead."
# TRL's arguments and methods that would have to run in the workers, with the way to do it here.
_INSTEAD = {
    **dict.fromkeys(("compute_loss", "_compute_loss", "compute_loss_func", "training_step"), _OWN_LOSS),
    **dict.fromkeys(("data_collator", "get_train_dataloader", "_prepare_dataset"), _OWN_DATA),
    **dict.fromkeys(("optimizers", "optimizer_cls_and_kwargs", "create_optimizer", "create_scheduler"), _OWN_OPTIMIZER),
    **dict.fromkeys(("rollout_func", "_generate"), "Give `tools` or an `environment_factory` instead."),
    **dict.fromkeys(
        ("compute_metrics", "preprocess_logits_for_metrics"), "No logits leave the workers; see `rloom evaluate`."
    ),
    "log": "Give a TrainerCallback with `on_log` instead.",
}
_COUNTED_IN_UPDATES = ("max_steps", "warmup_steps", "eval_steps", "save_steps", "logging_steps")


class Trainer:
    """The base class of the trainers. The models live in Ray's workers for as long as `train` or `evaluate` runs."""

    config_class: ClassVar[type[TrainerConfig]]

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Sequence[Any] | None,
        quantization_config: Any,
        peft_config: Any,
        **refused: Any,
    ) -> None:
        """A subclass passes on as `refused` those of TRL's arguments that it cannot honour."""
        show_messages()
        self._check_script(args, {name for name, value in refused.items() if value not in (None, (None, None))})
        self.args: Any = self.config_class() if args is None else args
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        self.state, self._callbacks, self._given_model = TrainerState(), list[Any](), model
        self._result: Result | None = None
        for callback in callbacks or ():
            self.add_callback(callback)

        name = self.args.run_name or self.config_class.command
        self.args.output_dir = str(
            choose_folder(self.args.output_dir and os.fspath(self.args.output_dir), name, TRAINING_RECORD, remote=True)
        )
        self._inputs = inputs.SavedInputs(self.args.output_dir)
        self._settings = self._inputs.model_settings(model)
        if peft_config is None and not self._settings.keys() & {"load_in_4bit", "load_in_8bit"}:
            inputs.check_trained_weights(model)
        self._settings |= {} if processing_class is None else self._inputs.tokenizer_settings(processing_class)
        self._settings |= {} if quantization_config is None else inputs.quantization_settings(quantization_config)
        self._settings |= {} if peft_config is None else inputs.lora_settings(peft_config)
        if peft_config is None and hasattr(model, "active_peft_config"):
            self._settings["lora_dropout"] = model.active_peft_config.lora_dropout

    def add_callback(self, callback: Any) -> None:
        """Add a TrainerCallback or an rloom callback, or the class of one."""
        callback = callback() if isinstance(callback, type) else callback
        check_callback(callback)
        self._callbacks.append(callback)

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Run the job. It resumes from the newest checkpoint in `output_dir` whether or not it is asked to."""
        self._check_script(self.args, set(vars(self)) & set(_INSTEAD))
        settings = self._all_settings() | (
            {"resume_from_checkpoint": resume_from_checkpoint} if resume_from_checkpoint else {}
        )
        bridge, own = (
            self._bridge(),
            [callback for callback in self._callbacks if not isinstance(callback, TrainerCallback)],
        )
        self._result = self._run(settings, self.train_dataset, self.eval_dataset, [bridge, *own])
        summary, config = self._result.summary, self._config()
        self.state.global_step, self.state.epoch = (
            summary["steps"] * getattr(config, "updates_per_step", 1),
            summary["epoch"],
        )
        self.state.best_metric = next((value for key, value in summary.items() if key.startswith("best_eval")), None)
        loss = sum(bridge.losses) / len(bridge.losses) if bridge.losses else summary["loss"]
        metrics = {"train_runtime": summary["train_time"], "train_loss": loss, "epoch": summary["epoch"]}
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        vars(self).pop("model", None)
        if not isinstance(self._given_model, str | Path):  # a script may go on to use or save the model that it gave
            _ = self.model
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate the model as it is now. Unless training has ended with that, it is a job of its own."""
        summary = self._result.summary if self._result and eval_dataset is None else {}
        if not any(name.startswith("eval_") for name in summary) or summary["stopped_early"]:
            summary = self._run_evaluation(self.eval_dataset if eval_dataset is None else eval_dataset)
        metrics = {metric_key_prefix + name[4:]: value for name, value in summary.items() if name.startswith("eval_")}
        metrics = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        (bridge := self._bridge()).log(metrics)
        bridge.call("on_evaluate", metrics=dict(metrics))
        return metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Copy the trained model's files from the run's `final/`, by default to `output_dir` itself as in TRL."""
        target, final = storage.location(os.fspath(output_dir or self.args.output_dir)), self._final("save_model")
        with storage.fetched(final) as source, storage.staged(target) as folder:
            if source != folder:
                copy_model_files(source, folder)

    def push_to_hub(self, commit_message: str | None = None, **card: Any) -> None:
        """Upload the trained model to `hub_model_id`, with rloom's own model card and commit message."""
        self._final("push_to_hub")
        if unsupported := card.keys() & {"token", "revision"}:
            raise UserError(f"`push_to_hub` takes no `{min(unsupported)}`. It uses HF_TOKEN, and the main branch.")
        check_requirements(config := self._config({"push_to_hub": True}))
        with delivering(config):
            pass

    def log_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        say("\n".join([f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items()))]))

    def save_metrics(self, split: str, metrics: Mapping[str, float]) -> None:
        """Write `SPLIT_results.json`, as transformers does."""
        storage.write_atomic(
            storage.location(self.args.output_dir) / f"{split}_results.json", to_json(metrics, 2).encode()
        )

    @cached_property
    def model(self) -> Any:
        """The trained model, loaded into this process. Before training, it is the loaded one that was given."""
        if self._result is None and not isinstance(self._given_model, str | Path):
            return self._given_model
        with storage.fetched(self._final("model")) as final:
            is_classifier = self.config_class.command == "reward"
            return inputs.load_trained(self._given_model, final, is_classifier, self.args.trust_remote_code)

    def _ready(self) -> None:
        """End a constructor: refuse what the job would, and tell the callbacks."""
        self._config()
        self._bridge().call("on_init_end")

    def _config(self, *overrides: Mapping[str, Any]) -> Any:
        with quietly("rloom", logging.WARNING):  # the job says how it reads the keys
            return load_config(COMMANDS[self.config_class.command].config, self._all_settings(), *overrides)

    def _all_settings(self) -> dict[str, Any]:
        """Return the job's settings, with TRL's counts of updates as counts of steps."""
        settings = self.args.to_settings() | self._settings
        if settings.get("eval_strategy") == "steps":
            settings["eval_steps"] = settings.get("eval_steps") or self.args.logging_steps
        elif settings.get("eval_strategy") == "no" and self.eval_dataset is not None and self._callbacks:
            del settings["eval_strategy"]  # so that a callback can ask for an evaluation
            settings.pop("eval_steps", None)
        for callback in (callback for callback in self._callbacks if isinstance(callback, EarlyStoppingCallback)):
            settings |= {key: getattr(callback, key) for key in ("early_stopping_patience", "early_stopping_threshold")}
            settings["load_best_model_at_end"] = self.args.load_best_model_at_end
        with quietly("rloom", logging.WARNING):
            updates = getattr(load_config(COMMANDS[self.config_class.command].config, settings), "updates_per_step", 1)
        for key in (key for key in _COUNTED_IN_UPDATES if updates > 1 and isinstance(settings.get(key), int | float)):
            if settings[key] >= 1:
                steps = math.ceil(settings[key] / updates)
                log.info(
                    "%s of %g updates -> %d steps, each a rollout with %d updates", key, settings[key], steps, updates
                )
                settings[key] = steps
        return settings

    def _bridge(self) -> CallbackBridge:
        theirs = [
            c for c in self._callbacks if isinstance(c, TrainerCallback) and not isinstance(c, EarlyStoppingCallback)
        ]
        return CallbackBridge(theirs, self.args, self.state, self.processing_class)

    def _run(self, settings: Mapping[str, Any], train: Any, held_out: Any, callbacks: Sequence[Callback]) -> Result:
        command = COMMANDS[self.config_class.command]
        return command.run(settings, train_dataset=train, eval_dataset=held_out, callbacks=callbacks)

    def _run_evaluation(self, dataset: Any) -> dict[str, Any]:
        if dataset is None:
            raise UserError("`evaluate` needs an `eval_dataset`.")
        folders = (storage.location(self.args.output_dir) / "evaluations" / str(n) for n in itertools.count(1))
        changes = {"eval_only": True, "output_dir": str(next(folder for folder in folders if not folder.exists()))}
        changes |= {"eval_strategy": "epoch", "report_to": [], "push_to_hub": False, "hub_model_id": None}
        changes |= {"merge_lora": False, "resume_from_checkpoint": None}
        settings, config = self._all_settings(), self._config()
        if self._result is not None:
            if "://" in self.args.output_dir:
                raise UserError(
                    "Workers load no model from an object store. Set `eval_strategy`, to evaluate in `train`."
                )
            changes |= {"model_name_or_path": str(self._final("evaluate")), "model_revision": None}
            if getattr(config, "has_reference", False) and getattr(config.reference, "model_name_or_path", "") is None:
                changes["reference.model_name_or_path"] = inputs.name_at(
                    config.model_name_or_path, config.model_revision
                )
        # A job reads training data too, if only to learn its layout.
        like_training = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
        return self._run(settings | changes, like_training, dataset, []).summary

    def _final(self, needed_by: str) -> Any:
        if self._result is None:
            raise UserError(f"`{needed_by}` needs the trained model, so call `train` first.")
        return storage.location(self._result.output_dir) / "final"

    def _check_script(self, args: Any, given: set[str]) -> None:
        """Refuse all that would silently not run: TRL's arguments that are `given`, and its overridden methods."""
        name = self.config_class.__name__
        if args is not None and not isinstance(args, self.config_class):
            raise UserError(
                f"`args` is a {type(args).__module__}.{type(args).__name__}. Import `{name}` from rloom too."
            )
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("Start the script once, with `python` or `ray job submit`. rloom starts its own workers.")
        subclasses = itertools.takewhile(lambda base: not base.__module__.startswith("jobs."), type(self).__mro__)
        for method in (key for base in subclasses for key in vars(base) if not key.startswith("__")):
            is_called_here = hasattr(Trainer, method) and not method.startswith("_")
            if not is_called_here and hasattr(getattr(trl, name.replace("Config", "Trainer")), method):
                given = given | {method}
        advice = "A TrainerCallback can watch and steer the run."
        if refusals := [f"rloom would never use `{key}`. {_INSTEAD.get(key, advice)}" for key in sorted(given)]:
            raise UserError("\n".join(refusals))
