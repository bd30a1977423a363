"""The page of a reward model, and the parts of it that `rloom score` has too when its rows are labelled."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rloom.algorithms.preferences.pairs import Pairs, calibration_curve, worst_gap
from rloom.records import Ranking
from rloom.report import curves, training
from rloom.report.cards import text_of
from rloom.report.page import Card, Chart, Figure, Finding, Gallery, Passage, Section, Series, Table, figures, shown
from rloom.report.run import Row, Run, listed, number

_MOST_MISTAKES = 50


class _Scored(NamedTuple):
    """A held-out row."""

    labels: list[float]
    scores: list[float]
    line: Row


def sections(run: Run) -> list[Section]:
    """Lay out the page: the accuracy, the calibration, the held-out scores and the worst mistakes."""
    step = run.last_evaluation(number(run.summary.get("final_step")))  # of the weights in final/, if they are earlier
    evaluation = next((row for row in reversed(run.metrics) if row["step"] == step), {})
    measured = {name.removeprefix("eval_"): value for name, value in evaluation.items() if name.startswith("eval_")}
    rows = _scored(run.log("eval_scores.jsonl").of_step(step))
    findings, tiles = agreement(measured, training.LEARNING, "held-out pairs")
    tiles += figures(curves.trend(run, "accuracy", "Training accuracy", ".1%"), training.duration(run))
    charts = [accuracy_chart(run, "accuracy"), calibration(calibration_curve(_gaps(rows)) if rows else [])]
    return [
        Section("Overview", charts, findings=findings or [by_training(run)], figures=tiles),
        training.warnings(run),
        *held_out_sections(run, step, _sets(measured)),
        Section("Curves", [curves.over_steps(run, name, name.capitalize(), "") for name in ("loss", "margin")]),
        *training.closing_sections(run, ["accuracy", "accuracy_low", "accuracy_high", "loss", "margin"]),
    ]


def held_out_sections(run: Run, step: int, *tables: Table) -> list[Section]:
    """Lay out the held-out responses' scores at an evaluation, and its worst mistakes."""
    rows = _scored(run.log("eval_scores.jsonl").of_step(step))
    none = "No held-out rows have been scored. `eval_dataset_size` or `eval_dataset_name` gives the job some."
    return [
        Section("Scores", [*_score_charts(rows), *tables], none),
        Section("Worst mistakes", [_mistakes(rows, step)], "No held-out pair is in the wrong order." * bool(rows)),
    ]


def agreement(measured: Mapping[str, Any], question: str, pairs: str) -> tuple[list[Finding], list[Figure]]:
    """Return the findings and tiles on how well scores agree with labels."""
    names = ("accuracy", "accuracy_low", "accuracy_high", "longer_wins_accuracy", "length_correlation", "ece", "pairs")
    accuracy, low, high, longer, correlation, ece, count = (number(measured.get(name)) for name in names)
    if math.isnan(accuracy):
        return [], []
    interval = f"{shown(low, '.1%')} to {shown(high, '.1%')}"
    detail = f"It orders {accuracy:.1%} of {shown(count, ',.0f')} {pairs} rightly ({interval}), where chance gives 50%."
    ranks = training.verdict(int(low > 0.5) - int(high < 0.5), detail, question)
    # A liking for the shorter response is as much a matter of length as one for the longer.
    rule, by_length = ("longer", longer) if longer >= 0.5 else ("shorter", 1 - longer)
    detail = f"Always preferring the {rule} response gets {shown(by_length, '.1%')}."
    detail += f" The correlation of score and length is {correlation:z.2f}." if math.isfinite(correlation) else ""
    beyond = Finding("Is it more than length?", "Yes", "good", detail)
    if not low > by_length:
        beyond = Finding(beyond.question, "Not clearly", "caution", detail)
    tiles = figures(
        Figure("Accuracy", f"{accuracy:.1%}", interval),
        Figure("Longer wins", shown(longer, ".1%"), "the accuracy of length alone"),
        Figure("Calibration error", shown(ece, ".3f"), "ECE"),
        Figure("Margin", shown(number(measured.get("margin"))), "better minus worse"),
    )
    return [ranks, beyond], tiles


def calibration(bins: Sequence[Any]) -> Chart:
    """Chart the observed against the predicted win rate of each bin."""
    x, y, counts = ([number(bucket[name]) for bucket in bins] for name in ("predicted", "observed", "count"))
    observed = Series("observed", x, y, "points", notes=[f"{n:,.0f} pairs" for n in counts], counts=counts)
    series = [Series("calibrated", [0, 1], [0, 1], "guide"), observed]
    caption = "Larger points hold more pairs. A curve that is flatter than the diagonal means overconfidence."
    return Chart("Calibration", "chance that the scores give", "how often it came true", series, caption, percent="xy")


