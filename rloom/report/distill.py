"""The page of a distillation run: that of an RL run, which opens with the KL to the teacher."""

import math
from dataclasses import replace

from rloom.report import curves, rloo, training
from rloom.report.page import Finding, Section, figures, shown
from rloom.report.run import Run

_QUESTION = "Is it nearing the teacher?"


def sections(run: Run) -> list[Section]:
    """Lay out the page. What concerns rewards is left out if the run has none."""
    overview, *others = rloo.sections(run, "teacher")
    findings = overview.findings if len(run.curve("reward").values) else []
    tiles = figures(
        curves.trend(run, "kl", "KL per token"), training.held_out(run, "eval_kl", "KL per token, held-out")
    )
    chart = curves.over_steps(run, "kl", "KL to the teacher", "nats per token", marks=training.marks(run))
    overview = replace(
        overview,
        blocks=[chart, *overview.blocks],
        findings=[_is_nearing(run), *findings],
        figures=[*tiles, *overview.figures],
    )
    return [overview, *others]


def _is_nearing(run: Run) -> Finding:
    moved, held_out = curves.change(run.curve("kl").values), run.curve("eval_kl").values
    if math.isnan(moved.margin):
        return replace(training.too_early(run), question=_QUESTION)
    detail = f"The KL to the teacher went {moved} nats a token, between the first and the last {moved.size} steps."
    if len(held_out) > 1:
        detail += f" On held-out prompts it went from {shown(held_out[0])} to {shown(held_out[-1])}."
    return training.verdict(-moved.side, detail, _QUESTION)
