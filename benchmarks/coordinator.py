"""A simulation of what a step costs the coordinator, in CPU time and in traffic, as the ranks grow in number.

python -m benchmarks.coordinator --ranks 64 128 256 512

The coordinator and its calls through Ray are real. One actor answers at once for all the ranks of a role.
"""

import argparse
from collections import Counter
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray

from benchmarks.overlap import ACTORS, USUAL_SHARES, simulate
from benchmarks.stand_in_costs import EvenCosts
from benchmarks.stand_ins import Ranks
from cluster.connection import private_ray
from cluster.pool import WorkerPool

_GENERATIONS, _PROMPT_TOKENS, _STEPS = 8, 256, 3


class RankHandle:
    """In the place of one rank's actor handle."""

    def __init__(self, host: Any, rank: int) -> None:
        self._host, self._rank = host, rank

    def __getattr__(self, method: str) -> SimpleNamespace:
        def options(**settings: Any) -> SimpleNamespace:
            return SimpleNamespace(remote=partial(self._host.call.options(**settings).remote, self._rank, method))

        return SimpleNamespace(remote=partial(self._host.call.remote, self._rank, method), options=options)


def measure(ranks: int, tokens: int) -> str:
    pool, hosts = WorkerPool(ACTORS, {}, 0), {}
    for (role, kind), share in zip(ACTORS.items(), USUAL_SHARES, strict=True):
        size = max(1, round(ranks * share))
        hosts[role] = ray.remote(Ranks).options(num_cpus=0).remote(kind, role, size)
        handles: list[Any] = [RankHandle(hosts[role], rank) for rank in range(size)]
        pool.groups[role].attach(handles, ray.get([handle.describe.remote() for handle in handles]))
    settings = {"model_name_or_path": "none", "reward_model_name_or_path": "none", "save_strategy": "no"}
    sizes = {"prompts_per_step": ranks, "num_generations": _GENERATIONS, "max_completion_length": tokens}
    settings |= sizes | {"max_tokens_per_microbatch": 16_384, "check_memory": False, "hang_timeout": 0}
    costs = EvenCosts(0, ranks * _GENERATIONS, tokens)
    _, seconds, trained = np.median(simulate(pool.groups, settings, costs, _PROMPT_TOKENS, _STEPS), axis=0)

    traffic: dict[str, Counter[str]] = {role: ray.get(host.traffic.remote()) for role, host in hosts.items()}
    steps = traffic["policy"]["updates"] / len(pool.groups["policy"])
    total = sum(traffic.values(), Counter[str]())
    per_rank = traffic["policy"]["received"] / len(pool.groups["policy"])
    return (
        f"{ranks:4} ranks, {trained / 1e6:.1f}M tokens a step: {seconds:.2f} s of CPU, {total['calls'] / steps:.0f} "
        f"calls, {total['sent'] / steps / 1e6:.0f} MB in, {total['received'] / steps / 1e6:.0f} MB out, "
        f"{per_rank / steps / 1e6:.1f} MB to each policy rank"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 128, 256, 512], help="each has a prompt a step")
    parser.add_argument("--tokens", type=int, default=4096, help="in each of a prompt's 8 completions")
    flags = parser.parse_args()
    with private_ray(num_gpus=0):
        lines = [measure(ranks, flags.tokens) for ranks in flags.ranks]
    print("\nSimulation", *lines, sep="\n")


if __name__ == "__main__":
    main()
