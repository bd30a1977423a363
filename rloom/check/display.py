"""The output of `rloom check`."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from rich.text import Text

from rloom.check.inputs import JobInputs, ModelInput
from rloom.check.rewards import RewardTrial
from rloom.data.cells import VERL_GOLD
from rloom.data.rows import RowCounts
from rloom.runs.terminal import console, printable, say, show_table

_PERCENTILES = {"min": 0, "10%": 10, "median": 50, "90%": 90, "99%": 99, "max": 100}
_FILES_SHOWN = 20
_LONGEST_SPAN = 4000  # characters


def show(inputs: JobInputs, trials: Sequence[RewardTrial], warnings: Iterable[str]) -> None:
    for name, row_counts in inputs.row_counts.items():
        _show_data(name, row_counts, hands_on_columns=bool(inputs.prompts), is_prepared=inputs.is_prepared)
    if lengths := {name: values for name, values in inputs.lengths.items() if len(values)}:
        say("\nLengths in tokens", "bold")
        show_table([{"": name} | _percentiles(values) for name, values in lengths.items()])
    if inputs.first_rows:
        marked = any(learned for row in inputs.first_rows for _, learned in row.spans)
        say("\nThe first rows" + ", with what is learned between ⟦ and ⟧" * marked, "bold")
    for row in inputs.first_rows:
        _show_input(row)
    if trials:
        say("\nReward functions", "bold")
        show_table(list(map(_trial_row, trials)))
    say("")
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")


def _show_data(name: str, counts: RowCounts, hands_on_columns: bool, is_prepared: bool) -> None:
    fate = "used" if is_prepared else "readable"
    say(f"\nThe {name} data: {counts.read} rows, {counts.read - counts.skipped.total()} {fate}", "bold")
    for file in counts.files[:_FILES_SHOWN]:
        say(f"  {file.name}: {file.rows} rows as {file.layout}, from {', '.join(file.columns)}")
        if file.other_columns:
            fate = "Columns for reward functions" if hands_on_columns else "Columns not read"
            say(f"    {fate}: {', '.join(file.other_columns)}")
    if len(counts.files) > _FILES_SHOWN:
        say(f"  ... and {len(counts.files) - _FILES_SHOWN} more files")
    if counts.implied_columns:
        say(f"  Reward functions get `{VERL_GOLD}` as `answer`.")
    columns = {column for file in counts.files for column in file.other_columns}
    for heading, entries in {
        "Files not read": counts.files_not_read[:_FILES_SHOWN] + ["..."] * (len(counts.files_not_read) > _FILES_SHOWN),
        "Keys of messages that only a chat template may read": [k for k in counts.columns_not_read if k not in columns],
        "Rows skipped": [f"{count} {reason}" for reason, count in (+counts.skipped).items() if reason != "held_out"],
        "Rows held out for evaluation": [str(held_out)] if (held_out := counts.skipped["held_out"]) else [],
        "Rows that lose a part": [f"{count} {kind}" for kind, count in counts.parts_dropped.items()],
    }.items():
        if entries:
            say(f"  {heading}: {', '.join(entries)}")


def _percentiles(lengths: Sequence[int]) -> dict[str, str]:
    values = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return {name: f"{value:,.0f}" for name, value in zip(_PERCENTILES, values, strict=True)}


def _show_input(row: ModelInput) -> None:
    say(f"\n--- {row.title}", "cyan")
    text = Text()
    for span, learned in row.spans:
        if (cut := len(span) - _LONGEST_SPAN) > 0:
            span = f"{span[: _LONGEST_SPAN // 2]} [... {cut:,} characters ...] {span[-_LONGEST_SPAN // 2 :]}"
        text.append(printable(f"⟦{span}⟧" if learned else span), "green" if learned else None)
    console.print(text, soft_wrap=True)


def _trial_row(trial: RewardTrial) -> dict[str, str]:
    gold, blank = ("None" if math.isnan(score) else f"{score:.3g}" for score in (trial.gold, trial.blank))
    return {
        "function": trial.name,
        "gold answer": gold if trial.gold_source else "",
        "blank": blank,
        "gold answers from": "the data has none" if trial.gold_source is None else trial.gold_source,
    }
