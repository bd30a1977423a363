"""Time rloom and TRL's RLOOTrainer in turn, on the same cores or the same one GPU.

python -m benchmarks.against_trl benchmarks/workloads/letters.yaml
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks import floor
from benchmarks.watching import Failure, Usage, command_for, watch
from rloom.algorithms.rl.setup import prepare
from rloom.allocator import keep_freed_memory
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.config.roles import Hardware, resolve_trained
from rloom.errors import UserError

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if torch.cuda.is_available() else None


@dataclass(frozen=True)
class Run:
    name: str
    steps: list[dict[str, float]]  # all but the first, which pays for warming up
    start_up: float  # from the launch until the first rollout has been sampled
    usage: Usage
    trainer: int  # the peak memory of the process that trains

    def median(self, metric: str = "step_time") -> float:
        return statistics.median(step[metric] for step in self.steps)

    def __str__(self) -> str:
        times = [step["step_time"] for step in self.steps]
        phases = ", ".join(f"{name} {self.median(f'time/{name}'):.2f}" for name in ("sample", "score", "train"))
        on_gpu = f", {self.usage.gpu / 1e9:.2f} GB on the GPU" if GPU else ""
        return (
            f"{self.name}: {self.median():.2f} s a step ({min(times):.2f} to {max(times):.2f}); {phases}\n"
            f"    {self.median('completions/tokens'):.0f} tokens generated a step; first rollout after "
            f"{self.start_up:.1f} s\n    peak memory: {self.trainer / 1e9:.2f} GB in the trainer, "
            f"{self.usage.total / 1e9:.2f} GB in all processes{on_gpu}"
        )


def run_rloom(name: str, workload: str, steps: int, prompts: int, folder: Path) -> Run:
    flags = ["--prompts_per_step", str(prompts), "--num_logged_groups", str(prompts), "--trace"]
    usage = _launch(
        "jobs.rloo", workload, steps, folder, [*flags, "--save_strategy", "no", "--gradient_checkpointing", "false"]
    )
    events, workers = (json.loads((folder / name).read_text()) for name in ("trace.json", "workers.json"))
    sampled = min(event["ts"] + event["dur"] for event in events["traceEvents"] if event["name"] == "sample") / 1e6
    policy = max(usage.peaks[worker["pid"]] for worker in workers if worker["role"] == "policy")
    run = Run(name, floor.read_lines(folder / "metrics.jsonl")[1:], sampled - usage.launched, usage, policy)
    busy = ", ".join(f"{name[5:]} {run.median(name):.2f}" for name in run.steps[-1] if name.startswith("busy/"))
    print(f"{run}\n    {busy}\n    no worker computes in {run.median('idle/all'):.2%} of a step", flush=True)
    return run


def run_trl(workload: str, steps: int, microbatch: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        usage = _launch("benchmarks.trl_peer", workload, steps, Path(folder), ["--microbatch", str(microbatch)])
        first, *rest = floor.read_lines(Path(folder) / "metrics.jsonl")
    run = Run(
        f"TRL, micro-batch {microbatch}", rest, first["sampled_at"] - usage.launched, usage, usage.peaks[usage.pid]
    )
    print(run, flush=True)
    return run


def _launch(module: str, workload: str, steps: int, folder: Path, flags: list[str]) -> Usage:
    return watch(command_for(module, workload, steps, folder, flags), GPU)


def best_of_trl(workload: str, steps: int, completions: int, sizes: Sequence[int] | None) -> Run:
    """Without `sizes`: the whole step, a half and a quarter, and then on for as long as the smallest is the best."""
    runs: list[Run] = []
    for size in sizes or [completions >> n for n in range(completions.bit_length()) if completions % (1 << n) == 0]:
        if sizes or len(runs) < 3 or min(runs, key=Run.median) is runs[-1]:
            try:
                runs.append(run_trl(workload, steps, size))
            except Failure as failure:
                if "out of memory" not in str(failure) or (size == (sizes or [1])[-1] and not runs):
                    raise
                print(f"TRL, micro-batch {size}: out of memory", flush=True)
    return min(runs, key=Run.median)


def product_rate(config: RlooConfig) -> float:
    """In a process of its own, so that this one keeps no hold on the GPU."""
    dtype = getattr(torch, resolve_trained(config, "policy", Hardware(1, bool(GPU), bool(GPU))).dtype)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(floor.product_rate, torch.device("cuda" if GPU else "cpu"), dtype).result()


def compare(workload: str, config: RlooConfig, flags: argparse.Namespace) -> None:
    print(f"\n== {workload}", flush=True)
    steps, prompts = flags.steps or config.max_steps or 4, config.prompts_per_step
    with tempfile.TemporaryDirectory() as folder:
        before = product_rate(config)
        ours = run_rloom("rloom", workload, steps, prompts, Path(folder))
        after = product_rate(config)
        flops = floor.step_flops(*prepare(config), Path(folder))[1:]
    rate = (before + after) / 2
    over = statistics.median(step["step_time"] * rate / own for step, own in zip(ours.steps, flops, strict=True))
    print(
        f"Floor: {statistics.median(flops) / rate:.2f} s, at {before / 1e9:.0f} GFLOP/s before and {after / 1e9:.0f} "
        f"after. rloom takes {over:.2f}x that."
    )
    if flags.scale:
        with tempfile.TemporaryDirectory() as folder:
            large = run_rloom(f"rloom, {flags.scale}x the prompts", workload, 2, flags.scale * prompts, Path(folder))
        slower, larger = large.median() / ours.median(), large.trainer / ours.trainer
        print(f"Scale: {slower:.2f}x the time, and {larger:.2f}x the policy worker's host memory.")
    if flags.trl_microbatch != []:
        best = best_of_trl(workload, steps, prompts * config.num_generations, flags.trl_microbatch)
        print(
            f"Ratio: rloom is {best.median() / ours.median():.2f}x as fast as the best of TRL ({best.name}), and its "
            f"policy worker takes {ours.trainer / best.trainer:.2f}x the host memory of TRL's process."
        )


def time_the_command_line() -> None:
    for arguments in (["--help"], ["rloo", "--help"], ["rloo", "--model_name_or_path", "a", "--beta", "-1"]):
        command, times = [sys.executable, "-m", "rloom", *arguments], []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run(command, capture_output=True, check=False)
            times.append(time.perf_counter() - start)
        print(f"rloom {' '.join(arguments)}: {statistics.median(times):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", help="rloom configs, each with a JSONL data set and one reward")
    parser.add_argument("--steps", type=int, help="instead of each workload's max_steps")
    parser.add_argument("--trl-microbatch", type=int, nargs="*", help="the sizes to try; with none, TRL is left out")
    parser.add_argument("--scale", type=int, help="also run two steps of rloom with so many times the prompts")
    flags = parser.parse_args()
    try:
        configs = {workload: load_config(RlooConfig, workload) for workload in flags.workloads}
    except UserError as error:
        parser.error(str(error))
    for config in configs.values():
        if config.reward_count != 1:
            parser.error("a workload must have one reward, a model or a function")
        if (flags.steps or config.max_steps or 4) < 2:
            parser.error("the first step is not counted, so at least 2 are needed")
        completions = config.prompts_per_step * config.num_generations
        if any(completions % size for size in flags.trl_microbatch or ()):
            parser.error(f"each micro-batch size must divide the step's {completions} completions")
    os.environ.pop("RAY_ADDRESS", None)
    if GPU:
        os.environ["CUDA_VISIBLE_DEVICES"] = GPU
    else:
        keep_freed_memory()  # TRL's process inherits the setting for huge pages, which rloom's workers make themselves
    time_the_command_line()
    for workload, config in configs.items():
        compare(workload, config, flags)


if __name__ == "__main__":
    main()
