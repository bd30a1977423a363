"""The page of a fine-tuning run."""

import math

import numpy as np

from rloom.report import curves, training
from rloom.report.page import Figure, Finding, Section, figures, shown
from rloom.report.run import Run


def sections(run: Run) -> list[Section]:
    """Lay out the page: the loss, whether it is falling, and whether the run is overfitting."""
    charts = [
        curves.over_steps(run, "loss", "Loss", "nats per token", marks=training.marks(run)),
        curves.over_steps(run, "grad_norm", "Gradient norm", "before clipping"),
    ]
    tiles = figures(
        curves.trend(run, "loss", "Training loss"),
        training.held_out(run, "eval_loss", "Held-out loss"),
        training.held_out(run, "eval_perplexity", "Held-out perplexity"),
        Figure("Tokens", shown(run.latest("num_tokens"), ",.0f")),
        training.duration(run),
    )
    findings = [_is_loss_falling(run), _is_overfitting(run)]
    return [
        Section("Overview", charts, findings=findings, figures=tiles),
        *training.closing_sections(run, ["loss", "grad_norm"]),
    ]


def _is_loss_falling(run: Run) -> Finding:
    moved = curves.change(run.curve("loss").values)
    steps, losses = run.curve("eval_loss")
    if len(losses) > 1:
        detail = f"The held-out loss went from {shown(losses[0])} to {shown(losses[-1])} by step {steps[-1]:,.0f}."
        fall = losses[0] - losses[-1]
        return training.verdict(int(np.sign(fall)) if abs(fall) > losses[0] / 100 else 0, detail)
    if math.isnan(moved.margin):
        return training.too_early(run)
    detail = f"The training loss went {moved}, between the first and last {moved.size} steps."
    return training.verdict(-moved.side, detail)


def _is_overfitting(run: Run) -> Finding:
    question, (steps, losses) = "Is it overfitting?", run.curve("eval_loss")
    if len(losses) < 2:
        return Finding(question, "Unknown", "plain", "That takes two evaluations: see `eval_dataset_size`.")
    best = int(np.argmin(losses))
    if losses[-1] <= 1.01 * losses[best]:
        return Finding(question, "No sign of it", "good", "The held-out loss ends within 1% of its lowest.")
    detail = (
        f"The held-out loss was lowest at step {steps[best]:,.0f}: {shown(losses[best])}, and now {shown(losses[-1])}."
    )
    return Finding(question, "Possibly", "caution", detail)
