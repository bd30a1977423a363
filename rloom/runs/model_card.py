"""The model card, which is the README of `final/`. It may be published, so it holds no secret and no local path.

Whatever a user wrote stands in a code span or a code block, where Markdown gives no character a meaning.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import yaml

from rloom import __version__
from rloom.config.loading import public_settings
from rloom.config.outputs import TRACKERS, is_hub_id
from rloom.config.schema import Quantization, TrainingConfig

_SETTINGS = ("reward_funcs", "reward_weights", "dtype", "seed", "model_revision", "dataset_config")
_LORA_SETTINGS = (
    *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "use_rslora", "use_dora"),
    *("load_in_4bit", "load_in_8bit"),
)
_RESULTS = ("steps", "num_tokens", "train_time")


@dataclass(frozen=True)
class CardText:
    """The parts of a model card that differ between algorithms."""

    title: str
    pipeline_tag: str
    remark: str
    settings: tuple[str, ...]  # keys of the config
    results: tuple[str, ...]  # keys of the summary


def model_card(text: CardText, config: TrainingConfig, base: str, summary: Mapping[str, Any]) -> str:
    """Render the model card as Markdown, with the Hub's front matter."""
    public = public_settings(config)
    data = [public["dataset_name"]] if isinstance(public["dataset_name"], str) else public["dataset_name"] or []
    front = {
        "library_name": "peft" if config.use_peft else "transformers",
        "pipeline_tag": text.pipeline_tag,
        "tags": ["rloom", config.command, *["lora"] * config.use_peft],
        # The Hub refuses a card that names anything else here.
        "base_model": base if is_hub_id(base) else None,
        "datasets": [name for name in data if is_hub_id(name)],
    }
    origins = {"Base model": [base], "Data": data or ["passed from Python"]}
    if config.model_name_or_path != base:
        origins["Initial adapter"] = [config.model_name_or_path]
    keys = (*text.settings, *(_LORA_SETTINGS if config.use_peft else ()), *_SETTINGS)
    settings = {key: _setting(key, public[key]) for key in keys if public.get(key) not in (None, [])}
    metric_names = (*text.results, *(key for key in summary if key.startswith("best_")), *_RESULTS)
    results = [
        f"| {_span(key)} | {_format_metric(summary[key])} |"
        for key in metric_names
        if key in summary and "|" not in key
    ]
    remark = text.remark
    if summary.get("final_step", summary.get("steps")) != summary.get("steps"):
        remark += f" The weights are those of step {summary['final_step']}, and so are the `eval_` and `best_` metrics."
    links = [f"- {TRACKERS[name].title}: {_link(place)}" for name, place in summary.get("trackers", {}).items()]
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in front.items() if value}, sort_keys=False)}---",
        f"# {_title(config.run_name or text.title)}",
        f"Trained by `rloom {config.command}`, version {__version__}.",
        "\n".join(f"- {kind}: {', '.join(_span(_short(name)) for name in names)}" for kind, names in origins.items()),
        "## Results",
        "\n".join(["| Metric | Value |", "|---|---|", *results]),
        remark,
        "## Settings",
        _block(settings),
        *(["## Trackers", "\n".join(links)] if links else []),
    ]
    return "\n\n".join(parts) + "\n"


def merged_card(card: str, quantization: Quantization | None) -> str:
    """Turn an adapter's card into that of the adapter merged into its base."""
    rounding = f", as {quantization} quantisation had rounded them for training" if quantization else ""
    plain = re.sub(r"(?m)^library_name: peft$", "library_name: transformers", card, count=1)
    return f"{plain}\n## Weights\n\nThe trained LoRA adapter is merged into the weights of the base model{rounding}.\n"


def _setting(key: str, value: Any) -> Any:
    if key == "reward_funcs":  # neither a factory's arguments nor a server's address
        names = (entry.get("name", "://") if isinstance(entry, dict) else entry for entry in value)
        return ["a server" if "://" in name else _short(name) for name in names]
    return _short(value) if key.endswith(("_path", "_func")) else value


def _short(name: str) -> str:
    """Shorten a local path to its end. Other names stay as they are."""
    path = PurePath(name)
    return "/".join(path.parts[-2 if path.name == "final" else -1 :]) if path.is_absolute() else name


def _format_metric(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _title(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 -]*", text) else _span(text)


def _link(place: str) -> str:
    return f"<{place}>" if re.fullmatch(r"https?://[\w.~:/?#=&%+\[\]-]+", place, re.ASCII) else f"run {_span(place)}"


def _span(text: str) -> str:
    text = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in " ".join(text.split())
    )
    fence, gap = _fence(text, 1), " " * ("`" in text or not text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _block(values: Mapping[str, Any]) -> str:
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    if not text.replace("\n", "").isprintable():
        text = yaml.safe_dump(values, sort_keys=False)
    return f"{_fence(text, 3)}yaml\n{text}{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
