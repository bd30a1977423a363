"""What a page shows. All its text is plain: rendering alone knows of HTML and of the plotting library."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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
    """A tile that shows one headline number."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Series:
    """One set of points in a chart, and the style to draw it in."""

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
    """A labelled vertical line at one step of a chart."""

    step: float
    label: str


@dataclass(frozen=True)
class Chart:
    """A chart with its axis labels and series. It is false if it has nothing to show but guides."""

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
    """A short text with an optional note and tone, for a table or a page's status."""

    text: str
    note: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    """A table of texts and cells. It is false if it has no rows."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str = ""
    has_prose: bool = False  # with `keys` between backticks
    has_wide_cells: bool = False

    @property
    def is_wide(self) -> bool:
        """Whether it takes a row of the page to itself."""
        return not self.title or len(self.headings) > (3 if self.has_wide_cells else 6)

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Passage:
    """One text on a card, such as a completion."""

    text: str
    facts: str = ""
    label: str = ""
    tone: Tone = "plain"
    turns: Sequence[tuple[str, str]] = ()  # of an episode, shown in place of the text: each one's role and text


@dataclass(frozen=True)
class Card:
    """A prompt with its passages, as one item of a gallery."""

    heading: str
    prompt: str
    passages: Sequence[Passage]
    ranks: Sequence[float] = ()  # its place in each of the gallery's orders, lowest first


@dataclass(frozen=True)
class Gallery:
    """A list of cards that the reader can sort. It is false if it has no cards."""

    cards: Sequence[Card]
    caption: str
    orders: Sequence[str] = ()
    side_by_side: bool = False

    is_wide = True

    def __bool__(self) -> bool:
        return bool(self.cards)


@dataclass(frozen=True)
class Section:
    """A titled part of a page. Empty blocks are left out, and then `otherwise` stands in for them."""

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
    """A whole report, ready to be rendered."""

    title: str
    kind: str
    sections: Sequence[Section]  # the first has no heading, and is the first screen
    status: Cell | None = None
    facts: Sequence[tuple[str, str]] = ()
    notices: Sequence[str] = ()

    def charts(self) -> Iterator[Chart]:
        return (block for section in self.sections for block in section.blocks if isinstance(block, Chart) and block)


class ReportKind(NamedTuple):
    """How a command's runs are shown."""

    title: str
    sections: str  # `module:name` of a function from a `Run` to the page's sections


ReportKinds = Mapping[str, ReportKind]  # by command


def shown(value: float, form: str = "") -> str:
    """Format a number with three significant digits, unless `form` says otherwise. One that is not finite is "-"."""
    if not math.isfinite(value):
        return "-"
    return format(value, form or ("z,.0f" if 99.95 <= abs(value) < 1e12 else "z#.3g" if value else "z.0f"))


def figures(*entries: Figure) -> list[Figure]:
    """Keep the tiles whose value was measured."""
    return [figure for figure in entries if figure.value != "-"]
