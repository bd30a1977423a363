"""The page of one run, of whatever job. That of a pipeline has the first screen of each stage."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from rloom.errors import UserError
from rloom.report import evaluation, reward, rloo, rows, sft
from rloom.report.log import mapping, number
from rloom.report.page import Cell, Page, Section, Table, shown
from rloom.report.run import Run
from rloom.report.settings import flat_settings, settings_section
from rloom.runs.folder import REPORT

_FACTS = {
    "model_name_or_path": "Model",
    "reward_model_name_or_path": "Reward model",
    r"reward_funcs(\.\d+(\.name|\.url)?)?": "Reward functions",
    "dataset_name": "Data",
}


def page_of(run: Run, ending: Cell | None = None, links: bool = True) -> Page:
    """`ending` is for a job that knows why it has not finished. `links` lead to reports beside this one."""
    kind, sections_of = _KINDS[str(run.command)]
    try:
        sections = sections_of(run)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The files in {run.path} are not as rloom wrote them ({error!r}). Restore them.") from error
    sections = [own if links else replace(own, link="") for own in (*sections, settings_section(run))]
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
    """Each stage of a pipeline, with its run if it has begun. They are found also in a folder that was moved."""
    finished = mapping(run.summary.get("stages"))
    for name in map(str, mapping(run.config.get("stages")) or finished):
        link = run.path / name
        place = mapping(finished.get(name)).get("folder") or (link.resolve() if isinstance(link, Path) else link)
        folder = run.path / Path(str(place)).name
        stage = Run(folder) if folder.is_dir() else None
        yield name, stage if stage and stage.command not in (None, "pipeline") else None


def _pipeline_sections(run: Run) -> list[Section]:
    sections: list[Section] = []
    outcomes: list[list[str | Cell]] = []
    for name, stage in stages_of(run):
        if stage is None:
            outcomes.append([name, "", Cell("Not begun"), "", ""])
            continue
        page = page_of(stage)
        link = f"./{quote(stage.path.name)}/{REPORT}" if (stage.path / REPORT).exists() else ""
        sections.append(replace(page.sections[0], title=name, link=link))
        answers: list[str | Cell] = [Cell(own.answer, own.question, own.tone) for own in page.sections[0].findings]
        outcomes.append([name, page.kind, replace(_status(stage), tone="plain"), *[*answers, "", ""][:2]])
    return [Section("Overview", [Table("", ["Stage", "Job", "Status", "Findings", ""], outcomes)]), *sections]


_KINDS: dict[str, tuple[str, Callable[[Run], list[Section]]]] = {
    "rloo": ("RLOO", rloo.sections),
    "reward": ("Reward model", reward.sections),
    "sft": ("Fine-tuning", sft.sections),
    "score": ("Scoring", rows.score_sections),
    "sample": ("Rejection sampling", rows.sample_sections),
    "evaluate": ("Evaluation", evaluation.sections),
    "prepare": ("Prepared rows", rows.prepare_sections),
    "pipeline": ("Pipeline", _pipeline_sections),
}
