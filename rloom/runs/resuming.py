"""Whether a training job may go on in its folder: whose run that is, and how far it has got."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from rloom.checkpoints.folder import Checkpoints
from rloom.checkpoints.manifest import MANIFEST, Checkpoint, Damaged, read_manifest
from rloom.config.loading import dump_config
from rloom.config.schema import TrainingConfig
from rloom.errors import UserError
from rloom.runs import stores
from rloom.runs.best import is_out_of_patience
from rloom.runs.folder import TRAINING_RECORD, RunFolder
from rloom.runs.identity import Identity, differences, identity_of
from rloom.runs.json_text import to_json

if TYPE_CHECKING:
    from upath import UPath

    from rloom.models.spec import ModelSpec

FORMAT_VERSION = 1
# The rows that are trained on have a checksum of their own, wherever they came from.
_SOURCES = {"dataset_name": None, "eval_dataset_name": None}
# These say how long a run is or how it is watched, and leave its gradients alone.
_FREE = re.compile(
    r"max_steps|num_train_epochs|eval_steps|compute_metrics|.*_eval(_prompts)?|num_logged_groups|held_out|judge commits"
    r"|eval_reward[_.].*|early_stopping_.*|metric_for_best_model|greater_is_better|load_best_model_at_end"
)
# These decide what an evaluation says of given weights, and which is the best.
_YARDSTICK = re.compile(
    r"held_out|judge commits|(eval_)?reward_.*|compute_metrics|metric_for_best_model|greater_is_better"
    r"|num_generations_eval|seed|temperature|top_[kp]|max_completion_length|stop_token.*|missing_eos_penalty"
)
_PRECISIONS = ("dtype", "reward.dtype")


def sources_of(
    data: str, *models: ModelSpec | None, held_out: str | None = None, judge: ModelSpec | None = None
) -> Identity:
    """What a config only names: the checksums of the training and the held-out rows, and the commits of Hub models."""

    def commits(*models: ModelSpec | None) -> Identity:
        places = [place for model in models if model for place in model.tokenizer_places]
        return {f"commit of {name}": commit for name, commit in places if commit}

    watched = {"held_out": held_out, "judge commits": commits(judge)}
    return {"data": data} | commits(*models) | {key: value for key, value in watched.items() if value}


def identities(config: TrainingConfig, sources: Identity) -> tuple[Identity, Identity]:
    """The run's identity, which decides its gradients; and its yardstick, by which its evaluations compare."""
    whole = json.loads(to_json({"command": config.command} | sources | identity_of(config.model_copy(update=_SOURCES))))
    return (
        {key: value for key, value in whole.items() if not _FREE.fullmatch(key)},
        {key: value for key, value in whole.items() if _YARDSTICK.fullmatch(key)},
    )


def finished_summary(config: TrainingConfig, identity: Identity, yardstick: Identity) -> dict[str, Any] | None:
    """That of the folder's run, if it needs nothing more. Raises if this job may not go on with it. Writes nothing."""
    assert config.output_dir is not None and config.max_steps is not None
    folder = RunFolder(stores.location(config.output_dir))
    record, checkpoints = folder.read_json(TRAINING_RECORD), Checkpoints(folder.path).complete()
    summary = folder.read_json("summary.json")
    if record is not None and (checkpoints or summary or _has_steps(folder.path)):
        if record.get("format_version") != FORMAT_VERSION or not isinstance(record.get("identity"), dict):
            raise UserError(
                f"{folder.path / TRAINING_RECORD} is damaged, or from a later rloom. "
                "Upgrade, or set another `output_dir`."
            )
        _check_same(config, record["identity"], identity, folder.path)
    if (
        summary is not None
        and _ends_as_asked(config, yardstick, record or {}, summary)
        and (folder.path / "final").exists()
    ):
        return summary
    if summary is not None and not checkpoints:
        raise UserError(
            f"The run in {folder.path} has finished, and has no checkpoint to go on from. Set another `output_dir`."
        )
    named = config.resume_from_checkpoint and stores.location(config.resume_from_checkpoint)
    if named and any(own.folder.resolve() == named.resolve() for own in checkpoints[1:]):
        raise UserError(
            f"`resume_from_checkpoint` is {named}, but the run in that folder has got to step {checkpoints[0].step}. "
            "To go back, set another `output_dir`. To go on, leave the key out."
        )
    if not checkpoints and (outside := outside_checkpoint(config)):
        _check_same(config, outside.state["identity"], identity, outside.folder)
        checkpoints = [outside]
    if checkpoints and checkpoints[0].step > config.max_steps:
        raise UserError(
            f"{checkpoints[0].folder} is past this run's last step, {config.max_steps}. "
            "Raise `max_steps`, or set another `output_dir`."
        )
    return None


def take_over(folder: RunFolder[UPath], config: TrainingConfig, identity: Identity, yardstick: Identity) -> None:
    """Under the folder's lock, once `finished_summary` has let the job go on."""
    if earlier := folder.read_json(TRAINING_RECORD):
        folder.retire_final(earlier.get("final_step", earlier.get("max_steps", 0)))
    record = {"format_version": FORMAT_VERSION, "identity": identity, "max_steps": config.max_steps}
    folder.write_json(TRAINING_RECORD, record | {"yardstick": yardstick, "ends_with_best": config.ends_with_best})
    folder.write_config(dump_config(config))


def note_final_step(folder: RunFolder[UPath], step: int) -> None:
    """Whose weights `final/` is about to hold, and so the name that it gets if the run goes on."""
    folder.write_json(TRAINING_RECORD, (folder.read_json(TRAINING_RECORD) or {}) | {"final_step": step})


def outside_checkpoint(config: TrainingConfig) -> Checkpoint | None:
    if not isinstance(config.resume_from_checkpoint, str):
        return None
    folder = stores.location(config.resume_from_checkpoint)
    step = re.fullmatch(r"step-(\d+)", folder.name)
    if not step or not (folder / MANIFEST).exists():
        raise UserError(
            f"`resume_from_checkpoint` is {folder}, which is no whole checkpoint. Name a run's checkpoints/step-N."
        )
    try:
        return read_manifest(folder, int(step[1]))
    except Damaged as fault:
        raise UserError(f"`resume_from_checkpoint` is damaged: {fault}") from None


def _ends_as_asked(config: TrainingConfig, yardstick: Identity, record: Identity, summary: dict[str, Any]) -> bool:
    assert config.max_steps is not None
    if record.get("ends_with_best", False) != config.ends_with_best:
        return False
    if not summary.get("stopped_early") or summary["steps"] >= config.max_steps:
        return summary.get("steps") == config.max_steps
    return record.get("yardstick") == yardstick and is_out_of_patience(summary, config)


def _has_steps(path: UPath) -> bool:
    return (path / "metrics.jsonl").exists() and (path / "metrics.jsonl").stat().st_size > 0


def _check_same(config: TrainingConfig, old: Identity, new: Identity, place: UPath) -> None:
    # `auto` stays open until the workers' devices are known, and then stands for what it came to.
    old = {key: value for key, value in old.items() if key in new or key not in _PRECISIONS}
    if old.get("command") != new["command"]:
        raise UserError(f"{place} is from `rloom {old.get('command')}`. Set another `output_dir`.")
    if (changes := differences(old, new)) and not config.resume_with_changes:
        raise UserError(
            f"{place} is from a run that differs from this one:{changes}\n"
            "Change that back, set another `output_dir`, or go on all the same with `--resume_with_changes`."
        )
