"""`${name}` in a stage's settings: a variable, or the folder of an earlier stage."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rloom.config.inference import SampleConfig
from rloom.config.loading import load_config
from rloom.config.schema import CommandConfig, TrainingConfig
from rloom.errors import UserError, suggest
from rloom.inference.selection import files_of
from rloom.pipeline.file import NAME, Pipeline, Stage
from rloom.publishing.delivery import delivered_files

_REFERENCE = re.compile(rf"(\$?)\$\{{({NAME})\}}")
_OTHER_FILES = (
    "summary.json",
    "config.yaml",
    "metrics.jsonl",
    "completions.jsonl",
    "eval_completions.jsonl",
    "eval_scores.jsonl",
)


def outputs_of(config: CommandConfig) -> list[str]:
    """What a stage has in its folder once nothing is left to do."""
    if isinstance(config, TrainingConfig):
        return ["final", *delivered_files(config)]
    return files_of(config) if isinstance(config, SampleConfig) else ["results.jsonl"]


def resolve(pipeline: Pipeline, stage: Stage, earlier: Mapping[str, tuple[Path, CommandConfig]]) -> CommandConfig:
    """The stage's config, given the folder and the config of each stage before it."""

    def value_of(reference: re.Match[str]) -> Any:
        escaped, name = reference.groups()
        if escaped:
            return reference[0][1:]
        if name in earlier:
            _check_output(name, reference.string[reference.end() :], earlier[name][1])
            return str(earlier[name][0])
        if pipeline.variables.get(name) is not None:
            return pipeline.variables[name]
        if name in pipeline.variables:
            raise UserError(f"The variable `{name}` has no value. Give it one: `--vars.{name} VALUE`.")
        if any(other.name == name for other in pipeline.stages):
            raise UserError(f"`${{{name}}}` names a stage that does not come before this one. Reorder them.")
        hint = suggest(name, [*earlier, *pipeline.variables]) or f" For that text itself, write `$${{{name}}}`."
        raise UserError(f"`${{{name}}}` is neither a variable nor a stage.{hint}")

    def filled(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [filled(item) for item in value]
        if not isinstance(value, str):
            return value
        whole = _REFERENCE.fullmatch(value)
        return value_of(whole) if whole else _REFERENCE.sub(lambda reference: str(value_of(reference)), value)

    return load_config(stage.schema, {"run_name": stage.name}, filled(stage.settings))


def _check_output(name: str, rest: str, config: CommandConfig) -> None:
    outputs = [output for output in outputs_of(config) if "/" not in output]
    if rest.rstrip("/") == "/final/merged" and not getattr(config, "merge_lora", True):
        raise UserError(f"The stage `{name}` writes `final/merged` only with `merge_lora: true`. Set that.")
    if not rest.startswith("/") or rest.split("/")[1] not in (*outputs, *_OTHER_FILES):
        choices = " or ".join(f"`${{{name}}}/{output}`" for output in outputs)
        advice = " Other files need `write_pairs` or `write_apo`." if isinstance(config, SampleConfig) else ""
        raise UserError(f"The stage `{name}` does not write `${{{name}}}{rest}`. Name {choices}.{advice}")
