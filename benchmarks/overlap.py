"""A simulation: the real coordinator, on a real Ray, with workers that only wait. No model runs.

It shows what the loop's overlap can gain, and what the coordinator itself costs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from actors.rl import RLRoles
from benchmarks import stand_ins
from cluster.connection import private_ray
from cluster.group import WorkerGroup
from cluster.nodes import cluster_resources
from cluster.placement import Request, plan_placement
from cluster.pool import launch
from jobs.rloo import RLJob
from jobs.training import train
from rloom.algorithms.rl.setup import Data
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.data.prompts import PromptSet
from rloom.data.rows import RowCounts
from rloom.records import Prompt
from rloom.runs.reports import Callback, Report

_IN_TURN, _IN_PLACE = {"rollout.stream_parts": 1}, {"rollout.workers": 0}
MODES: dict[str, dict[str, dict[str, int]]] = {
    "the policy samples": {"in turn": _IN_PLACE | _IN_TURN, "streaming": _IN_PLACE},
    "dedicated samplers": {"in turn": _IN_TURN, "streaming": {}, "staleness 1": {"max_staleness": 1}},
}
ACTORS = {
    "policy": stand_ins.Policy,
    "reference": stand_ins.Frozen,
    "reward": stand_ins.Frozen,
    "rollout": stand_ins.Sampler,
}
_GENERATIONS, _TOKENS = 8, 256


class Simulated(RLJob):
    def add_to_report(self, folder: Any) -> None:
        """The stand-ins can take only whole steps."""


class Clock(Callback):
    """Wall time, and the CPU time of all of the coordinator's threads, at the end of each step."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []

    def on_step(self, report: Report) -> None:
        self.marks.append((time.perf_counter(), time.process_time()))


def simulate(workers: Mapping[str, WorkerGroup], settings: dict[str, Any], seconds: float) -> tuple[float, float]:
    """The median step's wall and CPU time. Not the first, which fills the pipeline or the last."""
    prompts = [
        Prompt(row, "word " * _TOKENS, np.ones(_TOKENS, np.int32)) for row in range(settings["prompts_per_step"])
    ]
    tokenizer: Any = SimpleNamespace(save_pretrained=lambda folder: None)
    data, clock = Data(PromptSet(prompts, RowCounts(read=len(prompts))), PromptSet(), tokenizer), Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(RlooConfig, settings, {"output_dir": folder})
        setup: Any = stand_ins.Setup(config, sampling=seconds, training=seconds, scoring=2 / 3 * seconds)
        needed = {role: group for role, group in workers.items() if role != "rollout" or config.rollout.dedicated}
        train(Simulated(RLRoles(setup, needed), data), {}, [clock])
    wall, cpu = np.diff(clock.marks[:-1], axis=0).T
    return statistics.median(wall), statistics.median(cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64, help="half sample, a quarter train, the rest are frozen")
    parser.add_argument("--completions", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=6, help="of sampling, and of training; scoring takes 2/3")
    parser.add_argument("--steps", type=int, default=5)
    flags = parser.parse_args()
    counts = {role: max(1, flags.workers // part) for role, part in zip(ACTORS, (4, 8, 8, 2), strict=True)}
    settings = {"model_name_or_path": "none", "reward_model_name_or_path": "none", "max_steps": flags.steps}
    settings |= {"save_strategy": "no", "check_memory": False}
    settings |= {"num_generations": _GENERATIONS, "prompts_per_step": flags.completions // _GENERATIONS}
    settings |= {"max_completion_length": _TOKENS, "rollout.workers": counts["rollout"]}
    with private_ray(num_gpus=0):
        plan = plan_placement({role: Request(count) for role, count in counts.items()}, cluster_resources())
        with launch(plan, ACTORS, timeout=60) as workers:
            times = {
                layout: {mode: simulate(workers, settings | own, flags.seconds) for mode, own in modes.items()}
                for layout, modes in MODES.items()
            }
            assert not any(
                loaded for group in workers.values() for loaded in group.call(stand_ins.StandIn.has_torch).get()
            )
    print(f"\nSimulation: {sum(counts.values())} stand-in workers, {flags.completions} completions a step")
    for layout, modes in times.items():
        for mode, (wall, cpu) in modes.items():
            ratio = modes["in turn"][0] / wall
            print(f"{layout}, {mode:12} {wall:6.2f} s a step  {ratio:.2f}x  coordinator {cpu:.2f} s of CPU")


if __name__ == "__main__":
    main()
