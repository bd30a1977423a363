"""What do flat groups cost? Times GRPO's training phase with half of the groups flat, with and without their passes.

python -m benchmarks.flat_groups [--model NAME] [--steps N]
"""

import argparse
import statistics
import tempfile
from typing import Any

from jobs import grpo
from rloom.runs.reports import Callback, Report

_PROMPTS = 8


class TrainingTimes(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.norms: list[float] = []

    def on_step(self, report: Report) -> None:
        assert report.metrics["frac_reward_zero_std"] == 0.5
        self.seconds.append(report.metrics["time/train"])
        self.norms.append(report.metrics["grad_norm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    def half_flat(completion_ids: list[list[int]], flat: list[bool], **_: Any) -> list[float]:
        return [0.0 if is_flat else sum(ids) / 1e6 for ids, is_flat in zip(completion_ids, flat, strict=True)]

    rows = [{"prompt": f"Story number {number} begins", "flat": number % 2 == 0} for number in range(_PROMPTS)]
    settings = {"model_name_or_path": arguments.model, "max_steps": arguments.steps, "prompts_per_step": _PROMPTS}
    settings |= {"max_completion_length": 48, "stop_token": [], "save_strategy": "no"}
    medians = {}
    for skips in (False, True):
        times = TrainingTimes()
        with tempfile.TemporaryDirectory() as folder:
            changes = {"skip_flat_groups": skips, "output_dir": folder}
            grpo.run(settings, changes, train_dataset=rows, reward_funcs=[half_flat], callbacks=[times])
        medians[skips] = statistics.median(times.seconds[1:])
        print(
            f"skip_flat_groups {skips}: training takes {medians[skips]:.2f} s; first gradient norm {times.norms[0]:.6g}"
        )
    print(f"ratio: {medians[True] / medians[False]:.2f}")


if __name__ == "__main__":
    main()
