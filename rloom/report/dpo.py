"""The page of a DPO run: whether it orders held-out pairs rightly, and what that costs the chosen responses."""

import math

from rloom.algorithms.dpo.state import COLLAPSE
from rloom.report import curves, reward, training
from rloom.report.page import Chart, Finding, Section, figures, shown
from rloom.report.run import Run, number

_ACCURACY = "rewards/accuracies"
_CHARTED = (
    *(_ACCURACY, f"{_ACCURACY}_low", f"{_ACCURACY}_high", "loss", "grad_norm"),
    *("rewards/margins", "rewards/chosen", "rewards/rejected", "nll/chosen", "nll/reference"),
)


def sections(run: Run) -> list[Section]:
    """Lay out the page: the findings, the implicit rewards, the held-out scores and the worst mistakes."""
    step = run.last_evaluation(number(run.summary.get("final_step")))
    tiles = figures(
        training.held_out(run, f"eval_{_ACCURACY}", "Held-out accuracy", ".1%"),
        training.held_out(run, "eval_rewards/margins", "Held-out margin"),
        curves.trend(run, _ACCURACY, "Training accuracy", ".1%"),
        curves.trend(run, "loss", "Training loss"),
        training.duration(run),
    )
    charts = [
        reward.accuracy_chart(run, _ACCURACY),
        _both(run, "Implicit rewards", "beta (log policy - log reference)", "rewards/chosen", "rewards/rejected"),
        _both(run, "Loss of the chosen tokens", "nats per token", "nll/chosen", "nll/reference"),
    ]
    more = {"loss": "Loss", "rewards/margins": "Margin", "grad_norm": "Gradient norm"}
    return [
        Section("Overview", charts, findings=[_is_learning(run, step), _keeps_the_chosen(run)], figures=tiles),
        training.warnings(run),
        *reward.held_out_sections(run, step),
        Section("Curves", [curves.over_steps(run, name, title, "") for name, title in more.items()]),
        *training.closing_sections(run, _CHARTED),
    ]


def _both(run: Run, title: str, unit: str, *names: str) -> Chart:
    lines = (curves.lines(run.curve(name), name.partition("/")[2], colour) for colour, name in enumerate(names))
    return Chart(title, "step", unit, [series for each in lines for series in each], names_series=True)


def _is_learning(run: Run, step: int) -> Finding:
    measured = next((row for row in reversed(run.metrics) if row["step"] == step), {})
    accuracy, low, high = (number(measured.get(f"eval_{_ACCURACY}{end}")) for end in ("", "_low", "_high"))
    if math.isnan(accuracy):
        return reward.by_training(run)
    detail = (
        f"Its implicit reward orders {accuracy:.1%} of {shown(number(measured.get('eval_pairs')), ',.0f')} held-out "
        f"pairs rightly ({shown(low, '.1%')} to {shown(high, '.1%')}), where chance gives 50%. Always preferring the "
        f"longer response gets {shown(number(measured.get('eval_longer_wins_accuracy')), '.1%')}."
    )
    return training.verdict(int(low > 0.5) - int(high < 0.5), detail)


def _keeps_the_chosen(run: Run) -> Finding:
    question = "Do the chosen responses stay likely?"
    for row in run.log("warnings.jsonl").rows():
        if row.get("kind") == COLLAPSE:
            return Finding(question, "No", "bad", str(row.get("message")))
    nll, reference = (curves.change(run.curve(f"nll/{name}").values).after for name in ("chosen", "reference"))
    if math.isnan(nll):
        return Finding(question, "Too early to tell", "plain", "No step has ended yet.")
    detail = f"Their loss ends at {shown(nll)} nats a token, and is {shown(reference)} under the reference."
    return Finding(question, "No sign of a collapse", "good", detail)
