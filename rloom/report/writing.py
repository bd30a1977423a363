"""Writing a report to its file. The rendering code is imported late, so that no job waits for it at its start."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rloom import storage
from rloom.errors import UserError
from rloom.report.page import Cell, Page, ReportKinds
from rloom.runs.folder import REPORT, RunFolder
from rloom.runs.lease import LeaseLost
from rloom.runs.terminal import say

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

_MARK = b'<meta name="generator" content="rloom '


def write_page(page: Page, file: Path | UPath) -> None:
    """Render the page into `file`. It replaces an earlier report, but never any other file."""
    from rloom.report.rendering import render

    with suppress(FileNotFoundError):
        if isinstance(file, Path):
            with file.open("rb") as stream:
                start = stream.read(512)
        else:
            start = file.fs.cat_file(file.path, start=0, end=512)
        if _MARK not in start:
            raise UserError(f"{file} is no report of rloom's, and stays. Move it, or use `rloom report --output FILE`.")
    storage.write_atomic(file, render(page).encode())


@contextmanager
def reporting(folder: RunFolder[Any], kinds: ReportKinds) -> Iterator[None]:
    """Leave a report when the block ends, however it ends. A failure to do so is only a warning."""
    try:
        yield
    except (LeaseLost, storage.StoreError):
        raise  # the folder belongs to another job by now, or is out of reach
    except Exception as error:
        _report(folder, kinds, Cell("Failed", storage.cause(error), "bad"))
        raise
    except BaseException:  # Ctrl-C, or the SystemExit that Ray makes of SIGTERM
        _report(folder, kinds, Cell("Stopped", tone="caution"))
        raise
    _report(folder, kinds, None)


def _report(folder: RunFolder[Any], kinds: ReportKinds, ending: Cell | None) -> None:
    try:
        from rloom.report.pages import page_of
        from rloom.report.run import Run

        page = page_of(Run(folder.path, folder.logs_path), kinds, ending)
        folder.check_owned()
        write_page(page, folder.path / REPORT)
        say(f"The report is in {folder.path / REPORT}")
    except Exception as error:
        log.warning("There is no new report: %s. `rloom report %s` tries again.", storage.cause(error), folder.path)
