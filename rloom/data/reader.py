"""The one reader: from files or data sets to examples, in any layout that a job can use."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rloom.config.generation import ToolSettings
from rloom.data.cells import (
    VERL_GOLD,
    Cells,
    holds_something,
    is_filled,
    map_column_names,
    nested_values,
    with_nested_values,
)
from rloom.data.conversations import is_transcript
from rloom.data.disk_list import DiskList
from rloom.data.files import UnknownLayout
from rloom.data.layouts import WITH_PROMPTS, WITH_RESPONSES, Header, Layout, Recogniser
from rloom.data.literals import NumberReader
from rloom.data.rows import BadRow, FileReading, Row, RowCounts, plain_name
from rloom.data.sources import Part
from rloom.data.unranked import (
    LABEL_COLUMNS,
    QUESTION_LAYOUTS,
    SCORE_LAYOUTS,
    SFT_LAYOUTS,
    is_labelled_bad,
    says_more_than_a_verdict,
    verdict_columns,
)
from rloom.data.unread import is_like_context, is_repeated, repeats_tools
from rloom.errors import UserError, suggest
from rloom.records import Example, digest

log = logging.getLogger(__name__)

_ROWS_THAT_SHOW_THE_LAYOUT = 100
_MOST_LABELS = 64  # distinct values that are remembered of a column
_WITHOUT_PROMPTS = Layout("rows for an environment", [], lambda cells: Example(cells.origin, ""))
_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs", "enable_thinking")
_GOLD_COLUMNS = {"answer", "solution", "label"}


@dataclass
class _Survey:
    """What a first pass over a file finds: all of its columns, however late they appear, and its labels."""

    rows: int = 0
    first_origin: str = ""
    first_names: dict[str, None] = field(default_factory=dict)  # of the first rows, which decide the layout
    filled: Counter[str] = field(default_factory=Counter)  # the rows that fill each column
    labels: dict[str, set[str]] = field(default_factory=dict)  # the values of the columns that may be labels

    @classmethod
    def of(cls, rows: Iterable[Row | BadRow], columns: Mapping[str, str]) -> "_Survey":
        survey, parsed, doubts = cls(), 0, set()
        label_names = {plain_name(columns.get(name, name)) for name in LABEL_COLUMNS}
        for row in rows:
            survey.rows += 1
            if isinstance(row, BadRow):
                continue
            values = with_nested_values(row.values, columns)
            if (parsed := parsed + 1) <= _ROWS_THAT_SHOW_THE_LAYOUT:
                survey.first_origin = survey.first_origin or row.origin
                survey.first_names |= dict.fromkeys(values)
            for name, value in values.items():
                survey.filled[name] += holds_something(value)
                is_label = plain_name(name) in label_names and is_filled(value)
                if is_label and len(labels := survey.labels.setdefault(name, set())) < _MOST_LABELS:
                    labels.add(str(value).strip().lower()[:32])
            if row.doubt and row.doubt not in doubts:
                doubts.add(row.doubt)
                log.warning("%s: %s", row.origin, row.doubt)
        return survey


@dataclass(frozen=True)
class Reader:
    """A reader of rows into examples. It recognises each file's layout among those that its job accepts."""

    recognisers: Sequence[Recogniser]
    columns: Mapping[str, str]
    hint: str
    # Whether the job passes on a row's other columns, and takes each row by itself instead of grouping by prompt.
    keeps_rows: bool
    imitates: bool = False  # whether the job learns the responses, so that marks on rows and turns matter
    has_episodes: bool = False  # so that names in `tools` choose among the run's
    has_environment: bool = False  # which may write the whole prompt

    def for_episodes(self, config: ToolSettings) -> "Reader":
        return replace(self, has_episodes=config.has_episodes, has_environment=bool(config.environment_factory))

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
        return cls(SFT_LAYOUTS, columns, hint, keeps_rows=False, imitates=True)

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
        """Whether a table's column names fit any of the reader's layouts."""
        roots = set(map(plain_name, names))
        nested = [path for path in self.columns.values() if plain_name(path.partition(".")[0]) in roots]
        return self._layout(self._header([*names, *nested])) is not None

    def read(self, parts: Sequence[Part], row_counts: RowCounts) -> Iterator[Example]:
        """Yield the examples of all parts.

        Scored responses of one prompt may stand anywhere in any part, so their groups come last.
        """
        scattered: DiskList[Example] = DiskList()
        groups: dict[bytes, list[int]] = {}
        for layout, _, example in self.walk(parts, row_counts):
            if layout.grouped and not self.keeps_rows:
                groups.setdefault(digest([example.prompt, example.variables]), []).append(scattered.add(example))
            else:
                yield example
        for indices in groups.values():
            members = [scattered[index] for index in indices]
            responses, scores = [m.responses[0] for m in members], [s for m in members for s in m.scores or ()]
            yield replace(members[0], responses=responses, scores=scores, rows=len(members))

    def walk(self, parts: Sequence[Part], row_counts: RowCounts) -> Iterator[tuple[Layout, Cells, Example]]:
        """Yield each row's layout, cells and example, for a job that needs more of a row than its example."""
        for part in parts:
            row_counts.files_not_read += part.passed_over
            try:
                yield from self._read_part(part, row_counts)
            except UnknownLayout as error:
                if not part.optional:
                    raise
                log.warning("%s is not read. %s", part.name, error)
                row_counts.files_not_read.append(part.name)

    def _read_part(self, part: Part, row_counts: RowCounts) -> Iterator[tuple[Layout, Cells, Example]]:
        survey, numbers = _Survey.of(part.rows(self), self.columns), NumberReader()
        # With no row that could be parsed there is no layout, and the loop only counts.
        layout, verdicts = self._recognise(part, survey, numbers, row_counts) if survey.first_origin else (None, {})
        unknown_keys: set[str] = set()
        for number, row in enumerate(part.rows(self), row_counts.read):
            row_counts.read += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                assert layout is not None
                cells = Cells(row, self.columns, numbers)
                example = layout.read(cells)
                variables, labelled_bad = self._variables(cells, example), is_labelled_bad(cells, verdicts)
            except BadRow as error:
                row_counts.reject(error)
                continue
            example = replace(example, variables=variables, labelled_bad=labelled_bad)
            row_counts.parts_dropped.update(cells.parts_dropped - ({"turn_weight"} if not self.imitates else set()))
            if self.keeps_rows:
                example = replace(example, number=number, columns=_reward_columns(cells, row_counts))
            like_context = {key for key in cells.unknown_keys if is_like_context(key.rpartition(".")[2])}
            row_counts.columns_not_read.update(sorted(like_context if self.keeps_rows else cells.unknown_keys))
            for key in sorted(like_context - unknown_keys):
                reason = ", unless its chat template looks for it" if "." in key else ", which holds no schemas"
                log.warning("%s: the model does not read `%s`%s.", row.origin, key, reason)
            unknown_keys |= like_context
            yield layout, cells, example

    def _variables(self, cells: Cells, example: Example) -> dict[str, Any]:
        """Return the row's variables for a chat template.

        Beside plain text, a `tools` column may hold anything. For reward functions, it may hold the tools' names.
        """
        try:
            return cells.template_variables()
        except BadRow:
            if all(isinstance(part, str) for part in (example.prompt, *example.responses)):
                return {}
            if self.keeps_rows and "{" not in str(cells.get("tools")):
                cells.unknown_keys.update(() if self.has_episodes else ["tools"])
                return cells.template_variables(with_tools=False)
            raise

    def _header(self, first_names: Iterable[str], survey: _Survey | None = None) -> Header:
        names = map_column_names(first_names, self.columns)
        every = map_column_names(survey.filled, self.columns) if survey else names
        mapped = {plain_name(rloom_name) for rloom_name, name in self.columns.items() if name}
        # Where reward functions get the columns, these names are mapped for them, and not to name the response.
        gold = mapped & _GOLD_COLUMNS if self.keeps_rows else set()
        labels = {key: survey.labels[name] for key, name in every.items() if name in survey.labels} if survey else {}
        return Header(list(names), mapped - gold, every, gold, labels)

    def _layout(self, header: Header) -> Layout | None:
        """Return the first layout that fits, unless another makes more use of `columns`."""
        layouts = [layout for recogniser in self.recognisers if (layout := recogniser(header))]
        without_prompts = _WITHOUT_PROMPTS if self.has_environment else None
        return max(
            layouts, key=lambda layout: sum(name in header.mapped for name in layout.columns), default=without_prompts
        )

    def _recognise(
        self, part: Part, survey: _Survey, numbers: NumberReader, row_counts: RowCounts
    ) -> tuple[Layout, dict[str, set[str]]]:
        """Return a file's layout, and its columns that say whether a row is good. Report what is not read."""
        header = self._header(survey.first_names, survey)
        self._check_columns(part, survey, header)
        if (layout := self._layout(header)) is None:
            raise UnknownLayout(f"{survey.first_origin}: the columns {list(survey.filled)} fit no layout. {self.hint}")
        verdicts = verdict_columns(header, layout)
        wanted = [*filter(None, layout.columns), *_TEMPLATE_COLUMNS, *(("ended", *verdicts) if self.imitates else ())]
        if not self.keeps_rows and (unread := [rloom_name for rloom_name in header.mapped if rloom_name not in wanted]):
            raise UserError(
                f"{part.name}: `columns` names `{min(unread)}`, which the layout '{layout.name}' does not have."
            )

        kind, has_tools_twice, repeats = layout.name, False, dict[str, bool]()
        for row in itertools.islice(part.rows(self), _ROWS_THAT_SHOW_THE_LAYOUT):
            with suppress(BadRow):  # this also shows `numbers` how the file writes fractions
                if isinstance(row, Row):
                    example = layout.read(cells := Cells(row, self.columns, numbers))
                    kind = f"{layout.name}, as Human/Assistant transcripts" if is_transcript(example.prompt) else kind
                    for name in filter(self._may_be_context, row.values):
                        if holds_something(row.values[name]):
                            repeats[name] = repeats.get(name, True) and is_repeated(row.values[name], example)
                    has_tools_twice |= repeats_tools(example.prompt, self._variables(cells, example))
        used = [header.data_names[name] for name in dict.fromkeys(wanted) if name in header.data_names]
        roots = {plain_name(name.partition(".")[0]) for name in used if "." in str(name)}
        unused = [name for name in survey.filled if name not in used and plain_name(name) not in roots]
        row_counts.files.append(FileReading(part.name, survey.rows, kind, used, list(map(str, unused))))
        rest = f"; not read: {', '.join(map(str, unused))}" if unused and not self.keeps_rows else ""
        log.info("Reading %s as %s (columns: %s)%s.", part.name, kind, ", ".join(used), rest)
        filled = [name for name in unused if survey.filled[name]]
        context = [name for name in filled if self._may_be_context(name) and not repeats.get(name)]
        # A job that hands its columns to reward functions misses only those that the model should have read.
        row_counts.columns_not_read.update({str(n): survey.filled[n] for n in (context if self.keeps_rows else filled)})
        self._warn_of_unused(part, survey, header, layout, filled, context)
        self._warn_of_labels(header, verdicts, filled)
        if has_tools_twice:
            log.warning(
                "%s: the system message lists the tools already, and a chat template adds `tools` again. To have them "
                'once, set `columns: {tools: ""}`.',
                part.name,
            )
        return layout, verdicts

    def _may_be_context(self, name: str) -> bool:
        """Whether the model may need a column. Where a policy writes the responses, a conversation is their gold."""
        return is_like_context(name) or (plain_name(name) in ("messages", "conversations") and not self.keeps_rows)

    def _check_columns(self, part: Part, survey: _Survey, header: Header) -> None:
        """Raise an error if `columns` names one that the data lacks."""
        data_names = list(survey.filled)
        for rloom_name, name in self.columns.items():
            if not name or plain_name(name) in map(plain_name, data_names):
                continue
            problem = f"{part.name}: `columns` takes `{rloom_name}` from `{name}`, but the rows have only {data_names}."
            if plain_name(rloom_name) in header.data_names:
                log.warning("%s Their own `%s` is read.", problem, rloom_name)
            elif "." in name and (row := next((r for r in part.rows(self) if isinstance(r, Row)), None)):
                paths = list(_paths(row.values))
                raise UnknownLayout(problem + (suggest(name, paths) or f" The first row has {paths[:20]}."))
            elif survey.first_origin:
                raise UnknownLayout(f"{problem} Write rloom's name first and the data's second.")

    def _warn_of_unused(
        self, part: Part, survey: _Survey, header: Header, layout: Layout, unused: list[str], context: list[str]
    ) -> None:
        """Warn of the columns whose being left out may change what is learned."""
        unused = [name for name in unused if self.columns.get(plain_name(name)) != ""]
        if names := " or ".join(f"`{name}`" for name in unused if name in context):
            log.warning("The model does not read %s. If it should, map it in `columns` or add it to the prompt.", names)
        if not self.keeps_rows and (late := [name for name in unused if name not in survey.first_names]):
            log.warning("%s: only later rows have %s, which is not read.", part.name, ", ".join(f"`{n}`" for n in late))
        if layout.rivals:
            rival = header.data_names[layout.rivals[0]]
            log.warning("`%s` is not the response. If it should be, set `columns: {completion: %s}`.", rival, rival)
        if self.recognisers is SCORE_LAYOUTS and (gold := sorted(_GOLD_COLUMNS.intersection(layout.responses))):
            log.warning(
                "The responses are read from `%s`, which reward functions may take for the gold answer. If they are "
                "in another column, set `columns: {completion: NAME}`.",
                header.data_names[gold[0]],
            )

    def _warn_of_labels(self, header: Header, verdicts: Mapping[str, set[str]], unused: list[str]) -> None:
        """Warn a job that learns the rows of the columns that seem to rate them, and skip none or only some."""
        for name in unused if not self.keeps_rows else ():
            if self.columns.get(key := plain_name(name)) == "":
                continue
            if key in ("score", "reward") and self.imitates:
                log.warning("Each row is learned whatever its `%s`. To keep only the best, use `rloom sample`.", name)
            elif key in LABEL_COLUMNS:
                rule = "Rows are skipped only by a true or false." if self.imitates else "Remove those that are bad."
                log.warning("Each row is learned whatever its `%s`. %s", name, rule)
        for name, own_words in verdicts.items() if self.imitates else ():
            if says_more_than_a_verdict(header.labels[name], own_words):
                log.warning("All rows count alike, unless their `%s` is false or 0.", header.data_names[name])


def _reward_columns(cells: Cells, row_counts: RowCounts) -> dict[str, Any]:
    """Return the columns that reward functions get. In verl's layout they also get the gold answer as `answer`."""
    columns = cells.others()
    if "answer" in columns:
        return columns
    if VERL_GOLD in (found := columns | nested_values(columns, [VERL_GOLD])):
        row_counts.implied_columns.add("answer")
        return columns | {"answer": found[VERL_GOLD]}
    return columns


def _paths(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        yield from _paths(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]


def raw_rows(parts: Sequence[Part], row_counts: RowCounts) -> Iterator[dict[str, Any]]:
    """Yield rows in no known layout, as mappings, for users' own functions."""
    for part in parts:
        row_counts.files_not_read += part.passed_over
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
