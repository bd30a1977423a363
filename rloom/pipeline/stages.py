"""A pipeline's stages: resolving `${name}` in their settings, checking them before any runs, and their folders.

A stage's folder is named for all that decides its results, so a change never overwrites any.
"""

import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rloom.config.inference import SampleConfig
from rloom.config.loading import load_config, merged_settings, read_yaml
from rloom.config.schema import CommandConfig, JobConfig, TrainingConfig
from rloom.config.secrets import LEFT_OUT, comparable
from rloom.data.sources import source_files
from rloom.errors import UserError, suggest
from rloom.evaluation.selection import files_of
from rloom.integrations.delivery import delivered_files
from rloom.integrations.requirements import check_requirements
from rloom.pipeline.file import Pipeline, Stage, filled, in_stage
from rloom.records import digest
from rloom.rewards.lookup import pin_name
from rloom.runs.fingerprint import Fingerprint, fingerprint_of, imports_in, kind_of
from rloom.runs.terminal import quietly

log = logging.getLogger(__name__)

_OTHER_FILES = (
    "summary.json",
    "config.yaml",
    "metrics.jsonl",
    "completions.jsonl",
    "eval_completions.jsonl",
    "eval_scores.jsonl",
)

_PENDING_FOLDER = Path("/stage folder")  # stands for the folders of stages that have not run yet


def outputs_of(config: CommandConfig) -> list[str]:
    """List what a stage has in its folder once nothing is left to do."""
    if isinstance(config, TrainingConfig):
        return ["final", *delivered_files(config)]
    return files_of(config) if isinstance(config, SampleConfig) else ["results.jsonl"]


def resolve(pipeline: Pipeline, stage: Stage, earlier: Mapping[str, tuple[Path, CommandConfig]]) -> CommandConfig:
    """Return the stage's config with each `${name}` filled in, given the folder and config of each earlier stage."""

    def value_of(placeholder: re.Match[str]) -> Any:
        escaped, name = placeholder.groups()
        if escaped:
            return placeholder[0][1:]
        if name in earlier:
            _check_output(name, placeholder.string[placeholder.end() :], earlier[name][1])
            return str(earlier[name][0])
        if pipeline.variables.get(name) is not None:
            return pipeline.variables[name]
        if name in pipeline.variables:
            raise UserError(f"The variable `{name}` has no value. Give it one: `--vars.{name} VALUE`.")
        if any(other.name == name for other in pipeline.stages):
            raise UserError(f"`${{{name}}}` names a stage that does not come before this one. Reorder them.")
        hint = suggest(name, [*earlier, *pipeline.variables]) or f" For that text itself, write `$${{{name}}}`."
        raise UserError(f"`${{{name}}}` is neither a variable nor a stage.{hint}")

    return load_config(stage.schema, {"run_name": stage.name}, filled(stage.settings, value_of))


def _check_output(name: str, rest: str, config: CommandConfig) -> None:
    outputs = [output for output in outputs_of(config) if "/" not in output]
    if rest.rstrip("/") == "/final/merged" and not getattr(config, "merge_lora", True):
        raise UserError(f"The stage `{name}` writes `final/merged` only with `merge_lora: true`. Set that.")
    if not rest.startswith("/") or rest.split("/")[1] not in (*outputs, *_OTHER_FILES):
        choices = " or ".join(f"`${{{name}}}/{output}`" for output in outputs)
        advice = " Other files need `write_pairs` or `write_apo`." if isinstance(config, SampleConfig) else ""
        raise UserError(f"The stage `{name}` does not write `${{{name}}}{rest}`. Name {choices}.{advice}")


