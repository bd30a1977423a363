"""Resuming: whether a job may continue in its folder, by the fingerprint in `progress/`, and how far it has got."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rloom import storage
from rloom.checkpoints.folder import MANIFEST, Checkpoint, CheckpointFolder, CorruptCheckpoint, read_manifest
from rloom.config.loading import dump_config
from rloom.config.schema import JobConfig, TrainingConfig
from rloom.config.scoring import ScoringConfig
from rloom.config.section import AFFECTS_EVAL, NO_GRADIENT
from rloom.data.files import read_json
from rloom.errors import UserError
from rloom.records import to_json
from rloom.runs.fingerprint import (
    VERSION,
    Fingerprint,
    differences,
    fingerprint_of,
    imports_in,
    is_from_first_release,
    stored_fingerprint,
)
from rloom.runs.folder import RUN_RECORD, TRAINING_RECORD, RunFolder
from rloom.runs.logs import PROGRESS
from rloom.runs.state import is_out_of_patience
from rloom.runs.writer import ResumableWriter

if TYPE_CHECKING:
    from upath import UPath

    from rloom.models.spec import ModelSpec

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# The rows that are trained on have a checksum of their own, wherever they came from.
_SOURCES = {"dataset_name": None, "eval_dataset_name": None}
_EVAL_SOURCES = ("held_out", "judge commits")
_PRECISIONS = ("dtype", "reward.dtype")
# In the record of a run that the first release began: what the checkpoints of that release do not say.
_UPGRADE = "first_release"


def sources_of(
    data: str, *models: ModelSpec | None, held_out: str | None = None, eval_reward: ModelSpec | None = None
) -> Fingerprint:
    """Fingerprint what a config only names: the training and the held-out rows, and the commits of Hub models.

    `eval_reward` is the held-out reward model.
    """

    def commits(*models: ModelSpec | None) -> Fingerprint:
        places = [place for model in models if model for place in model.tokenizer_places]
        return {f"commit of {name}": commit for name, commit in places if commit}

    eval_sources = {"held_out": held_out, "judge commits": commits(eval_reward)}
    return {"data": data} | commits(*models) | {key: value for key, value in eval_sources.items() if value}


def training_fingerprints(config: TrainingConfig, sources: Fingerprint) -> tuple[Fingerprint, Fingerprint]:
    """Return the run fingerprint, of what decides the gradients, and the eval one, of what decides evaluations."""
    settings = config.model_copy(update=_SOURCES)
    run_fingerprint = {"command": config.command} | {
        key: value for key, value in sources.items() if key not in _EVAL_SOURCES
    }
    run_fingerprint |= fingerprint_of(settings, keeps=lambda marks: NO_GRADIENT not in marks)
    eval_fingerprint = {key: value for key, value in sources.items() if key in _EVAL_SOURCES}
    eval_fingerprint |= fingerprint_of(settings, keeps=lambda marks: AFFECTS_EVAL in marks)
    return json.loads(to_json(run_fingerprint)), json.loads(to_json(eval_fingerprint))


def finished_summary(
    config: TrainingConfig, run_fingerprint: Fingerprint, eval_fingerprint: Fingerprint
) -> dict[str, Any] | None:
    """Return the summary of the folder's run if it needs nothing more, or else None.

    It raises if this job may not resume that run, and writes nothing.
    """
    assert config.output_dir is not None and config.max_steps is not None
    folder = RunFolder(storage.location(config.output_dir))
    record, checkpoints = folder.read_json(TRAINING_RECORD), CheckpointFolder(folder.path).complete()
    summary = folder.read_json("summary.json")
    if record is not None and (checkpoints or summary or _has_steps(folder.path)):
        _check_same(config, _readable(record, folder.path / TRAINING_RECORD), run_fingerprint, folder.path)
    if (
        summary is not None
        and _ends_as_asked(config, eval_fingerprint, record or {}, summary)
        and (folder.path / "final").exists()
    ):
        return summary
    if summary is not None and not checkpoints:
        raise UserError(
            f"The run in {folder.path} has finished, and has no checkpoint to resume from. Set another `output_dir`."
        )
    named = config.resume_from_checkpoint and storage.location(config.resume_from_checkpoint)
    if named and any(checkpoint.folder.resolve() == named.resolve() for checkpoint in checkpoints[1:]):
        raise UserError(
            f"`resume_from_checkpoint` is {named}, but the run in that folder has got to step {checkpoints[0].step}. "
            "To go back, set another `output_dir`. To resume, leave the key out."
        )
    if not checkpoints and (outside := outside_checkpoint(config)):
        _check_same(config, outside.state, run_fingerprint, outside.folder)
        checkpoints = [outside]
    if checkpoints and checkpoints[0].step > config.max_steps:
        raise UserError(
            f"{checkpoints[0].folder} is past this run's last step, {config.max_steps}. "
            "Raise `max_steps`, or set another `output_dir`."
        )
    return None


def claim_run(
    folder: RunFolder[UPath], config: TrainingConfig, run_fingerprint: Fingerprint, eval_fingerprint: Fingerprint
) -> None:
    """Record this job as the folder's run, and set aside an earlier run's `final/`.

    Call it under the folder's lock, once `finished_summary` has allowed the job to continue.
    """
    record = {"format_version": FORMAT_VERSION, **VERSION, "identity": run_fingerprint, "max_steps": config.max_steps}
    if earlier := folder.read_json(TRAINING_RECORD):
        folder.retire_final(earlier.get("final_step", earlier.get("max_steps", 0)))
        record |= {key: earlier[key] for key in (_UPGRADE, "changes") if key in earlier}
        record |= {"stop_step": step} if (step := _stop_step(earlier, config)) else {}
        if is_from_first_release(earlier):
            imports = {"identity": imports_in(run_fingerprint), "yardstick": imports_in(eval_fingerprint)}
            record[_UPGRADE] = imports | {"max_steps": earlier.get("max_steps")}
            _warn_of_corrected_rewards(run_fingerprint)
    folder.write_json(
        TRAINING_RECORD, record | {"yardstick": eval_fingerprint, "ends_with_best": config.ends_with_best}
    )
    folder.write_config(dump_config(config))


def note_final_step(folder: RunFolder[UPath], step: int) -> None:
    """Record whose weights `final/` is about to hold, which gives it its name if the run is continued."""
    _update_record(folder, final_step=step)


def note_stop_step(folder: RunFolder[UPath], step: int) -> None:
    """Record that a callback ends the run after this step, so that a job which resumes it ends there too."""
    _update_record(folder, stop_step=step)


def _update_record(folder: RunFolder[UPath], **entries: int) -> None:
    folder.write_json(TRAINING_RECORD, (folder.read_json(TRAINING_RECORD) or {}) | entries)


def _stop_step(record: Mapping[str, Any], config: TrainingConfig) -> int | None:
    """Return the step at which a callback has ended the run. Another `max_steps` lifts that."""
    return record.get("stop_step") if record.get("max_steps") == config.max_steps else None


def note_changes(folder: RunFolder[UPath], changes: Sequence[Mapping[str, Any]]) -> None:
    """Keep in the run's record what has changed in the course of the run."""
    if (record := folder.read_json(TRAINING_RECORD) or {}).get("changes", []) != changes:
        folder.write_json(TRAINING_RECORD, record | {"changes": changes})


