"""The one reader: from files or data sets to examples, in any layout that a job can use."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rloom.data.cells import Cells, our_names
from rloom.data.layouts import WITH_PROMPTS, WITH_RESPONSES, Header, Layout, Recogniser
from rloom.data.numbers import NumberReader
from rloom.data.rows import BadRow, Row, Tally, plain_name
from rloom.data.sources import Part
from rloom.data.spill import Spill
from rloom.data.unranked import TO_ANSWER, TO_IMITATE, TO_SCORE
from rloom.errors import UserError
from rloom.records import Example, fingerprint
from rloom.text.dialogue import is_transcript

log = logging.getLogger(__name__)

_ROWS_THAT_SHOW_THE_LAYOUT = 100
_LIKE_CONTEXT = ("input", "context", "system", "history", "post", "article", "system_prompt")


@dataclass(frozen=True)
class Reader:
    recognisers: Sequence[Recogniser]
    columns: Mapping[str, str]
    hint: str
    # The job hands a row's other columns on, and takes the row by itself.
    keeps_rows: bool
    also_reads: Sequence[str] = ()  # in any layout

    @classmethod
    def of_prompts(cls, columns: Mapping[str, str]) -> "Reader":
        hint = "Prompts go in `prompt` or `messages`. Name another column for them: `columns: {prompt: NAME}`."
        return cls(WITH_PROMPTS, columns, hint, keeps_rows=True)

    @classmethod
    def of_responses(cls, columns: Mapping[str, str]) -> "Reader":
        hint = (
            "Preferences go in `chosen` and `rejected`; `text` and `scores`; `prompt`, `response` and `score`; or "
            "another layout of docs/data.md. Map other names: `columns: {chosen: NAME, rejected: NAME}`."
        )
        return cls(WITH_RESPONSES, columns, hint, keeps_rows=False)

    @classmethod
    def of_demonstrations(cls, columns: Mapping[str, str]) -> "Reader":
        hint = (
            "Examples go in `prompt` and `completion`, in `messages`, or in another layout of docs/data.md. "
            "Map other names: `columns: {prompt: NAME, completion: NAME}`."
        )
        return cls(TO_IMITATE, columns, hint, keeps_rows=False, also_reads=("ended", "tools", "chat_template_kwargs"))

    @classmethod
    def of_candidates(cls, columns: Mapping[str, str]) -> "Reader":
        hint = (
            "Responses go in `prompt` with `completion`, `responses` or `sample_0`, `sample_1`, ...; or in another "
            "layout of docs/data.md. Map other names: `columns: {prompt: NAME, completion: NAME}`."
        )
        return cls(TO_SCORE, columns, hint, keeps_rows=True)

    @classmethod
    def of_questions(cls, columns: Mapping[str, str]) -> "Reader":
        """Prompts, with whatever answers stand beside them."""
        return replace(cls.of_prompts(columns), recognisers=TO_ANSWER)

    def fits(self, names: Sequence[str]) -> bool:
        return self._layout(names) is not None

    def read(self, parts: Sequence[Part], tally: Tally) -> Iterator[Example]:
        """Scored responses of one prompt may stand anywhere in any part, so their groups come last."""
        scattered: Spill[Example] = Spill()
        groups: dict[bytes, list[int]] = {}
        for layout, _, example in self.walk(parts, tally):
            if layout.grouped and not self.keeps_rows:
                groups.setdefault(fingerprint(example.prompt), []).append(scattered.add(example))
            else:
                yield example
        for indices in groups.values():
            members = [scattered[index] for index in indices]
            responses, scores = [m.responses[0] for m in members], [s for m in members for s in m.scores or ()]
            yield replace(members[0], responses=responses, scores=scores, rows=len(members))

    def walk(self, parts: Sequence[Part], tally: Tally) -> Iterator[tuple[Layout, Cells, Example]]:
        """Row by row, for a job that needs more of a row than its example."""
        for part in parts:
            yield from self._read_part(part, tally)

    def _read_part(self, part: Part, tally: Tally) -> Iterator[tuple[Layout, Cells, Example]]:
        rows, numbers = part.rows(self), NumberReader()
        if not (head := self._head(rows, tally)):
            return
        layout = self._recognise(part, list(head.values()), numbers)
        for number, row in itertools.chain(head.items(), enumerate(rows, tally.read + len(head))):
            tally.read += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                cells = Cells(row, self.columns, numbers)
                example = layout.read(cells)
            except BadRow as error:
                tally.reject(error)
                continue
            if self.keeps_rows:
                example = replace(example, number=number, columns=cells.others())
            yield layout, cells, example

    def _head(self, rows: Iterator[Row | BadRow], tally: Tally) -> dict[int, Row]:
        """The first rows that could be parsed, by number. One of them may lack a column; all of them do not."""
        head: dict[int, Row] = {}
        for row in rows:
            if isinstance(row, BadRow):
                tally.read += 1
                tally.reject(row)
                continue
            head[tally.read + len(head)] = row
            if len(head) == _ROWS_THAT_SHOW_THE_LAYOUT:
                break
        return head

    def _layout(self, names: Sequence[str]) -> Layout | None:
        """The first that fits, unless another makes more use of `columns`."""
        header = Header(list(our_names(names, self.columns)), set(map(plain_name, self.columns)))
        layouts = [layout for recogniser in self.recognisers if (layout := recogniser(header))]
        return max(layouts, key=lambda layout: sum(name in header.mapped for name in layout.columns), default=None)

    def _recognise(self, part: Part, head: list[Row], numbers: NumberReader) -> Layout:
        theirs = list(dict.fromkeys(name for row in head for name in row.values))
        names = our_names(theirs, self.columns)
        for ours, name in self.columns.items():
            if plain_name(name) in map(plain_name, theirs):
                continue
            problem = f"{part.name}: `columns` takes `{ours}` from `{name}`, but the rows have only {theirs}."
            if plain_name(ours) not in names:
                raise UserError(f"{problem} Write rloom's name first and the data's second.")
            log.warning("%s Their own `%s` is read.", problem, ours)
        layout = self._layout(theirs)
        if layout is None:
            raise UserError(f"{head[0].origin}: the columns {theirs} fit no layout. {self.hint}")
        wanted = [*layout.columns, *self.also_reads]
        if not self.keeps_rows and (idle := [ours for ours in self.columns if plain_name(ours) not in wanted]):
            raise UserError(
                f"{part.name}: `columns` names `{idle[0]}`, which the layout '{layout.name}' does not have."
            )

        kind = layout.name
        for row in head:  # also shows `numbers` how this file writes fractions
            with suppress(BadRow):
                if is_transcript(layout.read(Cells(row, self.columns, numbers)).prompt):
                    kind = f"{layout.name}, as Human/Assistant transcripts"
        used = [names[name] for name in wanted if name in names]
        unused = [str(name) for name in theirs if name not in used]
        rest = f"; not read: {', '.join(unused)}" if unused and not self.keeps_rows else ""
        log.info("%s: %s (%s)%s.", part.name, kind, ", ".join(used), rest)
        if context := [name for name in unused if plain_name(name) in _LIKE_CONTEXT]:
            log.warning("`%s` is not part of what the model reads. If it should be, map it in `columns`.", context[0])
        if layout.rivals:
            rival = names[layout.rivals[0]]
            log.warning("`%s` is not the response. If it should be, set `columns: {completion: %s}`.", rival, rival)
        if self.recognisers is TO_IMITATE and "score" in names and "score" not in wanted:
            log.warning("Each row is learned whatever its `score`. To keep only the best, make them a scored list.")
        return layout
