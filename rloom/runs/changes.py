"""What changes in the course of a training run: settings that a resume was forced past, and the run's length."""

from collections.abc import Mapping
from typing import Any

from rloom.config.schema import TrainingConfig
from rloom.runs.fingerprint import Fingerprint, changed_keys, differences

Change = dict[str, Any]  # as JSON, and as docs/outputs.md describes it


def change_since(state: Mapping[str, Any], step: int, config: TrainingConfig, new: Fingerprint) -> Change | None:
    """Return how this job differs from the one that saved `state` after `step`, if that bears on any step."""
    old = state.get("identity", new) | {"max_steps": state.get("max_steps") or config.max_steps}
    new = new | {"max_steps": config.max_steps}
    keys = changed_keys(old, new)
    if not keys or step == config.max_steps:
        return None
    return {
        "after_step": step,
        "forced": keys != ["max_steps"],
        "settings": {key: {"from": old.get(key), "to": new.get(key)} for key in keys},
        "learning_rate": {
            "from": state.get("summary", {}).get("learning_rate"),
            "to": _learning_rate(config, step + 1),
        },
    }


def describe(change: Change) -> str:
    """Return the message that announces a change."""
    old, new = (
        {key: pair[side] for key, pair in change["settings"].items() if pair[side] is not None}
        for side in ("from", "to")
    )
    step, rates = change["after_step"], change["learning_rate"]
    cause = "`resume_with_changes` changes the run" if change["forced"] else "The run's length changes"
    schedule = "The schedule is recomputed for the new length. " * ("max_steps" in new)
    before = "" if rates["from"] is None else f", where step {step} had {rates['from']:.3g}"
    return (
        f"{cause} after step {step}:{differences(old, new)}\n"
        f"{schedule}Step {step + 1} gets a learning rate of {rates['to']:.3g}{before}."
    )


def _learning_rate(config: TrainingConfig, step: int) -> float:
    """Return the learning rate of a step as its metrics will have it: the mean over its updates."""
    import torch

    from rloom.engine.engine import build_schedule

    updates = getattr(config, "updates_per_step", 1)
    schedule = build_schedule(torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate), config, updates)
    return sum(map(schedule, range((step - 1) * updates, step * updates))) / updates
