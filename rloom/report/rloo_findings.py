"""The two questions that one has of an RLOO run, answered from its figures."""

import math
import re
from collections.abc import Sequence

import numpy as np

from rloom.report import curves, training
from rloom.report.log import Row, number
from rloom.report.page import Finding, shown
from rloom.report.run import Run

_GAMING = "Is it gaming the reward?"
_FEWEST_PROMPTS = 8
_GIVEN_BACK = 0.5  # of a rise, before that counts as a fall


def judges(run: Run) -> dict[str, str]:
    """The metric of each, by its name."""
    found = (re.fullmatch(r"eval_judges/(.+)/mean", name, re.DOTALL) for name in run.metric_names)
    return {match[1]: match[0] for match in found if match}


def is_learning(run: Run, held_out: Sequence[Sequence[Sequence[Row]]]) -> Finding:
    """`held_out` has each prompt's answers in the first evaluation and in the last. A clear change there decides."""
    rewards = run.curve("reward").values
    moved, sentences = curves.change(rewards), []
    side = moved.side
    if not math.isnan(moved.margin):
        sentences.append(f"The reward went {moved} between the first and the last {moved.size} steps.")
    means = np.array([[np.mean([number(row.get("reward")) for row in rows]) for rows in own] for own in held_out])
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
    """Only a judge that was not trained on can tell. The run's own warning has the finer test, and goes first."""
    for row in run.log("warnings.jsonl").rows():
        if row.get("kind") == "reward_gamed":
            return Finding(_GAMING, "Probably", "bad", str(row.get("message")))
    scored = {name: metric for name, metric in judges(run).items() if len(run.curve(metric).values) > 1}
    if not scored:
        return _without_judges(run)
    sentences, sides = [], []
    for name, metric in scored.items():
        steps, values = run.curve(metric)
        best, spread = int(values.argmax()), np.nan_to_num(run.latest(f"eval_judges/{name}/std"))
        noise = 2 * spread * math.sqrt(2 / max(prompts, 1))  # of the difference between two means
        fell = values[best] - values[-1] > max(noise, _GIVEN_BACK * (values[best] - values[0]))
        peak = f", after {shown(values[best])} at step {steps[best]:,.0f}" if fell and best else ""
        sentences.append(f"The judge {name} went from {shown(values[0])} to {shown(values[-1])}{peak}.")
        sides.append(-1 if fell else int(values[-1] - values[0] > noise))
    reward, detail = curves.change(run.curve("reward").values), " ".join(sentences)
    if min(sides) < 0 and reward.side > 0:
        return Finding(_GAMING, "Possibly", "caution", f"A judge fell while the reward rose. {detail}")
    if max(sides) < 1 and reward.side > 0:
        return Finding(_GAMING, "Unclear", "caution", f"The reward rose, and no judge clearly rose with it. {detail}")
    return Finding(_GAMING, "No sign of it", "good" if max(sides) > 0 else "plain", detail)


def _without_judges(run: Run) -> Finding:
    if judges(run) or run.config.get("eval_reward_funcs") or run.config.get("eval_reward_model_name_or_path"):
        return Finding(
            _GAMING, "Too early to tell", "plain", "That takes two evaluations. `eval_steps` sets how often."
        )
    detail = (
        "That takes a judge that the policy is not trained on: "
        "set `eval_reward_funcs` or `eval_reward_model_name_or_path`."
    )
    length, entropy = (curves.change(run.curve(name).values) for name in ("completions/mean_length", "entropy"))
    signs = [f"The length went {length}"] * bool(length.side and abs(length.after - length.before) > length.before / 2)
    signs += [f"The entropy went {entropy}"] * bool(entropy.side and entropy.after < entropy.before / 4)
    if signs:
        return Finding(_GAMING, "No judge to tell", "caution", f"{detail} {'. '.join(signs)}: read the answers.")
    return Finding(_GAMING, "No judge to tell", "plain", detail)
