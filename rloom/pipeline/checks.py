"""What can be found wrong with any stage before the first one runs."""

import logging
from pathlib import Path

from rloom.config.schema import CommandConfig, TrainingConfig
from rloom.data.sources import source_files
from rloom.errors import UserError
from rloom.pipeline.file import Pipeline, in_stage
from rloom.pipeline.references import resolve
from rloom.rewards.lookup import pin_name
from rloom.runs.identity import identity_of, kind_of
from rloom.runs.requirements import check_requirements
from rloom.runs.terminal import quietly

_NOT_YET = Path("/stage folder")


def check_stages(pipeline: Pipeline) -> None:
    """Every key and value, every `${name}`, every local file that no stage writes, extras, and the Hub's token."""
    earlier: dict[str, tuple[Path, CommandConfig]] = {}
    uploaders: dict[str, str] = {}
    for stage in pipeline.stages:
        # How aliases are read is said when the stage runs.
        with in_stage(stage.name), quietly("rloom.config", logging.WARNING):
            config = resolve(pipeline, stage, earlier)
            identity_of(config, _check_input)
            if config.command != "prepare" and getattr(config, "dataset_name", None) is None:
                raise UserError("`dataset_name` is not set. Give a file, a folder, a Hub id or a stage's output.")
            repository = isinstance(config, TrainingConfig) and config.push_to_hub and config.hub_model_id
            if repository and (first := uploaders.setdefault(repository, stage.name)) != stage.name:
                raise UserError(f"`{first}` uploads to {repository} too. Give each stage its own `hub_model_id`.")
            check_requirements(config)
        earlier[stage.name] = _NOT_YET / stage.name, config


def _check_input(key: str, name: str) -> str:
    if name.startswith(str(_NOT_YET)):
        return name
    kind = kind_of(key)
    if kind == "data":
        source_files(name)
    elif kind == "function":
        pin_name(name, key)
    elif (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not Path(name).expanduser().exists():
        raise UserError(f"There is no file or folder {Path(name).absolute()}. Check the path.")
    return name
