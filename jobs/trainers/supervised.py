"""The trainers of the supervised jobs, with the signatures of TRL's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jobs.trainers.base import Trainer
from jobs.trainers.configs import DPOConfig, RewardConfig, SFTConfig


class SFTTrainer(Trainer):
    """The front of `rloom sft`."""

    config_class = SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[Mapping[str, Any]], str] | None = None,
    ) -> None:
        if formatting_func is not None:
            train_dataset, eval_dataset = (_formatted(rows, formatting_func) for rows in (train_dataset, eval_dataset))
        self._formatting_func = formatting_func
        super().__init__(
            *(model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config),
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self._ready()

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        rows = _formatted(eval_dataset, self._formatting_func) if self._formatting_func else eval_dataset
        return super().evaluate(rows, ignore_keys, metric_key_prefix)


class RewardTrainer(Trainer):
    """The front of `rloom reward`. As in TRL, rows over `max_length` are skipped, unless `overlong` says otherwise."""

    config_class = RewardConfig

    def __init__(
        self,
        model: Any,
        args: RewardConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Callable[..., Mapping[str, float]] | None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(
            *(model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config),
            data_collator=data_collator,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self._settings["overlong"] = self.args.rloom_settings.get("overlong", "skip")
        self._settings |= {"compute_metrics": compute_metrics} if compute_metrics else {}
        self._ready()


class DPOTrainer(Trainer):
    """The front of `rloom dpo`."""

    config_class = DPOConfig

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: Any = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(
            *(model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config),
            data_collator=data_collator,
            compute_metrics=compute_metrics,
            optimizers=optimizers,
        )
        if ref_model is not None:
            self._settings["reference.model_name_or_path"] = self._inputs.name_of(ref_model)
        self._ready()


def _formatted(rows: Any, formatting_func: Callable[[Mapping[str, Any]], str]) -> Any:
    if isinstance(rows, Mapping):
        return {name: _formatted(part, formatting_func) for name, part in rows.items()}
    return None if rows is None else [{"text": formatting_func(row)} for row in rows]
