"""Does a workload learn? Prints the mean reward of its first step and of its last five, for several seeds.

python -m benchmarks.learning WORKLOAD.yaml --seeds 0 1 2 [--key value ...]
"""

import argparse
import statistics
import tempfile

from jobs import rloo
from rloom.config.flags import parse_flags
from rloom.config.rloo import RlooConfig
from rloom.runs.reports import Callback, Report


class Rewards(Callback):
    def __init__(self) -> None:
        self.by_step: list[float] = []

    def on_step(self, report: Report) -> None:
        self.by_step.append(report.metrics["reward"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, flags = parser.parse_known_args()
    overrides = parse_flags(RlooConfig, flags, parser.prog, "")
    results = {}
    for seed in arguments.seeds:
        rewards = Rewards()
        with tempfile.TemporaryDirectory() as folder:
            rloo.run(arguments.workload, *overrides, {"seed": seed, "output_dir": folder}, callbacks=[rewards])
        results[f"seed {seed}"] = rewards.by_step[0], statistics.mean(rewards.by_step[-5:])
    results["mean"] = tuple(map(statistics.mean, zip(*results.values(), strict=True)))
    for name, (first, last) in results.items():
        print(f"{name}: first step {first:.3f}, last five {last:.3f}")


if __name__ == "__main__":
    main()
