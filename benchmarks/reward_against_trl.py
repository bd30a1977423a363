"""Train on preferences with rloom and with TRL in turn, and print the ratio of their training times.

python -m benchmarks.reward_against_trl --model_name_or_path EleutherAI/pythia-14m --dataset_name pairs.jsonl

Other flags are those of `rloom reward`, or with `--job dpo` of `rloom dpo`. The data must be JSONL in TRL's layout.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rloom.allocator import keep_freed_memory

ACCURACIES = ("eval_accuracy", "eval_rewards/accuracies")


def measure(name: str, module: str, arguments: list[str]) -> float:
    """Each system gets a process of its own, and writes a `summary.json`. Returns its `train_time`."""
    with tempfile.TemporaryDirectory() as folder:
        command, start = [sys.executable, "-m", module, *arguments, "--output_dir", folder], time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        whole = time.perf_counter() - start
        if finished.returncode:
            sys.exit(f"{name} failed:\n{finished.stdout[-2000:]}{finished.stderr[-4000:]}")
        summary = json.loads((Path(folder) / "summary.json").read_text())
    accuracy = "".join(f", accuracy {summary[key]:.3f}" for key in ACCURACIES if key in summary)
    print(
        f"{name:<20}{summary['train_time']:7.1f} s of training, {whole:.1f} s in all; "
        f"{summary['rows_used']} rows, {summary['steps']} steps{accuracy}",
        flush=True,
    )
    return summary["train_time"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--trl-accumulation", type=int, nargs="+", default=[1], help="parts to cut TRL's batch into; each is tried"
    )
    parser.add_argument("--job", choices=["reward", "dpo"], default="reward")
    arguments, shared = parser.parse_known_args()
    keep_freed_memory()  # TRL's process inherits the setting for huge pages
    ours = measure("rloom", f"jobs.{arguments.job}", [*shared, "--save_strategy", "no"])
    for parts in arguments.trl_accumulation:
        theirs = measure(f"TRL, {parts} part(s)", "benchmarks.trl_reward_peer", [arguments.job, str(parts), *shared])
        print(f"Ratio: rloom is {theirs / ours:.2f}x as fast.", flush=True)


if __name__ == "__main__":
    main()