def state_of(checkpoint: Checkpoint, run_fingerprint: Fingerprint, eval_fingerprint: Fingerprint) -> dict[str, Any]:
    """Return a checkpoint's state, with fingerprints that compare with these, and its run's `max_steps` if known."""
    state = dict(checkpoint.state)
    known: dict[str, Any] = {"identity": run_fingerprint, "yardstick": eval_fingerprint}
    if is_from_first_release(state):
        record = RunFolder(checkpoint.folder.parent.parent).read_json(TRAINING_RECORD) or {}
        known |= {"max_steps": record.get("max_steps")} if is_from_first_release(record) else record.get(_UPGRADE, {})
        state["max_steps"] = known.get("max_steps")
    return state | {
        key: stored_fingerprint(state, key, known[key]) for key in ("identity", "yardstick") if key in state
    }


def outside_checkpoint(config: TrainingConfig) -> Checkpoint | None:
    """Read the checkpoint that `resume_from_checkpoint` names, if that is a path."""
    if not isinstance(config.resume_from_checkpoint, str):
        return None
    folder = storage.location(config.resume_from_checkpoint)
    step = re.fullmatch(r"step-(\d+)", folder.name)
    if not step or not (folder / MANIFEST).exists():
        raise UserError(
            f"`resume_from_checkpoint` is {folder}, which is no whole checkpoint. Name a run's checkpoints/step-N."
        )
    try:
        return read_manifest(folder, int(step[1]))
    except CorruptCheckpoint as fault:
        raise UserError(f"`resume_from_checkpoint` is damaged: {fault}") from None


def check_same_run(folder: Path, config: JobConfig, run_fingerprint: Fingerprint) -> None:
    """Refuse to resume a different run, for a job that trains nothing. A run without rows has nothing to protect."""
    written = [folder / "summary.json", *folder.glob("*.jsonl"), *folder.glob(f"{PROGRESS}/*.jsonl")]
    if (folder / RUN_RECORD).exists() and any(file.exists() and file.stat().st_size for file in written):
        _check_same(config, _readable(read_json(folder / RUN_RECORD), folder / RUN_RECORD), run_fingerprint, folder)


