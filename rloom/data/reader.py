"""The one reader: from files or data sets to examples, in any layout that a job can use."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rloom.data.conversations import is_transcript
from rloom.data.disk_list import DiskList
from rloom.data.layouts import WITH_PROMPTS, WITH_RESPONSES, Header, Layout, Recogniser
from rloom.data.rows import BadRow, Cells, NumberReader, Row, RowCounts, map_column_names, plain_name
from rloom.data.sources import Part
from rloom.data.unranked import QUESTION_LAYOUTS, SCORE_LAYOUTS, SFT_LAYOUTS
from rloom.errors import UserError
from rloom.records import Example, digest

log = logging.getLogger(__name__)

_ROWS_THAT_SHOW_THE_LAYOUT = 100
_LIKE_CONTEXT = ("input", "context", "system", "history", "post", "article", "system_prompt")


@dataclass(frozen=True)
class Reader:
    """A reader of rows into examples. It recognises each file's layout among those that its job accepts."""

    recognisers: Sequence[Recogniser]
    columns: Mapping[str, str]
    hint: str
    # Whether the job passes on a row's other columns, and takes each row by itself instead of grouping by prompt.
    keeps_rows: bool
    also_reads: Sequence[str] = ()  # in any layout

    @classmethod
    def of_prompts(cls, columns: Mapping[str, str]) -> "Reader":
        hint = "Prompts go in `prompt` or `messages`. Name another column for them: `columns: {prompt: NAME}`."
        return cls(WITH_PROMPTS, columns, hint, keeps_rows=True)

    @classmethod
    def of_responses(cls, columns: Mapping[str, str]) -> "Reader":
        """Return the reader of preferences, for a reward model."""
        hint = (
            "Preferences go in `chosen` and `rejected`; `text` and `scores`; `prompt`, `response` and `score`; or "
            "another layout of docs/data.md. Map other names: `columns: {chosen: NAME, rejected: NAME}`."
        )
        return cls(WITH_RESPONSES, columns, hint, keeps_rows=False)

    @classmethod
    def of_demonstrations(cls, columns: Mapping[str, str]) -> "Reader":
        """Return the reader of examples to imitate, for SFT."""
        hint = (
            "Examples go in `prompt` and `completion`, in `messages`, or in another layout of docs/data.md. "
            "Map other names: `columns: {prompt: NAME, completion: NAME}`."
        )
        return cls(SFT_LAYOUTS, columns, hint, keeps_rows=False, also_reads=("ended", "tools", "chat_template_kwargs"))

    @classmethod
    def of_candidates(cls, columns: Mapping[str, str]) -> "Reader":
        """Return the reader of responses to score."""
        hint = (
            "Responses go in `prompt` with `completion`, `responses` or `sample_0`, `sample_1`, ...; or in another "
            "layout of docs/data.md. Map other names: `columns: {prompt: NAME, completion: NAME}`."
        )
        return cls(SCORE_LAYOUTS, columns, hint, keeps_rows=True)

    @classmethod
    def of_questions(cls, columns: Mapping[str, str]) -> "Reader":
        """Return the reader of prompts, with whatever gold answers stand beside them."""
        return replace(cls.of_prompts(columns), recognisers=QUESTION_LAYOUTS)

    def fits(self, names: Sequence[str]) -> bool:
        """Whether these column names fit any of the reader's layouts."""
        return self._layout(names) is not None

    def read(self, parts: Sequence[Part], row_counts: RowCounts) -> Iterator[Example]:
        """Yield the examples of all parts.

        Scored responses of one prompt may stand anywhere in any part, so their groups come last.
        """
        scattered: DiskList[Example] = DiskList()
        groups: dict[bytes, list[int]] = {}
        for layout, _, example in self.walk(parts, row_counts):
            if layout.grouped and not self.keeps_rows:
                groups.setdefault(digest(example.prompt), []).append(scattered.add(example))
            else:
                yield example
        for indices in groups.values():
            members = [scattered[index] for index in indices]
            responses, scores = [m.responses[0] for m in members], [s for m in members for s in m.scores or ()]
            yield replace(members[0], responses=responses, scores=scores, rows=len(members))

    def walk(self, parts: Sequence[Part], row_counts: RowCounts) -> Iterator[tuple[Layout, Cells, Example]]:
        """Yield each row's layout, cells and example, for a job that needs more of a row than its example."""
        for part in parts:
            yield from self._read_part(part, row_counts)

    def _read_part(self, part: Part, row_counts: RowCounts) -> Iterator[tuple[Layout, Cells, Example]]:
        rows, numbers = part.rows(self), NumberReader()
        if not (head := self._head(rows, row_counts)):
            return
        layout = self._recognise(part, list(head.values()), numbers)
        for number, row in itertools.chain(head.items(), enumerate(rows, row_counts.read + len(head))):
            row_counts.read += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                cells = Cells(row, self.columns, numbers)
                example = layout.read(cells)
            except BadRow as error:
                row_counts.reject(error)
                continue
            if self.keeps_rows:
                example = replace(example, number=number, columns=cells.others())
            yield layout, cells, example

    def _head(self, rows: Iterator[Row | BadRow], row_counts: RowCounts) -> dict[int, Row]:
        """Return the first rows that could be parsed, by number. One of them may lack a column, but not all do."""
        head: dict[int, Row] = {}
        for row in rows:
            if isinstance(row, BadRow):
                row_counts.read += 1
                row_counts.reject(row)
                continue
            head[row_counts.read + len(head)] = row
            if len(head) == _ROWS_THAT_SHOW_THE_LAYOUT:
                break
        return head

    def _layout(self, names: Sequence[str]) -> Layout | None:
        """Return the first layout that fits, unless another makes more use of `columns`."""
        header = Header(list(map_column_names(names, self.columns)), set(map(plain_name, self.columns)))
        layouts = [layout for recogniser in self.recognisers if (layout := recogniser(header))]
        return max(layouts, key=lambda layout: sum(name in header.mapped for name in layout.columns), default=None)

    def _recognise(self, part: Part, head: list[Row], numbers: NumberReader) -> Layout:
        data_names = list(dict.fromkeys(name for row in head for name in row.values))
        names = map_column_names(data_names, self.columns)
        for rloom_name, name in self.columns.items():
            if plain_name(name) in map(plain_name, data_names):
                continue
            problem = f"{part.name}: `columns` takes `{rloom_name}` from `{name}`, but the rows have only {data_names}."
            if plain_name(rloom_name) not in names:
                raise UserError(f"{problem} Write rloom's name first and the data's second.")
            log.warning("%s Their own `%s` is read.", problem, rloom_name)
        layout = self._layout(data_names)
        if layout is None:
            raise UserError(f"{head[0].origin}: the columns {data_names} fit no layout. {self.hint}")
        wanted = [*layout.columns, *self.also_reads]
        if not self.keeps_rows and (
            unread := [rloom_name for rloom_name in self.columns if plain_name(rloom_name) not in wanted]
        ):
            raise UserError(
                f"{part.name}: `columns` names `{unread[0]}`, which the layout '{layout.name}' does not have."
            )

        kind = layout.name
        for row in head:  # also shows `numbers` how this file writes fractions
            with suppress(BadRow):
                if is_transcript(layout.read(Cells(row, self.columns, numbers)).prompt):
                    kind = f"{layout.name}, as Human/Assistant transcripts"
        used = [names[name] for name in wanted if name in names]
        unused = [str(name) for name in data_names if name not in used]
        rest = f"; not read: {', '.join(unused)}" if unused and not self.keeps_rows else ""
        log.info("%s: %s (%s)%s.", part.name, kind, ", ".join(used), rest)
        if context := [name for name in unused if plain_name(name) in _LIKE_CONTEXT]:
            log.warning("`%s` is not part of what the model reads. If it should be, map it in `columns`.", context[0])
        if layout.rivals:
            rival = names[layout.rivals[0]]
            log.warning("`%s` is not the response. If it should be, set `columns: {completion: %s}`.", rival, rival)
        if self.recognisers is SFT_LAYOUTS and "score" in names and "score" not in wanted:
            log.warning("Each row is learned whatever its `score`. To keep only the best, make them a scored list.")
        return layout


def raw_rows(parts: Sequence[Part], row_counts: RowCounts) -> Iterator[dict[str, Any]]:
    """Yield rows in no known layout, as mappings, for users' own functions."""
    for part in parts:
        for row in part.rows(_AnyColumns()):
            row_counts.read += 1
            if isinstance(row, BadRow):
                row_counts.reject(row)
            else:
                yield row.values


class _AnyColumns:
    """The `WantedColumns` columns of a table in no known layout: any line that looks like a header."""

    hint = "Name the columns with letters, digits, spaces, `-` and `_`."

    def fits(self, names: Sequence[str]) -> bool:
        """Whether a line looks like a header.

        A title, or a line of headings over groups of columns, has names too; but alone with spaces, or with gaps.
        """
        cells = [name.strip() for name in names]
        named = [name for name in cells if name]
        has_gaps = "" in "\0".join(cells).strip("\0").split("\0")
        is_title = len(named) == 1 and (" " in named[0] or not cells[-1])
        return not (has_gaps or is_title) and all(re.fullmatch(r"[\w .-]{1,64}", name) for name in named)
