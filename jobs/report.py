"""Write the HTML report of a run, or overlay several. It needs neither a cluster nor a model."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.commands import REPORTS
from rloom import storage
from rloom.errors import UserError
from rloom.report.page import Page
from rloom.report.pages import overlay, page_of, stages_of
from rloom.report.run import find_run, place_of
from rloom.report.writing import write_page
from rloom.runs.folder import REPORT
from rloom.runs.terminal import say, show_messages

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger("rloom.report")

Place = str | os.PathLike[str]
OVERLAY = "comparison.html"


def run(runs: Place | Sequence[Place], output: Place | None = None) -> str:
    """Write the report of one run, or the overlay of several, and return its path.

    `output` is a file or an existing folder.
    """
    show_messages()
    names = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not names:
        raise UserError("Name at least one run.")
    try:
        stored_runs = list(
            {str(stored_run.path): stored_run for stored_run in (find_run(str(name)) for name in names)}.values()
        )
        if len(stored_runs) > 1:
            return _write(overlay(stored_runs, REPORTS), _file(output or ".", OVERLAY))
        [only] = stored_runs
        if output:
            return _write(page_of(only, REPORTS, links=False), _file(output, REPORT))
        for _, stage in stages_of(only):
            if stage:
                _write(page_of(stage, REPORTS), stage.path / REPORT)
        return _write(page_of(only, REPORTS), only.path / REPORT)
    except OSError as error:
        raise UserError(f"Cannot read a run: {storage.cause(error)}.") from None


def _file(output: Place, name: str) -> Path | UPath:
    place = place_of(str(output), "`--output`")
    return place / name if place.is_dir() or str(output).endswith("/") else place


def _write(page: Page, file: Path | UPath) -> str:
    for notice in page.notices:
        log.warning("%s", notice)
    try:
        if isinstance(file, Path):
            file.parent.mkdir(parents=True, exist_ok=True)
        write_page(page, file)
    except OSError as error:
        cause = error.strerror or storage.cause(error)
        raise UserError(f"Cannot write {file}: {cause}. Name another place with `--output`.") from None
    say(f"The report is in {file}")
    return str(file)


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("report")
