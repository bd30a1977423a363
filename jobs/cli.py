"""The `rloom` command."""

import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from rloom import __version__
from rloom.config.flags import parse_flags
from rloom.config.inference import EvaluateConfig, SampleConfig, ScoreConfig
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig
from rloom.config.schema import CommandConfig
from rloom.config.sft import SftConfig
from rloom.doctor import checks as doctor
from rloom.errors import RunError, Stopped, UserError, suggest
from rloom.pipeline.flags import parse_pipeline_flags
from rloom.planning.flags import parse_plan_flags
from rloom.report.flags import PURPOSE, parse_report_flags
from rloom.runs.terminal import harmless

COMMANDS: dict[str, tuple[type[CommandConfig], str]] = {
    "rloo": (RlooConfig, "Train a policy with RLOO."),
    "reward": (RewardConfig, "Train a reward model on preferences."),
    "sft": (SftConfig, "Fine-tune a model on examples."),
    "score": (ScoreConfig, "Score the responses that a data set holds."),
    "sample": (SampleConfig, "Keep the best of several responses to each prompt."),
    "evaluate": (EvaluateConfig, "Compare policies and reference answers."),
    "demo": (RlooConfig, "A small real RLOO run that needs no arguments."),
}
_OWN_FLAGS = {
    "pipeline": parse_pipeline_flags,
    "plan": parse_plan_flags,
    "doctor": doctor.parse_doctor_flags,
    "report": parse_report_flags,
}
_USAGE = "\n".join(
    [
        "usage: rloom COMMAND [--config FILE] [--key value ...]\n",
        *(f"  {name:<10}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        "  pipeline  Run several of these from one file.",
        "  plan      Show a job's placement and memory, and start nothing.",
        f"  doctor    {doctor.PURPOSE}",
        f"  report    {PURPOSE}",
        "\n`rloom COMMAND --help` lists the keys.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _USAGE)
        return 0
    try:
        if command in _OWN_FLAGS:
            sources = _OWN_FLAGS[command](flags)
        elif command in COMMANDS:
            schema, purpose = COMMANDS[command]
            sources = parse_flags(schema, flags, f"rloom {command}", purpose)
        else:
            hint = suggest(command, [*COMMANDS, *_OWN_FLAGS])
            raise UserError(f"There is no command `{command}`.{hint}\n\n{_USAGE}")
        importlib.import_module(f"jobs.{command}").run(*sources)
    except (UserError, RunError) as error:
        print(f"Error: {harmless(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def main_of(command: str) -> NoReturn:
    """For `python -m jobs.COMMAND`."""
    sys.exit(main([command, *sys.argv[1:]]))
