"""Several runs on one page: each chart of their own pages, with a colour for each run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rloom.report.page import Cell, Chart, Page, Section, Table
from rloom.report.pages import page_of
from rloom.report.run import Run
from rloom.report.settings import flat_settings

_OWN_TO_A_RUN = ("output_dir", "run_name")


def overlay(runs: Sequence[Run]) -> Page:
    """Runs of different jobs get sections of their own."""
    named = dict(zip(_names(runs), runs, strict=True))
    pages = {name: page_of(run) for name, run in named.items()}
    kinds = list(dict.fromkeys(page.kind for page in pages.values()))
    sections = [Section("Overview", [])] * (len(kinds) > 1)
    for kind in kinds:
        own = {name: page for name, page in pages.items() if page.kind == kind}
        charts, suffix = _charts(own, list(pages)), f": {kind}" * (len(kinds) > 1)
        sections += [
            Section(kind, [_outcomes(own), *(chart for (_, of), chart in charts.items() if of != "held-out")]),
            Section(f"Held-out{suffix}", [chart for (_, of), chart in charts.items() if of == "held-out"]),
            Section(f"Settings that differ{suffix}", [_differences({name: named[name] for name in own})]),
        ]
    facts = [(name, str(run.path)) for name, run in named.items()]
    notices = [f"{name}: {notice}" for name, page in pages.items() for notice in page.notices]
    return Page(f"{len(runs)} runs", "Comparison", sections, facts=facts, notices=notices)


def _names(runs: Sequence[Run]) -> list[str]:
    """The shortest that tell them apart."""
    choices = [[run.name for run in runs]]
    choices += (["/".join(run.path.parts[-depth:]) for run in runs] for depth in (1, 2, 3))
    return next((names for names in choices if len(set(names)) == len(runs)), [str(run.path) for run in runs])


def _outcomes(pages: Mapping[str, Page]) -> Table:
    columns: list[dict[str, Cell]] = []
    for page in pages.values():
        first = page.sections[0]
        cells = {"Status": replace(page.status, tone="plain")} if page.status else {}
        cells |= {own.question: Cell(own.answer, tone=own.tone) for own in first.findings}
        columns.append(cells | {own.label: Cell(own.value, own.note) for own in first.figures})
    labels = list(dict.fromkeys(label for column in columns for label in column))
    rows: list[list[str | Cell]] = [
        [name, *(column.get(label, "-") for label in labels)] for name, column in zip(pages, columns, strict=True)
    ]
    return Table("", ["Run", *labels], rows)


def _charts(pages: Mapping[str, Page], all_names: Sequence[str]) -> dict[tuple[str, str], Chart]:
    """A chart with several series becomes one for each, since colour now stands for the run."""
    merged: dict[tuple[str, str], Chart] = {}
    for name, page in pages.items():
        for chart in replace(page, sections=[own for own in page.sections if not own.folded]).charts():
            if chart.rows or chart.series[0].style == "stack":  # these have no room for a second run
                continue
            guides = [series for series in chart.series if series.style == "guide"]
            drawn = [series for series in chart.series if series.style != "guide" and len(series.x)]
            for series in drawn:
                key = chart.title, series.name
                title = chart.title if series.name in ("training", "held-out") else f"{chart.title}: {series.name}"
                known = merged.get(key) or replace(
                    chart, title=title, series=guides, caption="", marks=(), names_series=True
                )
                own = replace(series, name=name, colour=all_names.index(name))
                merged[key] = replace(known, series=[*known.series, own])
    return merged


def _differences(runs: Mapping[str, Run]) -> Table:
    columns = [flat_settings(run) for run in runs.values()]
    keys = dict.fromkeys(key for column in columns for key in column if key not in _OWN_TO_A_RUN)
    rows = [[key, *(column.get(key, "-") for column in columns)] for key in keys]
    return Table("", ["Key", *runs], [row for row in rows if len(set(row[1:])) > 1])
