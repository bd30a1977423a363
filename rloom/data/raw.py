"""Rows in no known layout, as mappings, for users' own functions."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rloom.data.rows import BadRow, Tally
from rloom.data.sources import Part


class _AnyColumns:
    hint = "Name the columns with letters, digits, spaces, `-` and `_`."

    def fits(self, names: Sequence[str]) -> bool:
        """A title above the header may be a name too, but it has spaces and stands alone."""
        named = [name.strip() for name in names if name.strip()]
        is_title = len(named) == 1 and " " in named[0]
        return bool(named) and not is_title and all(re.fullmatch(r"[\w .-]{1,64}", name) for name in named)


def raw_rows(parts: Sequence[Part], tally: Tally) -> Iterator[dict[str, Any]]:
    for part in parts:
        for row in part.rows(_AnyColumns()):
            tally.read += 1
            if isinstance(row, BadRow):
                tally.reject(row)
            else:
                yield row.values
