"""The README of `final/`."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rloom import __version__
from rloom.config.schema import TrainingConfig


@dataclass(frozen=True)
class CardText:
    """What differs between jobs."""

    title: str
    pipeline_tag: str
    remark: str
    settings: tuple[str, ...]  # keys of the config
    results: tuple[str, ...]  # keys of the summary


def model_card(text: CardText, config: TrainingConfig, base: str, summary: Mapping[str, Any]) -> str:
    front: dict[str, Any] = {
        "library_name": "peft" if config.use_peft else "transformers",
        "pipeline_tag": text.pipeline_tag,
        "tags": ["rloom", config.command],
    }
    if not Path(base).is_absolute():  # the Hub refuses a card whose base is no Hub id
        front["base_model"] = base
    facts = {
        "model": config.model_name_or_path,
        "data": config.dataset_name,
        **{key: getattr(config, key) for key in text.settings},
        **{key: f"{summary[key]:.4g}" for key in text.results if key in summary},
    }
    table = "".join(f"| {key} | {_as_text(value)} |\n" for key, value in facts.items() if value is not None)
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n# {_as_text(config.run_name or text.title)}\n\n"
        f"Trained by `rloom {config.command}`, version {__version__}. {text.remark}\n\n"
        f"| Item | Value |\n|---|---|\n{table}"
    )


def _as_text(value: Any) -> str:
    escaped = html.escape(" ".join(str(value).split()), quote=False)
    return "".join(f"\\{character}" if character in "\\`*_[]|!#" else character for character in escaped)
