"""Time rloom and TRL's RLOOTrainer in turn on one workload, and print the ratio of their median steps.

python -m benchmarks.against_trl benchmarks/workloads/letters.yaml
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.errors import UserError


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: list[float]  # of each step but the first, which pays for warming up
    tokens: float  # generated in a step, on average

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        spread = f"{min(self.seconds):.2f} to {max(self.seconds):.2f}"
        return f"{self.name:<24}{self.median:8.2f} s/step ({spread}), {self.tokens:.0f} tokens generated a step"


def measure(name: str, module: str, arguments: list[str]) -> Timing:
    """Each system gets a process of its own, and writes its steps to `metrics.jsonl`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", module, *arguments, "--output_dir", folder]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            sys.exit(f"{name} failed:\n{finished.stdout[-2000:]}{finished.stderr[-4000:]}")
        steps = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()][1:]
    timing = Timing(name, [s["step_time"] for s in steps], statistics.mean(s["completions/tokens"] for s in steps))
    print(timing, flush=True)
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", help="an rloom config with a JSONL data set and a reward model")
    parser.add_argument("--steps", type=int, help="instead of the workload's max_steps")
    parser.add_argument("--trl-microbatch", type=int, nargs="+", help="sizes to try; default: all, half and a quarter")
    arguments = parser.parse_args()
    try:
        config = load_config(RlooConfig, arguments.workload)
    except UserError as error:
        parser.error(str(error))
    steps = arguments.steps or config.max_steps or 4
    if steps < 2:
        parser.error("the first step is not counted, so at least 2 are needed")
    batch = config.prompts_per_step * config.num_generations
    sizes = arguments.trl_microbatch or [batch // parts for parts in (1, 2, 4) if batch % parts == 0]
    if any(batch % size for size in sizes):
        parser.error(f"each micro-batch size must divide the step's {batch} completions")

    shared = ["--config", arguments.workload, "--max_steps", str(steps)]
    ours = measure("rloom", "jobs.rloo", [*shared, "--save_strategy", "no"])
    theirs = [
        measure(f"TRL, micro-batch {size}", "benchmarks.trl_peer", [*shared, "--microbatch", str(size)])
        for size in sizes
    ]
    best = min(theirs, key=lambda timing: timing.median)
    print(f"Ratio: rloom is {best.median / ours.median:.2f}x as fast as the best of TRL ({best.name}).")


if __name__ == "__main__":
    main()
