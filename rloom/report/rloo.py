"""The page of an RLOO run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rloom.report import curves, training
from rloom.report.cards import cards_of, how_many, text_of
from rloom.report.log import Row, evenly, mapping, number
from rloom.report.page import Card, Chart, Gallery, Passage, Section, Series, Tone, figures, shown
from rloom.report.rloo_findings import is_gaming, is_learning, judges
from rloom.report.run import Run

LENGTH, KL = "completions/mean_length", "kl_per_sequence"
_CHARTED = ("reward", KL, "entropy", LENGTH, "completions/clipped_ratio", "frac_reward_zero_std", "grad_norm", "beta")

Answers = tuple[Sequence[Row], Sequence[Row]]  # to one prompt, early and late


def sections(run: Run) -> list[Section]:
    log, step = run.log("eval_completions.jsonl"), run.last_evaluation()
    groups, held_out = _groups(run), _matched(log.of_step(0), log.of_step(step)) if step else []
    tiles = figures(
        curves.trend(run, "reward", "Reward"),
        training.held_out(run, "eval_reward", "Held-out reward"),
        *(training.held_out(run, metric, f"Judge: {name}") for name, metric in judges(run).items()),
        curves.trend(run, KL, "KL per completion"),
        curves.trend(run, "entropy", "Entropy"),
        curves.trend(run, LENGTH, "Length in tokens"),
        training.duration(run),
    )
    reward = curves.over_steps(run, "reward", "Reward", "reward, before the KL penalty", marks=training.marks(run))
    findings = [is_learning(run, held_out), is_gaming(run, len(held_out))]
    charts = [reward, _judges(run), _reward_against_kl(run)]
    return [
        Section("Overview", charts, findings=findings, figures=tiles),
        training.warnings(run),
        Section("Curves", _curves(run)),
        _start_and_end(run, held_out, groups),
        Section("Groups", [_gallery_of_groups(run, groups)], "None are logged yet, or `num_logged_groups` is 0."),
        *training.closing_sections(run, [*_CHARTED, *(name.removeprefix("eval_") for name in judges(run).values())]),
    ]


def _judges(run: Run) -> Chart:
    each = (curves.evaluations(run.curve(own), name, at) for at, (name, own) in enumerate(judges(run).items(), 2))
    series = [own for both in each for own in both]
    caption = "Never trained on. They should rise with the reward."
    return Chart("Judges", "step", "mean score on held-out prompts", series, caption, names_series=True)


def _reward_against_kl(run: Run) -> Chart:
    series = []
    for colour, (label, prefix) in enumerate((("training", ""), ("held-out", "eval_"))):
        kl, reward = run.curve(prefix + KL), run.curve(f"{prefix}reward")
        steps, at_kl, at_reward = np.intersect1d(kl.steps, reward.steps, return_indices=True)
        x, y, kept = kl.values[at_kl], reward.values[at_reward], evenly(range(len(steps)), curves.BUCKETS)
        notes = [f"step {step:,.0f}" for step in steps[kept]]
        few = len(steps) < (curves.MANY_EVALUATIONS if prefix else 8)
        series.append(Series(label, x[kept], y[kept], "points" if few else "dots", colour, notes=notes))
        if not few:
            parts = np.array_split(np.arange(len(steps)), min(20, int(1.5 * math.sqrt(len(steps)))))
            means = np.array([(x[own].mean(), y[own].mean()) for own in parts])
            series.append(Series(label, means[:, 0], means[:, 1], "line", colour))
    caption = "Where this runs flat, the policy drifts for nothing."
    return Chart("Reward against KL", "KL per completion", "reward", series, caption)


def _curves(run: Run) -> list[Chart]:
    names = [name for name in run.metric_names if name.startswith("rewards/") and name.endswith("/mean")]
    labels = {name: name.removeprefix("rewards/").removesuffix("/mean") for name in names}
    each = [own for at, name in enumerate(names) for own in curves.lines(run.curve(name), labels[name], at)]
    beta = run.curve("beta")
    return [
        curves.over_steps(run, KL, "KL from the reference", "nats per completion"),
        curves.over_steps(run, "entropy", "Entropy", "nats per token"),
        curves.over_steps(run, LENGTH, "Length", "tokens"),
        curves.over_steps(run, "completions/clipped_ratio", "Completions that did not end", "share"),
        curves.over_steps(run, "grad_norm", "Gradient norm", "before clipping"),
        Chart(
            "Groups with no reward spread",
            "step",
            "share",
            curves.lines(run.curve("frac_reward_zero_std"), "training"),
            percent="y",
        ),
        Chart("Each reward", "step", "mean, as it came", each if len(names) > 1 else []),
        Chart("Beta", "step", "KL coefficient", curves.lines(beta, "training") if len(set(beta.values)) > 1 else []),
    ]


def _groups(run: Run) -> list[Sequence[Row]]:
    runs = run.log("completions.jsonl").some_runs(lambda row: (row.get("step"), _prompt(row)))
    # With few prompts, a step may have the same one twice in a row.
    size = int(max(0, number(run.config.get("num_generations"))))
    return [rows[at : at + (size or len(rows))] for rows in runs for at in range(0, len(rows), size or len(rows))]


def _prompt(row: Row) -> str:
    return repr((row.get("row"), row.get("prompt")))


def _matched(early: Sequence[Row], late: Sequence[Row]) -> list[Answers]:
    both: dict[str, tuple[list[Row], list[Row]]] = {}
    for side, rows in enumerate((early, late)):
        for row in rows:
            both.setdefault(_prompt(row), ([], []))[side].append(row)
    return [answers for answers in both.values() if all(answers)]


def _start_and_end(run: Run, held_out: Sequence[Answers], groups: Sequence[Sequence[Row]]) -> Section:
    source = "Held-out prompts, answered with the same random numbers."
    if not (answers := held_out):
        again = run.log("final_completions.jsonl").of_step(run.last_step)
        answers = _matched(run.log("completions.jsonl").of_step(1), again) if again else []
        source = (
            "The first step's prompts, answered again with the same random numbers. The policy has trained on them."
        )
    if not answers:
        early = [group[0] for group in groups if number(group[0].get("step")) <= run.last_step / 2]
        answers = _matched(early, [group[0] for group in reversed(groups[len(early) :])])
        source = "Training prompts that came up in both halves of the run."

    slight = np.nan_to_num(run.curve("reward_std").values[:1]).sum() / 10  # a change that deserves no colour

    def card(both: Answers) -> Card:
        before, after = both[0][0], both[1][0]
        gain = number(after.get("reward")) - number(before.get("reward"))
        passages = [
            _passage(before, f"Step {before.get('step')}"),
            _passage(after, f"Step {after.get('step')}", _tone(gain * (abs(gain) > slight))),
        ]
        return Card(f"Row {after.get('row', '?')}", text_of(after.get("prompt")), passages, (0, -gain, gain))

    cards = cards_of(answers, card)
    caption = f"{source} {how_many(cards, len(answers), 'prompts')}"
    gallery = Gallery(cards, caption, ("In order", "Largest gain", "Largest loss"), side_by_side=True)
    otherwise = "No prompt has been answered twice yet. With `eval_dataset_size` and `eval_steps`, some are as it goes."
    return Section("Start and end", [gallery], otherwise)


def _gallery_of_groups(run: Run, groups: Sequence[Sequence[Row]]) -> Gallery:
    def card(group: Sequence[Row]) -> Card:
        def advantage(row: Row) -> float:
            return float(np.nan_to_num(number(row.get("advantage"))))

        rows, step = sorted(group, key=advantage, reverse=True), number(group[0].get("step"))
        passages = [_passage(row, f"advantage {shown(advantage(row), '+z.3f')}", _tone(advantage(row))) for row in rows]
        rewards = [value for row in rows if math.isfinite(value := number(row.get("reward")))] or [math.nan]
        ranks = (-step, step, advantage(rows[-1]) - advantage(rows[0]), -max(rewards), min(rewards))
        heading = f"Step {shown(step, '.0f')}, row {rows[0].get('row', '?')}"
        return Card(heading, text_of(rows[0].get("prompt")), passages, ranks)

    cards = cards_of(groups, card)
    caption = "A positive advantage makes a completion likelier. It compares rewards after the KL penalty. "
    caption += how_many(cards, len(groups), "logged groups", run.log("completions.jsonl"))
    orders = ("Latest first", "Earliest first", "Widest spread", "Highest reward", "Lowest reward")
    return Gallery(cards, caption, orders)


def _passage(row: Row, label: str, tone: Tone = "plain") -> Passage:
    rewards: dict[str, Any] = mapping(row.get("rewards"))
    parts = [("reward", row.get("reward")), *(rewards.items() if len(rewards) > 1 else ())]
    parts += [("KL", row["kl"])] if "kl" in row else []
    parts += [(f"judge {name}", score) for name, score in mapping(row.get("judges")).items()]
    facts = [f"{name} {shown(number(value))}" for name, value in parts]
    facts += ["did not end"] * (row.get("ended") is False)
    return Passage(text_of(row.get("completion")), " · ".join(facts), label, tone)


def _tone(gain: float) -> Tone:
    return "good" if gain > 0 else "bad" if gain < 0 else "plain"
