"""The README of `final/`."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rloom import __version__
from rloom.config.rloo import RlooConfig

_SETTINGS = ("max_steps", "prompts_per_step", "num_generations", "max_completion_length", "beta", "learning_rate")
_RESULTS = ("reward", "kl", "initial_eval_reward", "eval_reward")


def model_card(config: RlooConfig, base: str, summary: Mapping[str, Any]) -> str:
    front: dict[str, Any] = {
        "library_name": "peft" if config.use_peft else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["rloom", "rloo"],
    }
    if not Path(base).is_absolute():  # the Hub refuses a card whose base is no Hub id
        front["base_model"] = base
    facts = {
        "model": config.model_name_or_path,
        "data": config.dataset_name,
        "reward model": config.reward_model_name_or_path,
        **{key: getattr(config, key) for key in _SETTINGS},
        **{key: f"{summary[key]:.4g}" for key in _RESULTS if key in summary},
    }
    table = "".join(f"| {key} | {_as_text(value)} |\n" for key, value in facts.items() if value is not None)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {_as_text(config.run_name or 'RLOO policy')}\n\n"
        f"Trained with RLOO by rloom {__version__}. `reward` and `kl` are those of the last step.\n\n"
        f"| Item | Value |\n|---|---|\n{table}"
    )


def _as_text(value: Any) -> str:
    escaped = html.escape(" ".join(str(value).split()), quote=False)
    return "".join(f"\\{character}" if character in "\\`*_[]|!#" else character for character in escaped)
