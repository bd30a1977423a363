"""What a page shows. All its text is plain: rendering alone knows of HTML and of the plotting library."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Tone = Literal["good", "bad", "caution", "plain"]
Numbers = Any  # a sequence or an array


@dataclass(frozen=True)
class Finding:
    """The answer to a question that one has on opening the page."""

    question: str
    answer: str
    tone: Tone
    detail: str


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    x: Numbers
    y: Numbers
    # `faint` is the noise behind a smoothed line, and `guide` something to compare with. `range` runs along x.
    style: Literal["line", "faint", "points", "dots", "bars", "stack", "guide", "range"] = "line"
    colour: int = 0
    interval: tuple[Numbers, Numbers] | None = None
    notes: Sequence[str] = ()  # for each point, on hovering
    counts: Numbers = None  # of what each point stands for, shown by its area


@dataclass(frozen=True)
class Mark:
    step: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    x: str
    y: str
    series: Sequence[Series]
    caption: str = ""
    marks: Sequence[Mark] = ()
    percent: str = ""  # the axes that show shares: "x", "y" or both
    rows: Sequence[str] = ()  # labels for y = 0, 1, ..., from the top
    names_series: bool = False  # even if there is only one

    is_wide = False

    def __bool__(self) -> bool:
        return any(len(series.x) for series in self.series if series.style != "guide")


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str = ""
    has_prose: bool = False  # with `keys` between backticks

    @property
    def is_wide(self) -> bool:
        """Whether it takes a row of the page to itself."""
        return not self.title or len(self.headings) > 6

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Passage:
    text: str
    facts: str = ""
    label: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Card:
    heading: str
    prompt: str
    passages: Sequence[Passage]
    ranks: Sequence[float] = ()  # its place in each of the gallery's orders, lowest first


@dataclass(frozen=True)
class Gallery:
    cards: Sequence[Card]
    caption: str
    orders: Sequence[str] = ()
    side_by_side: bool = False

    is_wide = True

    def __bool__(self) -> bool:
        return bool(self.cards)


@dataclass(frozen=True)
class Section:
    """What is empty is left out, and then `otherwise` stands in for it."""

    title: str
    blocks: Sequence[Chart | Table | Gallery]
    otherwise: str = ""
    folded: bool = False
    findings: Sequence[Finding] = ()
    figures: Sequence[Figure] = ()
    link: str = ""  # a relative URL

    def __bool__(self) -> bool:
        return any((*self.blocks, self.otherwise, self.findings, self.figures))


@dataclass(frozen=True)
class Page:
    title: str
    kind: str
    sections: Sequence[Section]  # the first has no heading, and is the first screen
    status: Cell | None = None
    facts: Sequence[tuple[str, str]] = ()
    notices: Sequence[str] = ()

    def charts(self) -> Iterator[Chart]:
        return (block for own in self.sections for block in own.blocks if isinstance(block, Chart) and block)


def shown(value: float, form: str = "") -> str:
    """With three digits that matter, unless `form` says otherwise."""
    if not math.isfinite(value):
        return "-"
    return format(value, form or ("z,.0f" if 99.95 <= abs(value) < 1e12 else "z#.3g" if value else "z.0f"))


def figures(*entries: Figure) -> list[Figure]:
    """Those that were measured."""
    return [figure for figure in entries if figure.value != "-"]
