"""The page of `rloom evaluate`."""

import math
from collections.abc import Sequence

from rloom.evaluation.display import conclusion, system_row
from rloom.report import curves
from rloom.report.cards import cards_of, how_many, text_of
from rloom.report.page import Card, Cell, Chart, Figure, Finding, Gallery, Passage, Section, Series, Table, Tone, shown
from rloom.report.run import Row, Run, listed, mapping, number

_VERDICTS: dict[str, tuple[str, Tone]] = {
    "better": ("Yes", "good"),
    "worse": ("No, it is worse", "bad"),
    "within noise": ("Within noise", "caution"),
    "unknown": ("Unknown", "plain"),
}


def sections(run: Run) -> list[Section]:
    """Lay out the page: the win rates, each system's metrics, and the answers side by side."""
    rows = run.log("results.jsonl").sample_rows()
    systems, main = mapping(run.summary.get("systems")), listed(run.summary.get("comparisons"))
    names = list(systems) or [key.removesuffix("_output") for row in rows[:1] for key in row if key.endswith("_output")]
    comparisons = main + listed(run.summary.get("other_comparisons"))
    kinds = dict.fromkeys(comparison["judged_by"] for comparison in comparisons)
    matrices = [_matrix(names, [entry for entry in comparisons if entry["judged_by"] == kind], kind) for kind in kinds]
    findings = [
        Finding(
            f"Is {comparison['system']} better than {comparison['against']}?",
            *_VERDICTS[comparison["verdict"]],
            conclusion(comparison),
        )
        for comparison in main
    ]
    tiles = [
        Figure(f"Reward: {name}", shown(number(metrics["reward"])), _interval(metrics, "reward"))
        for name, metrics in systems.items()
        if "reward" in metrics
    ]
    described = [system_row(name, metrics) for name, metrics in systems.items()]
    table = Table(
        "", [key[0].upper() + key[1:] for row in described[:1] for key in row], [[*row.values()] for row in described]
    )
    scores = {name: [number(row.get(f"{name}_score")) for row in rows] for name in names}
    lengths = {
        name: [len(text) for row in rows if isinstance(text := row.get(f"{name}_output"), str)] for name in names
    }
    spreads = [curves.histogram("Scores", "score", scores), curves.histogram("Lengths", "characters", lengths)]
    waiting = "" if systems else "The win rates come once the run has finished."
    return [
        Section("Overview", [*matrices, _win_rates(comparisons, len(kinds) > 1)], waiting, False, findings, tiles),
        Section("Systems", [table, *spreads]),
        Section("Answers", [_answers(run, names, rows)], "They come with the last pass, which is the baseline's."),
    ]


def _interval(metrics: Row, name: str, form: str = "") -> str:
    low, high = (number(metrics.get(f"{name}_{end}")) for end in ("low", "high"))
    return "" if math.isnan(low) else f"{shown(low, form)} to {shown(high, form)}"


def _matrix(names: Sequence[str], comparisons: Sequence[Row], judged_by: str) -> Table:
    cells: dict[tuple[str, str], Cell] = {}
    for comparison in comparisons:
        rate, low, high = (number(comparison[f"win_rate{end}"]) for end in ("", "_low", "_high"))
        if not math.isnan(rate):
            cells[comparison["system"], comparison["against"]] = _cell(rate, low, high)
            cells[comparison["against"], comparison["system"]] = _cell(1 - rate, 1 - high, 1 - low)
    rows: list[list[str | Cell]] = [[name, *(cells.get((name, rival), "-") for rival in names)] for name in names]
    caption = "How often the row beats the column, with its 95% interval. A tie counts half. Colour means beyond noise."
    return Table(f"Win rates by the {judged_by}", ["", *names], rows, caption)


def _cell(rate: float, low: float, high: float) -> Cell:
    return Cell(f"{rate:.1%}", f"{low:.1%} to {high:.1%}", "good" if low > 0.5 else "bad" if high < 0.5 else "plain")


def _win_rates(comparisons: Sequence[Row], show_judged_by: bool) -> Chart:
    series = [Series("even", [0.5, 0.5], [-0.5, len(comparisons) - 0.5], "guide")]
    for colour, (label, name) in enumerate(
        (("win rate", "win_rate"), ("at equal length", "length_controlled_win_rate"))
    ):
        x, low, high = ([number(comparison[name + end]) for comparison in comparisons] for end in ("", "_low", "_high"))
        series.append(
            Series(label, x, [index + (colour - 0.5) / 4 for index in range(len(x))], "range", colour, (low, high))
        )
    rows = [
        f"{comparison['system']} vs {comparison['against']}" + f" ({comparison['judged_by']})" * show_judged_by
        for comparison in comparisons
    ]
    return Chart("Win rates and length", "win rate", "", series, percent="x", rows=rows)


def _answers(run: Run, names: Sequence[str], rows: Sequence[Row]) -> Gallery:
    def card(row: Row) -> Card:
        scores = {name: number(row.get(f"{name}_score")) for name in names}
        known = [score for score in scores.values() if not math.isnan(score)] or [math.nan]
        passages = [
            Passage(
                text_of(text), f"score {shown(score)}", name, "good" if min(known) < score == max(known) else "plain"
            )
            for name, score in scores.items()
            if (text := row.get(f"{name}_output")) is not None
        ]
        baseline, *others = scores.values()
        ranks = [0, *(sign * (score - baseline) for score in others for sign in (-1, 1))]
        return Card(f"Row {row.get('row', '?')}", text_of(row.get("prompt")), passages, ranks)

    cards = cards_of(rows if names else [], card)
    orders = ["In order", *(f"{name} {way} {names[0]}" for name in names[1:] for way in ("most above", "most below"))]
    caption = "The highest score is marked. " + how_many(cards, len(rows), "prompts", run.log("results.jsonl"))
    return Gallery(cards, caption, orders, side_by_side=True)
