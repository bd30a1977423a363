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
_SOLVED = {
    "Tom is 30. Sue is 25. How old is Sue?": "25",
    "Max is 41. Zoe is 67. Ben is 18. How old is Max?": "41",
    "Amy is 52. Joe is 83. Liz is 39. How old is Joe?": "83",
}
_NAMES = "Ann Bob Carl Dan Eve Fred Grace Hugo Ivy Jack Kate Leo Mia Nick Olga Paul Rose Sam Tina Will".split()  # noqa: SIM905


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


def toy_lookups(rows: Rows, count: int = 1000, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Yield made-up questions whose `answer` is one of five numbers in their text, to try RL with an answer checker.

    Solved examples come first, so that a small model answers briefly. `held_out` questions are about other people.
    """
    draw, names = random.Random(held_out), _NAMES[12:] if held_out else _NAMES[:12]
    examples = [
        {"role": role, "content": text}
        for solved in _SOLVED.items()
        for role, text in zip(("user", "assistant"), solved, strict=True)
    ]
    for _ in range(int(count)):
        ages = dict(zip(draw.sample(names, 5), draw.sample(range(10, 100), 5), strict=True))
        name = draw.choice(list(ages))
        question = "".join(f"{person} is {age}. " for person, age in ages.items()) + f"How old is {name}?"
        yield {"prompt": [*examples, {"role": "user", "content": question}], "answer": ages[name]}


def treasure_hunts(rows: Rows, count: int = 1000, held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the rows of `rloom.episodes.examples:TreasureHunt`. Its `reset` writes the first note after each prompt."""
    prompt = [
        {"role": "system", "content": "You hunt for a key. Follow each note, and answer with the name of one room."},
        {"role": "user", "content": "A note says: Go to the porch. Where do you go?"},
        {"role": "assistant", "content": "The porch."},
        {"role": "user", "content": ""},
    ]
    yield from ({"prompt": prompt, "seed": 2 * number + held_out} for number in range(int(count)))
