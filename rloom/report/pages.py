"""The page of one run or of a pipeline, with its settings, and the page that overlays several runs."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from urllib.parse import quote

from rloom.config.secrets import may_be_secret, redacted, storable
from rloom.errors import UserError, without_secrets
from rloom.report.cards import text_of
from rloom.report.page import Cell, Chart, Page, ReportKinds, Section, Table, shown
from rloom.report.run import Run, mapping, number
from rloom.runs.folder import REPORT

# A report gets passed around more freely than its folder, and these hold whatever the user put there.
_PASSED_THROUGH = re.compile(r"(?s)(?:kwargs|request|runtime_env|vars)\.(.*)")

_FACTS = {
    "model_name_or_path": "Model",
    "reward_model_name_or_path": "Reward model",
    r"reward_funcs(\.\d+(\.name|\.url)?)?": "Reward functions",
    "dataset_name": "Data",
}

_PER_RUN_KEYS = ("output_dir", "run_name")


def flat_settings(run: Run) -> dict[str, str]:
    """Return a run's settings as text, by dotted key, with secrets hidden."""
    return dict(_flattened(storable(run.config)))  # the first release stored them


def _flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        if "env_vars." in name or ((argument := _PASSED_THROUGH.search(name)) and may_be_secret(argument[1], value)):
            yield name, "(hidden)"
        elif isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, list):
            yield name, without_secrets(redacted(", ".join(map(text_of, value)))) or "[]"
        elif value is not None:
            yield name, without_secrets(redacted(text_of(value)))


def settings_section(run: Run) -> Section:
    """Lay out a run's settings, and how many of its rows were read, used, truncated and skipped."""
    counts = []
    for prefix, label in (("", "Rows"), ("eval_", "Held-out rows")):
        row_counts = {
            f"{label} {name}": run.summary.get(f"{prefix}rows_{name}") for name in ("read", "used", "truncated")
        }
        skipped = mapping(run.summary.get(f"{prefix}rows_skipped"))
        row_counts |= {f"{label} skipped: {reason}": count for reason, count in skipped.items()}
        dropped = mapping(run.summary.get(f"{prefix}parts_dropped"))
        row_counts |= {f"{label} that lose a part: {kind}": count for kind, count in dropped.items()}
        if isinstance(files := run.summary.get(f"{prefix}files_not_read"), list):
            row_counts["Files not read"] = len(files)
        counts += [[name, shown(number(count), ",.0f")] for name, count in row_counts.items() if count is not None]
    settings = Table("Settings", ["Key", "Value"], list(flat_settings(run).items()))
    return Section("Data and settings", [Table("Data", ["", "Count"], counts), settings], folded=True)


def page_of(run: Run, kinds: ReportKinds, ending: Cell | None = None, links: bool = True) -> Page:
    """Build a run's page.

    `ending` is the status of a job that knows why it has not finished. `links` lead to reports beside this one.
    """
    if run.command == "pipeline":
        kind, sections_of = "Pipeline", partial(_pipeline_sections, kinds)
    elif run.command in kinds:
        kind, sections_of = kinds[str(run.command)].title, resolve_name(kinds[str(run.command)].sections)
    else:
        raise UserError(f"{run.path} is from `rloom {run.command}`, which this version does not have. Upgrade rloom.")
    try:
        sections = sections_of(run)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The files in {run.path} are not as rloom wrote them ({error!r}). Restore them.") from error
    sections = [section if links else replace(section, link="") for section in (*sections, settings_section(run))]
    return Page(run.name, kind, sections, ending or _status(run), list(_facts(run)), list(run.faults()))


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    settings = flat_settings(run)
    for pattern, label in _FACTS.items():
        if values := [value for key, value in settings.items() if re.fullmatch(pattern, key) and value != "[]"]:
            yield label, ", ".join(values)
    yield "Folder", str(run.path)


def _status(run: Run) -> Cell:
    steps = f"{run.last_step:,} of {shown(number(run.config.get('max_steps', run.last_step)), ',.0f')} steps"
    steps *= bool(run.metrics)
    if not run.summary:
        if run.metrics:  # which tells a live run from a dead one
            steps += time.strftime("; last logged %Y-%m-%d %H:%M UTC", time.gmtime(run.log("metrics.jsonl").changed))
        return Cell("Not finished", steps, "caution")
    if (final := run.summary.get("final_step", run.last_step)) != run.last_step:
        steps += f"; final/ holds step {final}"
    return Cell("Stopped early" if run.summary.get("stopped_early") else "Finished", steps, "good")


