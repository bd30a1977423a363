"""The page of `rloom evaluate`."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rloom.evaluation.display import conclusion, score_tables, system_row
from rloom.report import curves
from rloom.report.cards import cards_of, how_many, text_of, turns_of
from rloom.report.page import (
    Card,
    Cell,
    Chart,
    Figure,
    Finding,
    Gallery,
    Passage,
    Section,
    Series,
    Table,
    Tone,
    figures,
    shown,
)
from rloom.report.run import Row, Run, listed, mapping, number
from rloom.report.scores import pass_chart, scores_table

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
    tiles = [tile for tiles in zip(*(_tiles(run, name) for name in systems), strict=True) for tile in tiles]
    tables = [scores_table(title or "Rewards", cells) for title, cells in score_tables(run.summary).items()]
    described = [system_row(name, metrics) for name, metrics in systems.items()]
    table = Table(
        "", [key[0].upper() + key[1:] for row in described[:1] for key in row], [[*row.values()] for row in described]
    )
    scores = {name: [number(score) for row in rows for score in _samples(row, name, "score")] for name in names}
    lengths = {
        name: [len(text) for row in rows for text in _samples(row, name, "output") if isinstance(text, str)]
        for name in names
    }
    spreads = [curves.histogram("Scores", "score", scores), curves.histogram("Lengths", "characters", lengths)]
    waiting = "" if systems else "The win rates come once the run has finished."
    overview: list[Chart | Table] = [*_pass_charts(run), *matrices, _win_rates(comparisons, len(kinds) > 1)]
    return [
        Section("Overview", overview, waiting, False, findings, figures(*tiles)),
        Section("Systems", [*tables, table, *spreads]),
        Section("Sets", [_by_set(run)]),
        Section("Answers", [_answers(run, names, rows)], "They come with the last pass, which is the baseline's."),
    ]


def _samples(row: Row, system: str, column: str) -> list[Any]:
    """Return the outputs or the scores of all of a system's answers in a row of the results."""
    return listed(row.get(f"{system}_{column}s")) or [row.get(f"{system}_{column}")]


def _passes(run: Run) -> Row:
    return mapping(mapping(run.summary.get("shown")).get("passes"))


def _tiles(run: Run, system: str) -> list[Figure]:
    """Make a system's tiles: each reward by name, the total, and pass@n."""
    metrics, rewards = run.summary["systems"][system], listed(mapping(run.summary.get("shown")).get("rewards"))
    lines = [(name, f"rewards/{name}/mean", "") for name in rewards]
    lines.append(("Total reward" if rewards else "Reward", "reward", ""))
    if (samples := run.config.get("num_generations", 1)) != 1:
        lines += [
            (f"{label}pass@{samples}", f"{prefix}pass@{samples}", ".1%") for prefix, label in _passes(run).items()
        ]
    return [
        Figure(f"{label}: {system}", shown(number(metrics.get(name)), form), _interval(metrics, name, form))
        for label, name, form in lines
    ]


def _pass_charts(run: Run) -> list[Chart]:
    systems = mapping(run.summary.get("systems"))
    return [pass_chart(f"{label}pass@k", systems, prefix) for prefix, label in _passes(run).items()]


def _by_set(run: Run) -> Table:
    rows: list[list[str | Cell]] = []
    for name, own in mapping(run.summary.get("sets")).items():
        for comparison in listed(mapping(own).get("comparisons")):
            rate, low, high = (number(comparison[f"win_rate{end}"]) for end in ("", "_low", "_high"))
            rows.append([name, "-" if math.isnan(rate) else _cell(rate, low, high), conclusion(comparison)])
    return Table("", ["Set", "Win rate", "Finding"], rows)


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
        samples = {name: [*map(number, _samples(row, name, "score"))] for name in names}
        scores = {name: fmean([*filter(math.isfinite, own)] or [math.nan]) for name, own in samples.items()}
        known = [score for score in scores.values() if not math.isnan(score)] or [math.nan]
        passages = [
            Passage(
                text_of(text),
                _facts(samples[name], score),
                name,
                "good" if min(known) < score == max(known) else "plain",
                turns_of(mapping(next(iter(listed(row.get(f"{name}_episodes"))), None)).get("messages")),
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


def _facts(scores: Sequence[float], mean: float) -> str:
    return f"score {shown(scores[0])}" + f" · the first of {len(scores)}, whose mean is {shown(mean)}" * (
        len(scores) > 1
    )