def start_or_resume(folder: RunFolder[Path], config: ScoringConfig, run_fingerprint: Fingerprint) -> None:
    """Record whose folder this is. Call it under the folder's lock, once the config is resolved."""
    precisions = dict(zip(_PRECISIONS, (config.dtype, config.reward.dtype), strict=True))
    check_same_run(folder.path, config, run_fingerprint | precisions)
    if (earlier := folder.read_json(RUN_RECORD)) and is_from_first_release(earlier):
        _warn_of_corrected_rewards(run_fingerprint)
    folder.write_json(
        RUN_RECORD, {"format_version": FORMAT_VERSION, **VERSION, "identity": run_fingerprint, "precisions": precisions}
    )
    (folder.path / "summary.json").unlink(missing_ok=True)  # of rows that were removed, and are now written again


def open_writer(folder: RunFolder[Path], number: int, files: Sequence[str]) -> ResumableWriter:
    """Open the writer of the job's pass `number` over its data."""
    return ResumableWriter(folder.path / PROGRESS / f"pass-{number}.jsonl", folder.path, files)


def _warn_of_corrected_rewards(fingerprint: Fingerprint) -> None:
    """Warn that a run of the first release may go on with other scores, although none of its settings has changed."""
    corrected = {
        "`gsm8k_reward` now reads final answers by value": "rloom.rewards.gsm8k:" in str(fingerprint),
        "a reward model that rloom did not train is now read before a closing EOS that is also its pad token": (
            "reward_model_name_or_path" in fingerprint
        ),
    }
    if causes := [cause for cause, applies in corrected.items() if applies]:
        log.warning(
            "The first release of rloom began this run, so some scores may differ from here on: %s. "
            "For scores of one kind, start again in another `output_dir`.",
            ", and ".join(causes),
        )


def _ends_as_asked(
    config: TrainingConfig, eval_fingerprint: Fingerprint, record: Fingerprint, summary: dict[str, Any]
) -> bool:
    """Whether the finished run ended where and how this config would end it."""
    assert config.max_steps is not None
    if record.get("ends_with_best", False) != config.ends_with_best:
        return False
    if not summary.get("stopped_early") or summary["steps"] >= config.max_steps:
        return summary.get("steps") == config.max_steps
    if summary["steps"] == _stop_step(record, config):
        return True
    same = "yardstick" in record and stored_fingerprint(record, "yardstick", eval_fingerprint) == eval_fingerprint
    return same and is_out_of_patience(summary, config)


def _has_steps(path: UPath) -> bool:
    return (path / "metrics.jsonl").exists() and (path / "metrics.jsonl").stat().st_size > 0


def _readable(record: dict[str, Any], file: Path | UPath) -> dict[str, Any]:
    """Return a run's record from `progress/`, or raise if this version cannot read it."""
    parts = record.get("identity"), record.get("precisions", {})
    if record.get("format_version") != FORMAT_VERSION or not all(isinstance(part, dict) for part in parts):
        raise UserError(f"{file} is damaged, or from a later rloom. Upgrade, or set another `output_dir`.")
    return record


def _check_same(config: JobConfig, record: Mapping[str, Any], new: Fingerprint, place: Path | UPath) -> None:
    """Refuse to continue another run, or to pass its results off as this one's."""
    old = stored_fingerprint(record, "identity", new)
    # `auto` stays open until the workers' devices are known, and then stands for what it came to. A training run
    # records that within its fingerprint, and any other beside it.
    resolved = record.get("precisions") or {key: old.pop(key) for key in _PRECISIONS if key in old}
    old |= {key: value for key, value in resolved.items() if key in new}
    if old.get("command") != new["command"]:
        raise UserError(f"{place} is from `rloom {old.get('command')}`. Set another `output_dir`.")
    new = json.loads(to_json(new))
    if not (changes := differences(old, new)):
        return
    is_reread = is_from_first_release(record) and old.get("data") != new.get("data")
    # A job that writes row by row can go on only with the same settings, and with as many rows as before.
    counts = {str(fingerprint.get("data")).partition(",")[0] for fingerprint in (old, new)}
    may_force = isinstance(config, TrainingConfig) or (is_reread and len(counts) == 1 and changes.count("\n") == 1)
    if may_force and getattr(config, "resume_with_changes", False):
        return
    advice = "Change that back to resume it, or set another `output_dir`."
    advice += " To resume with the changes, add `--resume_with_changes`." * may_force
    if is_reread:
        advice += (
            "\nThe first release of rloom began this run. It misread some data, such as tool calls, roles and late "
            "columns, so the rows may differ although their files do not."
        ) + " `--resume_with_changes` takes the corrected rows from here on, and keeps what is done." * may_force
    raise UserError(f"{place} is from a run that differs from this one:{changes}\n{advice}")
