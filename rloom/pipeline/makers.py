"""Ready-made functions for `prepare` stages."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rloom.data.rows import plain_name
from rloom.errors import UserError

Rows = Iterable[dict[str, Any]]

_LEADS = ("The", "I thought the", "To be fair, the", "Last night the", "My sister said the", "In the end the")
_THINGS = ("film", "play", "album", "meal", "tour", "exhibition", "sequel", "soundtrack", "journey", "show")
_LINKS = ("was", "felt", "looked", "proved")
_PRAISE = ("wonderful", "delightful", "superb", "charming", "excellent", "lovely", "brilliant", "splendid")
_BLAME = ("awful", "dreadful", "boring", "terrible", "disappointing", "miserable", "dull", "horrible")


def openings(rows: Rows, columns: Sequence[str], words: int = 4, distinct: bool = False) -> Iterator[dict[str, str]]:
    """Yield each text of `columns` as a `prompt` of its first words, and a `completion` of the rest.

    A text of no more words gives no row. With `distinct`, neither does one that opens as an earlier one did.
    """
    opening, seen = re.compile(rf"\s*\S+(?:\s+\S+){{{int(words) - 1}}}(?=\s+\S)"), set()
    for number, row in enumerate(rows):
        cells = {plain_name(name): value for name, value in row.items()}
        for column in [columns] if isinstance(columns, str) else columns:
            if not isinstance(text := cells.get(plain_name(column)), str):
                raise UserError(f"Row {number} (counted from 0) has no text in `{column}`. It has {', '.join(row)}.")
            if (match := opening.match(text)) and match[0] not in seen:
                seen |= {match[0]} if distinct else set()
                yield {"prompt": match[0], "completion": text[match.end() :]}


def toy_reviews(rows: Rows, held_out: bool = False, both_sides: bool = False) -> Iterator[dict[str, str]]:
    """Yield made-up reviews, to try a pipeline without data: praise as `chosen`, and blame as `rejected`.

    With `both_sides`, each is the `completion` of a row of its own. A quarter of the prompts are `held_out`.
    """
    draw = random.Random(0)
    for words in itertools.product(_LEADS, _THINGS, _LINKS):
        good, bad = (" {} and {}.".format(*draw.sample(adjectives, 2)) for adjectives in (_PRAISE, _BLAME))
        if (draw.random() < 0.25) == held_out:
            sides = [{"completion": good}, {"completion": bad}] if both_sides else [{"chosen": good, "rejected": bad}]
            yield from ({"prompt": " ".join(words)} | side for side in sides)
