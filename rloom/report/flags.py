"""The command line of `rloom report`."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from rloom.errors import UserError

PURPOSE = "Write the HTML report of a run, live or not, or overlay several."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\n\n{self.format_usage().strip()}")


def parse_report_flags(arguments: Sequence[str]) -> list[Any]:
    """Parse the command line into the runs and the output file."""
    parser = _Parser("rloom report", "rloom report RUN [RUN ...] [--output FILE]", PURPOSE, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run's `output_dir`: a folder, or a URL of a store.")
    parser.add_argument("--output", metavar="FILE", help="[RUN/report.html, or for several runs ./comparison.html]")
    flags = parser.parse_intermixed_args(arguments)
    return [flags.runs, flags.output]
