"""A simulation: the real coordinator, on a real Ray, with workers that only wait. No model runs.

It shows what the loop's overlap can gain, and what the coordinator itself costs. With `--long-tail` the lengths differ,
and it shows what partial rollouts and a higher staleness gain.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actors.rl import RLRoles
from benchmarks import stand_ins
from benchmarks.stand_in_costs import Costs, EvenCosts, LongTailCosts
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
_LONG_PROMPT, _LONG_COMPLETION, _LONG_MICROBATCH = 256, 16_384, 32_768
# Shares of the workers for the policy, the reference, the reward and the samplers. Faster sampling needs fewer.
USUAL_SHARES, _MORE_TRAINERS = (1 / 4, 1 / 8, 1 / 8, 1 / 2), (3 / 8, 1 / 8, 1 / 8, 3 / 8)


class Simulated(RLJob):
    def add_to_report(self, folder: Any) -> None:
        """The stand-ins can take only whole steps."""


class Clock(Callback):
    """At the end of each step: wall time, the CPU time of the coordinator's threads, and the tokens trained on."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float, float]] = []

    def on_step(self, report: Report) -> None:
        tokens = report.metrics["completions/tokens"] + (self.marks[-1][2] if self.marks else 0)
        self.marks.append((time.perf_counter(), time.process_time(), tokens))


@contextmanager
def started(workers: int, shares: tuple[float, ...]) -> Iterator[Mapping[str, WorkerGroup]]:
    requests = {role: Request(max(1, round(workers * share))) for role, share in zip(ACTORS, shares, strict=True)}
    with launch(plan_placement(requests, cluster_resources()), ACTORS, timeout=60) as groups:
        yield groups
        assert not any(loaded for group in groups.values() for loaded in group.call(stand_ins.StandIn.has_torch).get())


def simulate(
    workers: Mapping[str, WorkerGroup], settings: dict[str, Any], costs: Costs, prompt_length: int, steps: int
) -> NDArray[np.float64]:
    """Return the wall time, the CPU time and the trained tokens of each of so many steady steps: [steps, 3].

    The steps before them fill the pipeline, and those after them drain it.
    """
    rows = range(settings["prompts_per_step"])
    prompts = [Prompt(row, "word " * prompt_length, np.ones(prompt_length, np.int32)) for row in rows]
    tokenizer: Any = SimpleNamespace(
        save_pretrained=lambda folder: None, chat_template=None, eos_token=None, pad_token=None
    )
    data, clock = Data(PromptSet(prompts, RowCounts(read=len(prompts))), PromptSet(), tokenizer), Clock()
    config = load_config(RlooConfig, {"rollout.workers": len(workers["rollout"])}, settings)
    filling = config.steps_per_completion + config.max_staleness
    with tempfile.TemporaryDirectory() as folder:
        config = config.model_copy(update={"output_dir": folder, "max_steps": filling + steps + config.max_staleness})
        setup: Any = stand_ins.Setup(config, costs)
        needed = {role: group for role, group in workers.items() if role != "rollout" or config.rollout.dedicated}
        train(Simulated(RLRoles(setup, needed), data), {}, [clock])
    return np.diff(clock.marks, axis=0)[filling - 1 :][:steps]


def even_lengths(flags: argparse.Namespace, settings: dict[str, Any]) -> list[str]:
    """Compare the modes by their median step."""
    costs, lines = EvenCosts(flags.seconds, flags.completions, _TOKENS), []
    settings = settings | {"max_completion_length": _TOKENS}
    with started(flags.workers, USUAL_SHARES) as workers:
        for layout, modes in MODES.items():
            steps = {
                mode: np.median(simulate(workers, settings | changes, costs, _TOKENS, flags.steps or 3), axis=0)
                for mode, changes in modes.items()
            }
            for mode, (wall, cpu, _) in steps.items():
                ratio = steps["in turn"][0] / wall
                lines.append(f"{layout}, {mode:12} {wall:6.2f} s a step  {ratio:.2f}x  coordinator {cpu:.2f} s of CPU")
    return lines


def long_tail(flags: argparse.Namespace, settings: dict[str, Any]) -> list[str]:
    """Compare the modes by trained tokens per simulated second, each in two splits of the same workers."""
    costs, results = LongTailCosts(flags.speed), []
    scale = costs.token_scale
    settings = settings | {"max_completion_length": _LONG_COMPLETION // scale}
    settings |= {"max_tokens_per_microbatch": _LONG_MICROBATCH // scale}
    for shares in (USUAL_SHARES, _MORE_TRAINERS):
        with started(flags.workers, shares) as workers:
            for tokens, staleness in itertools.product((None, flags.tokens_per_step), (1, 2)):
                mode = {"max_staleness": staleness, "rollout.tokens_per_step": tokens and tokens // scale}
                steps = simulate(workers, settings | mode, costs, _LONG_PROMPT // scale, flags.steps or 8)
                wall, cpu, trained = steps.mean(axis=0)
                name = f"{len(workers['policy'])} train, {len(workers['rollout'])} sample, staleness {staleness}, "
                name += f"tokens_per_step {tokens or 'unset':5}"
                name += f" (coordinator {cpu / wall:3.0%} busy)"
                results.append((name, wall * costs.speed, trained * scale / (wall * costs.speed), mode))
    plain = {"max_staleness": 1, "rollout.tokens_per_step": None}
    baseline = max(rate for _, _, rate, mode in results if mode == plain)
    return [
        f"{name} {seconds:6.1f} s a step  {rate:8,.0f} tokens/s  {rate / baseline:.2f}x"
        for name, seconds, rate, _ in results
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, help="half sample, and a quarter train; 64, or 16 with a long tail")
    parser.add_argument("--completions", type=int, help="in a step; 64 for each worker if unset")
    parser.add_argument("--steps", type=int, help="that are measured; 3 if unset, or 8 with a long tail")
    parser.add_argument("--seconds", type=float, default=6, help="of sampling, and of training; scoring takes 2/3")
    parser.add_argument("--long-tail", action="store_true", help="log-normal lengths, at the costs of a 7B model")
    parser.add_argument("--speed", type=float, default=25, help="with a long tail: simulated seconds in a real one")
    parser.add_argument("--tokens-per-step", type=int, default=2048, help="with a long tail")
    flags = parser.parse_args()
    # The simulation's own CPU time is multiplied by `--speed` too, and that of 64 workers on two cores hides all else.
    flags.workers = flags.workers or (16 if flags.long_tail else 64)
    flags.completions = flags.completions or 64 * flags.workers
    settings: dict[str, Any] = {"model_name_or_path": "none", "reward_model_name_or_path": "none"}
    settings |= {"save_strategy": "no", "check_memory": False}
    settings |= {"num_generations": _GENERATIONS, "prompts_per_step": flags.completions // _GENERATIONS}
    with private_ray(num_gpus=0):
        lines = (long_tail if flags.long_tail else even_lengths)(flags, settings)
    print(f"\nSimulation: {flags.workers} stand-in workers, {flags.completions} completions a step", *lines, sep="\n")


if __name__ == "__main__":
    main()
