"""The summary of `rloom evaluate`, as tables and sentences. It is read as JSON has it, with None for NaN."""

from collections.abc import Mapping
from typing import Any

from rloom.runs.score_table import ALL_SETS, formatted, score_table, with_interval
from rloom.runs.terminal import say, show_table

Metrics = Mapping[str, Any]


def show(summary: Metrics) -> None:
    """Print the summary's tables, and a conclusion for each comparison."""
    for title, rows in score_tables(summary).items():
        show_table(rows, title)
    show_table([system_row(name, metrics) for name, metrics in summary["systems"].items()])
    if comparisons := summary["comparisons"]:
        show_table([_sides(metrics) | _shares(metrics) for metrics in comparisons])
        show_table([_sides(metrics) | _rates(metrics) for metrics in comparisons])
        say("Intervals are 95%. A tie counts half in the win rates.")
    for metrics in comparisons:
        say(conclusion(metrics), "bold")
    for name, own in summary.get("sets", {}).items():
        for metrics in own["comparisons"]:
            say(f"{name}: {conclusion(metrics)}")


def score_tables(summary: Metrics) -> dict[str, list[dict[str, str]]]:
    """Format the systems' rewards and pass rates. Several sets have a table each, by name, and one for all."""
    systems, shown = summary.get("systems", {}), summary.get("shown", {})
    if not any("reward" in metrics for metrics in systems.values()):
        return {}
    sets = {name: own["systems"] for name, own in summary.get("sets", {}).items()}
    return {
        title: score_table(columns, shown.get("rewards", ()), shown.get("passes", {}))
        for title, columns in (sets | {ALL_SETS if sets else "": systems}).items()
    }


def conclusion(metrics: Metrics) -> str:
    """Put the result of one comparison into sentences."""
    name, rival, verdict = metrics["system"], metrics["against"], metrics["verdict"]
    opening = f"By the {metrics['judged_by']}, "
    if verdict == "unknown":
        return f"{opening}{name} and {rival} could not be compared on any prompt."
    side = {"better": 1, "worse": -1, "within noise": 0}[verdict]
    finding = f"{name} is {verdict} than {rival}" if side else f"the difference between {name} and {rival} is {verdict}"
    sentences = [f"{opening}{finding}."]
    by_mean, by_length = _side(metrics, "reward_difference", 0), _side(metrics, "length_controlled_win_rate", 0.5)
    if by_mean not in (None, side):
        change = {1: "higher", -1: "lower"}.get(by_mean or 0, "within noise of the other's")
        sentences.append(f"But the mean reward of {name} is {change}.")
    if side and by_length is None:
        sentences.append("Their lengths overlap too little to rule length out as the cause.")
    elif side and by_length != side:
        sentences.append("At equal lengths that cannot be shown.")
    if metrics["undecided"]:
        sentences.append(f"Prompts without a verdict: {metrics['undecided']}.")
    return " ".join(sentences)


def system_row(name: str, metrics: Metrics) -> dict[str, str]:
    """Format one system's metrics as the cells of a table's row."""
    unit = "characters" if metrics["mean_tokens"] is None else "tokens"
    return {
        "system": name,
        "length": f"{metrics[f'mean_{unit}']:.1f} {unit}",
        "ended": formatted(metrics["ended"], ".0%"),
        "KL per sequence": with_interval(metrics, "kl_per_sequence", "z.2f"),
        "distinct-2": formatted(metrics["distinct_2"], ".2f"),
    }


def _side(metrics: Metrics, name: str, even: float) -> int | None:
    """Return 1 if the interval lies above `even`, -1 if below, 0 if it includes it, and None if there is none."""
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    return None if low is None or high is None else (low > even) - (high < even)


def _sides(metrics: Metrics) -> dict[str, str]:
    return {"system": metrics["system"], "against": metrics["against"], "by": metrics["judged_by"]}


def _shares(metrics: Metrics) -> dict[str, str]:
    return {"prompts": str(metrics["prompts"])} | {
        name: with_interval(metrics, name, ".0%") for name in ("win", "tie", "loss")
    }


def _rates(metrics: Metrics) -> dict[str, str]:
    return {
        "win rate": with_interval(metrics, "win_rate", ".1%"),
        "at equal length": with_interval(metrics, "length_controlled_win_rate", ".1%"),
        "reward gain": with_interval(metrics, "reward_difference", "z.3f"),
    }
