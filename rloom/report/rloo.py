"""The page of an RL run, which answers whether it is learning and whether it is gaming its reward."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rloom.report import curves, training
from rloom.report.cards import cards_of, how_many, text_of, turns_of
from rloom.report.page import Card, Chart, Finding, Gallery, Passage, Section, Series, Tone, figures, shown
from rloom.report.run import Row, Run, evenly, mapping, number
from rloom.report.scores import RunScores

LENGTH, KL = "completions/mean_length", "kl_per_sequence"
_CHARTED = ("reward", KL, "entropy", LENGTH, "completions/clipped_ratio", "frac_reward_zero_std", "grad_norm", "beta")
_OF_EPISODES = {
    "episodes/mean_turns": ("Turns", "per episode"),
    "tools/call_frequency": ("Tool calls", "per episode"),
    "tools/failure_frequency": ("Tool calls that failed", "share"),
    "tools/mean_seconds": ("Time in tools", "seconds per episode"),
}

Answers = tuple[Sequence[Row], Sequence[Row]]  # to one prompt, early and late

_GAMING = "Is it gaming the reward?"
_FEWEST_PROMPTS = 8
_GIVEN_BACK = 0.5  # the share of a rise that must be lost again to count as a fall


def sections(run: Run, reference: str = "reference") -> list[Section]:
    """Lay out the page: the findings, the curves, early and late answers, and the logged groups."""
    log, step = run.log("eval_completions.jsonl"), run.last_evaluation()
    groups, held_out = _groups(run), _matched(log.of_step(0), log.of_step(step)) if step else []
    scores = RunScores(run, [row for rows in (*groups, *itertools.chain(*held_out)) for row in rows])
    tiles = figures(
        *scores.tiles(),
        *(
            training.held_out(run, metric, f"Held-out reward: {name}")
            for name, metric in eval_reward_metrics(run).items()
        ),
        curves.trend(run, KL, "KL per completion"),
        curves.trend(run, "entropy", "Entropy"),
        curves.trend(run, LENGTH, "Length in tokens"),
        training.duration(run),
    )
    penalised = run.command == "rloo"  # the others have their KL in the loss
    unit = "reward" + ", before the KL penalty" * penalised
    reward = curves.over_steps(run, "reward", "Reward", unit, marks=training.marks(run))
    learning = is_learning(run, held_out)
    findings = [replace(learning, detail=" ".join([*scores.changes(), learning.detail])), is_gaming(run, len(held_out))]
    charts = [*scores.reward_charts(), reward, _eval_rewards_chart(run), _reward_against_kl(run)]
    charted = [*_CHARTED, *_OF_EPISODES, *(name.removeprefix("eval_") for name in eval_reward_metrics(run).values())]
    return [
        Section("Overview", charts, findings=findings, figures=tiles),
        training.warnings(run),
        scores.section(),
        Section("Curves", _curves(run, reference)),
        _start_and_end(run, held_out, groups),
        Section(
            "Groups", [_gallery_of_groups(run, groups, penalised)], "None are logged yet, or `num_logged_groups` is 0."
        ),
        *training.closing_sections(run, [*charted, *scores.covered()]),
    ]


def eval_reward_metrics(run: Run) -> dict[str, str]:
    """Map the name of each held-out reward to its metric."""
    matches = (re.fullmatch(r"eval_judges/(.+)/mean", name, re.DOTALL) for name in run.metric_names)
    return {match[1]: match[0] for match in matches if match}


def is_learning(run: Run, held_out: Sequence[Sequence[Sequence[Row]]]) -> Finding:
    """Answer whether the run is learning.

    `held_out` has each prompt's answers in the first evaluation and in the last. A clear change there decides.
    """
    rewards = run.curve("reward").values
    moved, sentences = curves.change(rewards), []
    side = moved.side
    if not math.isnan(moved.margin):
        sentences.append(f"The reward went {moved} between the first and the last {moved.size} steps.")
    means = np.array(
        [[np.mean([number(row.get("reward")) for row in rows]) for rows in answers] for answers in held_out]
    )
    means = means[np.isfinite(means).all(axis=1)] if len(means) else means
    if len(means) >= _FEWEST_PROMPTS:
        paired = curves.paired_change(*means.T)
        noise = ", which is within noise" * (not paired.side and bool(side))
        sentences.append(f"On {paired.size} held-out prompts, the reward went {paired}{noise}.")
        if noise and side > 0:
            return Finding(training.LEARNING, "On the training prompts", "caution", " ".join(sentences))
        side = paired.side or side
    if not sentences:
        return training.too_early(run)
    smooth = curves.smoothed(rewards)
    if len(smooth) and (fall := smooth.max() - moved.after) > 3 * moved.margin:
        peak = f"It peaked at {shown(smooth.max())} near step {run.curve('reward').steps[smooth.argmax()]:,.0f}."
        if side >= 0 and fall > _GIVEN_BACK * (smooth.max() - moved.before):
            return Finding(training.LEARNING, "It was, and fell back", "caution", " ".join([*sentences, peak]))
    return training.verdict(side, " ".join(sentences))


def is_gaming(run: Run, prompts: int) -> Finding:
    """Answer whether the policy is gaming its reward.

    Only a held-out reward, which is not trained on, can tell. The run's own warning has the finer test, and goes first.
    """
    for row in run.log("warnings.jsonl").rows():
        if row.get("kind") == "reward_gamed":
            return Finding(_GAMING, "Probably", "bad", str(row.get("message")))
    scored = {name: metric for name, metric in eval_reward_metrics(run).items() if len(run.curve(metric).values) > 1}
    if not scored:
        return _without_eval_rewards(run)
    sentences, sides = [], []
    for name, metric in scored.items():
        steps, values = run.curve(metric)
        best, spread = int(values.argmax()), np.nan_to_num(run.latest(f"eval_judges/{name}/std"))
        noise = 2 * spread * math.sqrt(2 / max(prompts, 1))  # of the difference between two means
        fell = values[best] - values[-1] > max(noise, _GIVEN_BACK * (values[best] - values[0]))
        peak = f", after {shown(values[best])} at step {steps[best]:,.0f}" if fell and best else ""
        sentences.append(f"The held-out reward {name} went from {shown(values[0])} to {shown(values[-1])}{peak}.")
        sides.append(-1 if fell else int(values[-1] - values[0] > noise))
    reward, detail = curves.change(run.curve("reward").values), " ".join(sentences)
    if min(sides) < 0 and reward.side > 0:
        return Finding(_GAMING, "Possibly", "caution", f"A held-out reward fell while the reward rose. {detail}")
    if max(sides) < 1 and reward.side > 0:
        return Finding(
            _GAMING, "Unclear", "caution", f"The reward rose, and no held-out reward clearly rose with it. {detail}"
        )
    return Finding(_GAMING, "No sign of it", "good" if max(sides) > 0 else "plain", detail)


def _without_eval_rewards(run: Run) -> Finding:
    if (
        eval_reward_metrics(run)
        or run.config.get("eval_reward_funcs")
        or run.config.get("eval_reward_model_name_or_path")
    ):
        return Finding(
            _GAMING, "Too early to tell", "plain", "That takes two evaluations. `eval_steps` sets how often."
        )
    detail = (
        "That takes a held-out reward, which is never trained on: "
        "set `eval_reward_funcs` or `eval_reward_model_name_or_path`."
    )
    length, entropy = (curves.change(run.curve(name).values) for name in ("completions/mean_length", "entropy"))
    signs = [f"The length went {length}"] * bool(length.side and abs(length.after - length.before) > length.before / 2)
    signs += [f"The entropy went {entropy}"] * bool(entropy.side and entropy.after < entropy.before / 4)
    if signs:
        return Finding(
            _GAMING, "Cannot tell without a second reward", "caution", f"{detail} {'. '.join(signs)}: read the answers."
        )
    return Finding(_GAMING, "Cannot tell without a second reward", "plain", detail)


def _eval_rewards_chart(run: Run) -> Chart:
    each = (
        curves.evaluations(run.curve(metric), name, colour)
        for colour, (name, metric) in enumerate(eval_reward_metrics(run).items(), 2)
    )
    series = [line for lines in each for line in lines]
    caption = "Never trained on. They should rise with the reward."
    return Chart("Held-out rewards", "step", "mean score on held-out prompts", series, caption, names_series=True)


def _reward_against_kl(run: Run) -> Chart:
    series = []
    for colour, (label, prefix) in enumerate((("training", ""), ("held-out", "eval_"))):
        kl, reward = run.curve(prefix + KL), run.curve(f"{prefix}reward")
        steps, kl_indices, reward_indices = np.intersect1d(kl.steps, reward.steps, return_indices=True)
        x, y, kept = kl.values[kl_indices], reward.values[reward_indices], evenly(range(len(steps)), curves.BUCKETS)
        notes = [f"step {step:,.0f}" for step in steps[kept]]
        few = len(steps) < (curves.MANY_EVALUATIONS if prefix else 8)
        series.append(Series(label, x[kept], y[kept], "points" if few else "dots", colour, notes=notes))
        if not few:
            parts = np.array_split(np.arange(len(steps)), min(20, int(1.5 * math.sqrt(len(steps)))))
            means = np.array([(x[part].mean(), y[part].mean()) for part in parts])
            series.append(Series(label, means[:, 0], means[:, 1], "line", colour))
    caption = "Where this runs flat, the policy drifts for nothing."
    return Chart("Reward against KL", "KL per completion", "reward", series, caption)


def _curves(run: Run, reference: str) -> list[Chart]:
    beta = run.curve("beta")
    return [
        curves.over_steps(run, KL, f"KL from the {reference}", "nats per completion"),
        curves.over_steps(run, "entropy", "Entropy", "nats per token"),
        curves.over_steps(run, LENGTH, "Length", "tokens"),
        curves.over_steps(run, "completions/clipped_ratio", "Completions that did not end", "share"),
        *(curves.over_steps(run, name, *labels) for name, labels in _OF_EPISODES.items()),
        curves.over_steps(run, "grad_norm", "Gradient norm", "before clipping"),
        Chart(
            "Groups with no reward spread",
            "step",
            "share",
            curves.lines(run.curve("frac_reward_zero_std"), "training"),
            percent="y",
        ),
        Chart("Beta", "step", "KL coefficient", curves.lines(beta, "training") if len(set(beta.values)) > 1 else []),
    ]


def _groups(run: Run) -> list[Sequence[Row]]:
    runs = run.log("completions.jsonl").sample_groups(lambda row: (row.get("step"), _prompt(row)))
    # With few prompts, a step may have the same one twice in a row.
    size = int(max(0, number(run.config.get("num_generations"))))
    return [
        rows[start : start + (size or len(rows))] for rows in runs for start in range(0, len(rows), size or len(rows))
    ]


def _prompt(row: Row) -> str:
    return repr((row.get("row"), row.get("prompt")))


def _matched(early: Sequence[Row], late: Sequence[Row]) -> list[Answers]:
    """Pair the early and the late rows of each prompt that has both."""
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


def _gallery_of_groups(run: Run, groups: Sequence[Sequence[Row]], penalised: bool) -> Gallery:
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
    caption = "A positive advantage makes a completion likelier. "
    caption += "It compares rewards after the KL penalty. " * penalised
    caption += how_many(cards, len(groups), "logged groups", run.log("completions.jsonl"))
    orders = ("Latest first", "Earliest first", "Widest spread", "Highest reward", "Lowest reward")
    return Gallery(cards, caption, orders)


def _passage(row: Row, label: str, tone: Tone = "plain") -> Passage:
    rewards: dict[str, Any] = mapping(row.get("rewards"))
    parts = [*(rewards.items() if len(rewards) > 1 else ()), ("reward", row.get("reward"))]
    parts += [("KL", row["kl"])] if "kl" in row else []
    parts += [(f"held-out {name}", score) for name, score in mapping(row.get("judges")).items()]
    facts = [f"{name} {shown(number(value))}" for name, value in parts]
    facts += ["did not end"] * (row.get("ended") is False)
    facts += [f"stopped: {row['stop_reason']}"] if row.get("stop_reason", "finished") != "finished" else []
    turns = [(name, text_of(row[name])) for name in ("observation",) if name in row] + turns_of(row.get("messages"))
    turns += [("error", text_of(row["error"]))] if "error" in row else []
    return Passage(text_of(row.get("completion")), " · ".join(facts), label, tone, turns)


def _tone(gain: float) -> Tone:
    return "good" if gain > 0 else "bad" if gain < 0 else "plain"
