"""The task of the doctor's small run: to write tokens with odd ids. Its reward's worker imports this, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rloom.doctor.checks import Settings
from rloom.doctor.results import Finding

STEPS, _PROMPTS_PER_STEP = 12, 16
SETTINGS = {
    "reward_funcs": "rloom.doctor.task:odd_tokens",
    "prompts_per_step": _PROMPTS_PER_STEP,
    "num_generations": 8,
    "max_completion_length": 8,
    "max_steps": STEPS,
    "beta": 0.01,
    "learning_rate": 5e-4,
    "lr_scheduler_type": "constant",
    "seed": 0,
}
_WORDS = 16  # few, so that each is drawn often enough to be learned in a few steps
_LEAST_GAIN = 0.15


def odd_tokens(completion_ids: list[list[int]]) -> list[float]:
    """Reward each completion with its share of odd token ids."""
    return [float(np.mean(np.array(ids) % 2)) for ids in completion_ids]


def build(folder: Path, seed: int = 0) -> tuple[Settings, list[dict[str, str]]]:
    """Save a model in `folder`, and return the run's settings and prompts."""
    from rloom.doctor import models

    model = models.save_model(folder, "llama", seed, vocab_size=_WORDS, initializer_range=0.02)
    return SETTINGS | {"model_name_or_path": model, "seed": seed}, models.prompt_rows([2, 3, 5, 9] * 8, _WORDS)


def check_rewards(rewards: Sequence[float]) -> Finding:
    """Check that the reward rose, given each step's mean reward."""
    first, last = float(np.mean(rewards[:2])), float(np.mean(rewards[-3:]))
    if last - first >= _LEAST_GAIN:
        return Finding("passed", f"reward {first:.2f} to {last:.2f} in {len(rewards)} steps", last - first)
    steps = ", ".join(f"{reward:.2f}" for reward in rewards)
    return Finding("failed", f"The reward did not rise by {_LEAST_GAIN}. By step, it was {steps}.", last - first)


def check_groups(metrics: Sequence[Mapping[str, Any]]) -> Finding:
    """Check that a run with partial rollouts carried groups over, and that it lost and repeated none."""
    finished, carried = (sum(row[f"rollout/{kind}_groups"] for row in metrics) for kind in ("finished", "carried"))
    started, left = len(metrics) * _PROMPTS_PER_STEP, metrics[-1]["rollout/carried_groups"]
    if carried and finished + left == started:
        return Finding("passed", f"{carried:g} groups carried over", carried)
    return Finding(
        "failed", f"Of {started} groups, {carried:g} were carried over, {finished:g} ended and {left:g} are left."
    )
