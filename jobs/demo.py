"""A small real run: distilgpt2 learns to finish reviews in a way that a sentiment classifier calls positive."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from jobs import rloo
from rloom.algorithms.rl.state import RolloutReport
from rloom.config.loading import ConfigSource, load_config
from rloom.config.rloo import RlooConfig
from rloom.runs.folder import TRAINING_RECORD, choose_folder
from rloom.runs.reports import Callback, Report, Result, prompt_excerpt
from rloom.runs.terminal import say, show_samples

SETTINGS = {
    "model_name_or_path": "distilbert/distilgpt2",
    "reward_model_name_or_path": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "reward_label": "POSITIVE",
    "prompts_per_step": 8,
    "num_generations": 4,
    "max_completion_length": 16,
    "beta": 0.03,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "constant",
    "max_steps": 20,
    "eval_dataset_size": 24,
    "num_print_samples": 0,
    "save_strategy": "no",
    "run_name": "demo",
    "seed": 0,
}
_OPENINGS = ("The", "I thought the", "To be fair, the", "Last night the")
_SUBJECTS = ("soup", "hotel", "concert", "novel", "service", "ending", "museum", "train ride", "coffee", "lecture")
_VERBS = ("was", "seemed", "turned out to be", "struck me as")
_SHOWN = 6


class _Evaluations(Callback):
    def __init__(self) -> None:
        self.reports: list[RolloutReport] = []

    def on_evaluation(self, report: Report) -> None:
        assert isinstance(report, RolloutReport)
        self.reports.append(report)


def run(*overrides: ConfigSource, callbacks: Sequence[Callback] = ()) -> Result:
    """Run the demo, and show completions from before and after training. `overrides` change `SETTINGS`."""
    config = load_config(RlooConfig, SETTINGS, *overrides)
    folder = choose_folder(config.output_dir, config.run_name or "demo", TRAINING_RECORD)
    evaluations = _Evaluations()
    paths = {"output_dir": folder, "dataset_name": config.dataset_name or _write_prompts(folder)}
    result = rloo.run(config, paths, callbacks=[evaluations, *callbacks])
    if evaluations.reports:
        _compare(evaluations.reports[0], evaluations.reports[-1])
    return result


def _write_prompts(folder: Path) -> Path:
    """Write the prompts into the run's folder, so that its `config.yaml` repeats the run and can start a user's own."""
    rows = ({"prompt": " ".join(words)} for words in itertools.product(_OPENINGS, _SUBJECTS, _VERBS))
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "demo-prompts.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _compare(before: RolloutReport, after: RolloutReport) -> None:
    say("\nHeld-out prompts, before and after training, with the same random numbers:\n", "bold")
    shown = range(0, len(after.groups), max(1, len(after.groups) // _SHOWN))
    show_samples(
        [
            {
                "prompt": prompt_excerpt(after.groups[n].prompt.content),
                "before": before.first_completion(n),
                "after": after.first_completion(n),
            }
            for n in shown
        ]
    )
    say(f"Mean reward: {before.metrics['eval_reward']:.2f} before, {after.metrics['eval_reward']:.2f} after.", "bold")


if __name__ == "__main__":
    from jobs.cli import main_of

    main_of("demo")
