"""Rows as files hold them, the limits on one, and the count of what became of them."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from rloom.errors import UserError

log = logging.getLogger(__name__)

LARGEST_ROW = 2**24  # characters
DEEPEST_ROW = 64  # levels of lists and objects
MOST_RESPONSES = 1024  # to one prompt
_BAD_ROWS_SHOWN = 3

FOR_NO_ROWS = "Check that it is the right file. docs/data.md shows what its rows may look like."
FOR_LONG_PROMPTS = (
    "Shorten the prompts, or raise the limit. It is the model's context less `max_completion_length`, "
    "unless `max_prompt_length` or `max_length` is tighter."
)


@dataclass(frozen=True, slots=True)
class Row:
    origin: str  # file and line, for error messages
    values: dict[str, Any]
    delimiter: str | None = None  # of its table, if all values are cells of text


class BadRow(UserError):
    """A fault in one row that says nothing of the others. Readers yield it in the row's place, and go on."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(f"{origin}: {problem}")


def too_large(origin: str) -> BadRow:
    return BadRow(origin, f"the row is over the limit of {LARGEST_ROW:,} characters. Shorten or remove it.")


def too_deep(origin: str) -> BadRow:
    return BadRow(origin, f"the row nests deeper than the limit of {DEEPEST_ROW} levels. Flatten or remove it.")


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_ROW):
        members = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        if not (level := [item for item in members if isinstance(item, dict | list)]):
            return False
    return True


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """A column's name without the case and spaces that vary between spreadsheets."""
    return "_".join(str(column).lower().split())


@dataclass
class Tally:
    """Each figure is counted where it happens, so that read = used + skipped is a check and not a definition."""

    skips_bad_rows: bool = False
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def reject(self, error: BadRow, rows: int = 1) -> None:
        if not self.skips_bad_rows:
            raise UserError(f"{error}\n`skip_bad_rows: true` skips and counts such rows.") from None
        if self.skipped["bad_row"] < _BAD_ROWS_SHOWN:
            log.warning("Skipped %s", error)
        self.skipped["bad_row"] += rows

    def also_skipping(self, reason: str, rows: int) -> "Tally":
        return replace(self, skipped=self.skipped + Counter({reason: rows}))

    def accounts(self, used: int, prefix: str = "") -> dict[str, Any]:
        assert self.read == used + self.skipped.total()
        return {
            f"{prefix}rows_read": self.read,
            f"{prefix}rows_used": used,
            f"{prefix}rows_skipped": dict(+self.skipped),
        }

    def reasons(self, but: str = "") -> str:
        return ", ".join(f"{count} {reason}" for reason, count in (+self.skipped).items() if reason != but)
