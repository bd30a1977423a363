"""The summary of `rloom evaluate`, as tables and sentences. It is read as JSON has it, with None for NaN."""

from collections.abc import Mapping
from typing import Any

from rloom.runs.terminal import say, show_table

Figures = Mapping[str, Any]


def show(summary: Figures) -> None:
    show_table([system_row(name, figures) for name, figures in summary["systems"].items()])
    if comparisons := summary["comparisons"]:
        show_table([_sides(figures) | _shares(figures) for figures in comparisons])
        show_table([_sides(figures) | _rates(figures) for figures in comparisons])
        say("Intervals are 95%. A tie counts half in the win rates.")
    for figures in comparisons:
        say(conclusion(figures), "bold")


def conclusion(figures: Figures) -> str:
    name, rival, verdict = figures["system"], figures["against"], figures["verdict"]
    opening = f"By the {figures['judged_by']}, "
    if verdict == "unknown":
        return f"{opening}{name} and {rival} could not be compared on any prompt."
    side = {"better": 1, "worse": -1, "within noise": 0}[verdict]
    finding = f"{name} is {verdict} than {rival}" if side else f"the difference between {name} and {rival} is {verdict}"
    sentences = [f"{opening}{finding}."]
    by_mean, by_length = _side(figures, "reward_difference", 0), _side(figures, "length_controlled_win_rate", 0.5)
    if by_mean not in (None, side):
        change = {1: "higher", -1: "lower"}.get(by_mean or 0, "within noise of the other's")
        sentences.append(f"But the mean reward of {name} is {change}.")
    if side and by_length is None:
        sentences.append("Their lengths overlap too little to rule length out as the cause.")
    elif side and by_length != side:
        sentences.append("At equal lengths that cannot be shown.")
    if figures["undecided"]:
        sentences.append(f"Prompts without a verdict: {figures['undecided']}.")
    return " ".join(sentences)


def _side(figures: Figures, name: str, even: float) -> int | None:
    low, high = figures.get(f"{name}_low"), figures.get(f"{name}_high")
    return None if low is None or high is None else (low > even) - (high < even)


def system_row(name: str, figures: Figures) -> dict[str, str]:
    unit = "characters" if figures["mean_tokens"] is None else "tokens"
    return {
        "system": name,
        "reward": _interval(figures, "reward", "z.3f"),
        "length": f"{figures[f'mean_{unit}']:.1f} {unit}",
        "ended": _number(figures["ended"], ".0%"),
        "KL per sequence": _interval(figures, "kl_per_sequence", "z.2f"),
        "distinct-2": _number(figures["distinct_2"], ".2f"),
    }


def _sides(figures: Figures) -> dict[str, str]:
    return {"system": figures["system"], "against": figures["against"], "by": figures["judged_by"]}


def _shares(figures: Figures) -> dict[str, str]:
    return {"prompts": str(figures["prompts"])} | {
        name: _interval(figures, name, ".0%") for name in ("win", "tie", "loss")
    }


def _rates(figures: Figures) -> dict[str, str]:
    return {
        "win rate": _interval(figures, "win_rate", ".1%"),
        "at equal length": _interval(figures, "length_controlled_win_rate", ".1%"),
        "reward gain": _interval(figures, "reward_difference", "z.3f"),
    }


def _interval(figures: Figures, name: str, form: str) -> str:
    value, low, high = (_number(figures.get(name + ending), form) for ending in ("", "_low", "_high"))
    return value if low == "-" else f"{value} ({low} to {high})"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
