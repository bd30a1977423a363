"""Finding a job's models and building them on the meta device. No file of weights is opened, not even an adapter's."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rloom.config.schema import ModelSettings
from rloom.errors import UserError, first_line
from rloom.installation.hiding import without_trackers
from rloom.models.loading import with_new_adapter
from rloom.models.quantization import import_bitsandbytes
from rloom.models.spec import ModelSpec, absolute_if_local, context_length, find_model
from rloom.planning.shape import ModelShape, shape_of
from rloom.rewards.record import RewardRecord, read_record
from rloom.sampling.spec import find_causal

_HEADS = {"score", "classifier"}


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    outputs: int | None  # a classifier's; None for a language model
    context: int | None
    record: RewardRecord | None


class Catalogue:
    """Remembers its answers, since the search for a change that fits asks the same thousands of times."""

    def __init__(self, trust_remote_code: bool) -> None:
        self._trusts = trust_remote_code
        self._models: dict[Hashable, Model] = {}
        self._shapes: dict[Hashable, ModelShape] = {}

    def find(self, name: str, key: str, revision: str | None = None, classifier: bool = False) -> Model:
        """The model or adapter that the setting `key` names."""
        if (name, revision, classifier) not in self._models:
            spec = self._spec(name, key, revision, classifier)
            config = spec.config()
            outputs, record = (config.num_labels, read_record(spec)) if classifier else (None, None)
            self._models[name, revision, classifier] = Model(spec, outputs, context_length(config), record)
        return self._models[name, revision, classifier]

    def shape(self, model: Model, longest: int, training: ModelSettings | None = None) -> ModelShape:
        """Of the model as these settings would train it, or else frozen."""
        lora = training and (training.use_peft, training.lora_r, *(training.lora_target_modules or ()))
        key = (model.spec, model.outputs, longest, lora)
        if key not in self._shapes:
            # A new adapter seeds torch, which a mere estimate must not do to its caller.
            with torch.random.fork_rng(devices=[]):
                self._shapes[key] = shape_of(_skeleton(model, training), longest)
        return self._shapes[key]

    def _spec(self, name: str, key: str, revision: str | None, classifier: bool) -> ModelSpec:
        find, name = find_model if classifier else find_causal, absolute_if_local(name)
        try:
            adapter = ModelSpec(name, adapter=name, adapter_revision=revision).adapter_settings()
        except (OSError, ValueError):
            adapter = {}  # `find` meets the same fault, and explains it
        if adapter.get("peft_type") != "LORA":
            return find(name, key, revision, self._trusts)
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"`{key}`: the adapter {name} names no base. Set its `base_model_name_or_path`.")
        base = find(adapter["base_model_name_or_path"], key, adapter.get("revision"), self._trusts)
        alters_base = (
            adapter.get("init_lora_weights", True) not in (True, False, "gaussian")
            or adapter.get("bias", "none") != "none"
            or bool(set(adapter.get("modules_to_save") or ()) - _HEADS)
        )
        return replace(base, adapter=name, adapter_revision=revision, adapter_alters_base=alters_base)


def _skeleton(model: Model, training: ModelSettings | None) -> Any:
    spec, config = model.spec, model.spec.config()
    architecture, task = AutoModelForCausalLM, "CAUSAL_LM"
    if model.outputs is not None:
        architecture, task = AutoModelForSequenceClassification, "SEQ_CLS"
        config.num_labels = 1 if training or spec.adapter else model.outputs
    if spec.adapter or (training and training.use_peft):
        import_bitsandbytes()  # all three up front, since tensors that an import makes must not be meta ones
        import peft

        with without_trackers():
            from trl import get_peft_config  # noqa: F401
    with torch.device("meta"):
        try:
            module = architecture.from_config(config, trust_remote_code=spec.trust_remote_code)
            if spec.adapter:
                lora = peft.LoraConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
                lora.init_lora_weights, lora.inference_mode, lora.task_type = True, False, task
                module = peft.get_peft_model(module, lora)
        except (ValueError, ArithmeticError, ImportError, RuntimeError) as error:
            raise UserError(f"Cannot build {spec.name} from its config: {first_line(error)}") from None
        if training is None:
            return module.requires_grad_(False)
        return with_new_adapter(module, training, 0, task) if training.use_peft and not spec.adapter else module
