"""Rows in no known layout, as mappings, for users' own functions."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rloom.data.rows import BadRow, Tally
from rloom.data.sources import Part


class _AnyColumns:
    hint = "Name the columns with letters, digits, spaces, `-` and `_`."

    def fits(self, names: Sequence[str]) -> bool:
        """A title, or a line of headings over groups of columns, has names too; but alone with spaces, or with gaps."""
        cells = [name.strip() for name in names]
        named = [name for name in cells if name]
        has_gaps = "" in "\0".join(cells).strip("\0").split("\0")
        is_title = len(named) == 1 and (" " in named[0] or not cells[-1])
        return not (has_gaps or is_title) and all(re.fullmatch(r"[\w .-]{1,64}", name) for name in named)


def raw_rows(parts: Sequence[Part], tally: Tally) -> Iterator[dict[str, Any]]:
    for part in parts:
        for row in part.rows(_AnyColumns()):
            tally.read += 1
            if isinstance(row, BadRow):
                tally.reject(row)
            else:
                yield row.values
