"""Numbers as people and spreadsheets write them."""

import math
import re
from numbers import Real
from typing import Any

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<gap>[.,' \xa0\u202f])\d{3}((?P=gap)\d{3})*(?P<fraction>[.,]\d+)?", re.ASCII
)


class NumberReader:
    """Reads one file's numbers, and learns from them whether its decimal mark is a point or a comma."""

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def read(self, value: Any, delimiter: str | None = None) -> float:
        """Raises a ValueError that says what the value is instead."""
        try:
            number = self._parse(value, delimiter) if isinstance(value, str) else _real(value)
        except OverflowError:
            number = math.inf
        if not math.isfinite(number):
            raise ValueError("is not a finite number")
        return number

    def _parse(self, text: str, delimiter: str | None) -> float:
        text = text.strip().replace("\u2212", "-")
        grouped = _GROUPED.fullmatch(text)
        if grouped and _PLAIN.fullmatch(text):
            return self._either(text, grouped["gap"], delimiter)
        if grouped and not (grouped["fraction"] or "").startswith(grouped["gap"]):
            text = text.replace(grouped["gap"], "")
        if not _PLAIN.fullmatch(text):
            raise ValueError("is not a number")
        self._marks |= set(text) & set(".,")
        return float(text.replace(",", "."))

    def _either(self, text: str, mark: str, delimiter: str | None) -> float:
        """1,234 and 1.234 are fractions only where the rest of the file writes fractions that way."""
        if (self._marks or {"," if delimiter == ";" else "."}) != {mark}:
            whole = text.replace(mark, "")
            raise ValueError(f"could be {whole} or a fraction. Write {whole} or {text}0")
        return float(text.replace(",", "."))


def _real(value: Any) -> float:
    if isinstance(value, Real) or type(value).__name__ == "Decimal":
        return float(value)
    raise ValueError("is not a number")
