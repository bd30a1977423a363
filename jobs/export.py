"""Write a run's checkpoint as a transformers model or a PEFT adapter, without Ray or a GPU."""

import argparse
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from rloom.errors import UserError
from rloom.runs.terminal import say, show_messages

PURPOSE = "Write a checkpoint as a model, without Ray or a GPU."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\n\n{self.format_usage().strip()}")


def parse_flags(arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the arguments of `run`."""
    parser = _Parser("rloom export", description=PURPOSE, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="A run's `output_dir`: a folder, or a URL of a store.")
    parser.add_argument("--step", type=int, metavar="N", help="The checkpoint's step. [the newest]")
    parser.add_argument("--output", metavar="FOLDER", help="A new folder. [RUN/exports/step-N]")
    parser.add_argument("--merge_lora", "--merge-lora", action="store_true", help="Merge the adapter into its base.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="The weights' precision. [the run's]")
    flags = parser.parse_args(arguments)
    return [flags.run, flags.step, flags.output, flags.merge_lora, flags.dtype]


def run(
    run: str | os.PathLike[str],
    step: int | None = None,
    output: str | os.PathLike[str] | None = None,
    merge_lora: bool = False,
    dtype: str | None = None,
) -> str:
    """Export the checkpoint of `step`, or the newest, and return the model's folder. The run may be live."""
    from jobs.commands import SCHEMAS
    from rloom.report.run import find_run

    show_messages()
    found = find_run(os.fspath(run))
    from rloom.integrations.exporting import export_checkpoint  # it imports torch

    schema = SCHEMAS.get(found.command or "")
    target = None if output is None else os.fspath(output)
    folder = export_checkpoint(found.path, schema, found.config, step, target, merge_lora, dtype)
    say(f"The model is in {folder}")
    return str(folder)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("export")
