"""Putting a report in its place. What draws it is imported late, so that no job waits for that at its start."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rloom.errors import UserError
from rloom.report.page import Cell, Page
from rloom.runs import stores
from rloom.runs.folder import REPORT, RunFolder
from rloom.runs.lease import LeaseLost
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

_MARK = b'<meta name="generator" content="rloom '


def write_page(page: Page, file: Path | UPath) -> None:
    """It replaces an earlier report, and nothing else."""
    from rloom.report.rendering import render

    with suppress(FileNotFoundError):
        if isinstance(file, Path):
            with file.open("rb") as stream:
                start = stream.read(512)
        else:
            start = file.fs.cat_file(file.path, start=0, end=512)
        if _MARK not in start:
            raise UserError(f"{file} is no report of rloom's, and stays. Move it, or use `rloom report --output FILE`.")
    stores.write_whole(file, render(page).encode())


@contextmanager
def reporting(folder: RunFolder[Any]) -> Iterator[None]:
    """Leave a report when the block ends, however it ends. A failure to do so is only a warning."""
    try:
        yield
    except (LeaseLost, stores.StoreError):
        raise  # the folder is another job's by now, or out of reach
    except Exception as error:
        _report(folder, Cell("Failed", stores.cause(error), "bad"))
        raise
    except BaseException:  # Ctrl-C, or the SystemExit that Ray makes of SIGTERM
        _report(folder, Cell("Stopped", tone="caution"))
        raise
    _report(folder, None)


def _report(folder: RunFolder[Any], ending: Cell | None) -> None:
    try:
        from rloom.report.pages import page_of
        from rloom.report.run import Run

        page = page_of(Run(folder.path, folder.logs_path), ending)
        folder.check_owned()
        write_page(page, folder.path / REPORT)
        say(f"The report is in {folder.path / REPORT}")
    except Exception as error:
        log.warning("There is no new report: %s. `rloom report %s` tries again.", stores.cause(error), folder.path)