def stages_of(run: Run) -> Iterator[tuple[str, Run | None]]:
    """Yield each stage of a pipeline, with its run if it has begun. This also works in a folder that was moved."""
    finished = mapping(run.summary.get("stages"))
    for name in map(str, mapping(run.config.get("stages")) or finished):
        link = run.path / name
        place = mapping(finished.get(name)).get("folder") or (link.resolve() if isinstance(link, Path) else link)
        folder = run.path / Path(str(place)).name
        stage = Run(folder) if folder.is_dir() else None
        yield name, stage if stage and stage.command not in (None, "pipeline") else None


def _pipeline_sections(kinds: ReportKinds, run: Run) -> list[Section]:
    sections: list[Section] = []
    outcomes: list[list[str | Cell]] = []
    for name, stage in stages_of(run):
        if stage is None:
            outcomes.append([name, "", Cell("Not begun"), "", ""])
            continue
        page = page_of(stage, kinds)
        link = f"./{quote(stage.path.name)}/{REPORT}" if (stage.path / REPORT).exists() else ""
        sections.append(replace(page.sections[0], title=name, link=link))
        answers: list[str | Cell] = [
            Cell(finding.answer, finding.question, finding.tone) for finding in page.sections[0].findings
        ]
        outcomes.append([name, page.kind, replace(_status(stage), tone="plain"), *[*answers, "", ""][:2]])
    return [Section("Overview", [Table("", ["Stage", "Job", "Status", "Findings", ""], outcomes)]), *sections]


def overlay(runs: Sequence[Run], kinds: ReportKinds) -> Page:
    """Build the page that compares several runs, with a colour for each.

    Runs of different jobs get separate sections.
    """
    named = dict(zip(_names(runs), runs, strict=True))
    pages = {name: page_of(run, kinds) for name, run in named.items()}
    titles = list(dict.fromkeys(page.kind for page in pages.values()))
    sections = [Section("Overview", [])] * (len(titles) > 1)
    for kind in titles:
        pages_of_kind = {name: page for name, page in pages.items() if page.kind == kind}
        charts, suffix = _charts(pages_of_kind, list(pages)), f": {kind}" * (len(titles) > 1)
        sections += [
            Section(
                kind,
                [
                    _outcomes(pages_of_kind),
                    *(chart for (_, series_name), chart in charts.items() if series_name != "held-out"),
                ],
            ),
            Section(
                f"Held-out{suffix}", [chart for (_, series_name), chart in charts.items() if series_name == "held-out"]
            ),
            Section(f"Settings that differ{suffix}", [_differences({name: named[name] for name in pages_of_kind})]),
        ]
    facts = [(name, str(run.path)) for name, run in named.items()]
    notices = [f"{name}: {notice}" for name, page in pages.items() for notice in page.notices]
    return Page(f"{len(runs)} runs", "Comparison", sections, facts=facts, notices=notices)


def _names(runs: Sequence[Run]) -> list[str]:
    """Return the shortest names that tell the runs apart."""
    choices = [[run.name for run in runs]]
    choices += (["/".join(run.path.parts[-depth:]) for run in runs] for depth in (1, 2, 3))
    return next((names for names in choices if len(set(names)) == len(runs)), [str(run.path) for run in runs])


def _outcomes(pages: Mapping[str, Page]) -> Table:
    columns: list[dict[str, Cell]] = []
    for page in pages.values():
        first = page.sections[0]
        cells = {"Status": replace(page.status, tone="plain")} if page.status else {}
        cells |= {finding.question: Cell(finding.answer, tone=finding.tone) for finding in first.findings}
        columns.append(cells | {tile.label: Cell(tile.value, tile.note) for tile in first.figures})
    labels = list(dict.fromkeys(label for column in columns for label in column))
    rows: list[list[str | Cell]] = [
        [name, *(column.get(label, "-") for label in labels)] for name, column in zip(pages, columns, strict=True)
    ]
    return Table("", ["Run", *labels], rows)


def _charts(pages: Mapping[str, Page], all_names: Sequence[str]) -> dict[tuple[str, str], Chart]:
    """Merge the runs' charts. A chart with several series becomes one for each, since colour stands for the run."""
    merged: dict[tuple[str, str], Chart] = {}
    for name, page in pages.items():
        for chart in replace(page, sections=[section for section in page.sections if not section.folded]).charts():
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
                run_series = replace(series, name=name, colour=all_names.index(name))
                merged[key] = replace(known, series=[*known.series, run_series])
    return merged


def _differences(runs: Mapping[str, Run]) -> Table:
    columns = [flat_settings(run) for run in runs.values()]
    keys = dict.fromkeys(key for column in columns for key in column if key not in _PER_RUN_KEYS)
    rows = [[key, *(column.get(key, "-") for column in columns)] for key in keys]
    return Table("", ["Key", *runs], [row for row in rows if len(set(row[1:])) > 1])
