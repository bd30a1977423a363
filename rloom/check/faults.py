"""The faults that `rloom check` collects instead of stopping at the first, and the warnings that it hears."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rloom.data.rows import FOR_BAD_ROWS, RowCounts
from rloom.errors import RunError, UserError


class Faults:
    """What would stop a job. Each message is kept once, however many checks run into it."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}
        self._bad_rows = self._bad_rows_named = 0

    def add(self, *messages: str) -> None:
        self._messages |= dict.fromkeys(message.removesuffix(f"\n{FOR_BAD_ROWS}") for message in messages)

    def add_bad_rows(self, row_counts: RowCounts) -> None:
        self.add(*row_counts.bad_rows)
        self._bad_rows += row_counts.skipped["bad_row"]
        self._bad_rows_named += len(row_counts.bad_rows)

    def mentions(self, text: str) -> bool:
        return any(message in text for message in self._messages)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """End the block at a fault, and keep it."""
        try:
            yield
        except (UserError, RunError) as error:
            self.add(str(error))

    def raise_if_any(self) -> None:
        if not self._messages:
            return
        lines = [f"{number}. {message}" for number, message in enumerate(self._messages, 1)]
        if self._bad_rows:
            more = self._bad_rows - self._bad_rows_named
            lines.append(f"{more} more rows are bad. " * (more > 0) + FOR_BAD_ROWS)
        raise UserError("The job would stop.\n" + "\n".join(lines))


@contextmanager
def held_warnings() -> Iterator[dict[str, None]]:
    """Collect rloom's warnings within the block, each once, and print none of its messages."""
    warnings: dict[str, None] = {}

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings[record.getMessage()] = None

    logger = logging.getLogger("rloom")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Collector(logging.WARNING)], False
    try:
        yield warnings
    finally:
        logger.handlers, logger.propagate = before
