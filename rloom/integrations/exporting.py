"""Turning a checkpoint into a model, in this process and in host memory."""

import logging
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from upath import UPath

from rloom import storage
from rloom.checkpoints.folder import Checkpoint, CheckpointFolder, faults_in
from rloom.checkpoints.shards import WEIGHT, Index
from rloom.config.schema import CommandConfig, ModelSettings, Role, TrainingConfig
from rloom.engine.engine import trained_parameters
from rloom.errors import RunError, UserError
from rloom.integrations.merging import merge
from rloom.models.export import export
from rloom.models.loading import load_policy, load_trainable_classifier
from rloom.models.spec import ModelSpec, find_model, find_tokenizer, stop_ids_of
from rloom.rewards.formatting import read_record
from rloom.runs import export_record
from rloom.runs.export_record import ExportRecord
from rloom.runs.folder import RunFolder

log = logging.getLogger("rloom.integrations")

_CPU = torch.device("cpu")


def export_checkpoint(
    run: Path | UPath,
    schema: type[CommandConfig] | None,
    settings: Mapping[str, Any],
    step: int | None,
    output: str | None,
    merges: bool,
    dtype: str | None,
) -> Path | UPath:
    """Write a checkpoint of the run that has these `settings`, and return the folder."""
    if schema is None or not issubclass(schema, TrainingConfig) or not settings:
        raise UserError(f"{run} is not the folder of a training run with its config.yaml, so it has nothing to export.")
    # Only the model's keys count. The others may name secrets that were left out, or functions of a script.
    keys = {key: settings[key] for key in (*ModelSettings.model_fields, "seed") if key in settings}
    keys["dtype"] = dtype or settings["dtype"]
    config = schema.model_construct(**keys)
    if merges and not config.use_peft:
        raise UserError("`--merge_lora` needs an adapter, and this run trained all weights. Remove the flag.")
    checkpoint = _find_checkpoint(storage.location(str(run)), step)
    name = f"step-{checkpoint.step}{'-merged' * merges}"
    target = storage.location(output) if output else storage.location(str(run)) / "exports" / name
    if storage.names_in(target) or target.is_file():
        raise UserError(f"{target} holds files already, which rloom will not overwrite. Set another `--output`.")
    if faults := faults_in(checkpoint, 0, 1):
        raise RunError(f"The checkpoint of step {checkpoint.step} is damaged: {faults[0]}")

    model = find_model(config.model_name_or_path, "model_name_or_path", config.model_revision, config.trust_remote_code)
    record = _record_of(run, config, model)
    # A model is whole before it has its name. In a store, its config.json goes up last.
    unfinished = target.with_name(f"{target.name}.partial") if isinstance(target, Path) else target
    storage.remove_tree(unfinished)
    with storage.staged(unfinished) as folder, tempfile.TemporaryDirectory() as adapter:
        _write(checkpoint, config, model, record, Path(adapter) if merges else folder)
        if merges:
            merge(config, Path(adapter), folder, record.stop_ids, record.pad_id)
    if unfinished != target:
        unfinished.rename(target)
    return target


def _find_checkpoint(run: UPath, step: int | None) -> Checkpoint:
    checkpoints = CheckpointFolder(run).complete()
    if not checkpoints:
        raise UserError(f"{run} has no checkpoint. `save_steps` says when a run saves one.")
    if (found := next((each for each in checkpoints if step in (None, each.step)), None)) is None:
        steps = ", ".join(str(each.step) for each in reversed(checkpoints))
        raise UserError(f"{run} has no checkpoint of step {step}, but only of {steps}. `save_total_limit` keeps more.")
    return found


def _record_of(run: Path | UPath, config: TrainingConfig, model: ModelSpec) -> ExportRecord:
    """Read the run's record. The first release wrote none, and then its final model or else its first one tells."""
    if stored := RunFolder(storage.location(str(run))).read_json(export_record.FILE):
        return ExportRecord.model_validate(stored)
    if (run / "final").exists():
        with storage.fetched(run / "final") as final:
            return _record_like(find_model(str(final), "RUN"), AutoTokenizer.from_pretrained(final))
    log.warning(
        "The first release began this run, and recorded neither a chat template that it added nor how a new reward "
        "model reads text. The model may lack those until the run has been resumed once."
    )
    return _record_like(model, find_tokenizer(config, model)[0])


def _record_like(model: ModelSpec, tokenizer: Any) -> ExportRecord:
    reward, pad_id = read_record(model), getattr(model.config().get_text_config(), "pad_token_id", None)
    return ExportRecord.of(
        tokenizer,
        stop_ids=stop_ids_of(model, tokenizer, conversational=False),
        pad_id=tokenizer.pad_token_id if model.adapter else pad_id,
        reward=reward and reward.model_copy(update={"scores": None}),
    )


@torch.no_grad()
def _write(
    checkpoint: Checkpoint, config: TrainingConfig, model: ModelSpec, record: ExportRecord, folder: Path
) -> None:
    plain = config.model_copy(update={"load_in_4bit": False, "load_in_8bit": False, "attn_implementation": None})
    weights: Any
    if config.trained_role == "reward":
        weights = load_trainable_classifier(model, plain, Role(), _CPU)
        text_config = weights.config.get_text_config()
        text_config.pad_token_id, text_config.use_cache = record.pad_id, False
    else:
        weights = load_policy(model, plain, _CPU, config.seed, keeps_initial_adapter=False)
    trained = {f"model.{name}": parameter for name, parameter in trained_parameters(weights).items()}
    with ThreadPoolExecutor() as readers:
        index = Index(checkpoint, readers)
        index.check({name: tuple(parameter.shape) for name, parameter in trained.items()}, (WEIGHT,))
        for name, parameter in trained.items():
            parameter.copy_(torch.from_numpy(index.read(name, tuple(parameter.shape), readers)))
    export(weights, model, folder, True, record.stop_ids)

    tokenizer, _ = find_tokenizer(config.model_copy(update={"chat_template_path": None}), model)
    for name, value in record.tokenizer.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    if record.reward:
        record.reward.save(folder)