def by_training(run: Run) -> Finding:
    """Answer whether a run without held-out scores is learning."""
    moved = curves.change(run.curve("loss").values)
    if math.isnan(moved.margin):
        return training.too_early(run)
    return training.verdict(-moved.side, f"Nothing held out has been scored. The training loss went {moved}.")


def accuracy_chart(run: Run, metric: str) -> Chart:
    """Chart the share of pairs in the right order, with the held-out intervals."""
    (steps, values), low, high = (run.curve(f"eval_{metric}{ending}") for ending in ("", "_low", "_high"))
    kept = curves.thinned(values)
    interval = (low.values[kept], high.values[kept]) if len(low.values) == len(high.values) == len(values) else None
    series = [
        *curves.lines(run.curve(metric), "training"),
        Series("held-out", steps[kept], values[kept], "points", 1, interval),
        Series("chance", [0, run.last_step], [0.5, 0.5], "guide"),
    ]
    return Chart("Accuracy", "step", "pairs in the right order", series, "", training.marks(run), "y")


def _scored(lines: Sequence[Row]) -> list[_Scored]:
    rows = []
    for line in lines:
        labels, scores = ([*map(number, listed(line.get(name)))] for name in ("labels", "scores"))
        if len(labels) == len(scores) and len(set(labels)) > 1 and math.isfinite(sum(labels + scores)):
            rows.append(_Scored(labels, scores, line))
    return rows


def _gaps(rows: Sequence[_Scored]) -> Any:
    pairs, scores = Pairs.of(Ranking((), row.labels) for row in rows), np.concatenate([row.scores for row in rows])
    return scores[pairs.better] - scores[pairs.worse]


def _score_charts(rows: Sequence[_Scored]) -> list[Chart]:
    if not rows:
        return []
    scores: dict[str, list[float]] = {"chosen": [], "rejected": [], "in between": []}
    sized: dict[str, list[tuple[float, float]]] = {side: [] for side in scores}
    for row in rows:
        lengths = listed(row.line.get("lengths"))
        for index, (label, score) in enumerate(zip(row.labels, row.scores, strict=True)):
            scores[_side(label, row)].append(score)
            sized[_side(label, row)] += [(number(length), score) for length in lengths[index : index + 1]]
    dots = [curves.dots(side, pairs, colour) for colour, (side, pairs) in enumerate(sized.items())]
    return [
        curves.histogram("Scores", "score", scores, f"Of {len(rows):,} held-out rows."),
        curves.histogram("Margins", "better minus worse", {"pairs": _gaps(rows)}, "Pairs below 0 are mistakes."),
        Chart("Score against length", "tokens", "score", dots, "A slope means that length moves the score."),
    ]


def _side(label: float, row: _Scored) -> str:
    return "chosen" if label == max(row.labels) else "rejected" if label == min(row.labels) else "in between"


def _sets(measured: Mapping[str, Any]) -> Table:
    names = [name.removesuffix("_longer_wins_accuracy") for name in measured if name.endswith("_longer_wins_accuracy")]
    forms = {"pairs": ",.0f", "accuracy": ".1%", "accuracy_low": ".1%", "accuracy_high": ".1%", "ece": ".3f"}
    rows = [
        [name, *(shown(number(measured.get(f"{name}_{metric}")), forms[metric]) for metric in forms)] for name in names
    ]
    return Table("By held-out set", ["Set", "Pairs", "Accuracy", "From", "To", "ECE"], rows)


def _mistakes(rows: Sequence[_Scored], step: int) -> Gallery:
    gaps = ((worst_gap(row.labels, row.scores), row) for row in rows)
    wrong = sorted((entry for entry in gaps if entry[0] < 0), key=lambda entry: entry[0])
    cards = []
    for gap, row in wrong[:_MOST_MISTAKES]:
        texts = listed(row.line.get("responses")) + ["(The run did not store this text.)"] * len(row.labels)
        passages = [
            Passage(text_of(text), f"score {shown(score)}", _side(label, row))
            for label, score, text in sorted(zip(row.labels, row.scores, texts, strict=False), key=lambda e: -e[0])
        ]
        heading = f"Wrong by {shown(-gap)} · {row.line.get('origin')}"
        cards.append(Card(heading, text_of(row.line.get("prompt")), passages))
    caption = f"At step {step:,}, {len(wrong):,} of {len(rows):,} held-out rows have a pair in the wrong order. "
    caption += f"These are the {len(cards)} worst. A confident mistake is often a wrong label."
    return Gallery(cards, caption, side_by_side=True)
