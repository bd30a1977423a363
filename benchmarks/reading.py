"""Read and tokenise generated files of several sizes, and print the time and the peak memory of each.

python -m benchmarks.reading --rows 250000 1000000
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from rloom.config.loading import load_config
from rloom.config.reward import RewardConfig
from rloom.config.rloo import RlooConfig

_WORDS = np.array(
    "the of a to in is was it for on that with not but we they film soup river letter garden window morning "  # noqa: SIM905
    "quiet bright heavy slowly never often walked opened carried remembered unreasonable thermometer".split()
)


def rows(count: int, layout: str, words: int) -> Iterator[dict[str, object]]:
    """Each response has a third of the prompt's words. Scored responses of one prompt stand half a file apart."""
    for number in range(count):
        key = number % (count // 2) if layout == "scored" else number
        prompt = f"{key}: " + " ".join(np.random.default_rng(key).choice(_WORDS, words))
        first, second = map(" ".join, np.random.default_rng([number, 1]).choice(_WORDS, (2, words // 3)))
        if layout == "scored":
            yield {"prompt": prompt, "response": f" {first}", "score": number}
        elif layout == "prompts":
            yield {"prompt": prompt, "answer": first}
        else:
            yield {"prompt": prompt, "chosen": f" {first}", "rejected": f" {second}"}


def measure(model: str, file: Path, layout: str) -> tuple[float, float, int]:
    """Seconds, peak gigabytes with the libraries included, and rows read."""
    from rloom.algorithms.reward_model import algorithm
    from rloom.algorithms.rl import setup

    settings = {"model_name_or_path": model, "dataset_name": file, "eval_dataset_size": 0.01}
    start = time.perf_counter()
    if layout == "prompts":
        rewards = {"reward_funcs": ["rloom.rewards.gsm8k:gsm8k_reward"]}
        data = setup.prepare(load_config(RlooConfig, settings, rewards))[1]
        assert data.checksum  # as a run takes it
        summary = data.train.row_summary()
    else:
        summary = algorithm.prepare(load_config(RewardConfig, settings))[1].row_summary()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e9, summary["rows_read"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000])
    parser.add_argument("--layout", choices=["pairs", "scored", "prompts"], default="pairs")
    parser.add_argument("--words", type=int, default=90, help="in each prompt")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    arguments = parser.parse_args()
    for count in arguments.rows:
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # so that each size has its own peak
        with tempfile.TemporaryDirectory() as folder, fresh:
            file = Path(folder) / "rows.jsonl"
            with file.open("w") as lines:
                lines.writelines(json.dumps(row) + "\n" for row in rows(count, arguments.layout, arguments.words))
            seconds, peak, read = fresh.submit(measure, arguments.model, file, arguments.layout).result()
            print(
                f"{read:>9,} rows, {file.stat().st_size / 1e6:.0f} MB: {seconds:.0f} s, "
                f"{1e6 * seconds / read:.0f} microseconds a row, peak {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
