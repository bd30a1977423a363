"""The `rloom` command."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn

from jobs import export
from jobs.commands import COMMANDS, JOB_SCHEMAS, SCHEMAS
from rloom import __version__
from rloom.check import flags as check
from rloom.config.flags import parse_flags
from rloom.config.rloo import RlooConfig
from rloom.doctor import checks as doctor
from rloom.errors import RunError, Stopped, UserError, suggest
from rloom.pipeline.flags import parse_pipeline_flags
from rloom.planning.flags import parse_plan_flags
from rloom.report import flags as report
from rloom.runs.terminal import printable


class _Entry(NamedTuple):
    purpose: str
    parse: Callable[[Sequence[str]], list[Any]]  # from the flags to the arguments of `run`
    run: Callable[..., object]


def _run_of(module: str) -> Callable[..., object]:
    return lambda *arguments: resolve_name(f"{module}:run")(*arguments)


_DEMO = "A small real RLOO run that needs no arguments."
_ENTRIES = {
    name: _Entry(purpose, partial(parse_flags, command.config, prog=f"rloom {name}", description=purpose), command.run)
    for name, command in COMMANDS.items()
    if (purpose := command.purpose)
} | {
    # These have no config of their own: they run, plan, test or show the commands of the table.
    "demo": _Entry(_DEMO, partial(parse_flags, RlooConfig, prog="rloom demo", description=_DEMO), _run_of("jobs.demo")),
    "pipeline": _Entry(
        "Run several of these from one file.", partial(parse_pipeline_flags, SCHEMAS), _run_of("jobs.pipeline")
    ),
    "plan": _Entry(
        "Show a job's placement and memory, and start nothing.",
        partial(parse_plan_flags, JOB_SCHEMAS),
        _run_of("jobs.plan"),
    ),
    "check": _Entry(check.PURPOSE, partial(check.parse_check_flags, JOB_SCHEMAS), _run_of("jobs.check")),
    "doctor": _Entry(doctor.PURPOSE, doctor.parse_doctor_flags, _run_of("jobs.doctor")),
    "export": _Entry(export.PURPOSE, export.parse_flags, export.run),
    "report": _Entry(report.PURPOSE, report.parse_report_flags, _run_of("jobs.report")),
}
_USAGE = "\n".join(
    [
        "usage: rloom COMMAND [--config FILE] [--key value ...]\n",
        *(f"  {name:<10}{entry.purpose}" for name, entry in _ENTRIES.items()),
        "\n`rloom COMMAND --help` lists the keys.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    command, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _USAGE)
        return 0
    try:
        if command not in _ENTRIES:
            raise UserError(f"There is no command `{command}`.{suggest(command, _ENTRIES)}\n\n{_USAGE}")
        _ENTRIES[command].run(*_ENTRIES[command].parse(flags))
    except (UserError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def main_of(command: str) -> NoReturn:
    """Run a command and exit. This is the entry point of `python -m jobs.COMMAND`."""
    sys.exit(main([command, *sys.argv[1:]]))
