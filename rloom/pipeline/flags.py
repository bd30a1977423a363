"""The command line of `rloom pipeline`. A stage's flags are read as its own command would read them."""

import re
from collections.abc import Sequence
from typing import Any

from rloom.config.files import parse_yaml, recipe_names
from rloom.config.flags import parse_flags
from rloom.config.secrets import redacted
from rloom.errors import UserError
from rloom.pipeline.file import Schemas, in_stage, load_pipeline, targets

_USAGE = """\
usage: rloom pipeline --config FILE [--key value ...]

Run several jobs from one file. Running it again skips what is finished and unchanged.

  --config FILE       A YAML file of `stages`, and perhaps `vars`, `defaults` and `output_dir`; or a recipe's name.
  --output_dir DIR    The pipeline's folder. [runs/ and the file's name]
  --vars.NAME V       A variable of the file.
  --STAGE.KEY V       A key of one stage, such as `--sft.max_steps 10`.
  --KEY V             A key of every stage that has it, such as `--seed 1`."""


def parse_pipeline_flags(schemas: Schemas, arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the arguments of `load_pipeline`: the file, then the overrides."""
    if {"-h", "--help"} & set(arguments):
        print(_USAGE)
        raise SystemExit(0)
    flags = _grouped(arguments)
    if "config" not in flags:
        recipes = ", ".join(name for name in recipe_names() if name.startswith("pipeline-"))
        raise UserError(f"`--config` is not set. Give a file, or one of the recipes {recipes}.\n\n{_USAGE}")
    file = _one("config", flags.pop("config"))
    pipeline = load_pipeline(schemas, file)
    stages = pipeline.stages
    overrides: dict[str, Any] = {}
    for key, values in flags.items():
        if key.replace("-", "_") == "output_dir":
            overrides["output_dir"] = _one(key, values)
        elif key.startswith("vars."):
            overrides[key] = _variable(key, _one(key, values), pipeline.variables.get(key.removeprefix("vars.")))
        else:
            name, dot, rest = key.removeprefix("stages.").partition(".")
            known = any(stage.name == name for stage in stages)
            for stage, stage_key in targets(
                stages, name + dot + rest.replace("-", "_") if known else key.replace("-", "_")
            ):
                with in_stage(stage.name):
                    sources = parse_flags(
                        stage.schema, [f"--{stage_key}", *values], f"rloom {stage.schema.command}", ""
                    )
                parsed: Any = sources[-1]
                overrides |= {f"stages.{stage.name}.{setting}": value for setting, value in parsed.items()}
    return [file, overrides]


def _variable(key: str, text: str, default: Any) -> Any:
    """Parse a variable's value as the kind that the file's `default` has. Text stays text, unless it spells a list."""
    is_text = isinstance(default, str) or (
        default is None and not re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", text)
    )
    if is_text and not text.startswith("["):
        return text
    return float(text) if re.fullmatch(r"-?[\d.]+e[-+]?\d+", text) else parse_yaml(text, f"`--{key}`")


def _grouped(arguments: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values = None
    for argument in arguments:
        if flag := re.fullmatch(r"--([\w.-]+)(?:=(.*))?", argument, re.DOTALL):
            flags.pop(flag[1], None)
            values = flags[flag[1]] = [] if flag[2] is None else [flag[2]]
        elif values is None:
            raise UserError(f"`{redacted(argument)}` follows no flag.\n\n{_USAGE}")
        else:
            values.append(argument)
    return flags


def _one(key: str, values: list[str]) -> str:
    if len(values) != 1:
        raise UserError(f"`--{key}` takes one value, and has {len(values)}.")
    return values[0]
