"""The pages of the jobs whose result is a file of rows: `score`, `sample`, and a pipeline's `prepare`."""

import math
from collections.abc import Callable, Sequence

from rloom.report import curves, reward
from rloom.report.cards import cards_of, how_many, text_of, turns_of
from rloom.report.page import Card, Chart, Figure, Finding, Gallery, Passage, Section, Series, figures, shown
from rloom.report.run import Row, Run, listed, mapping, number

_BY_REWARD = ("In order", "Highest reward", "Lowest reward")


def score_sections(run: Run) -> list[Section]:
    rows, summary = _rows(run), run.summary
    findings, tiles = reward.agreement(summary, "Do the scores agree with the labels?", "pairs")
    tiles += figures(
        Figure(
            "Mean reward", shown(number(summary.get("reward"))), f"spread {shown(number(summary.get('reward_std')))}"
        ),
        _count(run, "responses", "Responses"),
        _count(run, "unscored", "Unscored"),
    )

    def card(row: Row) -> Card:
        rewards = _rewards(row)
        known = [value for value in rewards if math.isfinite(value)] or [math.nan]
        heading = ("Rewards " if len(rewards) > 1 else "Reward ") + ", ".join(map(shown, rewards))
        return Card(heading, "", _columns(row, ("reward", "rewards")), (0, -max(known), min(known)))

    spread = curves.histogram("Rewards", "reward", {"responses": [value for row in rows for value in _rewards(row)]})
    charts = [spread, reward.calibration(listed(summary.get("calibration")))]
    return [Section("Overview", charts, findings=findings, figures=tiles), _section(run, rows, card, _BY_REWARD)]


def sample_sections(run: Run) -> list[Section]:
    rows, curve = _rows(run), [number(value) for value in mapping(run.summary.get("best_of_n")).values()]
    findings = []
    if len(curve) > 1:
        detail = f"One candidate has a mean reward of {shown(curve[0])}, and the best of {len(curve)} has "
        detail += f"{shown(curve[-1])}. The best of {len(curve) // 2} would have {shown(curve[len(curve) // 2 - 1])}."
        findings = [Finding("What does choosing gain?", f"{shown(curve[-1] - curve[0])} in reward", "plain", detail)]
    tiles = figures(
        Figure("Reward of those kept", shown(number(run.summary.get("reward")))),
        *(_count(run, name, name.capitalize()) for name in ("prompts", "candidates", "kept")),
        _count(run, "kept_cut_off", "Kept, but did not end"),
    )

    def card(row: Row) -> Card:
        score, facts = number(row.get("reward")), "did not end" * (row.get("ended") is False)
        passage = Passage(
            text_of(row.get("completion")), facts, f"reward {shown(score)}", turns=turns_of(row.get("completion"))
        )
        return Card(f"Row {row.get('row', '?')}", text_of(row.get("prompt")), [passage], (0, -score, score))

    sized = [
        (len(row["completion"]), number(row.get("reward"))) for row in rows if isinstance(row.get("completion"), str)
    ]
    charts = [
        Chart("Best of N", "N", "expected reward", [Series("expected", range(1, len(curve) + 1), curve, "points")]),
        curves.histogram("Rewards of those kept", "reward", {"kept": [number(row.get("reward")) for row in rows]}),
        Chart("Reward against length", "characters", "reward", [curves.dots("kept", sized)]),
    ]
    return [Section("Overview", charts, findings=findings, figures=tiles), _section(run, rows, card, _BY_REWARD)]


def prepare_sections(run: Run) -> list[Section]:
    tiles = figures(_count(run, "rows_read", "Rows read"), _count(run, "rows_written", "Rows written"))
    return [Section("Overview", [], figures=tiles), _section(run, _rows(run), lambda row: Card("", "", _columns(row)))]


def _rows(run: Run) -> list[Row]:
    return run.log("results.jsonl").sample_rows()


def _rewards(row: Row) -> list[float]:
    """Return a row's rewards. They are its last column, since the data may have had a column of the other name."""
    name = next((name for name in reversed(row) if name in ("reward", "rewards")), "reward")
    return [*map(number, listed(row[name]))] if name == "rewards" else [number(row.get(name))]


def _columns(row: Row, left_out: Sequence[str] = ()) -> list[Passage]:
    """Make a passage of each column. A list of texts has a passage for each text."""
    passages = []
    for name, value in row.items():
        if listed(value) and all(isinstance(text, str) for text in value):
            passages += [Passage(text_of(text), label=f"{name} {position}") for position, text in enumerate(value, 1)]
        elif name not in left_out:
            passages.append(Passage(text_of(value), label=name))
    return passages


def _count(run: Run, name: str, label: str) -> Figure:
    return Figure(label, shown(number(run.summary.get(name)), ",.0f"))


def _section(run: Run, rows: Sequence[Row], card: Callable[[Row], Card], orders: Sequence[str] = ()) -> Section:
    cards = cards_of(rows, card)
    caption = how_many(cards, len(rows), "rows", run.log("results.jsonl"))
    return Section("Rows", [Gallery(cards, caption, orders)], "None are written yet.")
