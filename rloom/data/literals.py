"""Values that a cell spells as text: numbers, and lists and mappings in JSON or as pandas and NumPy print them."""

import ast
import json
import math
import re
from numbers import Real
from typing import Any

_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<gap>[.,' \xa0\u202f])\d{3}((?P=gap)\d{3})*(?P<fraction>[.,]\d+)?", re.ASCII
)
_LONGEST_LITERAL = 2**20
_PIECE = re.compile(
    r"""(?P<wrapper>(?:array|list|np\.\w+)(?=\()|,\s*dtype=(?:'[^']*'|\w+))"""
    r"""|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S"""
)


def parse_literal(value: Any) -> Any:
    """Return the list or mapping that a text spells. Anything else is returned as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _python_literal) if len(value) < _LONGEST_LITERAL else (json.loads,):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(text: str) -> Any:
    """Parse Python's spelling or NumPy's. NumPy prints no commas, and Python would join `['a' 'b']` into one text."""
    source: list[str] = []
    for piece in (match[0] for match in _PIECE.finditer(text) if not match["wrapper"]):
        if piece == "...":
            raise ValueError("NumPy has left out the middle of a long list")
        if source and source[-1] not in "[{(,:" and piece not in "]}),:":
            source.append(",")
        source.append(piece)
    return ast.literal_eval("".join(source))


class NumberReader:
    """A parser for one file's numbers, as people and spreadsheets write them.

    It infers from them whether the file's decimal mark is a point or a comma.
    """

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def read(self, value: Any, delimiter: str | None = None) -> float:
        """Return `value` as a finite float, or raise a ValueError that says what it is instead."""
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
            return self._parse_ambiguous(text, grouped["gap"], delimiter)
        if grouped and not (grouped["fraction"] or "").startswith(grouped["gap"]):
            text = text.replace(grouped["gap"], "")
        if not _PLAIN.fullmatch(text):
            raise ValueError("is not a number")
        self._marks |= set(text) & set(".,")
        return float(text.replace(",", "."))

    def _parse_ambiguous(self, text: str, mark: str, delimiter: str | None) -> float:
        """Parse 1,234 or 1.234, which is a fraction only where the rest of the file writes fractions that way."""
        if (self._marks or {"," if delimiter == ";" else "."}) != {mark}:
            whole = text.replace(mark, "")
            raise ValueError(f"could be {whole} or a fraction. Write {whole} or {text}0")
        return float(text.replace(",", "."))


def _real(value: Any) -> float:
    if isinstance(value, Real) or type(value).__name__ == "Decimal":
        return float(value)
    raise ValueError("is not a number")