def check_stages(pipeline: Pipeline) -> None:
    """Check all stages before the first one runs.

    That covers every key and value, every `${name}`, every local file that no stage writes, extras, and the Hub's
    token.
    """
    earlier: dict[str, tuple[Path, CommandConfig]] = {}
    uploaders: dict[str, str] = {}
    for stage in pipeline.stages:
        # The messages on how aliases are read are logged when the stage runs.
        with in_stage(stage.name), quietly("rloom.config", logging.WARNING):
            config = resolve(pipeline, stage, earlier)
            fingerprint_of(config, _check_input)
            if config.command != "prepare" and getattr(config, "dataset_name", None) is None:
                raise UserError("`dataset_name` is not set. Give a file, a folder, a Hub id or a stage's output.")
            repository = isinstance(config, TrainingConfig) and config.push_to_hub and config.hub_model_id
            if repository and (first := uploaders.setdefault(repository, stage.name)) != stage.name:
                raise UserError(f"`{first}` uploads to {repository} too. Give each stage its own `hub_model_id`.")
            check_requirements(config)
        earlier[stage.name] = _PENDING_FOLDER / stage.name, config


def _check_input(key: str, name: str) -> str:
    if name.startswith(str(_PENDING_FOLDER)):
        return name
    kind = kind_of(key)
    if kind == "data":
        source_files(name)
    elif kind == "function":
        pin_name(name, key)
    elif (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not Path(name).expanduser().exists():
        raise UserError(f"There is no file or folder {Path(name).absolute()}. Check the path.")
    return name


def stage_folder(root: Path, name: str, config: CommandConfig) -> Path:
    """Return the stage's folder, named for the stage and a hash of its command and fingerprint."""
    return root / _folder_name(name, config.command, fingerprint_of(config))


def claim_stage_folder(root: Path, name: str, config: CommandConfig, folders: dict[str, str]) -> Path:
    """Return the folder that the stage runs in, and enter it in `folders` under the name that `stage_folder` gives.

    The two differ where the first release made the folder, since its hash took in secrets and left out imports. Such a
    folder goes to the first stage that fits it, and is from then on bound to the modules as they were at that time.
    """
    folder = stage_folder(root, name, config)
    if folder.name not in folders and not folder.exists():
        unclaimed = (other for other in sorted(root.glob(f"{name}-*")) if other.name not in folders.values())
        fitting = [other for other in unclaimed if other.name == _first_release_name(name, config, other)]
        # There is one for each secret that the stage has run with.
        if chosen := max(
            fitting, key=lambda other: ((other / "summary.json").exists(), other.stat().st_mtime), default=None
        ):
            folders[folder.name] = chosen.name
            log.info("%s is from the first release. Edits to imported modules are noticed from now on.", chosen)
    return root / Path(folders.setdefault(folder.name, folder.name)).name


def _folder_name(name: str, command: str, fingerprint: Fingerprint) -> str:
    return f"{name}-{digest([command, fingerprint]).hex()[:12]}"


def _first_release_name(name: str, config: CommandConfig, folder: Path) -> str | None:
    """Return what the first release called the stage's folder, given the secrets that it stored in `folder`."""
    fingerprint = fingerprint_of(config)
    fingerprint = {key: value for key, value in fingerprint.items() if key not in imports_in(fingerprint)}
    try:
        stored = merged_settings(type(config), read_yaml(folder / "config.yaml"))
    except (UserError, OSError):
        return None
    with_secrets = _with_secrets(fingerprint, stored)
    return _folder_name(name, config.command, with_secrets) if comparable(with_secrets) == fingerprint else None


def _with_secrets(value: Any, stored: Any) -> Any:
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: _with_secrets(item, stored.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(stored, list) and len(value) == len(stored):
        return list(map(_with_secrets, value, stored))
    return stored if isinstance(value, str) and LEFT_OUT in value else value


def set_aside_if_stopped(folder: Path, config: CommandConfig) -> None:
    """Rename the folder of an unfinished stage that cannot resume. Every job with workers resumes instead."""
    if folder.exists() and not isinstance(config, JobConfig):
        places = (folder.with_name(f"{folder.name}.stopped-{number}") for number in itertools.count(1))
        aside = folder.rename(next(place for place in places if not place.exists()))
        log.info("This stage did not finish last time, and starts again. What it left is in %s.", aside)


def link(root: Path, name: str, folder: Path | None) -> None:
    """Make `root/name` lead to the stage's present folder, or to none. A folder of the user's stays."""
    with suppress(OSError):  # some file systems have no links
        if (root / name).is_symlink():
            (root / name).unlink()
        if folder is not None:
            (root / name).symlink_to(folder.name, target_is_directory=True)
